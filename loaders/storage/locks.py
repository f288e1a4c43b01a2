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
_WRITE_FLAGS = os.O_RDWR | os.O_CREAT | system.BINARY
_SHORTEST_PAUSE = 0.0002
_LONGEST_PAUSE = 0.02
_BEAT_SECONDS = 0.5  # A holder touches its lock this often.
_SILENT_SECONDS = 5.0  # One that has not done so for this long is taken to be paused.
_ABANDONED_SECONDS = 60.0  # A marker file expires after this long.


@contextlib.contextmanager
def locked(path: str, patience: float) -> Iterator[bool]:
    """Holds a lock for brief work, and gives whether it got the lock within `patience` seconds."""
    with open_for_writing(path) as descriptor, contextlib.ExitStack() as releases:
        yield any(_try_locking(path, descriptor, releases) for _ in _polls(patience))


@contextlib.contextmanager
def taking_turns(path: str, wait: bool = True) -> Iterator[bool]:
    """Holds a lock for long work, which it is only wasteful to do twice, and gives whether it got the lock.

    The holder keeps touching the lock, and the others wait for as long as it does: not for one that is paused.
    """
    patience = 0.0
    last_touch = None
    while True:
        with locked(path, patience) as is_held:
            if is_held:
                with _touching(path):
                    yield True
                return
        with open_for_writing(path) as descriptor:  # NFS gives a fresh time only to whoever opens the file.
            touch = os.fstat(descriptor).st_mtime_ns
        if not wait or touch == last_touch:
            yield False
            return
        last_touch = touch
        patience = _SILENT_SECONDS


def _polls(patience: float) -> Iterator[None]:
    """Yields at once, and then after growing pauses until `patience` seconds have passed.

    A blocking lock cannot be given up, and NFS would poll for it only every second or more.
    """
    deadline = time.monotonic() + patience
    for count in with_progress(itertools.count(1), every=1):
        yield
        if time.monotonic() >= deadline:
            return
        time.sleep(min(_LONGEST_PAUSE, _SHORTEST_PAUSE * count))


def _try_locking(path: str, descriptor: int, releases: contextlib.ExitStack) -> bool:
    """Tries once to take a lock, and returns whether it did. `releases` then releases it."""
    try:
        if not system.lock(descriptor):
            return False
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        return _try_creating_marker(f"{path}.held", releases)
    releases.callback(system.unlock, descriptor)
    return True


def _try_creating_marker(marker: str, releases: contextlib.ExitStack) -> bool:
    """Does the same where the file system has no locks, with a file that only one process can create.

    That file outlives a holder that is killed, so it expires.
    """
    try:
        os.close(os.open(marker, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
    except FileExistsError:
        with contextlib.suppress(OSError):
            if time.time() - os.stat(marker).st_mtime > _ABANDONED_SECONDS:
                os.unlink(marker)
        return False
    releases.callback(_try_removing, marker)
    return True


def _try_removing(marker: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(marker)


@contextlib.contextmanager
def _touching(path: str) -> Iterator[None]:
    """Keeps touching a lock and its marker, to show that the holder is at work."""
    done = threading.Event()

    def beat() -> None:
        while not done.wait(_BEAT_SECONDS):
            for file in (path, f"{path}.held"):
                with contextlib.suppress(OSError):
                    os.utime(file)

    threading.Thread(target=beat, name="holding a lock", daemon=True).start()
    try:
        yield
    finally:
        done.set()


@contextlib.contextmanager
def open_for_writing(path: str) -> Iterator[int]:
    """Gives a descriptor to read and write a file. It makes the file and its folder if need be."""
    try:
        descriptor = os.open(path, _WRITE_FLAGS, 0o666)
    except FileNotFoundError:  # Its folder is new, or was deleted while in use.
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = os.open(path, _WRITE_FLAGS, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
