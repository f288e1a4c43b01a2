"""A layout of the user's own: a function from a path to records."""

from __future__ import annotations

import dataclasses
import itertools
import os
from pathlib import Path
from typing import Any, Callable, Iterable, Mapping

import numpy as np

from loaders.checks import number
from loaders.errors import DatasetError, SettingError
from loaders.sources.index import Index
from loaders.sources.layouts.records import index_records, path_column, spread_lists, with_rest_of_folder
from loaders.sources.listing import Listing
from loaders.sources.request import Request
from loaders.sources.tables.table import Table
from loaders.storage.paths import is_folder

ReadRecords = Callable[[Path], Iterable[Mapping[str, Any]]]


def open_custom(read: ReadRecords, path: str, request: Request) -> Index:
    holds_files = is_folder(path)
    root = request.root or (path if holds_files else os.path.dirname(path))
    table = Table(f"{getattr(read, '__name__', 'layout')}({path})", "record")
    # The function may hand out one dict again and again, so each is copied as it comes.
    records = (dict(each) if isinstance(each, Mapping) else each for each in read(Path(path)))
    table.filled(zip(records, itertools.count(1)))
    columns = {name: table.checked().name(place or name) for name, place in request.places.items()}
    columns = spread_lists(table, columns, request)
    for column in columns.values():
        paths = path_column(table, column)
        table.columns[column] = [each[len(root) + 1 :] if each.startswith(f"{root}/") else each for each in paths]
    # The function may well follow a directory listing, whose order differs between machines.
    table = table.reordered(sorted(range(len(table)), key=table.columns[next(iter(columns.values()))].__getitem__))
    text = request.text or ("caption" if "caption" in table.columns or not request.keep_uncaptioned else None)
    text = text if request.reads_text else None
    index = index_records(table, columns, text, root, request)
    if "repeats" in table.columns:
        index = dataclasses.replace(index, repeats=np.array([_repeats(table, record) for record in range(len(table))]))
    return with_rest_of_folder(index, Listing(root)) if holds_files and root == path else index


def _repeats(table: Table, record: int) -> float:
    cell = table.columns["repeats"][record]
    try:
        return number("repeats", 1 if cell is None else cell, 1e-6, 1e6)
    except SettingError as error:
        raise DatasetError(f"{table.where(record)}: {error}") from None
