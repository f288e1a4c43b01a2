"""A store's index: a file of fixed-size records that only grows, and its sorted copy in memory."""

from __future__ import annotations

import os
import threading
from typing import NamedTuple, Sequence

import numpy as np

from loaders import migrate, system
from loaders.cache.folder import write_at
from loaders.cache.keys import KEY_BYTES
from loaders.parallel.threads import watched
from loaders.storage.locks import open_for_writing

RECORD_BYTES = 64  # eight words: two of key, five of a Record, and a seal
_WORD = np.dtype("<i8")
_SEAL_FACTORS = (np.arange(1, 15, 2, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)).view(np.int64)
_FEWEST_TO_SORT = 1024
_NO_KEY = bytes(KEY_BYTES)

_updating = threading.Lock()
# A forked child gets a new one, since the thread that held it is not copied.
system.after_fork(lambda: globals().update(_updating=threading.Lock()))


class Record(NamedTuple):
    offset: int
    length: int
    checksum: int
    height: int  # of the original picture, or 0
    width: int
    salt: int  # of the checksum, from the entry's first key; 0 in version 1


# Columns of what `Records.find` gives.
LENGTH = 1
SIZE_COLUMNS = slice(3, 5)
SALT = 5


class Records:
    """A store's indexes as one. An entry of version 2 hides one of version 1."""

    def __init__(self, files: Sequence[RecordFile]) -> None:
        self._files = files

    @property
    def end(self) -> int:
        """How many bytes the entries take."""
        return sum(file.end for file in self._files)

    def find(self, keys: Sequence[bytes | None]) -> np.ndarray:
        """A row of `Record`'s numbers for each key, with zeros where there is no entry."""
        found = self._files[0].find(keys)
        for file in self._files[1:]:
            np.copyto(found, file.find(keys), where=found[:, LENGTH, None] == 0)
        return found

    def refresh(self) -> None:
        for file in self._files:
            file.refresh()


class RecordFile:
    """The last record of a key counts. One that fails its seal is passed over."""

    _bytes_read: int
    _last: bytes

    def __init__(self, path: str, version: int) -> None:
        self.path, self._version = path, version
        self._start_over()

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        return RecordFile, (self.path, self._version)

    def find(self, keys: Sequence[bytes | None]) -> np.ndarray:
        first_words, table, recent = self._known
        found = np.zeros((len(keys), len(Record._fields)), np.int64)
        if len(table):
            words = np.frombuffer(b"".join([key or _NO_KEY for key in keys]), _WORD).reshape(-1, 2)
            nearest = table[first_words.searchsorted(words[:, 0], "right") - 1]
            np.copyto(found, nearest[:, 2:], where=(nearest[:, :2] == words).all(axis=1, keepdims=True))
        for row, key in enumerate(keys) if recent else ():
            if key in recent:
                found[row] = recent[key]
        return found

    def each(self, keys: Sequence[bytes | None]) -> list[Record | None]:
        return [Record._make(row) if row[LENGTH] else None for row in self.find(keys).tolist()]

    def count_entries(self) -> int:
        """Several keys may lead to one."""
        return len(np.unique(np.concatenate([table[:, 2] for table in (self._known[1], *self._unsorted)])))

    def refresh(self) -> None:
        """Takes in what any process has added."""
        while True:
            seen = self._bytes_read, self._last
            data, is_new = watched(self.path, _read_after, self.path, *seen)  # with no lock, which a stall would keep
            with _updating:
                if seen != (self._bytes_read, self._last):
                    continue
                if is_new:
                    self._start_over()
                if added := data[: len(data) - len(data) % RECORD_BYTES]:
                    self._take_in(np.frombuffer(added, _WORD).reshape(-1, 8))
                    self._bytes_read, self._last = self._bytes_read + len(added), added[-RECORD_BYTES:]
                return

    def append(self, records: Sequence[tuple[bytes, Record]]) -> None:
        """The caller holds the folder's lock, and has refreshed since taking it."""
        table = np.empty((len(records), 8), _WORD)
        table[:, :2] = np.frombuffer(b"".join(key for key, _ in records), _WORD).reshape(-1, 2)
        numbers = np.array([record for _, record in records], _WORD)
        offsets, lengths, checksums, heights, widths, salts = numbers.T
        table[:, 2:7] = np.column_stack((offsets, lengths, checksums, heights | widths << 32, salts))
        migrate.downgrade_cache_records(table, self._version)
        table[:, 7] = _seals(table)
        with open_for_writing(self.path) as descriptor:
            write_at(descriptor, memoryview(table.tobytes()), self._bytes_read)  # over any torn record
        self.refresh()

    def _start_over(self) -> None:
        self.end = 0  # of the last entry in the data file
        self._bytes_read, self._last = 0, b""
        empty = np.empty((0, 8), _WORD)
        self._unsorted = [empty]
        self._known: tuple[np.ndarray, np.ndarray, dict[bytes, Record]] = empty[:, 0], empty, {}

    def _take_in(self, added: np.ndarray) -> None:
        """In memory, a row is a key and a `Record`."""
        added = added[added[:, 7] == _seals(added)]
        migrate.upgrade_cache_records(added, self._version)
        added[:, 5:] = np.column_stack((added[:, 5] & 0xFFFFFFFF, added[:, 5] >> 32 & 0xFFFFFFFF, added[:, 6]))
        self.end = int((added[:, 2] + added[:, 3]).max(initial=self.end))
        self._unsorted.append(added)
        _, table, recent = self._known
        if len(table) and len(recent) + len(added) < max(_FEWEST_TO_SORT, len(table) // 32):
            recent.update((row[:2].tobytes(), Record._make(row[2:].tolist())) for row in added)
            return
        table = np.concatenate((table, *self._unsorted))
        table = table[np.argsort(table[:, 0], kind="stable")]
        self._unsorted, self._known = [], (np.ascontiguousarray(table[:, 0]), table, {})


def _read_after(path: str, position: int, last: bytes) -> tuple[bytes, bool]:
    """What follows the `last` record. If that has gone, the file was replaced or cut: then all of it, and True."""
    try:
        descriptor = os.open(path, os.O_RDONLY | system.BINARY)
    except OSError:
        return b"", True
    with open(descriptor, "rb", buffering=0) as file:
        file.seek(position - len(last))
        data = file.readall()
        if data.startswith(last):
            return data[len(last) :], False
        file.seek(0)
        return file.readall(), True


def _seals(table: np.ndarray) -> np.ndarray:
    """The factors are odd, so a change to any one word changes the seal. Zeros have none."""
    seals: np.ndarray = table[:, :7] @ _SEAL_FACTORS + 1
    return seals
