"""The one thread pool, and its watch for reads that never return, as on a dead network mount.

Nothing can interrupt such a read. So every read runs on a pool's thread, which says what it is reading, and whoever
waits for that pool raises the error and leaves the thread behind. A ThreadPoolExecutor would instead wait for it for
ever at exit, after finishing every queued task.
"""

from __future__ import annotations

import contextlib
import math
import os
import queue
import threading
import time
import weakref
from array import array
from collections import Counter
from concurrent import futures
from typing import Any, Callable, Iterable, Iterator, Sequence, Tuple

from loaders.errors import StalledRead
from loaders.parallel import openmp
from loaders.parallel.ordered import Item, Result
from loaders.parallel.timeout import TIMEOUT_VARIABLE, read_timeout

# A timeout is counted in checks and not in seconds, so a process that was suspended does not time out.
_CHECKS_IN_A_TIMEOUT = 10
_LONGEST_WAIT_SECONDS = 0.5  # Windows takes Ctrl-C only between waits.
_IDLE_SECONDS = 2.0
_JOIN_SECONDS = 5.0

_Task = Tuple["futures.Future[Any]", Callable[..., Any], Tuple[Any, ...]]  # with its function and arguments
_this_thread = threading.local()


class Pool:
    """Up to `count` threads, which start when there is work, and end when they idle or the pool is dropped.

    With a count of 0, each task runs at once on the calling thread.
    """

    def __init__(self, count: int, name: str = "loaders") -> None:
        self.count = count
        self.pid = os.getpid()
        self._name = name
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()  # A None stops a thread.
        self._threads: list[_Thread] = []
        self._lock = threading.Lock()
        if count:
            openmp.controller()  # Its first call must come before any thread starts.
        # This also runs at exit: a daemon thread that is cut off inside torch aborts the process.
        self.close = weakref.finalize(self, _stop, self._tasks, self._threads, self.pid)

    def submit(self, work: Callable[..., Result], *arguments: Any) -> futures.Future[Result]:
        """Queues the task `work(*arguments)`. Wait for it with `result`."""
        future: futures.Future[Result] = futures.Future()
        if self.count:
            self._tasks.put((future, work, arguments))
            self._add_thread()
        else:
            with openmp.one_core_if_forked():
                future.set_result(work(*arguments))
        return future

    def result(self, future: futures.Future[Result]) -> Result:
        """Waits for a task, and returns its result. Raises StalledRead if one of the threads stalls first."""
        try:
            checks: Counter[tuple[Read, int]] = Counter()
            while not _ends_before_next_check(future):
                checks = self._check_for_stalls(checks)
            return future.result()
        finally:
            del future  # An error's traceback keeps this frame.

    def _add_thread(self) -> None:
        with self._lock:
            if len(self._threads) < self.count:
                shared = self._tasks, self._threads, self._lock  # A thread that held the pool would keep it alive.
                name = f"{self._name}-{len(self._threads)}"
                thread = _Thread(target=_serve, args=shared, name=name, daemon=True)
                thread.start()
                self._threads.append(thread)

    def _check_for_stalls(self, earlier: Counter[tuple[Read, int]]) -> Counter[tuple[Read, int]]:
        """Returns how many checks in a row have found each read at the same one of its paths.

        If that has gone on for a whole timeout, it replaces the stuck threads and raises StalledRead.
        """
        with self._lock:
            progress = {thread: (read, read.position[0]) for thread in self._threads if (read := thread.reading)}
            checks = Counter({point: earlier[point] + 1 for point in progress.values()})
            most_checks = max(checks.values(), default=0)
            if most_checks <= _CHECKS_IN_A_TIMEOUT:
                return checks
            # Once one has stalled, it is not worth waiting for others that seem stuck.
            stuck = [thread for thread, point in progress.items() if checks[point] > 1]
            for thread in stuck:
                self._threads.remove(thread)
        path = min(read.paths[position] for (read, position), count in checks.items() if count == most_checks)
        message = (
            f"reading {path} has stalled for {read_timeout():g} s; "
            f"if the storage is only slow, set {TIMEOUT_VARIABLE} to more seconds"
        )
        for thread in stuck:  # Others may wait for its task too, or for one that is queued behind it.
            _settle(thread.future, futures.Future.set_exception, StalledRead(message))
            self._add_thread()
        raise StalledRead(message)


