"""Shards' metadata as a table, whose columns are read from the index's parts when they are asked for."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import numpy as np

from loaders.errors import DatasetError
from loaders.sources.shards.parquet import read_column
from loaders.sources.shards.scanning import Scan
from loaders.sources.shards.stored import Stored
from loaders.sources.tables.table import LazyTable, Table


def shard_table(stored: Stored, scans: Sequence[Scan], root: str, wanted: Sequence[str]) -> Table:
    """The `wanted` columns are read in one pass, as soon as any is needed."""
    keys, facts = stored.words("names0"), stored.facts
    found: dict[str, list[Any]] = {}

    def read(name: str) -> list[Any]:
        if name not in found:
            asked = (table.find(each) or table.find(each.partition(".")[0]) for each in wanted)
            found.update(_read(stored, scans, {name, *filter(None, asked)}.difference(found)))
        return found[name]

    readers: dict[str, Callable[[], list[Any]]] = {name: functools.partial(read, name) for name in facts["metadata"]}
    table = LazyTable(root, len(keys), readers, lambda row: f"{root}/{keys[row]}")
    table.classes, table.spelled = facts["classes"], facts["spelled"]
    return table


def _read(stored: Stored, scans: Sequence[Scan], names: set[str]) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {name: [] for name in names}
    edges = stored.array("shard").searchsorted(np.arange(len(scans) + 1)).tolist()
    for scan, start, stop in zip(scans, edges, edges[1:]):
        part, rows = scan.part(), stored.array("row")[start:stop].tolist()
        for name, cells in columns.items():
            if part.classes.get(name) not in (None, stored.facts["classes"].get(name)):
                raise DatasetError(f"{scan.shard.label} numbers the classes of {name!r} differently from another shard")
            if name in part.unread:
                whole = read_column(scan.shard, name)
                cells += [whole[int(part.names[row][0])] for row in rows]
            else:
                cells += map(part.cells(name).__getitem__, rows)
    return columns
