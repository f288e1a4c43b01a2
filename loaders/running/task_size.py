"""`TaskSize`: decides how many rows a worker gets at a time, from what earlier rows cost.

Python holds the GIL nearly as long for a task of one row as for a task of fifty. So larger tasks are faster, but they
take more memory: each holds all of its files, and its batches are allocated when it is handed out.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from loaders.plan.steps import Slots

_QUICK_PACE = 100e-6  # Workers that together finish a row in so few seconds are held back by the GIL.
_SAFE_LEAD = 2  # Workers that are this many times as fast as the caller need not hurry.
_JOBS_IN_A_ROW = 8
_TASKS_IN_AN_EPOCH = 2  # for each worker at least. With fewer, some would idle until the epoch ends.


class Cost(NamedTuple):
    """What one row takes."""

    seconds: float  # of a worker
    nbytes: float  # of its batch


class _Limit(NamedTuple):
    """The most that one task may have."""

    steps: int
    rows: int
    seconds: float
    nbytes: float = math.inf

    def rows_that_fit(self, cost: Cost) -> int:
        """Returns how many rows of this cost keep a task within all of the limits."""
        return int(min(self.rows, self.seconds / cost.seconds, self.nbytes / cost.nbytes))


_USUAL = _Limit(steps=1, rows=64, seconds=0.07)
_HURRIED = _Limit(steps=4, rows=480, seconds=0.07, nbytes=8 << 20)  # NumPy gives up the GIL for more than 500 rows.
_HURRIED_AND_QUICK = _Limit(steps=480, rows=480, seconds=0.15, nbytes=32 << 20)


class _Streak:
    """Whether something has been so for a number of jobs in a row. One exception does not end a long streak."""

    def __init__(self) -> None:
        self._length = 0

    def note(self, is_so: bool) -> bool:
        """Takes in one more job, and returns whether the streak holds."""
        if is_so:
            self._length = min(self._length + 1, 2 * _JOBS_IN_A_ROW)
        else:
            self._length //= 2
        return self._length >= _JOBS_IN_A_ROW


class TaskSize:
    """Decides how a step is cut into tasks, or how many steps share one.

    The workers are in a *hurry* while they have no safe lead on the caller. Only then do tasks grow beyond the usual
    size, and steps share them.

    Args:
        workers: The number of threads that take tasks.
        first_rows: The most that a task has until rows of its bucket have been timed.
        epoch_rows: About how many rows this rank takes in an epoch.
    """

    def __init__(self, workers: int, first_rows: int, epoch_rows: int) -> None:
        self._workers = workers
        self._first_rows = first_rows
        self._epoch_rows = epoch_rows
        self._costs: dict[int, Cost] = {}  # by bucket
        self._limit = _USUAL
        self._hurry = _Streak()
        self._quick = _Streak()

    @property
    def is_timed(self) -> bool:
        """Whether any rows have been timed yet."""
        return bool(self._costs)

    def rows_in_task(self, step: Slots) -> int:
        """Returns the size of the equal tasks that a step is cut into."""
        tasks = math.ceil(len(step) / self._most_rows(step))
        return math.ceil(len(step) / tasks)

    def steps_in_task(self, step: Slots) -> int:
        """Returns how many steps like this one may share a task."""
        return max(1, min(self._limit.steps, self._hurried_rows(step) // len(step)))

    def adapt(self, step: Slots, cost: Cost, caller_seconds: float) -> None:
        """Takes in what a row of this step cost, and how long the caller took for its last step."""
        if not self._workers:
            return
        self._costs[step.bucket] = cost
        pace = cost.seconds / max(2, self._workers)  # A lone worker has the same Python to save as two.
        is_quick = self._quick.note(pace < _QUICK_PACE)
        lacks_safe_lead = caller_seconds < _SAFE_LEAD * pace * len(step)
        if self._hurry.note(lacks_safe_lead):
            self._limit = _HURRIED_AND_QUICK if is_quick else _HURRIED
        else:
            self._limit = _USUAL

    def _most_rows(self, step: Slots) -> int:
        """Returns how many rows of a step's bucket a task may have now."""
        if not self._workers:
            return _USUAL.rows
        untimed = max(1, min(self._first_rows, len(step) // self._workers))
        if step.bucket not in self._costs:
            return untimed
        return max(untimed, _USUAL.rows_that_fit(self._costs[step.bucket]), self._hurried_rows(step))

    def _hurried_rows(self, step: Slots) -> int:
        """Returns how many rows of a step's bucket a hurried task may have, or 0 if there is no hurry."""
        if self._limit is _USUAL or step.bucket not in self._costs:
            return 0
        part_of_epoch = self._epoch_rows // (_TASKS_IN_AN_EPOCH * self._workers)
        return min(self._limit.rows_that_fit(self._costs[step.bucket]), part_of_epoch)


class WholeSteps(TaskSize):
    """Makes each step one task, as a `collate_fn` needs."""

    def rows_in_task(self, step: Slots) -> int:
        return len(step)

    def steps_in_task(self, step: Slots) -> int:
        return 1
