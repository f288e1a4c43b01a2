"""Keeps workers a bounded distance ahead of the caller, from one epoch into the next."""

from __future__ import annotations

from collections import deque
from concurrent.futures import Future
from typing import Any, Callable, Generator, Iterable, NamedTuple

import numpy as np
import torch

from loaders.fields.field import Arrays, Name, Stats
from loaders.memory import Allocate
from loaders.parallel.threads import Pool, in_order
from loaders.plan.steps import Slots
from loaders.running.builder import Batch, Builder
from loaders.running.failures import without_our_variables
from loaders.storage.files import settled_before

_BATCHES_AHEAD = 2
_ROWS_AHEAD_PER_WORKER = 4
_LARGE_BATCH_BYTES = 512 << 20  # Only one such batch is prepared ahead.
_TASK_SECONDS = 0.07  # The GIL is held about as long for a task of one row as for a task of five.
_LARGEST_TASK = 32  # rows; a task holds all of its files in memory

Fill = Callable[[Slots, Arrays], Stats]


class _Job(NamedTuple):
    """One batch that is being filled."""

    slots: Slots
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
        self._rows_ahead = 0
        self._epoch: int | None = None  # of the batch that the caller last asked for
        self._unfinished: deque[Slots] = deque()

    def batches(self, steps: Iterable[Slots]) -> Generator[Batch, None, None]:
        try:
            yield from in_order(steps, self._start, self._finish, self._has_room)
        except Exception as error:
            without_our_variables(error)
            raise
        finally:
            self._pool.close()

    def _has_room(self, ahead: deque[_Job], upcoming: Slots) -> bool:
        enough_batches = len(ahead) >= _BATCHES_AHEAD or any(job.nbytes > _LARGE_BATCH_BYTES for job in ahead)
        if not self._pool.count or (enough_batches and sum([len(job.slots) for job in ahead]) >= self._rows_ahead):
            return False
        # A sample waits for its turn in the epoch before, which may yet put it in a cache or find it damaged.
        earlier = [slots.samples for slots in self._unfinished if slots.epoch != upcoming.epoch]
        return not earlier or set(upcoming.samples.tolist()).isdisjoint(np.concatenate(earlier).tolist())

    def _start(self, slots: Slots) -> _Job:
        self._unfinished.append(slots)
        if self._epoch is None:
            self._epoch = slots.epoch
        if slots.epoch == self._epoch:
            return self._submit(slots, None)
        settled = settled_before()
        return self._submit(slots, (settled, self._builder.outside_state(slots, settled)))

    def _submit(self, slots: Slots, began_early: tuple[int, Any] | None) -> _Job:
        (tensors, arrays), count, workers = self._builder.empty(slots, self._allocate), len(slots), self._pool.count
        rows = max(self._fewest_rows, min(self._task_rows, count // max(1, workers)))
        rows = -(-count // -(-count // rows))  # There are as many tasks, but of even size.
        self._rows_ahead = max(rows, _ROWS_AHEAD_PER_WORKER) * (workers + workers // 4)
        parts = [(slots, arrays)]
        if rows < count:
            cuts = [slice(start, start + rows) for start in range(0, count, rows)]
            parts = [(slots[cut], {name: array[cut] for name, array in arrays.items()}) for cut in cuts]
        tasks = [self._pool.submit(_task, self._fill, *part) for part in parts]
        return _Job(slots, tensors, arrays, tasks, sum([array.nbytes for array in arrays.values()]), began_early)

    def _finish(self, job: _Job) -> Batch:
        if job.slots.epoch != self._epoch:
            self._epoch = job.slots.epoch
            self._builder.begin()
        if job.began_early and job.began_early[1] != self._builder.outside_state(job.slots, job.began_early[0]):
            for task in job.tasks:
                task.cancel()
            job = self._submit(job.slots, None)
        stats, *others = map(self._pool.result, job.tasks)
        for other in others:
            stats.add(other)
        if self._pool.count:  # Quick rows are handed out in larger tasks.
            self._fewest_rows = max(1, min(int(_TASK_SECONDS * stats.samples / (stats.working + 1e-9)), _LARGEST_TASK))
        self._unfinished.popleft()
        return self._builder.finish(job.slots, job.tensors, job.arrays, stats)


def _task(fill: Fill, slots: Slots, arrays: Arrays) -> Stats:
    try:
        return fill(slots, arrays)
    except Exception as error:
        without_our_variables(error)
        del fill, arrays
        raise
