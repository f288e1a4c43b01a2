"""Locks between threads, processes and hosts. No wait for one is endless, or counts as a stalled read."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import threading
import time
from typing import Iterator

from loaders import system
from loaders.parallel.threads import with_progress

_UNSUPPORTED = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL}
_WRITING = os.O_RDWR | os.O_CREAT | system.BINARY
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.02
_BEAT_SECONDS, _SILENT_SECONDS = 0.5, 5.0
_ABANDONED_SECONDS = 60.0


@contextlib.contextmanager
def locked(path: str, patience: float) -> Iterator[bool]:
    """For brief work. Says whether it got the lock within so many seconds."""
    with open_for_writing(path) as descriptor, contextlib.ExitStack() as releases:
        yield any(_take(path, descriptor, releases) for _ in _tries(patience))


@contextlib.contextmanager
def taking_turns(path: str, wait: bool = True) -> Iterator[bool]:
    """For long work, which it is only wasteful to do twice. Says whether it got the lock.

    The holder keeps touching the lock, and the others wait for as long as it does: not for one that is paused.
    """
    sign = None
    while True:
        with locked(path, _SILENT_SECONDS if sign else 0) as held:
            if held:
                with _touching(path):
                    yield True
                return
        with open_for_writing(path) as descriptor:  # NFS gives a fresh time only to whoever opens the file.
            earlier, sign = sign, (os.fstat(descriptor).st_mtime_ns,)
        if not wait or sign == earlier:
            yield False
            return


def _tries(patience: float) -> Iterator[None]:
    """A blocking lock cannot be given up, and NFS would poll for it only every second or more."""
    deadline = time.monotonic() + patience
    for count in with_progress(itertools.count(1), every=1):
        yield
        if time.monotonic() >= deadline:
            return
        time.sleep(min(_LONGEST_PAUSE, _SHORTEST_PAUSE * count))


def _take(path: str, descriptor: int, releases: contextlib.ExitStack) -> bool:
    try:
        if not system.lock(descriptor):
            return False
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        return _take_marker(f"{path}.held", releases)
    releases.callback(system.unlock, descriptor)
    return True


def _take_marker(marker: str, releases: contextlib.ExitStack) -> bool:
    """Without flock, the lock is a file that only one can create. It outlives a killed holder, so it expires."""
    try:
        os.close(os.open(marker, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
    except FileExistsError:
        with contextlib.suppress(OSError):
            if time.time() - os.stat(marker).st_mtime > _ABANDONED_SECONDS:
                os.unlink(marker)
        return False
    releases.callback(_remove, marker)
    return True


def _remove(marker: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(marker)


@contextlib.contextmanager
def _touching(path: str) -> Iterator[None]:
    done = threading.Event()

    def beat() -> None:
        while not done.wait(_BEAT_SECONDS):
            for each in (path, f"{path}.held"):
                with contextlib.suppress(OSError):
                    os.utime(each)

    threading.Thread(target=beat, name="holding a lock", daemon=True).start()
    try:
        yield
    finally:
        done.set()


@contextlib.contextmanager
def open_for_writing(path: str) -> Iterator[int]:
    try:
        descriptor = os.open(path, _WRITING, 0o666)
    except FileNotFoundError:  # its folder is new, or was deleted while in use
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = os.open(path, _WRITING, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
