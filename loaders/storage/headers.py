"""Reads many files' headers in parallel, and remembers them until a file changes."""

from __future__ import annotations

import functools
import hashlib
import itertools
import os
from typing import Any, Callable, Sequence

from loaders import system
from loaders.errors import DamagedContent
from loaders.parallel.spread import on_threads, with_progress_bar
from loaders.parallel.threads import on_watched_thread
from loaders.storage.files import full_status, statuses
from loaders.storage.header_store import Headers, HeaderStore, open_store, stamp
from loaders.storage.paths import real_path
from loaders.storage.user_cache import cache_folder

_FILES_IN_A_TASK = 256
_FEWEST_THREADS = 8  # They mostly wait for storage.


def read_headers(
    root: str, paths: Sequence[str], kind: str, read: Callable[[str], Sequence[int]], workers: int
) -> list[Any]:
    """Returns, for each path under `root`, `read` of it as a tuple, or the DamagedContent that this raised.

    `kind` keeps apart what different `read` functions give. Damage is not remembered, since a new decoder may cure it.
    """
    distinct = list(dict.fromkeys(paths))
    full_paths = [path if path.startswith(system.ROOTS) else f"{root}/{path}" for path in distinct]
    threads = max(workers, _FEWEST_THREADS) if workers else 0
    look_up = functools.partial(_look_up, root, kind, distinct, full_paths, threads)
    if len(distinct) <= _FILES_IN_A_TASK:  # A mix may have thousands of such sources, so each gets one hand-over.
        store, headers = on_watched_thread(look_up)
    else:
        store, headers = look_up()
    new_headers: Headers = {}

    def read_one(index: int) -> None:
        status = full_status(full_paths[index])
        try:
            headers[index] = tuple(read(full_paths[index]))
            new_headers[stamp(distinct[index], status)] = headers[index]
        except DamagedContent as damage:
            headers[index] = damage

    try:
        if unknown := [index for index, header in enumerate(headers) if header is None]:
            list(with_progress_bar(read_one, unknown, threads, "reading headers"))
    finally:
        if new_headers:
            store.add(dict(new_headers))  # After an error, a thread may still be adding to them.
    if len(distinct) == len(paths):
        return headers
    by_path = dict(zip(distinct, headers))
    return list(map(by_path.get, paths))


def _look_up(
    root: str, kind: str, paths: list[str], full_paths: list[str], threads: int
) -> tuple[HeaderStore, list[Any]]:
    """Returns the root's store, and each file's header there, or None if it is new or has changed."""
    name = hashlib.sha256(os.fsencode(f"{kind}\0{real_path(root)}")).hexdigest()[:32]
    store = open_store(cache_folder() / "headers" / f"{name}.json")
    tasks = [full_paths[start : start + _FILES_IN_A_TASK] for start in range(0, len(paths), _FILES_IN_A_TASK)]
    statuses_by_task = on_threads(statuses, tasks, threads) if len(tasks) > 1 else map(statuses, tasks)
    files = zip(paths, itertools.chain.from_iterable(statuses_by_task))
    return store, store.find(stamp(path, status) if status else None for path, status in files)
