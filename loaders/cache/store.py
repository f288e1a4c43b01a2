"""The entries that were made under one set of settings: a data file and its index."""

from __future__ import annotations

import contextlib
import itertools
import json
import logging
import os
import time
from pathlib import Path
from typing import Any, Iterable, Mapping, NamedTuple, Sequence

import numpy as np

from loaders.cache.checksum import checksum, salt_of
from loaders.cache.data_file import DataFile, joined
from loaders.cache.folder import Folder, format_bytes, write_at
from loaders.cache.keys import text_key
from loaders.cache.records import LENGTH, RECORD_BYTES, SALT, Record, RecordFile, Records
from loaders.parallel.threads import watched
from loaders.storage.last_use import keep_in_use
from loaders.storage.locks import open_for_writing
from loaders.storage.paths import exists
from loaders.storage.privacy import EVERYONE, OWNER, Readers, readers_of

log = logging.getLogger("loaders")

CACHE_VERSION = 2
_PAGE = 4096  # Two writes share no page, so hosts on one network file system do not overwrite each other's.
_CACHE_LINE = 64
_RETRY_SECONDS = 5.0


class Item(NamedTuple):
    """An entry to keep. Its first key is the one that identifies it."""

    keys: Sequence[bytes | None]
    parts: Sequence[np.ndarray]  # contiguous
    size: Sequence[int] = (0, 0)
    shares_page: bool = False  # It may begin in the last page of an entry that is written together with it.


class _Files:
    """A store's files in one version of the format."""

    def __init__(self, folder: Folder, version: int, kind: str, settings: Mapping[str, Any]) -> None:
        self.description = json.dumps({"version": version, "kind": kind, **settings}, indent=1, sort_keys=True)
        self.stem = os.path.join(folder.path, f"{kind}-v{version}-{text_key(self.description).hex()[:16]}")
        self.data = DataFile(f"{self.stem}.data")
        self.records = RecordFile(f"{self.stem}.index", version)
        self.paths = self.data.path, self.records.path


