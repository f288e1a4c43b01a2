"""`Store`: the entries that were made under one set of settings, in a data file with an index."""

from __future__ import annotations

import contextlib
import itertools
import json
import logging
import math
import os
import time
from pathlib import Path
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence, Tuple

import numpy as np

from loaders.cache.checksum import checksum, salt_of
from loaders.cache.data_file import DataFile, joined, padding
from loaders.cache.folder import Folder, write_at
from loaders.cache.keys import Keys, text_key
from loaders.cache.records import LENGTH, RECORD_BYTES, SALT, Record, RecordFile
from loaders.formatting import format_bytes
from loaders.parallel.threads import watched
from loaders.storage.last_use import keep_in_use
from loaders.storage.locks import open_for_writing
from loaders.storage.paths import exists
from loaders.storage.privacy import EVERYONE, OWNER, Readers, readers_of

log = logging.getLogger("loaders")

Link = Tuple[bytes, Record]  # a key, and the record of the entry that it leads to

CACHE_VERSION = 2
_PAGE = 4096  # Two writes share no page, so hosts on one network file system do not overwrite each other's.
_CACHE_LINE = 64
_RETRY_SECONDS = 5.0


class Item(NamedTuple):
    """An entry to store. Its first key is the one that identifies it."""

    keys: Keys
    parts: Sequence[np.ndarray]  # contiguous
    size: Sequence[int] = (0, 0)  # the height and width of the original picture
    shares_page: bool = False  # It may begin in the last page of an entry that is written together with it.


class _Packed(NamedTuple):
    """An item that is ready to be written. Its record lacks only the offset."""

    item: Item
    data: np.ndarray
    record: Record

    @classmethod
    def of(cls, item: Item) -> _Packed:
        data = joined(item.parts)
        salt = salt_of(item.keys[0] or b"")
        height, width = item.size
        return cls(item, data, Record(0, len(data), checksum(data, salt), height, width, salt))


class _Files:
    """A store's files in one version of the format."""

    def __init__(self, folder: Folder, version: int, kind: str, settings: Mapping[str, Any]) -> None:
        self.description = json.dumps({"version": version, "kind": kind, **settings}, indent=1, sort_keys=True)
        self.stem = os.path.join(folder.path, f"{kind}-v{version}-{text_key(self.description).hex()[:16]}")
        self.data = DataFile(f"{self.stem}.data")
        self.index = RecordFile(f"{self.stem}.index", version)
        self.paths = self.data.path, self.index.path


