"""Keeps workers a bounded distance ahead of the caller, from one epoch into the next."""

from __future__ import annotations

import itertools
from collections import deque
from concurrent.futures import Future
from time import perf_counter
from typing import Any, Callable, Generator, Iterable, Iterator, NamedTuple

import torch

from loaders.errors import StalledRead
from loaders.fields.field import bytes_in_cells
from loaders.fields.rows import HIDDEN, Arrays, Name
from loaders.fields.stats import Stats
from loaders.memory import Allocate, rows_of
from loaders.parallel.threads import Pool, in_order
from loaders.plan.steps import Slots
from loaders.running.builder import Batch
from loaders.running.collating import Maker
from loaders.running.failures import without_our_variables
from loaders.running.task_size import Cost, TaskSize, WholeSteps
from loaders.storage.files import settled_before

_JOBS_AHEAD = 2
_ROWS_AHEAD_PER_WORKER = 4
_LARGE_BATCH_BYTES = 512 << 20  # Only one such batch is prepared ahead.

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

    def __init__(
        self, builder: Maker, workers: int, allocate: Allocate, fill: Fill, world_size: int, task_rows: int = 4
    ) -> None:
        self._builder = builder
        self._allocate = allocate
        self._fill = fill
        self._pool = Pool(workers)
        samples = sum(bucket.size for bucket in builder.arrangement.buckets)
        sizing = WholeSteps if builder.takes_whole_steps else TaskSize
        self._task_size = sizing(workers, task_rows, samples // world_size)
        self._rows_ahead = 0  # enough to keep all workers busy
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
            if slots.next_epoch_follows or len(group) >= self._task_size.steps_in_task(slots):
                yield group
                group = []
        if group:
            yield group

    def _has_room(self, ahead: deque[_Job], upcoming: list[Slots]) -> bool:
        if not self._pool.count or self._has_enough(ahead):
            return False
        # A sample waits for its turn in the epoch before, which may yet put it in a cache.
        earlier = [job.slots for job in self._unfinished if job.slots.epoch != upcoming[0].epoch]
        return not earlier or _samples_of(earlier).isdisjoint(_samples_of(upcoming))

    def _has_enough(self, ahead: deque[_Job]) -> bool:
        if not self._task_size.is_timed:  # Tasks are small until then, so no more start than keep the workers busy.
            return _rows_in(self._unfinished) >= self._rows_ahead
        enough_jobs = len(ahead) >= _JOBS_AHEAD or any(job.nbytes > _LARGE_BATCH_BYTES for job in ahead)
        return enough_jobs and _rows_in(ahead) >= self._rows_ahead

    def _start(self, steps: list[Slots]) -> _Job:
        slots, settled = Slots.joined(steps), settled_before()
        if self._epoch is None:
            self._epoch = slots.epoch
        early = None if self._epoch == slots.epoch else (settled, self._builder.file_versions(slots, settled))
        self._unfinished.append(self._submit(steps, slots, early))
        return self._unfinished[-1]

    def _submit(self, steps: list[Slots], slots: Slots, began_early: tuple[int, Any] | None = None) -> _Job:
        tensors, arrays = self._builder.empty(slots, self._allocate)
        count = len(slots)
        rows = count if len(steps) > 1 else self._task_size.rows_in_task(slots)
        workers = self._pool.count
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
        except Exception as error:
            if len(job.steps) == 1 or isinstance(error, StalledRead):
                raise
            return self._until_error(job.steps, error)

    def _until_error(self, steps: list[Slots], error: Exception) -> Iterator[Batch]:
        """Fills the steps of a task that failed one by one, so that those before the error are still delivered."""
        try:
            for slots in steps[:-1]:
                yield self._batches_of(self._submit([slots], slots))[0]
            raise error  # It is the last step's, or else it came only once.
        finally:
            del error  # Its traceback keeps this frame.

    def _next_job_is_done(self) -> bool:
        """A job of the next epoch never is, since it is checked for changes once that epoch has begun."""
        job = self._unfinished[0] if self._unfinished else None
        return job is not None and job.slots.epoch == self._epoch and all(task.done() for task in job.tasks)

    def _batches_of(self, job: _Job) -> list[Batch]:
        stats = Stats()
        for task in job.tasks:
            stats.add(self._pool.result(task))
        self._task_size.adapt(job.steps[0], self._row_cost(job, stats), self._caller_seconds)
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

    def _row_cost(self, job: _Job, stats: Stats) -> Cost:
        entries = self._builder.entries(job.slots.bucket)
        ragged = [job.arrays[name].tolist() for name, entry in entries.items() if entry.ragged]
        count = len(job.slots)
        return Cost(max(stats.working / count, 1e-9), (job.nbytes + bytes_in_cells(ragged)) / count)


def _rows_in(jobs: Iterable[_Job]) -> int:
    return sum(len(job.slots) for job in jobs)


def _samples_of(steps: list[Slots]) -> set[int]:
    return {sample for slots in steps for sample in slots.samples.tolist()}


def _task(fill: Fill, slots: Slots, arrays: Arrays) -> Stats:
    try:
        return fill(slots, arrays)
    except Exception as error:
        without_our_variables(error)
        del fill, arrays
        raise
