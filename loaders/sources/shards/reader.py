"""Reads samples' bytes from their shards, and checks them against the index."""

from __future__ import annotations

import threading
from typing import Any, Iterator, Sequence

import numpy as np
import xxhash

from loaders.errors import StorageError
from loaders.sources.shards.parquet_reading import TRIES, RowGroup
from loaders.sources.shards.stored import StoredIndex
from loaders.storage.files import try_reading_ranges
from loaders.storage.shard_file import ShardFile

_SMALL_GAP = 8 << 10  # a caption, a record and their headers


class ShardBytes:
    """Reads files by the stored index's rows, and by the indices of its slots."""

    def __init__(self, stored: StoredIndex, shards: Sequence[ShardFile]) -> None:
        self.stored = stored
        self.shards = shards
        self.shard_of = stored.array("shard")  # each row's index in `shards`
        self.extents = stored.array("places").reshape(len(self.shard_of), -1)  # the extents, by row and slot
        self._last_group = threading.local()  # each thread's last row group, and its `key`

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return ShardBytes, (self.stored, self.shards)

    def matches(self, row: int, slot: int, data: bytes) -> bool:
        """Whether these are the bytes that were indexed."""
        _, length, _, checksum = self.extents.item(row, slot)
        if length == 0 and checksum == 0:  # The sample lacks this file.
            return not data
        return xxhash.xxh3_64_intdigest(data) == checksum

    def checked(self, rows: np.ndarray, slot: int, contents: list[bytes | None]) -> list[bytes | None]:
        """Returns the rows' contents, with None for any that is not what was indexed."""
        checksums = self.extents["checksum"][rows, slot].tolist()
        digest = xxhash.xxh3_64_intdigest
        return [data if data and digest(data) == checksum else None for data, checksum in zip(contents, checksums)]

    def try_reading(self, rows: np.ndarray, slot: int) -> list[bytes | None]:
        """Reads many rows of local tars in one quick try, with None for those that `read` must get."""
        extents = self.extents[rows, slot]
        paths = [self.shards[index].location for index in self.shard_of[rows].tolist()]
        return self.checked(rows, slot, try_reading_ranges(paths, extents["offset"], extents["length"]))

    def read(self, row: int, slot: int) -> bytes:
        """Returns one file. Raises StorageError if its shard has changed."""
        shard_index = self.shard_of.item(row)
        shard = self.shards[shard_index]
        group, length, offset, _ = self.extents.item(row, slot)
        for _ in range(TRIES):
            if shard.is_parquet:
                data = self._kept_row_group(shard_index, group).file(offset, slot)
            else:
                data = shard.read(offset, offset + length)
            if self.matches(row, slot, data):
                return data
            self._last_group.key = None
        raise StorageError(
            f"{shard.label} has changed since it was indexed. Build the loader again; if the shard's size and "
            "modification time are as they were, first touch it"
        )

    def split_into_requests(self, rows: list[int]) -> list[list[int]]:
        """Splits some rising rows of one run into groups, each of which one read can fetch with little waste."""
        if self.shards[self.shard_of.item(rows[0])].is_parquet:
            return [rows]
        starts, stops = _spans(self.extents[rows])
        gaps = starts[1:] - stops[:-1]
        largest_gaps = np.maximum(_SMALL_GAP, (stops - starts)[1:] // 8)
        begins_request = (np.diff(rows) > 1) | (gaps < 0) | (gaps > largest_gaps)
        return [request.tolist() for request in np.split(np.array(rows), np.flatnonzero(begins_request) + 1)]

    def fetch(self, rows: list[int]) -> Iterator[list[bytes | memoryview]]:
        """Yields the files of each row of one request. They are not checked yet."""
        shard_index = self.shard_of.item(rows[0])
        shard = self.shards[shard_index]
        extents = self.extents[rows]
        slots = range(extents.shape[1])
        if shard.is_parquet:
            row_group = self._read_row_group(shard_index, int(extents["group"][0, 0]))
            for offset in extents["offset"][:, 0].tolist():
                yield [row_group.file(offset, slot) for slot in slots]
            return
        starts, stops = _spans(extents)
        start = int(starts.min())
        stop = int(stops.max())
        files_lie_far_apart = stop - start > 2 * int(extents["length"].sum()) + _SMALL_GAP * len(rows)
        if files_lie_far_apart:
            for row in rows:
                yield [self.read(row, slot) for slot in slots]
            return
        data = memoryview(shard.read(start, stop))
        for row_extents in extents.tolist():
            yield [data[offset - start : offset - start + length] for _, length, offset, _ in row_extents]

    def _kept_row_group(self, shard_index: int, group: int) -> RowGroup:
        """Returns a row group, which is read unless it is this thread's last one."""
        if getattr(self._last_group, "key", None) != (shard_index, group):
            self._last_group.row_group = self._read_row_group(shard_index, group)
            self._last_group.key = shard_index, group
        return self._last_group.row_group

    def _read_row_group(self, shard_index: int, group: int) -> RowGroup:
        return RowGroup(self.shards[shard_index], self.stored.summary["columns"][shard_index], group)


def _spans(extents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns where each sample's files start and stop in a tar. A file that it lacks does not count."""
    first_offsets = extents["offset"][:, :1]
    offsets = np.where(extents["length"] > 0, extents["offset"], first_offsets)
    return offsets.min(axis=1), (offsets + extents["length"]).max(axis=1)
