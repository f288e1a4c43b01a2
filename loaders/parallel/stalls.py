"""Times out reads that never return, as on a dead network mount.

Nothing can interrupt such a read. So every read runs on a thread that says what it is reading, and whoever waits for
that thread raises the error and leaves it behind.
"""

from __future__ import annotations

import functools
import math
import os
import queue
import threading
import weakref
from collections import Counter
from concurrent.futures import Future, wait
from typing import Any, Callable, Iterable, Iterator, Optional, Sequence, TypeVar

from loaders.errors import SettingError, StorageError

T = TypeVar("T")
Task = Optional[Callable[[], None]]

_VARIABLE = "LOADERS_READ_TIMEOUT"
_DEFAULT_SECONDS = 120.0
_LOOKS = 10  # in one timeout. Looks are counted, not seconds, so a process that was suspended does not time out
_mine = threading.local()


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
    """`read(*arguments)`, which may block on `path`. Each such call within it starts its timeout again."""
    thread = threading.current_thread()
    if not isinstance(thread, WatchedThread):
        return on_watched_thread(lambda: watched(path, read, *arguments))
    outer, thread.reading = thread.reading, (path, object())
    try:
        return read(*arguments)
    finally:
        thread.reading = outer and (outer[0], object())


def with_progress(items: Iterable[T], every: int = 256) -> Iterator[T]:
    """For a long loop within `watched`, whose timeout starts again after `every` items."""
    thread = threading.current_thread()
    for count, item in enumerate(items):
        if not count % every and isinstance(thread, WatchedThread) and thread.reading:
            thread.reading = thread.reading[0], object()
        yield item


def on_watched_thread(work: Callable[[], T]) -> T:
    """On the calling thread's helper, which is kept for its next call unless this one leaves it busy."""
    helper = vars(_mine).pop("helper", None)
    if helper is None or helper.owner != os.getpid():
        helper = _Helper()
    future: Future[T] = Future()
    helper.tasks.put(functools.partial(settle, future, work))
    try:
        return result_of(future, [helper.thread])
    finally:
        if future.done():
            _mine.helper = helper
        del future  # an error's traceback keeps this frame


class _Helper:
    def __init__(self) -> None:
        self.owner = os.getpid()
        self.tasks: queue.SimpleQueue[Task] = queue.SimpleQueue()
        self.thread = WatchedThread(target=run_tasks, args=(self.tasks,), name="reading", daemon=True)
        self.thread.start()
        weakref.finalize(self, self.tasks.put, None)


def run_tasks(tasks: queue.SimpleQueue[Task]) -> None:
    """Until it takes None."""
    while (task := tasks.get()) is not None:
        task()
        del task  # an idle thread must not keep a batch's memory


def settle(future: Future[T], work: Callable[[], T]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:  # a dead thread would look like a hang
        future.set_exception(error)
        del future  # its traceback keeps this frame


def result_of(future: Future[T], threads: Sequence[WatchedThread]) -> T:
    wait_for(functools.partial(_is_done, future), threads)
    try:
        return future.result()
    finally:
        del future


def _is_done(future: Future[Any], seconds: float) -> bool:
    return bool(wait([future], seconds).done)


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
