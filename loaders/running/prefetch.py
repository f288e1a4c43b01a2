"""Keeps workers a bounded distance ahead of the caller, from one epoch into the next."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import threading
import weakref
from collections import deque
from concurrent.futures import Future
from time import perf_counter
from typing import Any, Callable, Generator, Iterable, Iterator, NamedTuple

import numpy as np
import torch

from loaders.fields.field import Arrays, Name, Stats
from loaders.memory import Allocate, rows_of
from loaders.parallel.threads import Pool, in_order
from loaders.plan.steps import Slots
from loaders.running.builder import Batch, Builder
from loaders.running.failures import without_our_variables
from loaders.storage.files import settled_before

_JOBS_AHEAD = 2
_ROWS_AHEAD_PER_WORKER = 4
_LARGE_BATCH_BYTES = 512 << 20  # Only one such batch is prepared ahead.
_TASK_SECONDS = 0.07  # The GIL is held about as long for a task of one row as for a task of five.
_LARGEST_TASK = 32  # rows; a task holds all of its files in memory
# Python's cost for a task outweighs that of a small batch from a cache. If that keeps the caller waiting for a
# number of steps in a row, several steps share a task.
_QUICK_ROW_SECONDS, _HURRIED_STEPS, _SHARED_ROWS, _SHARED_BYTES = 200e-6, 32, 256, 32 << 20
_LOOK_SECONDS = 0.05, 0.25  # between two looks at the GIL: at first, and in a long run
_HELD_SECONDS = 0.003  # Python takes the GIL from a thread after 5 ms. Our own code gives it up far sooner.
_SLOWING, _IDLE_LOOKS = 50, 20
_SCHEDULER_TOTALS = "/proc/thread-self/schedstat"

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
        self._gil: _GilWatch | None = None

    def watching_gil(self, steps: Iterable[Slots]) -> Generator[Batch, None, None]:
        """The same as `batches`, for workers that share the caller's GIL."""
        self._gil = _GilWatch()
        return self.batches(steps)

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
            if self._gil:
                self._gil.ended.set()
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
        early = None if self._epoch == slots.epoch else (settled, self._builder.outside_state(slots, settled))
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
        if self._gil:
            self._gil.follow(tasks[-1])
        return _Job(steps, slots, tensors, arrays, tasks, sum(array.nbytes for array in arrays.values()), began_early)

    def _finish(self, job: _Job) -> Iterable[Batch]:
        if job.slots.epoch != self._epoch:
            self._epoch = job.slots.epoch
            self._builder.begin()
        if job.began_early and job.began_early[1] != self._builder.outside_state(job.slots, job.began_early[0]):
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
        while self._gil and self._gil.looks:
            stats.gil_looks += 1
            stats.gil_held += self._gil.looks.popleft()
        self._adapt(job, stats.working / len(job.slots))
        if len(job.steps) == 1:
            return [self._builder.finish(job.steps[0], job.tensors, job.arrays, stats)]
        batches: list[Batch] = []
        edges = list(itertools.accumulate(map(len, job.steps), initial=0))
        for slots, cut in zip(job.steps, map(slice, edges, edges[1:])):
            arrays = {name: array[cut] for name, array in job.arrays.items()}
            tensors = {name: rows_of(each, arrays[name], cut, self._allocate) for name, each in job.tensors.items()}
            batches.append(self._builder.finish(slots, tensors, arrays, Stats() if batches else stats))
        return batches

    def _adapt(self, job: _Job, row_seconds: float) -> None:
        """Quick rows are handed out in larger tasks."""
        if self._pool.count:
            self._fewest_rows = max(1, min(int(_TASK_SECONDS / (row_seconds + 1e-9)), _LARGEST_TASK))
            is_hurried = row_seconds < _QUICK_ROW_SECONDS and self._caller_seconds < row_seconds * len(job.steps[0])
            self._hurried_steps = (
                min(_HURRIED_STEPS * 2, self._hurried_steps + 1) if is_hurried else self._hurried_steps // 2
            )
            most_rows = min(_SHARED_ROWS, _SHARED_BYTES * len(job.slots) // job.nbytes)
            self._shared_rows = most_rows if self._hurried_steps >= _HURRIED_STEPS else 0


class _GilWatch:
    """Tries now and then to take the GIL, on a thread of its own, while the workers have tasks.

    A worker's own clocks cannot tell a wait for the GIL from a wait for a disk. This thread needs nothing but the GIL.
    """

    def __init__(self) -> None:
        self.looks: deque[bool] = deque()  # Each says whether the GIL was held.
        self.ended = threading.Event()
        self._began, self._is_watching = perf_counter(), False

    def follow(self, last_task: Future[Stats]) -> None:
        self._last_task = weakref.ref(last_task)  # A failed task would keep its batch.
        if not self._is_watching:
            self._is_watching = True
            threading.Thread(target=self._watch, name="watching the GIL", daemon=True).start()

    def _watch(self) -> None:
        idle_looks, (shortest, longest), queued = 0, _LOOK_SECONDS, _waited_for_a_core()
        while idle_looks < _IDLE_LOOKS:
            start, pause = perf_counter(), min(longest, shortest + (perf_counter() - self._began) / _SLOWING)
            if self.ended.wait(pause):
                break
            before, queued = queued, _waited_for_a_core()
            if before is None or queued is None:
                waited = _seconds_to_regain_gil()
            else:  # Whatever else made this thread late was the GIL.
                waited = perf_counter() - start - pause - (queued - before)
            idle_looks = 0 if self._workers_have_tasks() else idle_looks + 1
            if not idle_looks:
                self.looks.append(waited > _HELD_SECONDS)
        self._is_watching = False

    def _workers_have_tasks(self) -> bool:
        task = self._last_task()
        return task is not None and not task.done()


def _waited_for_a_core() -> float | None:
    """This thread's seconds so far. Only Linux tells."""
    with contextlib.suppress(OSError), open(_SCHEDULER_TOTALS, "rb", buffering=0) as file:
        _, nanoseconds, turns = map(int, file.read(100).split())
        return nanoseconds / 1e9 if turns else None
    return None


def _seconds_to_regain_gil() -> float:
    """Hashing lets go of it without leaving the core. With no core idle, this often misses a holder."""
    start = perf_counter()
    hashlib.sha256(bytes(1 << 18))
    return perf_counter() - start


def _task(fill: Fill, slots: Slots, arrays: Arrays) -> Stats:
    try:
        return fill(slots, arrays)
    except Exception as error:
        without_our_variables(error)
        del fill, arrays
        raise