def _ends_before_next_check(future: futures.Future[Any]) -> bool:
    """Waits for a task until the next check for stalls is due, and returns whether it is done."""
    seconds = read_timeout() / _CHECKS_IN_A_TIMEOUT
    waits = math.ceil(seconds / _LONGEST_WAIT_SECONDS)
    for _ in range(waits):
        with contextlib.suppress(futures.TimeoutError):
            future.exception(seconds / waits)
            break
    return future.done()


class _Thread(threading.Thread):
    """A pool's thread, which shows what it is doing."""

    future: futures.Future[Any] | None = None  # of the task that it runs
    reading: Read | None = None


def _serve(tasks: queue.SimpleQueue[_Task | None], threads: list[_Thread], lock: threading.Lock) -> None:
    """Runs a pool's tasks until this thread is stopped, or is no longer one of the pool's `threads`."""
    openmp.limit_this_thread()
    thread: Any = threading.current_thread()
    while True:
        with lock:
            if thread not in threads:  # It is idle, or was given up as stalled, and nobody would watch its next read.
                return
        try:
            if not _run(thread, tasks.get(timeout=_IDLE_SECONDS)):
                return
        except queue.Empty:
            with lock:
                if thread in threads and tasks.empty():
                    threads.remove(thread)


def _run(thread: _Thread, task: _Task | None) -> bool:
    """Runs a task, and returns True. Returns False for the None that stops a thread."""
    if task is None:
        return False
    thread.future, work, arguments = task
    try:
        if thread.future.set_running_or_notify_cancel():
            _settle(thread.future, futures.Future.set_result, work(*arguments))
    except BaseException as error:  # A dead thread would look like a hang.
        _settle(thread.future, futures.Future.set_exception, error)
        del task, work, arguments  # Its traceback keeps this frame.
    thread.future = None
    return True


def _settle(future: futures.Future[Any] | None, set_outcome: Callable[[Any, Any], None], value: object) -> None:
    """Gives a future its result or its error, unless it has one."""
    if future is not None:
        with contextlib.suppress(futures.InvalidStateError):  # A stalled read has returned after all.
            set_outcome(future, value)


def _stop(tasks: queue.SimpleQueue[Any], threads: list[_Thread], pid: int) -> None:
    """Cancels the tasks that have not begun, and waits a few seconds for the others. A forked child does nothing."""
    if os.getpid() != pid:
        return
    with contextlib.suppress(queue.Empty):
        while True:
            future, _, _ = tasks.get_nowait()
            future.cancel()
    deadline = time.monotonic() + _JOIN_SECONDS
    running = list(threads)
    for _ in running:
        tasks.put(None)
    for thread in running:
        if thread is not threading.current_thread():
            thread.join(max(0.0, deadline - time.monotonic()))


class Read:
    """A call that may block on one of some paths. Each new `Read`, and each new position, starts the timeout again."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = paths
        self.position = array("q", [0])  # of the path in hand. Native code writes it without the GIL.

    def run(self, read: Callable[..., Result], *arguments: Any) -> Result:
        """Returns `read(*arguments)`, which is called on a thread that is watched."""
        thread = threading.current_thread()
        if not isinstance(thread, _Thread):
            return on_watched_thread(self.run, read, *arguments)
        outer = thread.reading
        thread.reading = self
        try:
            return read(*arguments)
        finally:
            # A read within another is progress, so the outer one's timeout starts again.
            thread.reading = Read([outer.paths[outer.position[0]]]) if outer else None


def watched(path: str, read: Callable[..., Result], *arguments: Any) -> Result:
    """Returns `read(*arguments)`, or raises StalledRead if that blocks on `path` for too long."""
    return Read([path]).run(read, *arguments)


def with_progress(items: Iterable[Item], every: int = 256) -> Iterator[Item]:
    """Yields the items of a long loop within `watched`, and starts the timeout again after `every` items."""
    thread = threading.current_thread()
    for count, item in enumerate(items):
        if count % every == 0 and isinstance(thread, _Thread) and thread.reading:
            thread.reading = Read(thread.reading.paths)
        yield item


def on_watched_thread(work: Callable[..., Result], *arguments: Any) -> Result:
    """Returns `work(*arguments)`, which is called on the calling thread's helper thread.

    The helper is kept for the next call, unless this one leaves it busy.
    """
    helper = vars(_this_thread).pop("helper", None)
    if helper is None or helper.pid != os.getpid():
        helper = Pool(1, "reading")
        helper.close.detach()  # Its thread ends by itself, and nothing should wait for one that is stuck.
    future = helper.submit(work, *arguments)
    try:
        return helper.result(future)
    finally:
        if future.done():
            _this_thread.helper = helper
        del future  # An error's traceback keeps this frame.
