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
from loaders.sources.layouts.listed import add_captions, first_slot, listed_paths, rows_of_slots, table_of_files
from loaders.sources.listing import IMAGE_EXTENSIONS, Listing, within
from loaders.sources.request import Request
from loaders.sources.source import ReadRecords
from loaders.sources.table import SampleTable
from loaders.storage.paths import is_folder


def custom_table(read: ReadRecords, path: str, request: Request) -> SampleTable:
    """Returns the samples that the function `read` yields for a path, sorted by their first files."""
    folder = path if is_folder(path) else os.path.dirname(path)
    root = request.root or folder
    # The function may hand out one dict again and again, so each is copied as it comes.
    records = (dict(record) if isinstance(record, Mapping) else record for record in read(Path(path)))
    name = getattr(read, "__name__", "layout")
    columns = Columns.of_records(f"{name}({path})", "record", enumerate(records, 1))
    file_columns = {entry: columns[place or entry] for entry, place in request.places.items()}
    slots = {slot: within(root, paths) for slot, paths in listed_paths(file_columns, request).items()}

    # The function may well follow a directory listing, whose order differs between machines.
    order = sorted(range(columns.count), key=first_slot(slots).__getitem__)
    columns = columns.take(np.array(order))
    table = table_of_files(columns, rows_of_slots(slots, order), root, request)
    table.layout = "custom"
    if repeats := columns.find("repeats"):
        table.repeats = np.array([_repeats(repeats, row) for row in range(len(table))])
    text = request.text or columns.name_of("caption")
    extensions = request.extensions(request.first) if request.first in request.file_types else IMAGE_EXTENSIONS
    listing = Listing(root, extensions) if root == path else None
    add_captions(table, dataclasses.replace(request, text=text), listing)
    return table


def _repeats(column: Column, row: int) -> float:
    """Returns a row's repeats, which are 1 if it gives none."""
    cell = column.cells.item(row)
    try:
        return number("repeats", 1 if cell is None else cell, 1e-6, 1e6)
    except SettingError as error:
        raise DatasetError(f"{column.name_row(row)}: {error}") from None
