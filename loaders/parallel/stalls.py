"""Times out reads that never return, as on a dead network mount.

Nothing can interrupt such a read. So every read runs on a thread that says what it is reading, and whoever waits for
that thread raises the error and leaves it behind.
"""

from __future__ import annotations

import math
import os
import threading
from collections import Counter
from concurrent.futures import Future, wait
from typing import Any, Callable, Sequence, TypeVar

from loaders.errors import SettingError, StorageError

T = TypeVar("T")

_VARIABLE = "LOADERS_READ_TIMEOUT"
_DEFAULT_SECONDS = 120.0
_LOOKS = 10  # in one timeout. Looks are counted, not seconds, so a process that was suspended does not time out


class WatchedThread(threading.Thread):
    reading: tuple[str, object] | None = None  # the file, and what tells this read from the next
    is_stalled = False


def read_timeout() -> float:
    text = os.environ.get(_VARIABLE)
    try:
        seconds = float(text or _DEFAULT_SECONDS)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= threading.TIMEOUT_MAX:
        raise SettingError(f"{_VARIABLE} must be a number of seconds above 0, not {text!r}")
    return seconds


def watched(path: str, read: Callable[..., T], *arguments: Any) -> T:
    """`read(*arguments)`, which may block on `path`."""
    thread = threading.current_thread()
    if not isinstance(thread, WatchedThread):
        return on_watched_thread(lambda: watched(path, read, *arguments))
    thread.reading = path, object()
    try:
        return read(*arguments)
    finally:
        thread.reading = None


def note_progress() -> None:
    """Within `watched`: starts the timeout again."""
    thread = threading.current_thread()
    if isinstance(thread, WatchedThread) and thread.reading:
        thread.reading = thread.reading[0], object()


def on_watched_thread(work: Callable[[], T]) -> T:
    """For many reads, this is quicker than the thread that each would start."""
    future: Future[T] = Future()
    thread = WatchedThread(target=settle, args=(future, work), name="loaders-read", daemon=True)
    thread.start()
    return result_of(future, [thread])


def settle(future: Future[T], work: Callable[[], T]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:  # a dead thread would look like a hang
        future.set_exception(error)


def result_of(future: Future[T], threads: Sequence[WatchedThread]) -> T:
    wait_for(lambda seconds: bool(wait([future], seconds).done), threads)
    return future.result()


def wait_for(is_done: Callable[[float], bool], threads: Sequence[WatchedThread]) -> None:
    """`is_done(seconds)` waits that long at most. Raises if one of `threads` stalls first."""
    seconds = read_timeout()
    looks: Counter[object] = Counter()
    while not is_done(seconds / _LOOKS):
        reads = {thread: read for thread in threads if (read := thread.reading)}
        looks = Counter({read: looks[read] + 1 for read in reads.values()})
        stalled = {thread: read[0] for thread, read in reads.items() if looks[read] > _LOOKS}
        for thread in stalled:
            thread.is_stalled = True
        if stalled:
            raise StorageError(
                f"reading {min(stalled.values())} has stalled for {seconds:g} s; "
                f"if the storage is only slow, set {_VARIABLE} to more seconds"
            )
