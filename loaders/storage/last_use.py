"""Keeps stored files' access times true, whatever the mount does, so that `loaders cache` knows what is in use."""

from __future__ import annotations

import contextlib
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
    """Changes neither content nor modification time, and passes over files that are absent or another user's."""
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
    """One thread for the whole process, since a job may leave a loader idle for days and still need its files."""

    def __init__(self) -> None:
        self._paths: weakref.WeakKeyDictionary[object, Sequence[str]] = weakref.WeakKeyDictionary()
        self._lock, self._is_running = threading.Lock(), False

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
                paths = [path for each in self._paths.values() for path in each]
                if not paths:
                    self._is_running = False
                    return
            _mark(paths)


_marker = _Marker()
# A forked child gets a new one, since threads are not copied.
system.after_fork(lambda: globals().update(_marker=_Marker()))
