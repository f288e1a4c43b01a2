"""Who may read a dataset."""

from __future__ import annotations

import functools
from typing import Any, Sequence

import numpy as np

from loaders.sources.table import SampleTable
from loaders.storage.privacy import EVERYONE, UNKNOWN, Readers, readers_of


def readers_of_tables(tables: Sequence[SampleTable], most_rows: int | None = None) -> Readers:
    """Returns who may read all of these. With `most_rows`, it looks at the loose files of only so many rows of each."""
    return functools.reduce(Readers.shared_with, (_readers(table, most_rows) for table in tables), EVERYONE)


def _readers(table: SampleTable, most_rows: int | None) -> Readers:
    reader: Any = table.reader
    of_tables = readers_of([*table.account.tables, *table.account.joined_files])
    if table.layout == "records" or table.account.joins_records or not (reader.is_loose or reader.window):
        of_tables = of_tables.shared_with(UNKNOWN)
    if reader.window:
        return of_tables.shared_with(readers_of(shard.location for shard in reader.bytes.shards))
    if not reader.is_loose:
        return of_tables
    rows = np.arange(0, len(table), 1 + len(table) // (most_rows or len(table) + 1))
    files = [path for slot in (*table.files, None) for path in table.loose_files(rows, slot) if path]
    return of_tables.shared_with(readers_of([*map(table.locate, table.account.metadata), *files]))
