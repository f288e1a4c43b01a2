"""Reads many files' headers in parallel, and remembers them until a file changes."""

from __future__ import annotations

import hashlib
import json
import logging
import os
from pathlib import Path
from typing import Any, Callable, List, Sequence, Union

from loaders.errors import DamagedContent
from loaders.parallel.spread import with_progress_bar
from loaders.parallel.threads import watched
from loaders.storage.files import status
from loaders.storage.paths import real_path
from loaders.storage.user_cache import cache_folder
from loaders.storage.writing import write_whole

log = logging.getLogger("loaders")

HEADERS_VERSION = 1
_FEWEST_THREADS = 8  # they mostly wait for storage

Header = Union[List[int], DamagedContent]


def read_headers(
    root: str, paths: Sequence[str], kind: str, read: Callable[[str], Sequence[int]], workers: int
) -> list[Header]:
    """`read` of each path under `root`. Damage is not remembered, since a new decoder may cure it."""
    name = hashlib.sha256(os.fsencode(f"{kind}\0{real_path(root)}")).hexdigest()[:32]
    store = cache_folder() / "headers" / f"{name}.json"
    known = watched(str(store), load_headers, store)
    fresh: dict[str, Any] = {}

    def header(path: str) -> Header:
        full_path = os.path.join(root, path)
        found = status(full_path)
        stamp = [found.st_size, found.st_mtime_ns, found.st_ctime_ns]  # copying tools preserve the first two
        if path in known and known[path][0] == stamp:
            return list(known[path][1])
        try:
            fresh[path] = stamp, list(read(full_path))
        except DamagedContent as damage:
            return damage
        return list(fresh[path][1])

    try:
        return list(with_progress_bar(header, paths, workers and max(workers, _FEWEST_THREADS), "reading headers"))
    finally:
        if fresh:
            watched(str(store), _save, store, {**known, **fresh})


def load_headers(store: Path) -> dict[str, Any]:
    """Path -> (stamp, header). A store that is missing, damaged or from a later release counts as empty."""
    try:
        content = json.loads(store.read_bytes())
        if content["version"] == HEADERS_VERSION and content["check"] == _check(content["files"]):
            return dict(content["files"])
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return {}


def _save(store: Path, files: dict[str, Any]) -> None:
    try:
        store.parent.mkdir(parents=True, exist_ok=True)
        write_whole(store, json.dumps({"version": HEADERS_VERSION, "check": _check(files), "files": files}).encode())
    except OSError as error:
        log.warning(
            "cannot remember file headers in %s (%s), so every start reads them again; "
            "set XDG_CACHE_HOME to a writable folder",
            store.parent,
            error.strerror,
        )


def _check(files: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(files).encode()).hexdigest()[:16]
