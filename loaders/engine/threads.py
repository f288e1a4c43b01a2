"""Worker threads that fill batches in order, a bounded distance ahead of the caller."""

from __future__ import annotations

import itertools
import os
import queue
import threading
import time
import weakref
from collections import deque
from typing import Generator, Iterable

from threadpoolctl import ThreadpoolController

from loaders.engine.batch import Allocate, Batch
from loaders.engine.producer import Producer
from loaders.engine.stats import Stats
from loaders.in_threads import openmp, use_one_core
from loaders.plan.steps import Slots

_BATCHES_AHEAD = 2
_ROWS_AHEAD_PER_WORKER = 4
_LARGE_BATCH_BYTES = 512 << 20  # only one such batch is prepared ahead
_JOIN_SECONDS = 5.0


def fill_batches(
    producer: Producer, groups: Iterable[Slots], workers: int, allocate: Allocate
) -> Generator[Batch, None, None]:
    """One batch per group of slots. An error is raised at its own batch, after all earlier ones."""
    jobs = (_Job(producer, slots, allocate) for slots in groups)
    if workers == 0:
        for job in jobs:
            job.run(range(job.rows))
            yield job.result()
        return
    pending = deque(itertools.islice(jobs, 1))
    if not pending:
        return
    pool = _Pool(workers, producer.rows_per_task)
    try:
        pool.submit(pending[0])
        while True:
            while not _far_enough(pending, workers) and (upcoming := next(jobs, None)):
                pool.submit(upcoming)
                pending.append(upcoming)
            if not pending:
                return
            yield pending.popleft().result()
    finally:
        pool.close()


def _far_enough(pending: deque[_Job], workers: int) -> bool:
    ahead = list(pending)[1:]
    enough_batches = len(ahead) >= _BATCHES_AHEAD or any(job.nbytes > _LARGE_BATCH_BYTES for job in ahead)
    return enough_batches and sum(job.rows for job in ahead) >= _ROWS_AHEAD_PER_WORKER * workers


class _Job:
    """One batch being filled."""

    def __init__(self, producer: Producer, slots: Slots, allocate: Allocate) -> None:
        self.rows = self._rows_left = len(slots)
        self._batch = producer.empty_batch(slots, allocate)
        self.nbytes = self._batch.nbytes
        self._fill = producer.filler(slots, self._batch)
        self._errors: dict[int, BaseException] = {}
        self._lock = threading.Lock()
        self._done = threading.Event()

    def run(self, rows: range) -> None:
        stats = Stats()
        try:
            # Rows after a failure are skipped. Those before it still run, so the error raised is always the first.
            if not self._errors or rows.start < min(self._errors.copy()):
                stats = self._fill(rows)
        except BaseException as error:  # a dead worker would look like a hang
            self._errors[rows.start] = error
        with self._lock:
            self._batch.stats.add(stats)
            self._rows_left -= len(rows)
            if not self._rows_left:
                self._done.set()

    def result(self) -> Batch:
        self._done.wait()
        if self._errors:
            raise self._errors[min(self._errors)]
        return self._batch


class _Pool:
    """Not a ThreadPoolExecutor, which at exit would first finish every queued task: minutes, with IPU batches."""

    def __init__(self, workers: int, rows_per_task: int) -> None:
        self._workers, self._rows_per_task = workers, rows_per_task
        self._tasks: queue.SimpleQueue[tuple[_Job, range] | None] = queue.SimpleQueue()
        stopping = threading.Event()
        threads = [
            threading.Thread(target=_work, args=(self._tasks, stopping, openmp()), name=f"loaders-{n}", daemon=True)
            for n in range(workers)
        ]
        # This also runs at exit: a daemon thread that is cut off inside torch aborts the process.
        self.close = weakref.finalize(self, _stop, self._tasks, stopping, threads, os.getpid())
        for thread in threads:
            thread.start()

    def submit(self, job: _Job) -> None:
        task_rows = max(1, min(self._rows_per_task, job.rows // self._workers))
        for start in range(0, job.rows, task_rows):
            self._tasks.put((job, range(start, min(start + task_rows, job.rows))))


def _work(
    tasks: queue.SimpleQueue[tuple[_Job, range] | None], stopping: threading.Event, controller: ThreadpoolController
) -> None:
    use_one_core(controller)
    while (task := tasks.get()) is not None and not stopping.is_set():
        task[0].run(task[1])
        del task  # an idle worker must not keep a batch's memory


def _stop(
    tasks: queue.SimpleQueue[tuple[_Job, range] | None],
    stopping: threading.Event,
    threads: list[threading.Thread],
    owner: int,
) -> None:
    if os.getpid() != owner:
        return
    stopping.set()
    for _ in threads:
        tasks.put(None)
    deadline = time.monotonic() + _JOIN_SECONDS
    for thread in threads:
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(max(0.0, deadline - time.monotonic()))
