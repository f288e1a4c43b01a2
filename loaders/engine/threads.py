"""Worker threads that fill batches in order, a bounded distance ahead of the caller."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections import deque
from typing import Callable, Generator, Iterable, Sequence

from loaders.engine.batch import Batch
from loaders.engine.memory import Allocate
from loaders.engine.producer import FillRows, Producer
from loaders.engine.stats import Stats
from loaders.engine.tracebacks import without_our_variables
from loaders.parallel.openmp import one_core_if_forked, openmp
from loaders.parallel.pool import Pool
from loaders.parallel.stalls import WatchedThread, wait_for
from loaders.plan.steps import Slots

_BATCHES_AHEAD = 2
_ROWS_AHEAD_PER_WORKER = 4
_LARGE_BATCH_BYTES = 512 << 20  # only one such batch is prepared ahead
_TASK_SECONDS = 0.07  # the GIL is held about as long for a task of one row as for a task of five
_LARGEST_TASK = 32  # rows; a task holds all of its files in memory


def fill_batches(
    producer: Producer,
    groups: Iterable[Slots],
    workers: int,
    allocate: Allocate,
    filler: Callable[[Slots, Batch], FillRows] | None = None,
    rows_per_task: int | None = None,
) -> Generator[Batch, None, None]:
    """One batch per group of slots. An error is raised at its own batch, after all earlier ones.

    `filler` and `rows_per_task` stand in for the producer's.
    """
    jobs = (_Job(producer, slots, allocate, filler or producer.filler) for slots in groups)
    if workers == 0:
        for job in jobs:
            with one_core_if_forked():
                for start in range(0, job.rows, _LARGEST_TASK):
                    job.run(range(start, min(start + _LARGEST_TASK, job.rows)))
            yield job.result()
        return
    openmp()  # the first group may start threads that fetch
    pending = deque(itertools.islice(jobs, 1))
    if not pending:
        return
    with contextlib.closing(Pool(workers)) as pool:
        dealer = _Dealer(pool, rows_per_task or producer.rows_per_task)
        dealer.submit(pending[0])
        while True:
            while not _far_enough(pending, dealer.rows_ahead) and (upcoming := next(jobs, None)):
                dealer.submit(upcoming)
                pending.append(upcoming)
            if not pending:
                return
            yield dealer.timed(pending.popleft().result(pool.threads))


def _far_enough(pending: deque[_Job], rows: int) -> bool:
    ahead = list(pending)[1:]
    enough_batches = len(ahead) >= _BATCHES_AHEAD or any(job.nbytes > _LARGE_BATCH_BYTES for job in ahead)
    return enough_batches and sum(job.rows for job in ahead) >= rows


class _Job:
    """One batch being filled."""

    def __init__(
        self, producer: Producer, slots: Slots, allocate: Allocate, filler: Callable[[Slots, Batch], FillRows]
    ) -> None:
        self.rows = self._rows_left = len(slots)
        self._producer, self._bucket = producer, slots.bucket
        self._batch = producer.empty_batch(slots, allocate)
        self.nbytes = self._batch.nbytes
        self._fill = filler(slots, self._batch)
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
            self._errors[rows.start] = without_our_variables(error)
        with self._lock:
            self._batch.stats.add(stats)
            self._rows_left -= len(rows)
            if not self._rows_left:
                self._done.set()
        del self  # an error's traceback keeps this frame

    def result(self, threads: Sequence[WatchedThread] = ()) -> Batch:
        wait_for(self._done.wait, threads)
        if self._errors:
            raise self._errors.pop(min(self._errors))
        self._producer.complete(self._batch, self._bucket)
        return self._batch


class _Dealer:
    """Cuts jobs into the pool's tasks."""

    def __init__(self, pool: Pool, rows_per_task: int) -> None:
        self._pool, self._rows_per_task = pool, rows_per_task
        self._fewest_rows, self.rows_ahead = 1, 0

    def timed(self, batch: Batch) -> Batch:
        """Quick rows are handed out in larger tasks. Until the first batch has been timed, all workers share it."""
        row_seconds = max(batch.stats.working / batch.stats.samples, 1e-9)
        self._fewest_rows = max(1, min(int(_TASK_SECONDS / row_seconds), _LARGEST_TASK))
        return batch

    def submit(self, job: _Job) -> None:
        workers = len(self._pool.threads)
        task_rows = max(self._fewest_rows, min(self._rows_per_task, job.rows // workers))
        task_rows = -(-job.rows // -(-job.rows // task_rows))  # as many tasks, but of even size
        self.rows_ahead = max(task_rows, _ROWS_AHEAD_PER_WORKER) * (workers + workers // 4)
        for start in range(0, job.rows, task_rows):
            self._pool.submit(functools.partial(job.run, range(start, min(start + task_rows, job.rows))))
