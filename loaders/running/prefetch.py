"""Keeps workers a bounded distance ahead of the caller, from one epoch into the next."""

from __future__ import annotations

import itertools
from collections import deque
from concurrent.futures import Future
from time import perf_counter
from typing import Any, Callable, Generator, Iterable, Iterator, NamedTuple

import numpy as np
import torch

from loaders.fields.rows import HIDDEN, Arrays, Name
from loaders.fields.stats import Stats
from loaders.memory import Allocate, rows_of
from loaders.parallel.threads import Pool, in_order
from loaders.plan.steps import Slots
from loaders.running.builder import Batch, Builder
from loaders.running.failures import without_our_variables
from loaders.storage.files import settled_before

_JOBS_AHEAD = 2
_ROWS_AHEAD_PER_WORKER = 4
_LARGE_BATCH_BYTES = 512 << 20  # Only one such batch is prepared ahead.
_TASK_SECONDS = 0.07  # The GIL is held about as long for a task of one row as for a task of twenty.
_LARGEST_TASK = 64  # rows; a task holds all of its files in memory
# Where the workers together finish a row this quickly, as from a cache or on many cores, Python's cost for each task is
# what limits them. If that keeps the caller waiting for a number of steps in a row, tasks grow, and steps share them.
_QUICK_ROW_SECONDS = 100e-6
_HURRIED_STEPS = 8
_HURRIED_TASK_SECONDS = 0.15
_HURRIED_ROWS = 480
_HURRIED_BYTES = 32 << 20

Fill = Callable[[Slots, Arrays], Stats]


class _Job(NamedTuple):
    """One step that is being filled, or a few that share a task."""

    steps: list[Slots]
    slots: Slots  # of all the steps
    tensors: dict[Name, torch.Tensor]
    arrays: Arrays
    tasks: list[Future[Stats]]
    nbytes: int
    began_early: tuple[int, Any] | None  # before its epoch: the time by which files had settled, and what it saw


