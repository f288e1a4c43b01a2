"""Keeps stored files' access times true, whatever the mount does, so that `loaders cache` knows what is in use."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import time
import weakref
from typing import Iterable, Sequence

from loaders import system
from loaders.parallel.threads import watched, with_progress

IN_USE_SECONDS = 3600  # Whatever a running job depends on has been marked within this time.
_MARK_SECONDS = 600.0


def mark_used(paths: Sequence[str]) -> None:
    """Sets the files' access times to now, and nothing else. Passes over files that are absent or another user's."""
    watched(paths[0], _mark, paths)


def keep_in_use(owner: object, paths: Sequence[str]) -> None:
    """Marks the files now, and again every few minutes for as long as `owner` lives."""
    mark_used(paths)
    _marker.add(owner, paths)


def _mark(paths: Iterable[str]) -> None:
    for path in with_progress(paths):
        with contextlib.suppress(OSError):
            status = os.stat(path)
            if time.time() - status.st_atime >= _MARK_SECONDS / 2:
                os.utime(path, ns=(time.time_ns(), status.st_mtime_ns))


class _Marker:
    """Marks the files of all living owners, on one thread for the whole process.

    A job may leave a loader idle for days, and still need its files.
    """

    def __init__(self) -> None:
        self._paths: weakref.WeakKeyDictionary[object, Sequence[str]] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()
        self._is_running = False

    def add(self, owner: object, paths: Sequence[str]) -> None:
        with self._lock:
            self._paths[owner] = paths
            if not self._is_running:
                threading.Thread(target=self._run, name="marking files in use", daemon=True).start()
                self._is_running = True

    def _run(self) -> None:
        while True:
            threading.Event().wait(_MARK_SECONDS)
            with self._lock:
                paths = list(itertools.chain.from_iterable(self._paths.values()))
                if not paths:
                    self._is_running = False
                    return
            _mark(paths)


def _replace_marker() -> None:
    """Gives a forked child a new marker, since threads are not copied."""
    global _marker
    _marker = _Marker()


_marker = _Marker()
system.after_fork(_replace_marker)
