"""Worker threads that end with their owner.

Not a ThreadPoolExecutor, which at exit would finish every queued task, and wait for ever for a stalled read.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import queue
import threading
import time
import weakref
from collections import deque
from concurrent.futures import Future
from typing import Callable, Generator, Iterable, Sequence, TypeVar

from loaders.parallel.openmp import openmp, use_one_core
from loaders.parallel.stalls import Task, WatchedThread, result_of, run_tasks, settle

Item = TypeVar("Item")
Result = TypeVar("Result")

_JOIN_SECONDS = 5.0
_TASKS_AHEAD = 8  # for each thread


class Pool:
    def __init__(self, count: int) -> None:
        self._tasks: queue.SimpleQueue[Task] = queue.SimpleQueue()
        openmp()
        self.threads = [
            WatchedThread(target=_work, args=(self._tasks,), name=f"loaders-{n}", daemon=True) for n in range(count)
        ]
        # This also runs at exit: a daemon thread that is cut off inside torch aborts the process.
        self._stop = weakref.finalize(self, _stop, self._tasks, self.threads, os.getpid())
        for thread in self.threads:
            thread.start()

    def submit(self, task: Callable[[], None]) -> None:
        """The task must not raise."""
        self._tasks.put(task)

    def close(self) -> None:
        """Drops the tasks that have not begun."""
        self._stop()


def map_in_order(work: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Generator[Result, None, None]:
    with contextlib.closing(Pool(max(1, threads))) as pool:

        def submit(item: Item) -> Future[Result]:
            future: Future[Result] = Future()
            pool.submit(functools.partial(settle, future, functools.partial(work, item)))
            return future

        futures = map(submit, items)
        running = deque(itertools.islice(futures, _TASKS_AHEAD * len(pool.threads)))
        while running:
            running.extend(itertools.islice(futures, 1))
            yield result_of(running.popleft(), pool.threads)


def _work(tasks: queue.SimpleQueue[Task]) -> None:
    use_one_core()
    run_tasks(tasks)


def _stop(tasks: queue.SimpleQueue[Task], threads: Sequence[WatchedThread], owner: int) -> None:
    if os.getpid() != owner:
        return
    with contextlib.suppress(queue.Empty):
        while True:
            tasks.get_nowait()
    for _ in threads:
        tasks.put(None)
    deadline = time.monotonic() + _JOIN_SECONDS
    for thread in threads:
        if thread.is_alive() and not thread.is_stalled and thread is not threading.current_thread():
            thread.join(max(0.0, deadline - time.monotonic()))
