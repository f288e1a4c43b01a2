"""Reads many files' headers in parallel, and remembers them until a file changes."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import logging
import os
from pathlib import Path
from typing import Any, Callable, Dict, Sequence, Tuple

from loaders.errors import DamagedContent
from loaders.parallel.spread import on_threads, with_progress_bar
from loaders.parallel.threads import watched
from loaders.storage.files import status, statuses
from loaders.storage.paths import real_path
from loaders.storage.user_cache import cache_folder
from loaders.storage.writing import write_whole

log = logging.getLogger("loaders")

HEADERS_VERSION = 2
_BLOCK_FILES = 256
_FEWEST_THREADS = 8  # They mostly wait for storage.

Known = Dict[str, Tuple[int, ...]]  # a file's stamp -> its header


def read_headers(
    root: str, paths: Sequence[str], kind: str, read: Callable[[str], Sequence[int]], workers: int
) -> list[Any]:
    """For each path under `root`, `read` of it as a tuple, or the DamagedContent that this raised.

    Damage is not remembered, since a new decoder may cure it.
    """
    name = hashlib.sha256(os.fsencode(f"{kind}\0{real_path(root)}")).hexdigest()[:32]
    store = cache_folder() / "headers" / f"{name}.json"
    known = watched(str(store), load_headers, store)
    distinct, threads = list(dict.fromkeys(paths)), workers and max(workers, _FEWEST_THREADS)
    full_paths = [path if path.startswith("/") else f"{root}/{path}" for path in distinct]
    blocks = (full_paths[start : start + _BLOCK_FILES] for start in range(0, len(distinct), _BLOCK_FILES))
    found = itertools.chain.from_iterable(on_threads(statuses, blocks, threads))
    headers: list[Any] = [now and known.get(_stamp(now[2], now[1], now[0], path)) for path, now in zip(distinct, found)]
    unknown, fresh = [place for place, header in enumerate(headers) if header is None], {}

    def read_one(place: int) -> None:
        now = status(full_paths[place])
        try:
            headers[place] = tuple(read(full_paths[place]))
            fresh[_stamp(now.st_size, now.st_mtime_ns, now.st_ctime_ns, distinct[place])] = headers[place]
        except DamagedContent as damage:
            headers[place] = damage

    try:
        list(with_progress_bar(read_one, unknown, threads, "reading headers"))
    finally:
        if fresh:
            changed = {distinct[place] for place in unknown}
            kept = {stamp: header for stamp, header in known.items() if stamp.split(" ", 3)[3] not in changed}
            watched(str(store), _save, store, {**kept, **fresh})
    return headers if len(distinct) == len(paths) else list(map(dict(zip(distinct, headers)).get, paths))


def _stamp(size: int, modified: int, changed: int, path: str) -> str:
    """Copying tools preserve the first two."""
    return f"{size} {modified} {changed} {path}"


def load_headers(store: Path) -> Known:
    """A store that is missing, damaged or from a later release counts as empty."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        data = store.read_bytes()
        content = json.loads(data)
        if content["check"] == _check(data.partition(b'"files": ')[2].rstrip()[:-1]):
            if content["version"] == 1:
                files = content["files"].items()
                return {_stamp(now[0], now[1], now[2], path): tuple(header) for path, (now, header) in files}
            if content["version"] == HEADERS_VERSION:
                groups = ((tuple(header), stamps) for header, stamps in content["files"])
                return {stamp: header for header, stamps in groups for stamp in stamps}
    return {}


def _save(store: Path, known: Known) -> None:
    """Files are listed by their header, since few differ, and a list for each would be slow to load."""
    groups: dict[tuple[int, ...], list[str]] = {}
    for stamp, header in known.items():
        groups.setdefault(header, []).append(stamp)
    files = json.dumps(list(groups.items())).encode()
    try:
        store.parent.mkdir(parents=True, exist_ok=True)
        write_whole(
            store, b'{"version": %d, "check": "%s", "files": %s}' % (HEADERS_VERSION, _check(files).encode(), files)
        )
    except OSError as error:
        log.warning(
            "cannot remember file headers in %s (%s), so every start reads them again; "
            "set XDG_CACHE_HOME to a writable folder",
            store.parent,
            error.strerror,
        )


def _check(files: bytes) -> str:
    return hashlib.sha256(files).hexdigest()[:16]
