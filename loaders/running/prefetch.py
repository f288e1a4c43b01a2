"""`Prefetch`: keeps workers a bounded distance ahead of the caller, from one epoch into the next."""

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
from loaders.parallel.ordered import in_order
from loaders.parallel.threads import Pool
from loaders.plan.steps import Slots
from loaders.running.batch import Batch
from loaders.running.collating import Maker
from loaders.running.failures import without_our_variables
from loaders.running.task_size import Cost, TaskSize, WholeSteps
from loaders.storage.files import settled_before

_JOBS_AHEAD = 2
_ROWS_AHEAD_PER_WORKER = 4
_LARGE_BATCH_BYTES = 512 << 20  # Only one such batch is prepared ahead.

Fill = Callable[[Slots, Arrays], Stats]  # does one task


class _FileVersions(NamedTuple):
    """What a job's files were like when it started."""

    settled: int  # the time that they were judged by
    versions: list[Any]


class _Job(NamedTuple):
    """One step that is being filled by several tasks, or a few steps that share one task."""

    steps: list[Slots]
    slots: Slots  # of all the steps
    tensors: dict[Name, torch.Tensor]
    arrays: Arrays
    tasks: list[Future[Stats]]
    nbytes: int
    files: _FileVersions | None  # only if it started before its epoch


