"""The file that remembers the headers under one folder: lines of JSON, each with a check of its own.

The sources of a mix may share it. So a process parses each line once, and new headers are appended; the file is
written anew, without what is out of date, only when it has grown by half.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
from pathlib import Path
from typing import Any, Dict, Iterable, NamedTuple, Tuple

import numpy as np

from loaders import migrate
from loaders.parallel.threads import watched
from loaders.storage.last_use import mark_used
from loaders.storage.writing import write_whole

log = logging.getLogger("loaders")

HEADERS_VERSION = 3

Header = Tuple[int, ...]
Known = Dict[str, Header]  # by the file's stamp


def stamp(size: int, modified: int, changed: int, path: str) -> str:
    """Copying tools preserve the first two."""
    return f"{size} {modified} {changed} {path}"


class _Table(NamedTuple):
    """It stays in memory, so it holds the stamps' hashes, in order, and not the stamps."""

    hashes: np.ndarray
    headers: np.ndarray  # of objects


class HeaderStore(NamedTuple):
    """What the file held when it was last looked at."""

    path: Path
    status: tuple[int, int, int] = (0, 0, 0)  # inode, size and modification time
    first_line: int = 0  # its length, or 0 if the file should be written anew
    tables: tuple[_Table, ...] = ()  # Each is less than half as long as the one before.

    def find(self, stamps: Iterable[str | None]) -> list[Any]:
        """Each one's header, or None."""
        wanted = np.fromiter(map(hash, stamps), np.int64)
        found, order = np.full(len(wanted), None, object), np.argsort(wanted)
        wanted = wanted[order]  # Searching in order is several times as fast.
        for hashes, headers in self.tables:
            nearest = hashes.searchsorted(wanted, "right") - 1
            is_there = hashes[nearest] == wanted
            found[order[is_there]] = headers[nearest[is_there]]
        return list(found)

    def add(self, fresh: Known) -> None:
        try:
            watched(str(self.path), self._add, fresh)
        except OSError as error:
            log.warning(
                "cannot remember file headers in %s (%s), so every start reads them again; "
                "set XDG_CACHE_HOME to a writable folder",
                self.path.parent,
                error.strerror or error,
            )

    def _add(self, fresh: Known) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        line = _line(fresh)
        if self.status[1] + len(line) < 1.5 * self.first_line:
            with self.path.open("ab") as file:
                file.write(b"\n" + line)
            return
        if earlier := load_headers(self.path):
            latest = {each.split(" ", 3)[3]: (each, known[each]) for known in (earlier, fresh) for each in known}
            line = _line(dict(latest.values()))
        write_whole(self.path, line)


_stores: dict[Path, HeaderStore] = {}


def open_store(path: Path) -> HeaderStore:
    store = _stores[path] = watched(str(path), _caught_up, _stores.get(path, HeaderStore(path)))
    return store


def _caught_up(store: HeaderStore) -> HeaderStore:
    with contextlib.suppress(OSError), store.path.open("rb") as file:
        mark_used([str(store.path)])
        now = os.fstat(file.fileno())
        status, (inode, size, _) = (now.st_ino, now.st_size, now.st_mtime_ns), store.status
        if status == store.status:
            return store
        if now.st_ino == inode and now.st_size > size:
            file.seek(size)
            added = file.read(now.st_size - size)
            known, is_whole = _parse(added[1:])
            if is_whole:
                return store._replace(status=status, tables=_with(store.tables, known))
            file.seek(0)
        data = file.read(now.st_size)
        known, is_whole = _parse(data)
        return HeaderStore(store.path, status, is_whole * (data.find(b"\n") + 1 or len(data)), _with((), known))
    return HeaderStore(store.path)


def _with(tables: tuple[_Table, ...], known: Known) -> tuple[_Table, ...]:
    if not known:
        return tables
    hashes, headers = np.fromiter(map(hash, known), np.int64), np.empty(len(known) + 1, object)
    headers[:] = [None, *known.values()]  # With one item that is no tuple, NumPy does not take them for rows.
    headers = headers[1:]
    while tables and len(tables[-1].hashes) <= 2 * len(hashes):
        hashes, headers = (np.concatenate(pair) for pair in zip(tables[-1], (hashes, headers)))
        tables = tables[:-1]
    order = np.argsort(hashes)
    return (*tables, _Table(hashes[order], headers[order]))


def load_headers(path: Path) -> Known:
    try:
        return parse_headers(path.read_bytes())
    except OSError:
        return {}


def parse_headers(data: bytes) -> Known:
    return _parse(data)[0]


def _parse(data: bytes) -> tuple[Known, bool]:
    """Passes over lines that are damaged or from a later release, and says whether there was none."""
    known: Known = {}
    lines, good = data.splitlines(), 0
    for line in lines:
        with contextlib.suppress(ValueError, LookupError, TypeError):
            content = json.loads(line)
            version, files = content["version"], content["files"]
            if version > HEADERS_VERSION or content["check"] != _check(line.partition(b'"files": ')[2].rstrip()[:-1]):
                continue
            shared: dict[Header, Header] = {}
            for header, stamps in migrate.header_groups(version, files):
                known.update(dict.fromkeys(stamps, shared.setdefault(tuple(header), tuple(header))))
            good += 1
    return known, good == len(lines)


def _line(known: Known) -> bytes:
    """Files are listed by their header, since few differ, and a list for each would be slow to load."""
    groups: dict[Header, list[str]] = {}
    for each, header in known.items():
        groups.setdefault(header, []).append(each)
    files = json.dumps(list(groups.items())).encode()
    return b'{"version": %d, "check": "%s", "files": %s}' % (HEADERS_VERSION, _check(files).encode(), files)


def _check(files: bytes) -> str:
    return hashlib.sha256(files).hexdigest()[:16]
