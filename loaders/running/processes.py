"""`Processes`: fills batches in worker processes, and replaces one that dies."""

from __future__ import annotations

import contextlib
import itertools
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
from loaders.running.batch import Batch
from loaders.running.collating import Maker
from loaders.running.prefetch import Prefetch
from loaders.running.worker import CHANNELS, Worker, WorkerGone

log = logging.getLogger("loaders")

_ROWS_PER_TASK = 8


class Processes:
    """A loader's worker processes. They last from one epoch to the next, unless they run a user's code.

    The thread pool stays in charge of order and errors: each of its threads hands its tasks to a process.
    """

    def __init__(self, maker: Maker, count: int) -> None:
        self._maker = maker
        self._count = count
        self._owner_pid: int | None = None  # of the process that started the workers. A fork must start its own.

    def batches(self, steps: Iterable[Slots], allocate: Allocate, world_size: int) -> Generator[Batch, None, None]:
        """Yields a batch for each step.

        If a worker dies, the oldest undelivered step is filled again by itself, and then the others as usual.
        """
        if self._maker.runs_user_code:  # New processes get that code as it is now.
            self._owner_pid = None
        steps = iter(steps)
        undelivered: deque[Slots] = deque()
        while True:
            to_fill = itertools.chain(list(undelivered), _noted_in(undelivered, steps))
            batches = self._prefetched(to_fill, allocate, world_size, CHANNELS * self._count, _ROWS_PER_TASK)
            try:
                with contextlib.closing(batches):
                    for batch in batches:
                        undelivered.popleft()
                        yield batch
                        del batch
                return
            except WorkerGone as gone:
                log.warning("a worker process %s; starting another", gone.fate)
            yield self._row_by_row(undelivered.popleft(), allocate, world_size)

    def _row_by_row(self, step: Slots, allocate: Allocate, world_size: int) -> Batch:
        """Fills a step with one row under way at a time, so that a sample that kills its worker can be named."""
        try:
            (batch,) = self._prefetched([step], allocate, world_size, threads=1, task_rows=1)
        except WorkerGone as gone:
            _, table, row = self._maker.catalog.find(gone.sample)
            what = "its batch" if self._maker.takes_whole_steps else "it"
            raise SampleError(
                f"{table.first_path(row)}: a worker process {gone.fate} while loading {what}, right after "
                "another had died. The cause may be this file, your own code, too little memory, or a script "
                'that lacks `if __name__ == "__main__":`'
            ) from None
        return batch

    def _prefetched(
        self, steps: Iterable[Slots], allocate: Allocate, world_size: int, threads: int, task_rows: int
    ) -> Generator[Batch, None, None]:
        """Returns a run of batches from a full set of workers."""
        self._start_missing()
        return Prefetch(self._maker, threads, allocate, self._fill, world_size, task_rows).batches(steps)

    def _start_missing(self) -> None:
        """Starts workers until there are enough.

        Call it before the pool's threads exist: a fork would copy the locks that they hold.
        """
        if multiprocessing.current_process().daemon:
            raise SettingError("this is a daemon process, which may start no others; use worker threads here")
        if self._owner_pid != os.getpid():
            self._owner_pid = os.getpid()
            self._channel_freed = threading.Condition()
            self._workers: list[Worker] = []
        usable = [worker for worker in self._workers if worker.is_usable()]
        try:
            self._workers = usable + [Worker(self._maker) for _ in range(self._count - len(usable))]
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise SettingError(
                f"worker processes are not forked here, so your functions and tokenizer must be picklable: {error}"
            ) from error

    def _fill(self, slots: Slots, arrays: Arrays) -> Stats:
        """Has the least busy worker do a task. It runs on a thread of the pool."""
        with self._channel_freed:
            self._channel_freed.wait_for(lambda: any(worker.free_channels for worker in self._workers))
            worker = max(self._workers, key=lambda worker: len(worker.free_channels))
            channel = worker.free_channels.pop()
        try:
            return worker.fill(channel, slots, arrays)
        finally:
            with self._channel_freed:
                worker.free_channels.append(channel)
                self._channel_freed.notify()


def _noted_in(taken: deque[Slots], steps: Iterator[Slots]) -> Iterator[Slots]:
    """Yields the steps, and appends each to `taken`."""
    for slots in steps:
        taken.append(slots)
        yield slots
