"""The one thread pool, and its watch for reads that never return, as on a dead network mount.

Nothing can interrupt such a read. So every read runs on a pool's thread, which says what it is reading, and whoever
waits for that pool raises the error and leaves the thread behind. A ThreadPoolExecutor would instead wait for it for
ever at exit, after finishing every queued task.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import queue
import threading
import time
import weakref
from array import array
from collections import Counter, deque
from concurrent import futures
from typing import Any, Callable, ContextManager, Generator, Iterable, Iterator, Sequence, TypeVar

import torch
from threadpoolctl import ThreadpoolController

from loaders.errors import SettingError, StalledRead

Item = TypeVar("Item")
Started = TypeVar("Started")
Result = TypeVar("Result")

_TIMEOUT_VARIABLE = "LOADERS_READ_TIMEOUT"
_DEFAULT_TIMEOUT = 120.0
_LOOKS = 10  # in one timeout. Looks are counted, not seconds, so a process that was suspended does not time out.
_LONGEST_WAIT = 0.5  # in seconds. Windows takes Ctrl-C only between waits.
_IDLE_SECONDS = 2.0
_JOIN_SECONDS = 5.0
_IMPORTED_BY = os.getpid()
_mine = threading.local()


def in_order(
    items: Iterable[Item],
    start: Callable[[Item], Started],
    finish: Callable[[Started], Result],
    has_room: Callable[[deque[Started], Item], bool],
) -> Generator[Result, None, None]:
    """The one ordered map: `finish(start(item))` for each item, with later items started early.

    `has_room(ahead, item)` says whether another may start, given those that wait behind the one being finished.
    """
    items = iter(items)
    upcoming = deque(itertools.islice(items, 1))
    ahead: deque[Started] = deque()

    def start_more(at_least: int = 0) -> None:
        while upcoming and (len(ahead) < at_least or has_room(ahead, upcoming[0])):
            ahead.append(start(upcoming.pop()))
            upcoming.extend(itertools.islice(items, 1))

    def finish_first() -> Result:
        first = ahead.popleft()
        start_more()
        result = finish(first)
        start_more()
        return result

    while ahead or upcoming:
        start_more(at_least=1)
        yield finish_first()


class Pool:
    """Up to `count` threads, which start when there is work and end when they idle or their owner goes.

    With a count of 0, each task runs at once on the calling thread.
    """

    def __init__(self, count: int, name: str = "loaders") -> None:
        self.count, self.owner, self._name = count, os.getpid(), name
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._threads: list[_Thread] = []
        self._lock = threading.Lock()
        if count:
            _openmp()
        # This also runs at exit: a daemon thread that is cut off inside torch aborts the process.
        self.close = weakref.finalize(self, _stop, self._tasks, self._threads, self.owner)

    def submit(self, work: Callable[..., Result], *arguments: Any) -> futures.Future[Result]:
        future: futures.Future[Result] = futures.Future()
        if not self.count:
            with _one_core_if_forked():
                future.set_result(work(*arguments))
            return future
        self._tasks.put((future, work, arguments))
        self._add_thread()
        return future

    def _add_thread(self) -> None:
        with self._lock:
            if len(self._threads) < self.count:
                shared = self._tasks, self._threads, self._lock
                thread = _Thread(target=_work, args=shared, name=f"{self._name}-{len(self._threads)}", daemon=True)
                thread.start()
                self._threads.append(thread)

    def result(self, future: futures.Future[Result]) -> Result:
        """Waits for a task. Raises a StorageError if one of the threads stalls first."""
        try:
            looks: Counter[tuple[Read, int]] = Counter()
            while not _ends_soon(future):
                looks = self._look(looks)
            return future.result()
        finally:
            del future  # An error's traceback keeps this frame.

    def _look(self, earlier: Counter[tuple[Read, int]]) -> Counter[tuple[Read, int]]:
        """Counts how many looks in a row have found each thread at the same file."""
        with self._lock:
            reads = {thread: (read, read.place[0]) for thread in self._threads if (read := thread.reading)}
            looks = Counter({read: earlier[read] + 1 for read in reads.values()})
            longest = max(looks.values(), default=0)
            # Once one has stalled, it is not worth waiting for others that seem stuck.
            stalled = {thread: read for thread, read in reads.items() if longest > _LOOKS and looks[read] > 1}
            self._threads[:] = [thread for thread in self._threads if thread not in stalled]
        if not stalled:
            return looks
        path = min(read.paths[place] for read, place in looks if looks[read, place] == longest)
        message = (
            f"reading {path} has stalled for {read_timeout():g} s; "
            f"if the storage is only slow, set {_TIMEOUT_VARIABLE} to more seconds"
        )
        for thread in stalled:  # Others may wait for its task too, or for one that is queued behind it.
            _settle(thread.task, futures.Future.set_exception, StalledRead(message))
            self._add_thread()
        raise StalledRead(message)


def _ends_soon(future: futures.Future[Any]) -> bool:
    seconds = read_timeout() / _LOOKS
    waits = math.ceil(seconds / _LONGEST_WAIT)
    for _ in range(waits):
        with contextlib.suppress(futures.TimeoutError):
            future.exception(seconds / waits)
            break
    return future.done()


class _Thread(threading.Thread):
    task: futures.Future[Any] | None = None
    reading: Read | None = None


def _work(tasks: queue.SimpleQueue[Any], threads: list[_Thread], lock: threading.Lock) -> None:
    # torch.set_num_threads() is process-wide, but OpenMP's own limit is per thread. torch overwrites it at a thread's
    # first call, so that call is made first.
    torch.get_num_threads()
    _openmp().limit(limits=1)
    me = threading.current_thread()
    while True:
        with lock:
            if me not in threads:  # It was given up as stalled, so nobody would watch its next read.
                return
        try:
            if not _run(tasks.get(timeout=_IDLE_SECONDS)):
                return
        except queue.Empty:
            with lock:
                threads[:] = [thread for thread in threads if thread is not me or not tasks.empty()]


def _run(task: Any) -> bool:
    """False at the None that stops a thread."""
    if task is None:
        return False
    thread: Any = threading.current_thread()
    thread.task, work, arguments = task
    try:
        if thread.task.set_running_or_notify_cancel():
            _settle(thread.task, futures.Future.set_result, work(*arguments))
    except BaseException as error:  # A dead thread would look like a hang.
        _settle(thread.task, futures.Future.set_exception, error)
        del task, work, arguments  # Its traceback keeps this frame.
    thread.task = None
    return True


def _settle(future: futures.Future[Any] | None, outcome: Callable[[Any, Any], None], value: Any) -> None:
    if future is not None:
        with contextlib.suppress(futures.InvalidStateError):  # A stalled read has returned after all.
            outcome(future, value)


def _stop(tasks: queue.SimpleQueue[Any], threads: list[_Thread], owner: int) -> None:
    """Drops the tasks that have not begun."""
    if os.getpid() != owner:
        return
    with contextlib.suppress(queue.Empty):
        while True:
            tasks.get_nowait()[0].cancel()
    deadline, running = time.monotonic() + _JOIN_SECONDS, list(threads)
    for _ in running:
        tasks.put(None)
    for thread in running:
        if thread is not threading.current_thread():
            thread.join(max(0.0, deadline - time.monotonic()))


@functools.lru_cache(maxsize=None)
def _openmp() -> ThreadpoolController:
    """Its first scan of the loaded libraries deadlocks with a thread that loads another, so it precedes all of ours."""
    return ThreadpoolController().select(user_api="openmp")


def _one_core_if_forked() -> ContextManager[Any]:
    """After a fork, the calling thread would wait for ever for an OpenMP team that was not copied."""
    if os.getpid() == _IMPORTED_BY or torch.get_num_threads() == 1:
        return contextlib.nullcontext()
    limit: ContextManager[Any] = _openmp().limit(limits=1)
    return limit


class Read:
    """A call that may block on `paths[place[0]]`. Each new one, and each new place, starts the timeout again."""

    def __init__(self, paths: Sequence[Any]) -> None:
        self.paths, self.place = paths, array("q", [0])

    def run(self, read: Callable[..., Result], *arguments: Any) -> Result:
        thread = threading.current_thread()
        if not isinstance(thread, _Thread):
            return on_watched_thread(self.run, read, *arguments)
        outer, thread.reading = thread.reading, self
        try:
            return read(*arguments)
        finally:
            thread.reading = outer and Read([outer.paths[outer.place[0]]])


def watched(path: str, read: Callable[..., Result], *arguments: Any) -> Result:
    """`read(*arguments)`, which may block on `path`."""
    return Read([path]).run(read, *arguments)


def with_progress(items: Iterable[Item], every: int = 256) -> Iterator[Item]:
    """For a long loop within `watched`, whose timeout starts again after `every` items."""
    thread = threading.current_thread()
    for count, item in enumerate(items):
        if not count % every and isinstance(thread, _Thread) and thread.reading:
            thread.reading = Read(thread.reading.paths)
        yield item


def on_watched_thread(work: Callable[..., Result], *arguments: Any) -> Result:
    """On the calling thread's helper, which is kept for its next call unless this one leaves it busy."""
    helper = vars(_mine).pop("helper", None)
    if helper is None or helper.owner != os.getpid():
        helper = Pool(1, "reading")
        helper.close.detach()  # Its thread ends by itself, and nothing should wait for one that is stuck.
    future = helper.submit(work, *arguments)
    try:
        return helper.result(future)
    finally:
        if future.done():
            _mine.helper = helper
        del future  # An error's traceback keeps this frame.


def read_timeout() -> float:
    text = os.environ.get(_TIMEOUT_VARIABLE)
    try:
        seconds = float(text or _DEFAULT_TIMEOUT)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= threading.TIMEOUT_MAX:
        raise SettingError(f"{_TIMEOUT_VARIABLE} must be a number of seconds above 0, not {text!r}")
    return seconds