class Store:
    """Safe on many threads, processes and hosts. An entry's checksum is tested every time that it is read.

    What version 1 stored under the same settings is served from where it lies. New entries are all of version 2.
    """

    def __init__(self, folder: Folder, kind: str, settings: Mapping[str, Any]) -> None:
        self.folder = folder
        self._new, old = (_Files(folder, version, kind, settings) for version in (CACHE_VERSION, 1))
        self._old = old if exists(old.records.path) else None
        self._all = list(filter(None, (self._new, self._old)))
        self.records = Records([files.records for files in self._all])
        self._room = (0.0, 0)  # until this time, nothing larger than this is tried
        self._warned: set[str] = set()
        self._readers = EVERYONE
        self._folders: dict[str, Readers] = {}
        keep_in_use(self, [files.data.path for files in self._all])

    def restrict(self, readers: Readers) -> None:
        """Keeps its files from anyone but these readers. If they are another user's, nothing more is put in them."""
        narrower = self._readers.shared_with(readers)
        if narrower != self._readers:
            self._readers = narrower
            for path in (path for files in self._all for path in files.paths):
                with contextlib.suppress(OSError):
                    watched(path, narrower.restrict, path)

    def restrict_to_readers_of(self, paths: Iterable[str]) -> None:
        """Does the same for these files, which entries are about to be made from. Empty paths are passed over."""
        if self._readers != OWNER:
            self.restrict(readers_of(filter(None, paths), self._folders))

    def refresh(self) -> None:
        """Takes in what any process has added, and lets go of a file that has been deleted."""
        self.records.refresh()
        for files in self._all:
            files.data.refresh()

    def gather(self, records: np.ndarray, targets: Sequence[np.ndarray]) -> list[int]:
        """Copies each entry's parts into its row of the contiguous targets. Returns the rows that were whole."""
        if self._old is None:
            return self._gather(self._new.data, records, targets)
        is_new = records[:, SALT, None] != 0
        shares = (self._new.data, records * is_new), (self._old.data, records * ~is_new)
        return sorted(row for data, own in shares if own.any() for row in self._gather(data, own, targets))

    def read(self, records: np.ndarray) -> dict[int, np.ndarray]:
        """Returns the bytes of each row's entry, for the rows that have a whole one."""
        lengths = records[:, LENGTH].tolist()
        entries = {row: np.empty(length, np.uint8) for row, length in enumerate(lengths) if length}
        return {row: entry for row, entry in entries.items() if self.gather(records[row : row + 1], [entry])}

    def _gather(self, data: DataFile, records: np.ndarray, targets: Sequence[np.ndarray]) -> list[int]:
        rows = list(itertools.compress(range(len(records)), data.gather(records, targets)))
        if len(rows) < np.count_nonzero(records[:, LENGTH]) and "damage" not in self._warned:
            self._warned.add("damage")
            log.warning("%s has damaged entries; each is made again when it is needed", data.path)
        return rows

    def put(self, items: Sequence[Item], links: Sequence[tuple[bytes, Record]] = ()) -> int:
        """Returns how many items were kept. `links` gives existing entries another key."""
        until, room = self._room
        if time.monotonic() < until:
            known = self._new.records.each([item.keys[0] for item in items])
            items = [item for item, record in zip(items, known) if record or _cost(item) <= room]
            links = links if room >= RECORD_BYTES else ()
        if not items and not links:
            return 0
        return watched(self._new.data.path, self._put, items, links)

    def _put(self, items: Sequence[Item], links: Sequence[tuple[bytes, Record]]) -> int:
        entries = [joined(item.parts) for item in items]
        unplaced = list(map(_unplaced_record, items, entries))
        try:
            with self.folder.locked() as held:
                if not held:
                    return 0
                self.records.refresh()
                kept, room = 0, self.folder.budget - self.folder.used()
                if items:
                    kept, room = self._write(items, entries, unplaced, room)
                self._link(links, room)
                return kept
        except OSError as error:
            self._room = time.monotonic() + _RETRY_SECONDS, -1
            self._warn("write", f"cannot write to the cache in {self.folder.path}: {error.strerror or error}")
            return 0

    def _write(
        self, items: Sequence[Item], entries: Sequence[np.ndarray], unplaced: Sequence[Record], room: int
    ) -> tuple[int, int]:
        """Data goes before its record, and new data after the last recorded entry: over what a killed writer left.

        Returns how many items were kept, and the room that is left.
        """
        files = self._new
        end = old_end = files.records.end
        kept = 0
        for path in () if self._readers.everyone else files.paths:
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, self._readers.file_mode))
            self._readers.restrict(path)
        if not end:
            Path(f"{files.stem}.json").write_bytes(f"{files.description}\n".encode())
        added: list[tuple[bytes, Record]] = []
        with open_for_writing(files.data.path) as descriptor:
            file_end = os.fstat(descriptor).st_size
            earlier = files.records.each([item.keys[0] for item in items])
            for item, entry, record, old in zip(items, entries, unplaced, earlier):
                alignment = _CACHE_LINE if item.shares_page and end > old_end else _PAGE
                # An entry that is made again was damaged, so it takes its old place.
                offset = old.offset if old and old.length == len(entry) else end + -end % alignment
                record = record._replace(offset=offset)
                keys = [key for key in item.keys if key]
                if old == record:  # Its first key leads there already.
                    keys = keys[1:]
                cost = max(0, offset + len(entry) - file_end) + RECORD_BYTES * len(keys)
                if cost > max(0, room):
                    self._room = time.monotonic() + _RETRY_SECONDS, room
                    self._warn("full", f"the cache has reached its budget of {format_bytes(self.folder.budget)}")
                    continue
                write_at(descriptor, entry.data, offset)
                added += [(key, record) for key in keys]
                room, kept = room - cost, kept + 1
                end, file_end = max(end, offset + len(entry)), max(file_end, offset + len(entry))
        if added:
            files.records.append(added)
        return kept, room

    def _link(self, links: Sequence[tuple[bytes, Record]], room: int) -> None:
        """A link goes into the index of its entry's own version."""
        if links and room < RECORD_BYTES:
            self._room = time.monotonic() + _RETRY_SECONDS, room
        fitting = links[: max(0, room) // RECORD_BYTES]
        for files in self._all:
            if own := [(key, record) for key, record in fitting if bool(record.salt) == (files is self._new)]:
                files.records.append(own)

    def _warn(self, topic: str, problem: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s; what it lacks is prepared each time, as without a cache", problem)


def disk_bytes(part_bytes: Sequence[int]) -> int:
    """What an entry with such parts takes, with its two records."""
    length = sum(map(_in_words, part_bytes))
    return length + -length % _PAGE + 2 * RECORD_BYTES


def _unplaced_record(item: Item, entry: np.ndarray) -> Record:
    salt = salt_of(item.keys[0] or b"")
    height, width = item.size
    return Record(0, len(entry), checksum(entry, salt), height, width, salt)


def _cost(item: Item) -> int:
    return sum(part.nbytes for part in item.parts)


def _in_words(length: int) -> int:
    return length + -length % 8
