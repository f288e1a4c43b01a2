"""`TaskSize`: decides how many rows a worker gets at a time, from how long earlier rows took.

Python holds the GIL nearly as long for a task of one row as for a task of fifty. So larger tasks are faster, but they
take more memory: each holds all of its files, and its batches are allocated when it is handed out.
"""

from __future__ import annotations

import math
from typing import NamedTuple

_QUICK_PACE = 100e-6  # Workers that together finish a row in so few seconds are held back by the GIL.
_JOBS_IN_A_ROW = 8
_TASKS_IN_AN_EPOCH = 2  # for each worker at least. With fewer, some would idle until the epoch ends.


class _Limit(NamedTuple):
    """The most that one task may have."""

    rows: int
    seconds: float
    nbytes: float = math.inf  # of its part of the batches

    def rows_that_fit(self, row_seconds: float, row_bytes: float) -> int:
        return int(min(self.rows, self.seconds / row_seconds, self.nbytes / row_bytes))


_USUAL = _Limit(64, 0.07)
_WHILE_CALLER_WAITS = _Limit(480, 0.07, 8 << 20)  # NumPy gives up the GIL for more than 500 rows.
_AT_QUICK_PACE = _Limit(480, 0.15, 32 << 20)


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
    """Tasks grow beyond the usual size, and steps share them, only while the workers keep the caller waiting.

    Attributes:
        is_timed: Whether any rows have been timed. Until then, a task has at most `first_rows`.
        shared_rows: Steps share a task as long as they have no more rows than this together.
    """

    def __init__(self, workers: int, first_rows: int, samples: int) -> None:
        self.is_timed = False
        self.shared_rows = 0
        self._workers = workers
        self._first_rows = first_rows
        self._samples = samples
        self._wanted_rows = 1 if workers else _USUAL.rows
        self._waiting = _Streak()
        self._quick = _Streak()

    def rows_for(self, count: int) -> int:
        """Returns the size of the equal tasks that a step of `count` rows is cut into."""
        fair_share = count // max(1, self._workers)
        most = max(self._wanted_rows, min(self._first_rows, fair_share))
        tasks = math.ceil(count / most)
        return math.ceil(count / tasks)

    def adapt(self, row_seconds: float, row_bytes: float, caller_row_seconds: float) -> None:
        """Takes in what a row of the last job cost: a worker's time, the batch's memory, and the caller's own time."""
        if not self._workers:
            return
        self.is_timed = True
        row_seconds += 1e-9
        pace = row_seconds / max(2, self._workers)
        is_quick = self._quick.note(pace < _QUICK_PACE)
        self.shared_rows = 0
        if self._waiting.note(caller_row_seconds < 2 * pace):
            limit = _AT_QUICK_PACE if is_quick else _WHILE_CALLER_WAITS
            part_of_epoch = self._samples // (_TASKS_IN_AN_EPOCH * self._workers)
            self.shared_rows = min(limit.rows_that_fit(row_seconds, row_bytes), part_of_epoch)
        self._wanted_rows = max(1, self.shared_rows, _USUAL.rows_that_fit(row_seconds, row_bytes))
