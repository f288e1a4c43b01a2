"""Tells who may read a dataset, so that nothing made from it is more readable than that."""

from __future__ import annotations

import functools
import os
from typing import Sequence

import numpy as np

from loaders.errors import StorageError
from loaders.sources.table import SampleTable
from loaders.storage.privacy import EVERYONE, UNKNOWN, Readers, readers_of
from loaders.storage.writing import write_whole


def readers_of_tables(tables: Sequence[SampleTable], most_rows: int | None = None) -> Readers:
    """Returns who may read all of these. With `most_rows`, it looks at the loose files of only so many rows of each."""
    return functools.reduce(Readers.shared_with, (_readers(table, most_rows) for table in tables), EVERYONE)


def _readers(table: SampleTable, most_rows: int | None) -> Readers:
    """Returns who may read all that one table was made from."""
    reader = table.reader
    readers = readers_of([*table.account.tables, *table.account.joined_files])
    has_files = reader.is_loose or reader.window
    if table.layout == "records" or table.account.joins_records or not has_files:
        readers = readers.shared_with(UNKNOWN)
    if reader.window:
        return readers.shared_with(readers_of(reader.shard_locations()))
    if reader.is_loose:
        return readers.shared_with(readers_of(_loose_files(table, most_rows)))
    return readers


def _loose_files(table: SampleTable, most_rows: int | None) -> list[str]:
    """Returns the full paths of a table's metadata, and of the files of its rows, or of so many evenly spaced ones."""
    stride = 1 + len(table) // most_rows if most_rows else 1
    rows = np.arange(0, len(table), stride)
    paths = list(map(table.locate, table.account.metadata))
    for slot in (*table.files, None):  # None stands for the caption files.
        paths += filter(None, table.loose_files(rows, slot))
    return paths


def write_as_private_as(tables: Sequence[SampleTable], path: str | os.PathLike[str], text: str) -> None:
    """Writes a text file that is no more readable by others than these datasets are."""
    try:
        write_whole(path, text.encode(), readers_of_tables(tables))
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from error
