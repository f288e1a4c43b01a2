"""The file that remembers the headers under one folder: lines of JSON, each with a checksum of its own.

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
from typing import Dict, Iterable, NamedTuple, Tuple

import numpy as np

from loaders import migrate
from loaders.parallel.threads import watched
from loaders.storage.files import Status
from loaders.storage.last_use import mark_used
from loaders.storage.writing import write_whole

log = logging.getLogger("loaders")

HEADERS_VERSION = 3
_MOST_GROWTH = 1.5

Header = Tuple[int, ...]
Headers = Dict[str, Header]  # by the file's stamp


def stamp(path: str, status: Status) -> str:
    """Returns the key of a file's header. It holds the change time, since copying tools preserve the rest."""
    changed, modified, size, _ = status
    return f"{size} {modified} {changed} {path}"


class _SortedHeaders(NamedTuple):
    """Headers, sorted by the hashes of their stamps. They stay in memory, where the stamps would take too much."""

    hashes: np.ndarray
    headers: np.ndarray  # of objects


class HeaderStore(NamedTuple):
    """What the file at `path` held when it was last looked at."""

    path: Path
    inode: int = 0
    size: int = 0
    modified: int = 0
    rewritten_size: int = 0  # the length of its first line, or 0 if it is damaged and should be written anew
    tables: tuple[_SortedHeaders, ...] = ()  # Each is less than half as long as the one before.

    def find(self, stamps: Iterable[str | None]) -> list[Header | None]:
        """Returns each stamp's header, or None."""
        hashes = np.fromiter(map(hash, stamps), np.int64)
        order = np.argsort(hashes)  # Searching in order is several times as fast.
        hashes = hashes[order]
        headers = np.full(len(hashes), None, object)
        for table in self.tables:
            nearest = table.hashes.searchsorted(hashes, "right") - 1
            is_there = table.hashes[nearest] == hashes
            headers[order[is_there]] = table.headers[nearest[is_there]]
        return list(headers)

    def add(self, headers: Headers) -> None:
        """Writes headers to the file, or warns if it cannot."""
        try:
            watched(str(self.path), self._write, headers)
        except OSError as error:
            log.warning(
                "cannot remember file headers in %s (%s), so every start reads them again; "
                "set XDG_CACHE_HOME to a writable folder",
                self.path.parent,
                error.strerror or error,
            )

    def _write(self, headers: Headers) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        line = _line(headers)
        if self.size + len(line) < _MOST_GROWTH * self.rewritten_size:
            with self.path.open("ab") as file:
                file.write(b"\n" + line)
            return
        if earlier := load_headers(self.path):
            line = _line(_latest_of_each_file(earlier, headers))
        write_whole(self.path, line)


def _latest_of_each_file(earlier: Headers, later: Headers) -> Headers:
    by_path = {}
    for stamp, header in [*earlier.items(), *later.items()]:
        path = stamp.split(" ", 3)[3]
        by_path[path] = stamp, header
    return dict(by_path.values())


_stores: dict[Path, HeaderStore] = {}


def open_store(path: Path) -> HeaderStore:
    """Returns what a file holds. Of one that this process has opened before, only the new lines are parsed."""
    earlier = _stores.get(path, HeaderStore(path))
    _stores[path] = watched(str(path), _refreshed, earlier)
    return _stores[path]


def _refreshed(store: HeaderStore) -> HeaderStore:
    """Returns what the store's file holds by now, which is nothing if it cannot be read."""
    with contextlib.suppress(OSError), store.path.open("rb") as file:
        mark_used([str(store.path)])
        status = os.fstat(file.fileno())
        current = store._replace(inode=status.st_ino, size=status.st_size, modified=status.st_mtime_ns)
        if current.inode == store.inode:
            if current.size == store.size and current.modified == store.modified:
                return store
            if current.size > store.size:
                file.seek(store.size)
                appended = file.read(current.size - store.size)
                headers, is_valid = _parse(appended[1:])  # It starts with a line break.
                if is_valid:
                    return current._replace(tables=_merged(store.tables, headers))
                file.seek(0)
        data = file.read(current.size)
        headers, is_valid = _parse(data)
        first_line_length = data.find(b"\n") + 1 or len(data)
        return current._replace(rewritten_size=first_line_length if is_valid else 0, tables=_merged((), headers))
    return HeaderStore(store.path)


def _merged(tables: tuple[_SortedHeaders, ...], new: Headers) -> tuple[_SortedHeaders, ...]:
    """Returns the tables with one for the new headers, which absorbs those that are at most twice its length."""
    if not new:
        return tables
    hashes = np.fromiter(map(hash, new), np.int64)
    headers = np.empty(len(new) + 1, object)
    headers[:] = [None, *new.values()]  # With one item that is no tuple, NumPy does not take them for rows.
    headers = headers[1:]
    while tables and len(tables[-1].hashes) <= 2 * len(hashes):
        hashes = np.concatenate((tables[-1].hashes, hashes))
        headers = np.concatenate((tables[-1].headers, headers))
        tables = tables[:-1]
    order = np.argsort(hashes)
    return (*tables, _SortedHeaders(hashes[order], headers[order]))


def load_headers(path: Path) -> Headers:
    """Returns all headers in a file, or none if it cannot be read."""
    try:
        return parse_headers(path.read_bytes())
    except OSError:
        return {}


def parse_headers(data: bytes) -> Headers:
    """Returns all headers in a file's content."""
    return _parse(data)[0]


def _parse(data: bytes) -> tuple[Headers, bool]:
    """Returns the headers in some lines, and whether all lines are valid.

    It passes over lines that are damaged or from a later release.
    """
    headers: Headers = {}
    is_valid = True
    for line in data.splitlines():
        try:
            _add_line(headers, line)
        except (ValueError, LookupError, TypeError):
            is_valid = False
    return headers, is_valid


def _add_line(headers: Headers, line: bytes) -> None:
    content = json.loads(line)
    files_json = line.partition(b'"files": ')[2].rstrip()[:-1]  # up to the closing brace
    if content["version"] > HEADERS_VERSION or content["check"] != _checksum(files_json):
        raise ValueError("the line is damaged, or from a later release")
    distinct: dict[Header, Header] = {}  # Equal headers share one tuple.
    for numbers, stamps in migrate.header_groups(content["version"], content["files"]):
        header = tuple(numbers)
        headers.update(dict.fromkeys(stamps, distinct.setdefault(header, header)))


def _line(headers: Headers) -> bytes:
    """Returns a line of the file. Stamps are grouped by header, since few differ and a list for each loads slowly."""
    groups: dict[Header, list[str]] = {}
    for stamp, header in headers.items():
        groups.setdefault(header, []).append(stamp)
    files_json = json.dumps(list(groups.items())).encode()
    return b'{"version": %d, "check": "%s", "files": %s}' % (
        HEADERS_VERSION,
        _checksum(files_json).encode(),
        files_json,
    )


def _checksum(files_json: bytes) -> str:
    return hashlib.sha256(files_json).hexdigest()[:16]
