"""A stored index of shards, as a sample table."""

from __future__ import annotations

import functools
import json
import os
from typing import Any, Sequence

import numpy as np

from loaders.errors import DatasetError
from loaders.sources.columns import Columns, lazy_readers
from loaders.sources.shard_settings import Shards
from loaders.sources.shards.fetcher import Fetcher
from loaders.sources.shards.parquet_reading import read_column
from loaders.sources.shards.reader import ShardBytes
from loaders.sources.shards.scanning import Scan, restrict_index
from loaders.sources.shards.stored import StoredIndex, StoredStrings
from loaders.sources.strings import Strings
from loaders.sources.table import Reader, SampleTable

_FEWEST_RUNS_MIXED = 16


class ShardReader(Reader):
    """Gets samples' bytes from their shards. A name is a shard's, a slash, and a member's name or a row's number."""

    is_loose = False
    fetcher: Fetcher | None = None  # for shards that cannot be read in place

    def __init__(self, root: str, stored: StoredIndex, scans: Sequence[Scan], settings: Shards) -> None:
        super().__init__(root)
        if settings.index:  # The user's cache is closed as a whole.
            restrict_index(stored.folder, scans)
        self.stored = stored
        self._scans = scans
        self._slots = stored.summary["slots"]
        shards = [scan.shard for scan in scans]
        self.is_parquet = shards[0].is_parquet
        self.bytes = ShardBytes(stored, shards)
        if shards[0].remote or self.is_parquet:  # A local tar is read where it lies.
            spool = os.path.expanduser(settings.spool) if settings.spool else None
            self.fetcher = Fetcher(self.bytes, spool, int(settings.spool_size))
        run_count = int(self.runs[-1]) + 1
        self.window = max(settings.window, _FEWEST_RUNS_MIXED * len(self.runs) // run_count)
        self.may_name_splits = stored.summary["names_splits"]

    def __getstate__(self) -> dict[str, Any]:
        """Returns its state without the stored columns, which another process maps itself."""
        return {name: value for name, value in vars(self).items() if not isinstance(value, np.ndarray)}

    @functools.cached_property
    def runs(self) -> np.ndarray:
        """The run of each row: the stretch of its shard that is read together."""
        return self.stored.array("run")

    @functools.cached_property
    def exif_values(self) -> np.ndarray | None:  # type: ignore[override]
        return self.stored.array("turn") if self.stored.summary["is_turned"] else None

    @functools.cached_property
    def originals(self) -> np.ndarray:  # type: ignore[override]
        return self.stored.array("original").reshape(-1, 2)

    def shard_locations(self) -> list[str]:
        return [shard.location for shard in self.bytes.shards]

    def read(self, table: SampleTable, row: int, slot: str) -> bytes:
        return (self.fetcher or self.bytes).read(row, self._slots.index(slot))

    def try_reading(self, table: SampleTable, rows: np.ndarray, slot: str) -> list[bytes | None]:
        return (self.fetcher or self.bytes).try_reading(rows, self._slots.index(slot))

    def headers(self, slot: str) -> tuple[list[Any], np.ndarray]:
        distinct = list(map(tuple, self.stored.summary["headers"]))
        return distinct, self.stored.array(f"header{self._slots.index(slot)}")

    def versions(self, table: SampleTable, rows: np.ndarray) -> list[str]:
        checksums = self.bytes.extents["checksum"][rows].tolist()
        return list(map("{} {}".format, table.names.take(rows), checksums))

    def picture_paths(self, table: SampleTable, rows: np.ndarray) -> list[str]:
        if not self.is_parquet:
            return table.names.take(rows)
        paths = self.cells(_path_column(self.stored))
        return [str(paths[row] or "") for row in rows.tolist()]

    def content_digests(self, table: SampleTable, rows: np.ndarray) -> Sequence[int]:
        return self.bytes.extents["checksum"][rows, 0].tolist()

    def cells(self, name: str) -> list[Any]:
        """Reads a column from the shards' parts, or from the shards themselves if it is bulky."""
        summary = self.stored.summary
        if name not in summary["metadata"]:
            return [None] * len(self.runs)
        cells: list[Any] = []
        for scan, (start, stop) in zip(self._scans, self.stored.shard_rows()):
            part = scan.part()
            if part.classes.get(name) not in (None, summary["classes"].get(name)):
                raise DatasetError(f"{scan.shard.label} numbers the classes of {name!r} differently from another shard")
            rows_in_part = self.stored.array("row")[start:stop].tolist()
            if name in part.unread:
                column = read_column(scan.shard, name)
                rows_in_shard = part.first_names
                cells += [column[int(rows_in_shard[row])] for row in rows_in_part]
            else:
                cells += map(part.cells(name).__getitem__, rows_in_part)
        return cells


def table_of(reader: ShardReader) -> SampleTable:
    """Returns the table of all samples in a reader's index."""
    stored = reader.stored
    summary = stored.summary
    files: dict[str, Strings] = {
        slot: StoredStrings(stored, f"names{index}") for index, slot in enumerate(summary["slots"])
    }
    table = SampleTable(reader, files, "parquet" if reader.is_parquet else "webdataset")
    table.texts = StoredStrings(stored, "texts")
    names = table.names  # The columns must not hold the table, which holds them.
    table.columns = Columns(
        reader.root,
        len(table),
        {name: functools.partial(reader.cells, name) for name in summary["metadata"]},
        lambda row: f"{reader.root}/{names[row]}",
        spelled=summary["spelled"],
        classes=summary["classes"],
        embedded=[name for name, is_bulky in summary["metadata"].items() if is_bulky],
    )
    return table


def unnumbered_of(table: SampleTable, stored: StoredIndex) -> SampleTable:
    """Returns the samples that the index has skipped, with their columns."""

    @functools.lru_cache(maxsize=None)
    def records() -> list[dict[str, Any]]:
        return list(map(json.loads, StoredStrings(stored, "lost_records")))

    def cells(name: str) -> list[Any]:
        return [record.get(name) for record in records()]

    reader = Reader(table.root)
    reader.is_loose = False
    lost = SampleTable(reader, {"image": StoredStrings(stored, "lost_names")})
    assert table.columns is not None
    lost.columns = table.columns.with_rows(len(lost), lazy_readers(cells, table.columns.readers), lost.first_path)
    if table.layout == "parquet" and table.reader.may_name_splits:
        lost.paths = Strings(path or "" for path in cells(_path_column(stored)))
    return lost


def _path_column(stored: StoredIndex) -> str:
    """Returns the name of the column that has the paths of Parquet's first pictures."""
    return next(f"{first_column}.path" for first_column, *_ in stored.summary["columns"] if first_column)