class Store:
    """The entries of one kind and one set of settings. It is safe on many threads, processes and hosts.

    An entry's checksum is tested every time that it is read. What version 1 stored under the same settings is served
    from where it lies, unless an entry of version 2 hides it. New entries are all of version 2.
    """

    def __init__(self, folder: Folder, kind: str, settings: Mapping[str, Any]) -> None:
        self.folder = folder
        self._new = _Files(folder, CACHE_VERSION, kind, settings)
        self._versions = [self._new]
        self._old: _Files | None = None
        old = _Files(folder, 1, kind, settings)
        if exists(old.index.path):
            self._old = old
            self._versions.append(old)
        self._shortage = (0.0, 0)  # until this time, there is taken to be only this much room
        self._warned: set[str] = set()
        self._readers = EVERYONE
        self._readers_of_folders: dict[str, Readers] = {}
        keep_in_use(self, [files.data.path for files in self._versions])

    @property
    def nbytes(self) -> int:
        """How much the entries take."""
        return sum(files.index.end for files in self._versions)

    def restrict(self, readers: Readers) -> None:
        """Keeps its files from anyone but these readers. If they are another user's, nothing more is put in them."""
        narrower = self._readers.shared_with(readers)
        if narrower == self._readers:
            return
        self._readers = narrower
        for files in self._versions:
            for path in files.paths:
                with contextlib.suppress(OSError):
                    watched(path, narrower.restrict, path)

    def restrict_to_readers_of(self, paths: Iterable[str]) -> None:
        """Keeps its files from anyone who cannot read these, which entries are about to be made from.

        Empty paths are passed over.
        """
        if self._readers != OWNER:
            self.restrict(readers_of(filter(None, paths), self._readers_of_folders))

    def refresh(self) -> None:
        """Takes in what any process has added, and lets go of a file that has been deleted."""
        self.refresh_index()
        for files in self._versions:
            files.data.refresh()

    def refresh_index(self) -> None:
        """Takes in what any process has added."""
        for files in self._versions:
            files.index.refresh()

    def find(self, keys: Keys) -> np.ndarray:
        """Returns an array with each key's `Record`, and zeros where there is no entry."""
        records = self._new.index.find(keys)
        if self._old:
            np.copyto(records, self._old.index.find(keys), where=records[:, LENGTH, None] == 0)
        return records

    def gather(self, records: np.ndarray, targets: Sequence[np.ndarray]) -> list[int]:
        """Copies each entry's parts into its row of the contiguous targets. Returns the rows that were valid."""
        if not self._old:
            return self._gather(self._new.data, records, targets)
        is_new = records[:, SALT, None] != 0
        rows = []
        for files, is_in_file in ((self._new, is_new), (self._old, ~is_new)):
            records_in_file = np.where(is_in_file, records, 0)
            if records_in_file.any():
                rows += self._gather(files.data, records_in_file, targets)
        return sorted(rows)

    def _gather(self, data: DataFile, records: np.ndarray, targets: Sequence[np.ndarray]) -> list[int]:
        rows = list(itertools.compress(range(len(records)), data.gather(records, targets)))
        if len(rows) < np.count_nonzero(records[:, LENGTH]) and self._is_first("damage"):
            log.warning("%s has damaged entries; each is made again when it is needed", data.path)
        return rows

    def put(self, items: Sequence[Item]) -> int:
        """Stores the items that fit the budget, and returns how many those were."""
        room = self._last_known_room()
        if room < math.inf:  # An item that replaces a damaged entry needs no room.
            records = self._records_of(items)
            items = [item for item, record in zip(items, records) if record.length or _bytes_in(item) <= room]
        if not items:
            return 0
        return watched(self._new.data.path, self._while_locked, self._write_entries, list(map(_Packed.of, items)))

    def link(self, links: Sequence[Link]) -> None:
        """Gives existing entries further keys, as far as those fit the budget."""
        if links and self._last_known_room() >= RECORD_BYTES:
            watched(self._new.data.path, self._while_locked, self._write_links, links)

    def _while_locked(self, write: Callable[[Any, int], int], additions: Sequence[Any]) -> int:
        """Calls `write` with the additions and the room in the folder. Returns how many were written."""
        try:
            with self.folder.locked() as is_held:
                if not is_held:
                    return 0
                self.refresh_index()
                return write(additions, self.folder.budget - self.folder.used())
        except OSError as error:
            self._note_shortage(-1)
            self._warn("write", f"cannot write to the cache in {self.folder.path}: {error.strerror or error}")
            return 0

    def _write_entries(self, entries: Sequence[_Packed], room: int) -> int:
        """Writes the entries that fit, and then their records. Returns how many it wrote.

        New data goes after the last recorded entry, and so over whatever a killed writer has left.
        """
        self._create_files()
        index = self._new.index
        end = first_end = index.end
        old_records = self._records_of([entry.item for entry in entries])
        links: list[Link] = []
        written = 0
        with open_for_writing(self._new.data.path) as descriptor:
            file_size = os.fstat(descriptor).st_size
            for (item, data, record), old in zip(entries, old_records):
                if old.length and old.length == len(data):  # It was damaged, and is made again where it lay.
                    offset = old.offset
                elif item.shares_page and end > first_end:
                    offset = end + padding(end, _CACHE_LINE)
                else:
                    offset = end + padding(end, _PAGE)
                record = record._replace(offset=offset)
                keys = [key for key in item.keys if key]
                if record == old:  # Its first key leads there already.
                    keys = keys[1:]
                entry_end = offset + len(data)
                cost = max(0, entry_end - file_size) + RECORD_BYTES * len(keys)
                if cost > max(0, room):
                    self._note_shortage(room)
                    self._warn("full", f"the cache has reached its budget of {format_bytes(self.folder.budget)}")
                    continue
                write_at(descriptor, data.data, offset)
                links += [(key, record) for key in keys]
                written += 1
                room -= cost
                end = max(end, entry_end)
                file_size = max(file_size, entry_end)
        index.append(links)
        return written

    def _write_links(self, links: Sequence[Link], room: int) -> int:
        """Writes the links that fit, each into the index of its entry's version. Returns how many it wrote."""
        if room < RECORD_BYTES:
            self._note_shortage(room)
            return 0
        links = links[: room // RECORD_BYTES]
        self._new.index.append([(key, record) for key, record in links if record.salt])
        if self._old:
            self._old.index.append([(key, record) for key, record in links if not record.salt])
        return len(links)

    def _create_files(self) -> None:
        """Makes private files before anything is written to them, and describes a new store for people to read."""
        files = self._new
        if not self._readers.everyone:
            for path in files.paths:
                os.close(os.open(path, os.O_CREAT | os.O_WRONLY, self._readers.file_mode))
                self._readers.restrict(path)
        if not files.index.end:
            Path(f"{files.stem}.json").write_bytes(f"{files.description}\n".encode())

    def _records_of(self, items: Sequence[Item]) -> list[Record]:
        """Returns each item's record of today's version, which is all zeros if it has none."""
        records = self._new.index.find([item.keys[0] for item in items])
        return list(map(Record._make, records.tolist()))

    def _note_shortage(self, room: int) -> None:
        """Sees to it that for a while, nothing larger than this is tried."""
        self._shortage = time.monotonic() + _RETRY_SECONDS, room

    def _last_known_room(self) -> float:
        """Returns the room that a recent shortage left, or infinity if there was none."""
        until, room = self._shortage
        return room if time.monotonic() < until else math.inf

    def _warn(self, topic: str, problem: str) -> None:
        if self._is_first(topic):
            log.warning("%s; what it lacks is prepared each time, as without a cache", problem)

    def _is_first(self, topic: str) -> bool:
        """Whether this is the first warning on a topic."""
        is_first = topic not in self._warned
        self._warned.add(topic)
        return is_first


def disk_bytes(part_bytes: Iterable[int]) -> int:
    """Returns what an entry with parts of these lengths takes, with its two records."""
    length = sum(part + padding(part) for part in part_bytes)
    return length + padding(length, _PAGE) + 2 * RECORD_BYTES


def _bytes_in(item: Item) -> int:
    return sum(part.nbytes for part in item.parts)
