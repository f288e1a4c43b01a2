"""`Workers`: chooses who fills a feed's batches: threads, processes or the caller."""

from __future__ import annotations

import contextlib
import time
from functools import partial
from typing import Generator, Iterable

from loaders.memory import Allocate, RecyclingAllocator
from loaders.plan.steps import Slots
from loaders.running.batch import Batch
from loaders.running.builder import Builder
from loaders.running.collating import Collate, Collating, Maker
from loaders.running.prefetch import Fill, Prefetch
from loaders.running.processes import Processes
from loaders.running.read_ahead import fetchers_of, read_ahead


class Workers:
    """A feed's workers. It keeps the processes and the batches' memory from one epoch to the next."""

    def __init__(self, builder: Builder, count: int, are_processes: bool, collate: Collate | None = None) -> None:
        self._builder = builder
        self._maker: Maker = builder
        if collate is not None:
            self._maker = Collating(builder, collate, is_caller_alone=are_processes or not count)
        self._count = count
        self._processes = Processes(self._maker, count) if count and are_processes else None
        self._allocator = RecyclingAllocator()

    def batches(
        self, steps: Iterable[Slots], allocate: Allocate | None, batch_size: int, world_size: int
    ) -> Generator[Batch, None, None]:
        """Yields a batch for each step, in host memory from `allocate`."""
        builder = self._builder
        builder.begin()
        steps = map(builder.without_excluded, steps)  # This comes first, so that those are not fetched.
        with contextlib.ExitStack() as stack:
            if fetchers_of(builder.catalog):
                steps = stack.enter_context(contextlib.closing(read_ahead(builder, steps, batch_size, world_size)))
            yield from self._filled(steps, allocate or self._allocator, world_size)

    def _filled(self, steps: Iterable[Slots], allocate: Allocate, world_size: int) -> Generator[Batch, None, None]:
        if self._processes:
            return self._processes.batches(steps, allocate, world_size)
        fill: Fill = self._maker.fill
        if not self._count:  # The calling thread hands its reads to another, whose CPU time must count too.
            fill = partial(self._maker.fill, is_alone=True, cpu_time=time.process_time)
        return Prefetch(self._maker, self._count, allocate, fill, world_size).batches(steps)
