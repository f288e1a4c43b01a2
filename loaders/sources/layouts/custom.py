"""A layout of the user's own: a function from a path to records."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Mapping

import numpy as np

from loaders.checks import number
from loaders.errors import DatasetError, SettingError
from loaders.sources.columns import Column, Columns
from loaders.sources.layouts.listed import add_captions, listed_paths, table_of_files
from loaders.sources.listing import Listing, within
from loaders.sources.request import Request
from loaders.sources.source import ReadRecords
from loaders.sources.table import SampleTable
from loaders.storage.paths import is_folder


def custom_table(read: ReadRecords, path: str, request: Request) -> SampleTable:
    root = request.root or (path if is_folder(path) else os.path.dirname(path))
    # The function may hand out one dict again and again, so each is copied as it comes.
    records = (dict(each) if isinstance(each, Mapping) else each for each in read(Path(path)))
    columns = Columns.of_records(f"{getattr(read, '__name__', 'layout')}({path})", "record", enumerate(records, 1))
    chosen = {entry: columns[place or entry] for entry, place in request.places.items()}
    slots = {slot: within(root, paths) for slot, paths in listed_paths(chosen, request).items()}
    # The function may well follow a directory listing, whose order differs between machines.
    order = sorted(range(columns.count), key=next(iter(slots.values())).__getitem__)
    columns = columns.take(np.array(order))
    table = table_of_files(
        columns, {slot: [names[row] for row in order] for slot, names in slots.items()}, root, request
    )
    table.layout = "custom"
    if repeats := columns.find("repeats"):
        table.repeats = np.array([_repeats(repeats, row) for row in range(len(table))])
    text = request.text or columns.name_of("caption")
    add_captions(table, dataclasses.replace(request, text=text), Listing(root) if root == path else None)
    return table


def _repeats(column: Column, row: int) -> float:
    cell = column.cells.item(row)
    try:
        return number("repeats", 1 if cell is None else cell, 1e-6, 1e6)
    except SettingError as error:
        raise DatasetError(f"{column.place(row)}: {error}") from None
