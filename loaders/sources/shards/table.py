"""A stored index of shards, as a sample table."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
from typing import Any, Sequence

import numpy as np

from loaders.errors import DatasetError
from loaders.sources.columns import Columns
from loaders.sources.shard_settings import Shards
from loaders.sources.shards.fetcher import Fetcher
from loaders.sources.shards.parquet import read_column
from loaders.sources.shards.reader import ShardBytes
from loaders.sources.shards.scanning import Scan, restrict_index
from loaders.sources.shards.stored import Stored, StoredStrings
from loaders.sources.strings import Strings
from loaders.sources.table import Reader, SampleTable

_FEWEST_RUNS_MIXED = 16


class ShardReader(Reader):
    """Gets samples' bytes from their shards. A name is a shard's, a slash, and a member's name or a row's number."""

    is_loose = False

    def __init__(self, root: str, stored: Stored, scans: Sequence[Scan], settings: Shards) -> None:
        super().__init__(root)
        if settings.index:  # The user's cache is closed as a whole.
            restrict_index(stored.folder, scans)
        self.stored = stored
        self._scans = scans
        self._slots = stored.facts["slots"]
        shards = [scan.shard for scan in scans]
        self._is_parquet = shards[0].is_parquet
        self.bytes = ShardBytes(stored, shards)
        if shards[0].remote or self._is_parquet:  # A local tar is read where it lies.
            spool = os.path.expanduser(settings.spool) if settings.spool else None
            self.fetcher = Fetcher(self.bytes, spool, int(settings.spool_size))
        self.window = max(settings.window, _FEWEST_RUNS_MIXED * len(self.runs) // (int(self.runs[-1]) + 1))
        self.may_name_splits = stored.facts["names_splits"]

    def __getstate__(self) -> dict[str, Any]:
        """Another process maps the stored columns itself."""
        return {name: value for name, value in vars(self).items() if not isinstance(value, np.ndarray)}

    @functools.cached_property
    def runs(self) -> np.ndarray:
        return self.stored.array("run")

    @functools.cached_property
    def turns(self) -> np.ndarray | None:  # type: ignore[override]
        return self.stored.array("turn") if self.stored.facts["is_turned"] else None

    @functools.cached_property
    def originals(self) -> np.ndarray:  # type: ignore[override]
        return self.stored.array("original").reshape(-1, 2)

    def read(self, table: SampleTable, row: int, slot: str) -> bytes:
        data: bytes = (self.fetcher or self.bytes).read(row, self._slots.index(slot))
        return data

    def try_reading(self, table: SampleTable, rows: np.ndarray, slot: str) -> list[bytes | None]:
        return (self.fetcher or self.bytes).try_reading(rows, self._slots.index(slot))

    def headers(self, slot: str) -> tuple[list[Any], np.ndarray]:
        return list(map(tuple, self.stored.facts["headers"])), self.stored.array(f"header{self._slots.index(slot)}")

    def versions(self, table: SampleTable, rows: np.ndarray) -> list[str]:
        return list(map("{} {}".format, table.names.take(rows), self.bytes.places["checksum"][rows].tolist()))

    def picture_paths(self, table: SampleTable, rows: np.ndarray) -> list[str]:
        if not self._is_parquet:
            return table.names.take(rows)
        paths = self.cells(_path_column(self.stored))
        return [str(paths[row] or "") for row in rows.tolist()]

    def content_digests(self, table: SampleTable, rows: np.ndarray) -> Sequence[int]:
        return list(self.bytes.places["checksum"][rows, 0].tolist())

    def cells(self, name: str) -> list[Any]:
        """Reads a column from the shards' parts, or from the shards themselves if it is bulky."""
        cells: list[Any] = []
        edges = self.bytes.shard_of.searchsorted(np.arange(len(self._scans) + 1)).tolist()
        if name not in self.stored.facts["metadata"]:
            return [None] * edges[-1]
        for scan, start, stop in zip(self._scans, edges, edges[1:]):
            part, rows = scan.part(), self.stored.array("row")[start:stop].tolist()
            if part.classes.get(name) not in (None, self.stored.facts["classes"].get(name)):
                raise DatasetError(f"{scan.shard.label} numbers the classes of {name!r} differently from another shard")
            if name in part.unread:
                whole, numbers = read_column(scan.shard, name), next(iter(part.names.values()))
                cells += [whole[int(numbers[row])] for row in rows]
            else:
                cells += map(part.cells(name).__getitem__, rows)
        return cells


def table_of(reader: ShardReader) -> SampleTable:
    stored = reader.stored
    facts = stored.facts
    files = {slot: StoredStrings(stored, f"names{number}") for number, slot in enumerate(facts["slots"])}
    table = SampleTable(reader, dict(files), "parquet" if reader.bytes.shards[0].is_parquet else "webdataset")
    table.texts = StoredStrings(stored, "texts")
    names, root = table.names, reader.root
    table.columns = Columns(
        root,
        len(table),
        {name: functools.partial(reader.cells, name) for name in facts["metadata"]},
        lambda row: f"{root}/{names[row]}",
        facts["spelled"],
        facts["classes"],
        [name for name, is_bulky in facts["metadata"].items() if is_bulky],
    )
    return table


def unnumbered_of(table: SampleTable, stored: Stored) -> SampleTable:
    """Returns the samples that the index has skipped, with their columns."""
    names = StoredStrings(stored, "lost_names")
    records = functools.lru_cache(None)(lambda: list(map(json.loads, StoredStrings(stored, "lost_records"))))

    def cells(name: str) -> list[Any]:
        return [record.get(name) for record in records()]

    reader = Reader(table.root)
    reader.is_loose = False
    lost = SampleTable(reader, {"image": names})
    readers: Any = {name: functools.partial(cells, name) for name in table.columns.readers}
    lost.columns = dataclasses.replace(
        table.columns, count=len(names), readers=readers, place=lost.first_path, loaded={}
    )
    if table.layout == "parquet" and table.reader.may_name_splits:
        lost.paths = Strings(path or "" for path in cells(_path_column(stored)))
    return lost


def _path_column(stored: Stored) -> str:
    """Returns the name of the column that has the paths of Parquet's first pictures."""
    return next(f"{own[0]}.path" for own in stored.facts["columns"] if own[0])
