"""A store's index: a file of fixed-size records that only grows, and its sorted copy in memory.

In the file, a record has eight words: two of its key, the offset, length and checksum, the height and width in one,
the salt, and a seal. In memory it also has eight: the key, and then a `Record`. A key's last record counts.
"""

from __future__ import annotations

import os
import threading
from typing import NamedTuple, Sequence

import numpy as np

from loaders import migrate, system
from loaders.cache.folder import write_at
from loaders.cache.keys import KEY_BYTES, Keys
from loaders.parallel.threads import watched
from loaders.storage.locks import open_for_writing

WORD = np.dtype("<i8")
RECORD_BYTES = 64
_RECORD_WORDS = 8
_LOW_HALF = 0xFFFFFFFF
_SEAL_FACTORS = (np.arange(1, 15, 2, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)).view(np.int64)
_FEWEST_TO_SORT = 1024
_NO_KEY = bytes(KEY_BYTES)

_updating = threading.Lock()
# A forked child gets a new one, since the thread that held it is not copied.
system.after_fork(lambda: globals().update(_updating=threading.Lock()))


class Record(NamedTuple):
    """Where an entry lies in the data file, and how it is checked."""

    offset: int
    length: int
    checksum: int
    height: int  # of the original picture, or 0
    width: int
    salt: int  # of the checksum, from the entry's first key; 0 in version 1


# Columns of an array that has a `Record` in each row.
LENGTH = 1
SIZE_COLUMNS = slice(3, 5)
SALT = 5


class _Lookup(NamedTuple):
    """The records in memory. These are replaced together, so that readers need no lock."""

    table: np.ndarray  # sorted by its keys' first words
    first_words: np.ndarray
    recent: dict[bytes, Record]  # added since the table was sorted


class _Progress(NamedTuple):
    """How far the file has been read."""

    offset: int = 0
    last_record: bytes = b""


class RecordFile:
    """An index in one version of the format. A key's last record counts, and one that fails its seal is passed over."""

    def __init__(self, path: str, version: int) -> None:
        self.path = path
        self._version = version
        self._start_over()

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        return RecordFile, (self.path, self._version)

    def _start_over(self) -> None:
        self.end = 0  # of the last entry in the data file
        self._progress = _Progress()
        empty = np.empty((0, _RECORD_WORDS), WORD)
        self._lookup = _Lookup(empty, empty[:, 0], {})
        self._unsorted: list[np.ndarray] = []

    def find(self, keys: Keys) -> np.ndarray:
        """Returns an array with each key's `Record`, and zeros where there is no entry."""
        table, first_words, recent = self._lookup
        records = np.zeros((len(keys), len(Record._fields)), np.int64)
        if len(table):
            words = _words_of(keys)
            nearest = table[first_words.searchsorted(words[:, 0], "right") - 1]
            is_match = (nearest[:, :2] == words).all(axis=1, keepdims=True)
            np.copyto(records, nearest[:, 2:], where=is_match)
        if recent:
            for row, key in enumerate(keys):
                if key in recent:
                    records[row] = recent[key]
        return records

    def count_entries(self) -> int:
        """Returns the number of entries. Several keys may lead to one."""
        offsets = [table[:, 2] for table in (self._lookup.table, *self._unsorted)]
        return len(np.unique(np.concatenate(offsets)))

    def refresh(self) -> None:
        """Takes in what any process has added."""
        while True:
            progress = self._progress
            # The file is read without the lock, which a stalled read would keep.
            data, is_whole_file = watched(self.path, _read_after, self.path, progress)
            with _updating:
                if progress != self._progress:  # Another thread was quicker.
                    continue
                if is_whole_file:
                    self._start_over()
                torn = len(data) % RECORD_BYTES
                if added := data[: len(data) - torn]:
                    self._add(_unpacked(added, self._version))
                    self._progress = _Progress(self._progress.offset + len(added), added[-RECORD_BYTES:])
                return

    def append(self, records: Sequence[tuple[bytes, Record]]) -> None:
        """Writes keys with their records. The caller holds the folder's lock, and has refreshed since taking it."""
        if not records:
            return
        data = _packed(records, self._version)
        with open_for_writing(self.path) as descriptor:
            write_at(descriptor, memoryview(data), self._progress.offset)  # over any torn record
        self.refresh()

    def _add(self, added: np.ndarray) -> None:
        """Adds records to those in memory. They wait in a dict until there are enough to be worth sorting."""
        entry_ends = added[:, 2] + added[:, 3]
        self.end = int(entry_ends.max(initial=self.end))
        self._unsorted.append(added)
        table, _, recent = self._lookup
        if len(table) and len(recent) + len(added) < max(_FEWEST_TO_SORT, len(table) // 32):
            recent.update((row[:2].tobytes(), Record._make(row[2:].tolist())) for row in added)
            return
        table = np.concatenate((table, *self._unsorted))
        table = table[np.argsort(table[:, 0], kind="stable")]
        self._unsorted = []
        self._lookup = _Lookup(table, np.ascontiguousarray(table[:, 0]), {})


def _words_of(keys: Keys) -> np.ndarray:
    """Returns a row of two words for each key."""
    return np.frombuffer(b"".join([key or _NO_KEY for key in keys]), WORD).reshape(-1, 2)


def _packed(records: Sequence[tuple[bytes, Record]], version: int) -> bytes:
    """Returns records as the file holds them."""
    keys, values = zip(*records)
    offsets, lengths, checksums, heights, widths, salts = np.array(values, WORD).T
    table = np.empty((len(records), _RECORD_WORDS), WORD)
    table[:, :2] = _words_of(keys)
    table[:, 2:7] = np.column_stack((offsets, lengths, checksums, heights | widths << 32, salts))
    migrate.downgrade_cache_records(table, version)
    table[:, 7] = _seals(table)
    return table.tobytes()


def _unpacked(data: bytes, version: int) -> np.ndarray:
    """Returns the file's sealed records as memory holds them."""
    table = np.frombuffer(data, WORD).reshape(-1, _RECORD_WORDS)
    table = table[table[:, 7] == _seals(table)]
    migrate.upgrade_cache_records(table, version)
    sizes, salts = table[:, 5:7].T
    table[:, 5:] = np.column_stack((sizes & _LOW_HALF, sizes >> 32 & _LOW_HALF, salts))
    return table


def _seals(table: np.ndarray) -> np.ndarray:
    """Returns the word that ends each record, and shows that the others are whole.

    The factors are odd, so a change to any one word changes the seal. A record of zeros fails it.
    """
    seals: np.ndarray = table[:, :7] @ _SEAL_FACTORS + 1
    return seals


def _read_after(path: str, progress: _Progress) -> tuple[bytes, bool]:
    """Returns what follows the last record that was read, and False.

    If that record has gone, the file was replaced or cut. It then returns the whole file, and True.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY | system.BINARY)
    except OSError:
        return b"", True
    offset, last_record = progress
    with open(descriptor, "rb", buffering=0) as file:
        file.seek(offset - len(last_record))
        data = file.readall()
        if data.startswith(last_record):
            return data[len(last_record) :], False
        file.seek(0)
        return file.readall(), True
