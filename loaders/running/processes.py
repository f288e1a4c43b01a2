"""Fills batches in worker processes. One that dies is replaced.

They last from one epoch to the next, unless they run a user's code.
"""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import os
import pickle
import threading
from collections import deque
from typing import Generator, Iterable, Iterator

from loaders.errors import SampleError, SettingError
from loaders.fields.rows import Arrays
from loaders.fields.stats import Stats
from loaders.memory import Allocate
from loaders.plan.steps import Slots
from loaders.running.builder import Batch
from loaders.running.collating import Maker
from loaders.running.prefetch import Prefetch
from loaders.running.worker import LANES, Worker, WorkerGone

log = logging.getLogger("loaders")

_ROWS_PER_TASK = 8


class Processes:
    """The thread pool stays in charge of order and errors: each of its threads hands its tasks to a process."""

    def __init__(self, builder: Maker, count: int) -> None:
        self._builder, self._count = builder, count
        self._owner: int | None = None

    def batches(self, steps: Iterable[Slots], allocate: Allocate, world_size: int) -> Generator[Batch, None, None]:
        if self._builder.runs_user_code:  # New processes get that code as it is now.
            self._owner = None
        steps = iter(steps)
        undelivered: deque[Slots] = deque()

        def noted(again: list[Slots]) -> Iterator[Slots]:
            yield from again
            for slots in steps:
                undelivered.append(slots)
                yield slots

        def run(steps: Iterable[Slots], threads: int, rows_per_task: int) -> Generator[Batch, None, None]:
            self._start_missing()
            return Prefetch(self._builder, threads, allocate, self._fill, world_size, rows_per_task).batches(steps)

        while True:
            try:
                batches = run(noted(list(undelivered)), LANES * self._count, _ROWS_PER_TASK)
                with contextlib.closing(batches):
                    for batch in batches:
                        undelivered.popleft()
                        yield batch
                        del batch
                return
            except WorkerGone as gone:
                log.warning("a worker process %s; starting another", gone.args[0])
            try:  # row by row, so that a sample that kills its worker can be named
                (batch,) = run([undelivered.popleft()], 1, 1)
            except WorkerGone as gone:
                fate, (_, table, place) = gone.args[0], self._builder.catalog.find(gone.args[1])
                what = "its batch" if self._builder.takes_whole_steps else "it"
                raise SampleError(
                    f"{table.first_path(place)}: a worker process {fate} while loading {what}, right after "
                    "another had died. The cause may be this file, your own code, too little memory, or a script "
                    'that lacks `if __name__ == "__main__":`'
                ) from None
            yield batch

    def _start_missing(self) -> None:
        """Before the pool's threads exist: a fork would copy the locks that they hold."""
        if multiprocessing.current_process().daemon:
            raise SettingError("this is a daemon process, which may start no others; use worker threads here")
        if self._owner != os.getpid():
            self._owner, self._lane_freed = os.getpid(), threading.Condition()
            self._workers: list[Worker] = []
        workers = [worker for worker in self._workers if worker.is_usable()]
        try:
            self._workers = workers + [Worker(self._builder) for _ in range(self._count - len(workers))]
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise SettingError(
                f"worker processes are not forked here, so your functions and tokenizer must be picklable: {error}"
            ) from error

    def _fill(self, slots: Slots, arrays: Arrays) -> Stats:
        with self._lane_freed:
            self._lane_freed.wait_for(lambda: any(worker.free_lanes for worker in self._workers))
            worker = max(self._workers, key=lambda worker: len(worker.free_lanes))
            lane = worker.free_lanes.pop()
        try:
            return worker.fill(lane, slots, arrays)
        finally:
            with self._lane_freed:
                worker.free_lanes.append(lane)
                self._lane_freed.notify()