class Prefetch:
    """One run of batches. An error is raised at its own batch, after all earlier ones.

    `fill` does a task's rows. Until the first batch has been timed, a task has at most `task_rows`.
    """

    def __init__(self, builder: Builder, workers: int, allocate: Allocate, fill: Fill, task_rows: int = 4) -> None:
        self._builder, self._allocate, self._fill = builder, allocate, fill
        self._pool, self._task_rows = Pool(workers), task_rows
        self._fewest_rows = 1 if workers else _LARGEST_TASK
        self._rows_ahead = self._hurried_steps = self._shared_rows = 0
        self._caller_seconds = 0.0  # that its last step took
        self._epoch: int | None = None  # of the batch that the caller last asked for
        self._unfinished: deque[_Job] = deque()

    def batches(self, steps: Iterable[Slots]) -> Generator[Batch, None, None]:
        try:
            asked = perf_counter()
            for batch in itertools.chain.from_iterable(
                in_order(self._grouped(steps), self._start, self._finish, self._has_room)
            ):
                left = perf_counter()
                batch.stats.loading = left - asked
                yield batch
                del batch
                asked = perf_counter()
                self._caller_seconds = asked - left
        except Exception as error:
            without_our_variables(error)
            raise
        finally:
            self._pool.close()

    def _grouped(self, steps: Iterable[Slots]) -> Iterator[list[Slots]]:
        group: list[Slots] = []
        for slots in steps:
            if group and slots.bucket != group[0].bucket:
                yield group
                group = []
            group.append(slots)
            if slots.leads_on or (len(group) + 1) * len(slots) > self._shared_rows:
                yield group
                group = []
        if group:
            yield group

    def _has_room(self, ahead: deque[_Job], upcoming: list[Slots]) -> bool:
        enough_jobs = len(ahead) >= _JOBS_AHEAD or any(job.nbytes > _LARGE_BATCH_BYTES for job in ahead)
        if not self._pool.count or (enough_jobs and sum(len(job.slots) for job in ahead) >= self._rows_ahead):
            return False
        # A sample waits for its turn in the epoch before, which may yet put it in a cache.
        earlier = [job.slots.samples for job in self._unfinished if job.slots.epoch != upcoming[0].epoch]
        return not (earlier and np.isin(Slots.joined(upcoming).samples, np.concatenate(earlier)).any())

    def _start(self, steps: list[Slots]) -> _Job:
        slots, settled = Slots.joined(steps), settled_before()
        if self._epoch is None:
            self._epoch = slots.epoch
        early = None if self._epoch == slots.epoch else (settled, self._builder.file_versions(slots, settled))
        self._unfinished.append(self._submit(steps, slots, early))
        return self._unfinished[-1]

    def _submit(self, steps: list[Slots], slots: Slots, began_early: tuple[int, Any] | None = None) -> _Job:
        (tensors, arrays), count, workers = self._builder.empty(slots, self._allocate), len(slots), self._pool.count
        rows = count if len(steps) > 1 else max(self._fewest_rows, min(self._task_rows, count // max(1, workers)))
        rows = -(-count // -(-count // rows))  # There are as many tasks, but of even size.
        self._rows_ahead = max(rows, _ROWS_AHEAD_PER_WORKER) * (workers + workers // 4)
        tasks = [
            self._pool.submit(_task, self._fill, slots[cut], {name: array[cut] for name, array in arrays.items()})
            for cut in (slice(start, start + rows) for start in range(0, count, rows))
        ]
        return _Job(steps, slots, tensors, arrays, tasks, sum(array.nbytes for array in arrays.values()), began_early)

    def _finish(self, job: _Job) -> Iterable[Batch]:
        if job.slots.epoch != self._epoch:
            self._epoch = job.slots.epoch
            self._builder.begin()
        if job.began_early and job.began_early[1] != self._builder.file_versions(job.slots, job.began_early[0]):
            for task in job.tasks:
                task.cancel()
            job = self._submit(job.steps, job.slots)
        self._unfinished.popleft()
        try:
            batches = self._batches_of(job)
            for batch in batches:
                batch.next_is_ready = batch is not batches[-1] or self._next_job_is_done()
            return batches
        except Exception:
            if len(job.steps) == 1:
                raise
        # Filled one by one, the steps before the one that fails are still delivered.
        return (self._batches_of(self._submit([slots], slots))[0] for slots in job.steps)

    def _next_job_is_done(self) -> bool:
        """A job of the next epoch never is, since it is checked for changes once that epoch has begun."""
        job = self._unfinished[0] if self._unfinished else None
        return job is not None and job.slots.epoch == self._epoch and all(task.done() for task in job.tasks)

    def _batches_of(self, job: _Job) -> list[Batch]:
        stats = Stats()
        for task in job.tasks:
            stats.add(self._pool.result(task))
        self._adapt(job, stats.working / len(job.slots))
        if len(job.steps) == 1:
            return [self._builder.finish(job.steps[0], job.tensors, job.arrays, stats)]
        batches: list[Batch] = []
        delivered = [(name, each) for name, each in job.tensors.items() if name[0] != HIDDEN]
        edges = list(itertools.accumulate(map(len, job.steps), initial=0))
        for slots, cut in zip(job.steps, map(slice, edges, edges[1:])):
            arrays = {name: array[cut] for name, array in job.arrays.items()}
            tensors = {name: rows_of(each, arrays[name], cut, self._allocate) for name, each in delivered}
            batches.append(self._builder.finish(slots, tensors, arrays, Stats() if batches else stats))
        return batches

    def _adapt(self, job: _Job, row_seconds: float) -> None:
        """Quick rows are handed out in larger tasks."""
        if not self._pool.count:
            return
        row_seconds += 1e-9
        pace = row_seconds / max(2, self._pool.count)
        if pace < _QUICK_ROW_SECONDS and self._caller_seconds < 2 * pace * len(job.steps[0]):
            self._hurried_steps = min(2 * _HURRIED_STEPS, self._hurried_steps + 1)
        else:
            self._hurried_steps //= 2
        self._shared_rows = 0
        if self._hurried_steps >= _HURRIED_STEPS:
            fitting = _HURRIED_BYTES * len(job.slots) // job.nbytes
            self._shared_rows = min(_HURRIED_ROWS, fitting, int(_HURRIED_TASK_SECONDS / row_seconds))
        self._fewest_rows = max(1, self._shared_rows, min(int(_TASK_SECONDS / row_seconds), _LARGEST_TASK))


def _task(fill: Fill, slots: Slots, arrays: Arrays) -> Stats:
    try:
        return fill(slots, arrays)
    except Exception as error:
        without_our_variables(error)
        del fill, arrays
        raise
