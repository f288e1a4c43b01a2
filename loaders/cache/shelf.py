"""The entries that were made under one set of settings: a data file and its index."""

from __future__ import annotations

import contextlib
import itertools
import json
import logging
import mmap
import os
import time
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from loaders import native
from loaders.cache.folder import Folder, format_bytes, write_at
from loaders.cache.keys import text_key
from loaders.cache.records import LENGTH, RECORD_BYTES, Record, Records
from loaders.parallel.threads import watched
from loaders.storage.locks import open_for_writing

log = logging.getLogger("loaders")

CACHE_VERSION = 1
_PAGE = 4096  # entries share no page, so hosts on one network file system do not overwrite each other's
_RETRY_SECONDS = 5.0


class Item(NamedTuple):
    """An entry to keep. Its first key is the one that identifies it."""

    keys: Sequence[bytes | None]
    parts: Sequence[np.ndarray]  # contiguous
    size: tuple[int, int] = (0, 0)


class Shelf:
    """Safe on many threads, processes and hosts. An entry's checksum is tested every time that it is read."""

    def __init__(self, folder: Folder, kind: str, settings: Mapping[str, Any]) -> None:
        self.folder = folder
        self._description = json.dumps({"version": CACHE_VERSION, "kind": kind, **settings}, indent=1, sort_keys=True)
        self._stem = os.path.join(folder.path, f"{kind}-v{CACHE_VERSION}-{text_key(self._description).hex()[:16]}")
        self._data_path, self.records = f"{self._stem}.data", Records(f"{self._stem}.index")
        self._map: tuple[Any, int] = b"", 0  # of the data file, with its inode
        self._room = (0.0, 0)  # until this time, nothing larger than this is tried
        self._warned: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_map": (b"", 0)}

    def refresh(self) -> None:
        """Takes in what any process has added, and lets go of a file that has been deleted."""
        self.records.refresh()
        if self._map[1]:
            watched(self._data_path, self._remap)

    def gather(self, records: np.ndarray, targets: Sequence[np.ndarray]) -> list[int]:
        """Copies each entry's parts into its row of the contiguous targets. Returns the rows that were whole."""
        whole = watched(self._data_path, self._gather, np.ascontiguousarray(records), tuple(targets))
        rows = list(itertools.compress(range(len(records)), whole))
        if len(rows) < np.count_nonzero(records[:, LENGTH]) and "damage" not in self._warned:
            self._warned.add("damage")
            log.warning("%s has damaged entries; each is made again when it is needed", self._data_path)
        return rows

    def _gather(self, records: np.ndarray, targets: tuple[np.ndarray, ...]) -> Sequence[int]:
        if native.files is None:
            return _read_entries(self._data_path, records, targets)
        tried = self._map
        whole: bytes = native.files.gather(tried[0], records, targets)
        if sum(whole) < np.count_nonzero(records[:, LENGTH]) and self._remap() is not tried:
            whole = native.files.gather(self._map[0], records, targets)
        return whole

    def _remap(self) -> tuple[Any, int]:
        """Maps the file anew if it has grown, shrunk or been replaced."""
        try:
            with open(self._data_path, "rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                if (status.st_size, status.st_ino) != (len(self._map[0]), self._map[1]):
                    self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), status.st_ino
        except (OSError, ValueError):  # It is gone, or empty.
            self._map = b"", 0
        return self._map

    def put(self, items: Sequence[Item], links: Sequence[tuple[bytes, Record]] = ()) -> int:
        """Returns how many items were kept. `links` gives existing entries another key."""
        until, room = self._room
        if time.monotonic() < until:
            known = self.records.each([item.keys[0] for item in items])
            items = [item for item, record in zip(items, known) if record or _cost(item) <= room]
            links = links if room >= RECORD_BYTES else ()
        if not items and not links:
            return 0
        return watched(self._data_path, self._put, items, links)

    def _put(self, items: Sequence[Item], links: Sequence[tuple[bytes, Record]]) -> int:
        entries = [_joined(item.parts) for item in items]
        checksums = list(map(_checksum, entries))
        try:
            with self.folder.locked():
                return self._write(items, entries, checksums, links)
        except OSError as error:
            self._room = time.monotonic() + _RETRY_SECONDS, -1
            self._warn("write", f"cannot write to the cache in {self.folder.path}: {error.strerror or error}")
            return 0

    def _write(
        self,
        items: Sequence[Item],
        entries: Sequence[np.ndarray],
        checksums: Sequence[int],
        links: Sequence[tuple[bytes, Record]],
    ) -> int:
        """Data goes before its record, and new data after the last recorded entry: over what a killed writer left."""
        self.records.refresh()
        if not self.records.end:
            Path(f"{self._stem}.json").write_text(self._description + "\n")
        room, end, kept = self.folder.budget - self.folder.used(), self.records.end, 0
        added: list[tuple[bytes, Record]] = []
        with open_for_writing(self._data_path) as descriptor:
            file_end = os.fstat(descriptor).st_size
            earlier = self.records.each([item.keys[0] for item in items])
            for item, entry, checksum, old in zip(items, entries, checksums, earlier):
                # An entry that is made again was damaged, so it takes its old place.
                offset = old.offset if old and old.length == len(entry) else end + -end % _PAGE
                record = Record(offset, len(entry), checksum, *item.size)
                keys = [key for key in item.keys[old == record :] if key]
                cost = max(0, offset + len(entry) - file_end) + RECORD_BYTES * len(keys)
                if cost > max(0, room):
                    self._room = time.monotonic() + _RETRY_SECONDS, room
                    self._warn("full", f"the cache has reached its budget of {format_bytes(self.folder.budget)}")
                    continue
                write_at(descriptor, entry.data, offset)
                added += [(key, record) for key in keys]
                room, kept = room - cost, kept + 1
                end, file_end = max(end, offset + len(entry)), max(file_end, offset + len(entry))
        added += links[: max(0, room) // RECORD_BYTES]
        if links and room < RECORD_BYTES:
            self._room = time.monotonic() + _RETRY_SECONDS, room
        if added:
            self.records.append(added)
        return kept

    def _warn(self, topic: str, problem: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s; what it lacks is prepared each time, as without a cache", problem)


def _read_entries(path: str, records: np.ndarray, targets: Sequence[np.ndarray]) -> list[bool]:
    """For an install with no kernel. Python cannot read a memory map safely, since it crashes if the file is cut."""
    whole, columns = [False] * len(records), [target.reshape(len(records), -1).view(np.uint8) for target in targets]
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        for row, record in enumerate(map(Record._make, records.tolist())):
            parts = [column[row] for column in columns]
            buffers: Any = [each for part in parts for each in (part, np.empty(-part.size % 8, np.uint8))]
            if sum(map(len, buffers)) == record.length == os.preadv(file.fileno(), buffers, record.offset):
                whole[row] = _checksum(_joined(parts)) == record.checksum
    return whole


def disk_bytes(part_bytes: Sequence[int]) -> int:
    """What an entry with such parts takes, with its two records."""
    length = sum(map(_in_words, part_bytes))
    return length + -length % _PAGE + 2 * RECORD_BYTES


def _cost(item: Item) -> int:
    return sum(part.nbytes for part in item.parts)


def _in_words(length: int) -> int:
    return length + -length % 8


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    """An entry's bytes, with each part padded to whole words."""
    flat = [part.reshape(-1).view(np.uint8) for part in parts]
    if len(flat) == 1 and not flat[0].size % 8:
        return flat[0]
    return np.concatenate([np.pad(part, (0, -part.size % 8)) for part in flat])


def _checksum(entry: np.ndarray) -> int:
    return int(np.add.reduce(entry.view("<i8")))
