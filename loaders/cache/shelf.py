"""The entries that were made under one set of settings: a data file, read through a memory map, and its index."""

from __future__ import annotations

import itertools
import json
import logging
import mmap
import os
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np
import torch

from loaders.cache.folder import Folder, format_bytes, write_at
from loaders.cache.keys import text_key
from loaders.cache.records import RECORD_BYTES, Record, Records
from loaders.parallel.stalls import watched
from loaders.parallel.turns import end_turn
from loaders.storage.locks import open_for_writing

log = logging.getLogger("loaders")

CACHE_VERSION = 1
_PAGE = 4096  # entries share no page, so hosts on one network file system do not overwrite each other's
_RETRY_SECONDS = 5.0
_MOST_WINDOWS = 256


class Item(NamedTuple):
    """An entry to keep. Its first key is the one that identifies it."""

    keys: Sequence[bytes | None]
    parts: Sequence[np.ndarray]  # contiguous uint8
    size: tuple[int, int] = (0, 0)


class Shelf:
    """Safe on many threads, processes and hosts. An entry's checksum is tested every time that it is read."""

    def __init__(self, folder: Folder, kind: str, settings: Mapping[str, Any]) -> None:
        self.folder = folder
        self._description = json.dumps({"version": CACHE_VERSION, "kind": kind, **settings}, indent=1, sort_keys=True)
        self._stem = os.path.join(folder.path, f"{kind}-v{CACHE_VERSION}-{text_key(self._description).hex()[:16]}")
        self._data_path, self.records = f"{self._stem}.data", Records(f"{self._stem}.index")
        self._mapped: _Map | None = None
        self._room = (0.0, 0)  # until this time, nothing larger than this is tried
        self._warned: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_mapped": None}

    def gather(self, records: Sequence[Record], targets: Sequence[np.ndarray]) -> list[bool]:
        """Copies each entry's parts into a row of the (rows, bytes) targets, and says which entries were whole."""
        return watched(self._data_path, self._gather, records, targets)

    def _gather(self, records: Sequence[Record], targets: Sequence[np.ndarray]) -> list[bool]:
        widths = tuple([target.shape[1] for target in targets])
        length, offsets = sum(map(_in_words, widths)), [record.offset for record in records]
        data = self._data(max(offsets) + length)
        if data is None or data.size < length:
            return self._checked([False] * len(records))
        pages = torch.from_numpy(np.minimum(offsets, data.size - length) // _PAGE)
        sums = np.zeros(len(records), np.int64)
        parts = list(zip(targets, data.windows(widths)))
        end_turn()
        for target, windows in parts:
            # One call for all rows: a row is copied in less time than the GIL takes to change hands.
            torch.index_select(windows, 0, pages, out=torch.from_numpy(target))
            sums += _checksums(target)
        return self._checked([each[1:3] == (length, found) for each, found in zip(records, sums.tolist())])

    def read(self, record: Record) -> np.ndarray | None:
        """All of one entry, with each part padded to whole words."""
        entry = np.empty((1, record.length), np.uint8)
        return entry[0] if self.gather([record], [entry])[0] else None

    def put(self, items: Sequence[Item], links: Sequence[tuple[bytes, Record]] = ()) -> int:
        """Returns how many items were kept. `links` gives existing entries another key."""
        until, room = self._room
        if time.monotonic() < until:
            known = self.records.find([item.keys[0] for item in items])
            items = [item for item, record in zip(items, known) if record or _cost(item) <= room]
            links = links if room >= RECORD_BYTES else ()
        if not items and not links:
            return 0
        return watched(self._data_path, self._put, items, links)

    def _put(self, items: Sequence[Item], links: Sequence[tuple[bytes, Record]]) -> int:
        entries = [_joined(item.parts) for item in items]
        checksums = [_checksums(entry[None]).item() for entry in entries]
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
            earlier = self.records.find([item.keys[0] for item in items])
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

    def _data(self, wanted: int) -> _Map | None:
        """Mapped anew if the file has outgrown the map. Reading past the end of a file that was cut would crash."""
        try:
            status, data = os.stat(self._data_path), self._mapped
            if not (
                data and data.inode == status.st_ino and min(wanted, status.st_size) <= data.size <= status.st_size
            ):
                data = self._mapped = _Map(self._data_path)
            return data
        except (OSError, ValueError):  # gone, or empty
            return None

    def _checked(self, whole: list[bool]) -> list[bool]:
        if not all(whole) and "damage" not in self._warned:
            self._warned.add("damage")
            log.warning("%s has damaged entries; each is made again when it is needed", self._data_path)
        return whole

    def _warn(self, topic: str, problem: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s; what it lacks is prepared each time, as without a cache", problem)


class _Map:
    def __init__(self, path: str) -> None:
        with open(path, "rb") as file:
            self.inode = os.fstat(file.fileno()).st_ino
            memory = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        self.size = len(memory)
        # torch takes only writable memory, so this says that it is. Nothing writes to it.
        writable = {**memory.__array_interface__, "data": (memory.ctypes.data, False)}
        self._bytes = torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=writable, owner=memory)))
        self._windows: dict[tuple[int, ...], list[torch.Tensor]] = {}

    def windows(self, widths: tuple[int, ...]) -> list[torch.Tensor]:
        """For each part of an entry, a view whose row n is that part of the entry that starts at page n."""
        windows = self._windows.get(widths)
        if windows is None:
            *starts, length = itertools.accumulate(map(_in_words, widths), initial=0)
            pages = (self.size - length) // _PAGE + 1
            windows = [self._bytes.as_strided((pages, width), (_PAGE, 1), at) for width, at in zip(widths, starts)]
            if len(self._windows) < _MOST_WINDOWS:
                self._windows[widths] = windows
        return windows


def disk_bytes(part_bytes: Sequence[int]) -> int:
    """What an entry with such parts takes, with its two records."""
    length = sum(map(_in_words, part_bytes))
    return length + -length % _PAGE + 2 * RECORD_BYTES


def split_entry(entry: np.ndarray, part_bytes: Sequence[int]) -> list[np.ndarray]:
    starts = np.cumsum([0, *map(_in_words, part_bytes)])
    return [entry[start : start + length] for start, length in zip(starts, part_bytes)]


def _cost(item: Item) -> int:
    return sum(part.size for part in item.parts)


def _in_words(length: int) -> int:
    return length + -length % 8


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    if len(parts) == 1 and not parts[0].size % 8:
        return parts[0].reshape(-1)
    return np.concatenate([np.pad(part.reshape(-1), (0, -part.size % 8)) for part in parts])


def _checksums(rows: np.ndarray) -> np.ndarray:
    """The sum of each row's 64-bit words. A real hash would need a call, and the GIL, for every row."""
    if rows.shape[1] % 8:
        rows = np.pad(rows, ((0, 0), (0, -rows.shape[1] % 8)))
    sums: np.ndarray = np.add.reduce(rows.view("<i8"), 1)
    return sums
