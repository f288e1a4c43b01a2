"""This rank's view of the plan, and the work of filling it. Picklable, and without a position of its own."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Generator, Iterable, Iterator

from loaders.engine.batch import Batch
from loaders.engine.memory import Allocate, RecyclingAllocator
from loaders.engine.processes import Processes
from loaders.engine.producer import Producer
from loaders.engine.ranks import Ranks, launcher_ranks
from loaders.engine.threads import fill_batches
from loaders.plan.steps import Plan, Position, Slots

_SAMPLES_AHEAD = 1024


@dataclass(frozen=True)
class Feed:
    producer: Producer
    batch_size: int
    shuffle: bool
    drop_last: bool
    workers: int
    fixed_ranks: Ranks | None = None
    fixed_shape: bool = False
    processes: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def for_transfer(self) -> Feed:
        return replace(self, producer=self.producer.for_transfer())

    @cached_property
    def _allocator(self) -> Allocate:
        return RecyclingAllocator()

    @cached_property
    def _worker_processes(self) -> Processes:
        return Processes(self.producer, self.workers)

    @property
    def ranks(self) -> Ranks:
        """Looked up at each use, since frameworks often set up their processes after the loader is built."""
        return self.fixed_ranks or launcher_ranks()

    @property
    def plan(self) -> Plan:
        world_size = self.ranks.world_size
        fill_last = self.fixed_shape or world_size > 1
        return Plan(self.producer.arrangement, self.batch_size * world_size, self.shuffle, self.drop_last, fill_last)

    def fingerprint(self) -> dict[str, Any]:
        """Leaves out what does not change the samples: ranks, workers, device and dtype."""
        arrangement = self.producer.arrangement
        return {
            **self.producer.fingerprint(),
            **arrangement.settings,
            "arrangement": f"{arrangement.size} in {len(arrangement.buckets)} buckets, {arrangement.digest}",
            "window": arrangement.locality and arrangement.locality.description,
            "global batch": self.plan.global_batch,
            "shuffle": self.shuffle,
            "drop_last": self.drop_last,
        }

    def slots(self, start: Position) -> Iterator[Slots]:
        """This rank's slice of each step, from `start` to the end of its epoch."""
        ranks = self.ranks
        return (step.part(*ranks) for step in self.plan.steps(start))

    def fill(self, groups: Iterable[Slots], allocate: Allocate | None = None) -> Generator[Batch, None, None]:
        self.producer.begin()
        allocate = allocate or self._allocator
        locality, ranks = self.producer.arrangement.locality, self.ranks.world_size
        groups = self.producer.read_ahead(
            groups, locality.stage_samples(self.batch_size * ranks) // ranks if locality else _SAMPLES_AHEAD
        )
        if self.processes and self.workers:
            batches = self._worker_processes.fill(groups, allocate)
        else:
            batches = fill_batches(self.producer, groups, self.workers, allocate)
        with contextlib.closing(groups), contextlib.closing(batches):
            yield from map(self.producer.review, batches)