class Prefetch:
    """One run of batches. An error is raised at its own batch, after all earlier ones.

    1. Steps are grouped into jobs.
    2. While there is room, a job is started: its batches are allocated, and its tasks go to the workers.
    3. When the caller asks, the oldest job is waited for and finished. One that started before its epoch is first
       filled again if its files have changed since.

    Args:
        maker: Allocates and finishes the batches.
        workers: The number of threads. With 0, the caller does the tasks.
        allocate: Gives the batches' memory.
        fill: Does a task.
        world_size: The number of ranks that share an epoch.
        task_rows: The most that a task has until the first batch has been timed.
    """

    def __init__(
        self, maker: Maker, workers: int, allocate: Allocate, fill: Fill, world_size: int, task_rows: int = 4
    ) -> None:
        self._maker = maker
        self._allocate = allocate
        self._fill = fill
        self._pool = Pool(workers)
        sizing = WholeSteps if maker.takes_whole_steps else TaskSize
        self._task_size = sizing(workers, task_rows, epoch_rows=maker.arrangement.size // world_size)
        self._rows_ahead = 0  # enough to keep all workers busy
        self._caller_seconds = 0.0  # that the caller's last step took
        self._epoch: int | None = None  # of the batch that the caller last asked for
        self._unfinished: deque[_Job] = deque()

    def batches(self, steps: Iterable[Slots]) -> Generator[Batch, None, None]:
        """Yields a batch for each step, and ends the threads once it is done or closed."""
        try:
            asked_at = perf_counter()
            # No name holds the jobs, so that their batches are freed as soon as this generator ends.
            for batch in itertools.chain.from_iterable(
                in_order(self._grouped(steps), self._start, self._finish, self._has_room)
            ):
                handed_at = perf_counter()
                batch.stats.loading = handed_at - asked_at
                yield batch
                del batch
                asked_at = perf_counter()
                self._caller_seconds = asked_at - handed_at
        except Exception as error:
            without_our_variables(error)
            raise
        finally:
            self._pool.close()

    def _grouped(self, steps: Iterable[Slots]) -> Iterator[list[Slots]]:
        """Yields the steps of each job. They have one bucket and one epoch."""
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
        """Whether a job of the `upcoming` steps may start, behind those that are `ahead` already."""
        if not self._pool.count or self._has_enough(ahead):
            return False
        # A sample waits for its turn in the epoch before, which may yet put it in a cache.
        of_earlier_epochs = [job.slots for job in self._unfinished if job.slots.epoch != upcoming[0].epoch]
        return not of_earlier_epochs or _samples_of(of_earlier_epochs).isdisjoint(_samples_of(upcoming))

    def _has_enough(self, ahead: deque[_Job]) -> bool:
        if not self._task_size.is_timed:  # Tasks are small until then, so no more start than keep the workers busy.
            return _rows_in(self._unfinished) >= self._rows_ahead
        has_enough_jobs = len(ahead) >= _JOBS_AHEAD or any(job.nbytes > _LARGE_BATCH_BYTES for job in ahead)
        return has_enough_jobs and _rows_in(ahead) >= self._rows_ahead

    def _start(self, steps: list[Slots]) -> _Job:
        if self._epoch is None:
            self._epoch = steps[0].epoch
        job = self._submit(steps)
        self._unfinished.append(job)
        return job

    def _submit(self, steps: list[Slots]) -> _Job:
        """Allocates these steps' rows, and hands their tasks to the workers."""
        slots = Slots.joined(steps)
        files = None
        if slots.epoch != self._epoch:
            settled = settled_before()
            files = _FileVersions(settled, self._maker.file_versions(slots, settled))
        tensors, arrays = self._maker.empty(slots, self._allocate)
        task_rows = len(slots) if len(steps) > 1 else self._task_size.rows_in_task(slots)
        tasks_ahead = self._pool.count + self._pool.count // 4
        self._rows_ahead = max(task_rows, _ROWS_AHEAD_PER_WORKER) * tasks_ahead
        tasks = []
        for first in range(0, len(slots), task_rows):
            rows = slice(first, first + task_rows)
            tasks.append(self._pool.submit(_task, self._fill, slots[rows], _cut(arrays, rows)))
        nbytes = sum(array.nbytes for array in arrays.values())
        return _Job(steps, slots, tensors, arrays, tasks, nbytes, files)

    def _finish(self, job: _Job) -> Iterable[Batch]:
        """Returns the oldest job's batches."""
        if job.slots.epoch != self._epoch:
            self._epoch = job.slots.epoch
            self._maker.begin()
        if job.files and job.files.versions != self._maker.file_versions(job.slots, job.files.settled):
            for task in job.tasks:
                task.cancel()
            job = self._submit(job.steps)
        self._unfinished.popleft()
        try:
            batches = self._batches_of(job)
        except Exception as error:
            if len(job.steps) == 1 or isinstance(error, StalledRead):
                raise
            return self._until_error(job.steps, error)
        for batch in batches:
            batch.next_is_ready = batch is not batches[-1] or self._next_job_is_done()
        return batches

    def _until_error(self, steps: list[Slots], error: Exception) -> Iterator[Batch]:
        """Fills the steps of a task that failed one by one, so that those before the error are still delivered."""
        try:
            for slots in steps[:-1]:
                yield from self._batches_of(self._submit([slots]))
            raise error  # It is the last step's, or else it came only once.
        finally:
            del error  # Its traceback keeps this frame.

    def _next_job_is_done(self) -> bool:
        """Whether the next job can be finished without waiting.

        A job of the next epoch never can, since it is checked for changes once that epoch has begun.
        """
        if not self._unfinished:
            return False
        job = self._unfinished[0]
        return job.slots.epoch == self._epoch and all(task.done() for task in job.tasks)

    def _batches_of(self, job: _Job) -> list[Batch]:
        """Waits for a job's tasks, and makes a batch of each of its steps."""
        stats = Stats()
        for task in job.tasks:
            stats.add(self._pool.result(task))
        self._task_size.adapt(job.steps[0], self._row_cost(job, stats), self._caller_seconds)
        if len(job.steps) == 1:
            return [self._maker.finish(job.steps[0], job.tensors, job.arrays, stats)]
        delivered = [(name, tensor) for name, tensor in job.tensors.items() if name[0] != HIDDEN]
        batches = []
        first = 0
        for slots in job.steps:
            rows = slice(first, first + len(slots))
            arrays = _cut(job.arrays, rows)
            tensors = {name: rows_of(tensor, arrays[name], rows, self._allocate) for name, tensor in delivered}
            batches.append(self._maker.finish(slots, tensors, arrays, stats))
            first = rows.stop
            stats = Stats()  # The first batch has all of the task's times.
        return batches

    def _row_cost(self, job: _Job, stats: Stats) -> Cost:
        """Returns what an average row of a job took. Its seconds are never 0."""
        entries = self._maker.entries(job.slots.bucket)
        ragged = [job.arrays[name].tolist() for name, entry in entries.items() if entry.ragged]
        nbytes = job.nbytes + bytes_in_cells(ragged)
        rows = len(job.slots)
        return Cost(max(stats.working / rows, 1e-9), nbytes / rows)


def _cut(arrays: Arrays, rows: slice) -> Arrays:
    return {name: array[rows] for name, array in arrays.items()}


def _rows_in(jobs: Iterable[_Job]) -> int:
    return sum(len(job.slots) for job in jobs)


def _samples_of(steps: list[Slots]) -> set[int]:
    return {sample for slots in steps for sample in slots.samples.tolist()}


def _task(fill: Fill, slots: Slots, arrays: Arrays) -> Stats:
    """Calls `fill`, and sees to it that an error keeps neither the batch nor the workers alive."""
    try:
        return fill(slots, arrays)
    except Exception as error:
        without_our_variables(error)
        del fill, arrays  # This frame is still running, so it was not cleared.
        raise
