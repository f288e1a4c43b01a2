"""Reads many files' headers in parallel, and remembers them until a file changes."""

from __future__ import annotations

import hashlib
import itertools
import os
from typing import Any, Callable, Sequence

from loaders import system
from loaders.errors import DamagedContent
from loaders.parallel.spread import on_threads, with_progress_bar
from loaders.parallel.threads import on_watched_thread
from loaders.storage.files import full_status, statuses
from loaders.storage.header_store import HeaderStore, open_store, stamp
from loaders.storage.paths import real_path
from loaders.storage.user_cache import cache_folder

_BLOCK_FILES = 256
_FEWEST_THREADS = 8  # They mostly wait for storage.


def read_headers(
    root: str, paths: Sequence[str], kind: str, read: Callable[[str], Sequence[int]], workers: int
) -> list[Any]:
    """For each path under `root`, `read` of it as a tuple, or the DamagedContent that this raised.

    Damage is not remembered, since a new decoder may cure it.
    """
    distinct, threads = list(dict.fromkeys(paths)), workers and max(workers, _FEWEST_THREADS)
    full_paths = [path if path.startswith(system.ROOTS) else f"{root}/{path}" for path in distinct]
    is_few = len(distinct) <= _BLOCK_FILES  # A mix may have thousands of such sources, so each gets one hand-over.
    arguments = root, kind, distinct, full_paths, threads
    store, headers = on_watched_thread(_recall, *arguments) if is_few else _recall(*arguments)
    unknown, fresh = [place for place, header in enumerate(headers) if header is None], {}

    def read_one(place: int) -> None:
        changed, modified, size, _ = full_status(full_paths[place])
        try:
            headers[place] = tuple(read(full_paths[place]))
            fresh[stamp(size, modified, changed, distinct[place])] = headers[place]
        except DamagedContent as damage:
            headers[place] = damage

    try:
        if unknown:
            list(with_progress_bar(read_one, unknown, threads, "reading headers"))
    finally:
        if fresh:
            store.add(dict(fresh))
    return headers if len(distinct) == len(paths) else list(map(dict(zip(distinct, headers)).get, paths))


def _recall(
    root: str, kind: str, paths: list[str], full_paths: list[str], threads: int
) -> tuple[HeaderStore, list[Any]]:
    """The root's store, and what it knows of each file as that is now."""
    name = hashlib.sha256(os.fsencode(f"{kind}\0{real_path(root)}")).hexdigest()[:32]
    store = open_store(cache_folder() / "headers" / f"{name}.json")
    blocks = [full_paths[start : start + _BLOCK_FILES] for start in range(0, len(paths), _BLOCK_FILES)]
    parts = on_threads(statuses, blocks, threads) if len(blocks) > 1 else map(statuses, blocks)
    found = zip(paths, itertools.chain.from_iterable(parts))
    return store, store.find(now and stamp(now[2], now[1], now[0], path) for path, now in found)
