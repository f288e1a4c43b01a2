"""A sample's bytes from its shard, checked against the index."""

from __future__ import annotations

import threading
from typing import Any, Iterator, Sequence

import numpy as np
import xxhash

from loaders.errors import StorageError
from loaders.sources.shards.parquet import RowGroup
from loaders.sources.shards.stored import Stored
from loaders.storage.files import try_reading_ranges
from loaders.storage.shard_file import ShardFile

_SMALL_GAP = 8 << 10  # a caption, a record and their headers
_TRIES = 3


class ShardBytes:
    """Reads by the stored index's rows and slots."""

    def __init__(self, stored: Stored, shards: Sequence[ShardFile]) -> None:
        self.stored, self.shards = stored, shards
        self.shard_of = stored.array("shard")
        self.places = stored.array("places").reshape(len(self.shard_of), -1)
        self._recent = threading.local()  # each thread's last row group

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return ShardBytes, (self.stored, self.shards)

    def matches(self, row: int, entry: int, data: bytes) -> bool:
        _, length, _, checksum = self.places.item(row, entry)
        return bool(xxhash.xxh3_64_intdigest(data) == checksum if length or checksum else not data)

    def checked(self, rows: np.ndarray, entry: int, contents: list[bytes | None]) -> list[bytes | None]:
        """Returns the contents, with None for any that is not its row's."""
        checksums = self.places["checksum"][rows, entry].tolist()
        digest = xxhash.xxh3_64_intdigest
        return [data if data and digest(data) == checksum else None for data, checksum in zip(contents, checksums)]

    def try_reading(self, rows: np.ndarray, entry: int) -> list[bytes | None]:
        """Reads many rows of local tars in one quick try."""
        places = self.places[rows, entry]
        paths = [self.shards[number].location for number in self.shard_of[rows].tolist()]
        return self.checked(rows, entry, try_reading_ranges(paths, places["offset"], places["length"]))

    def read(self, row: int, entry: int) -> bytes:
        number = self.shard_of.item(row)
        shard, (group, length, offset, _) = self.shards[number], self.places.item(row, entry)
        for _ in range(_TRIES):  # a reply can be garbled on its way
            if shard.is_parquet:
                if getattr(self._recent, "group", None) != (number, group):
                    self._recent.files, self._recent.group = self._row_group(number, group), (number, group)
                data = self._recent.files.file(offset, entry)
            else:
                data = shard.read(offset, offset + length)
            if self.matches(row, entry, data):
                return data
            self._recent.group = None
        raise StorageError(
            f"{shard.label} has changed since it was indexed. Build the loader again; if the shard's size and "
            "modification time are as they were, first touch it"
        )

    def requests(self, rows: Sequence[int]) -> list[list[int]]:
        """Splits rows of one run, which rise, into those that one read can fetch with little waste."""
        if self.shards[self.shard_of.item(rows[0])].is_parquet:
            return [list(rows)]
        places = self.places[list(rows)]
        starts, stops = _spans(places)
        gaps = starts[1:] - stops[:-1]
        apart = (np.diff(rows) > 1) | (gaps < 0) | (gaps > np.maximum(_SMALL_GAP, (stops - starts)[1:] // 8))
        return [each.tolist() for each in np.split(np.array(rows), np.flatnonzero(apart) + 1)]

    def fetch(self, rows: Sequence[int]) -> Iterator[bytes]:
        """For one of `requests`: each row's pictures, joined and not yet checked."""
        number, places = self.shard_of.item(rows[0]), self.places[list(rows)]
        if self.shards[number].is_parquet:
            files, slots = self._row_group(number, int(places["group"][0, 0])), range(places.shape[1])
            return (b"".join([files.file(row, slot) for slot in slots]) for row in places["offset"][:, 0].tolist())
        start, stop = int(_spans(places)[0].min()), int(_spans(places)[1].max())
        if stop - start > 2 * int(places["length"].sum()) + _SMALL_GAP * len(rows):  # a sample's pictures lie far apart
            return (b"".join([self.read(row, entry) for entry in range(places.shape[1])]) for row in rows)
        data = memoryview(self.shards[number].read(start, stop))
        return (b"".join([data[at - start : at - start + size] for _, size, at, _ in row]) for row in places.tolist())

    def _row_group(self, number: int, group: int) -> RowGroup:
        return RowGroup(self.shards[number], self.stored.facts["columns"][number], group)


def _spans(places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each sample's files begin and end. One that it lacks has no length."""
    offsets = np.where(places["length"] > 0, places["offset"], places["offset"][:, :1])
    return offsets.min(axis=1), (offsets + places["length"]).max(axis=1)
