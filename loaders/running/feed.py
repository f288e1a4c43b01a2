"""This rank's share of the plan, and the workers that fill it."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from functools import cached_property
from typing import Any, Generator, Iterable, Iterator

from loaders.memory import Allocate
from loaders.plan.portions import PortionPlan
from loaders.plan.rest import Rest
from loaders.plan.steps import Plan, Position, Slots
from loaders.running.budget import DamageLedger
from loaders.running.builder import Batch, Builder
from loaders.running.collating import Collate
from loaders.running.ranks import Ranks, launcher_ranks
from loaders.running.traits import Traits
from loaders.running.workers import Workers


@dataclasses.dataclass
class Course:
    """What loaded state decides besides the position. A feed shares it with its copies."""

    rest: Rest | None = None  # of the epoch in which data or settings were changed


@dataclasses.dataclass(frozen=True)
class Feed:
    """What a device adapter draws its batches from. It is picklable, and has no position of its own."""

    builder: Builder
    ledger: DamageLedger
    batch_size: int
    shuffle: bool
    drop_last: bool
    workers: int
    processes: bool = False
    fixed_ranks: Ranks | None = None
    fixed_shape: bool = False  # The last step is filled up, even on one rank.
    repeats_one_batch: bool = False
    traits: Traits = Traits()
    collate: Collate | None = None
    course: Course = dataclasses.field(default_factory=Course)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @cached_property
    def for_transfer(self) -> Feed:
        """The same samples with uint8 pixels, where a device can finish converting them."""
        return dataclasses.replace(self, builder=self.builder.for_transfer() if self.collate is None else self.builder)

    def finish_on_device(self, batch: Batch) -> None:
        """Completes a batch from `for_transfer`, which is on the device by now. A `collate_fn` got finished rows."""
        if self.collate is None:
            self.builder.finish_on_device(batch)

    @cached_property
    def repeated(self) -> list[Batch]:
        """The one batch of synthetic data, once a device has made it."""
        return []

    @cached_property
    def _workers(self) -> Workers:
        return Workers(self.builder, self.workers, self.processes, self.collate)

    @property
    def ranks(self) -> Ranks:
        """They are looked up at each use, since frameworks often set up their processes after the loader is built."""
        return self.fixed_ranks or launcher_ranks()

    @property
    def plan(self) -> Plan:
        world_size = self.ranks.world_size
        fill_last = self.fixed_shape or world_size > 1
        kind = PortionPlan if self.builder.arrangement.rows else Plan
        return kind(self.builder.arrangement, self.batch_size * world_size, self.shuffle, self.drop_last, fill_last)

    def fingerprint(self) -> dict[str, Any]:
        """Leaves out what does not change the samples: ranks, workers, device and dtype."""
        arrangement = self.builder.arrangement
        return {
            **self.builder.fingerprint(),
            **arrangement.settings,
            **arrangement.fingerprint(),
            "global batch": self.plan.global_batch,
            "shuffle": self.shuffle,
            "drop_last": self.drop_last,
        }

    def rest_at(self, position: Position) -> Rest | None:
        rest = self.course.rest
        return rest if rest and rest.holds(position) else None

    def steps(self, start: Position) -> Iterator[Slots]:
        """The steps over all ranks, from `start` to the end of its epoch."""
        plan, rest = self.plan, self.rest_at(start)
        return rest.plan(plan).steps(rest.within(start)) if rest else plan.steps(start)

    def slots(self, start: Position) -> Iterator[Slots]:
        """This rank's slice of each step, from `start` to the end of its epoch."""
        ranks = self.ranks
        return (step.part(*ranks) for step in self.steps(start))

    def slots_onward(self, start: Position) -> Iterator[Slots]:
        """The same, through all later epochs, so that batches are prefetched across an epoch's end.

        A user's code never runs ahead of its epoch, so with any the steps stop at the end of this one.
        """
        if self.builder.runs_user_code or self.collate is not None:
            yield from self.slots(start)
            return
        last = len(self.plan) - 1
        later = (Position(start.seed, epoch, 0) for epoch in itertools.count(start.epoch + 1))
        for position in itertools.chain([start], later):
            for step, slots in enumerate(self.slots(position), position.step):
                yield dataclasses.replace(slots, next_epoch_follows=True) if step == last else slots

    def fill(self, steps: Iterable[Slots], allocate: Allocate | None = None) -> Generator[Batch, None, None]:
        """A batch for each of `steps`, in host memory from `allocate`."""
        batches = self._workers.batches(steps, allocate, self.batch_size, self.ranks.world_size)
        with contextlib.closing(batches):
            yield from map(self._within_budget, batches)

    def one(self, sample: int, seed: int = 0, bucket: int = 0) -> Batch:
        """Returns a batch of one sample, for datasets that are read item by item."""
        return self._within_budget(self.builder.one(sample, seed, bucket))

    def _within_budget(self, batch: Batch) -> Batch:
        self.ledger.add(batch.stats.samples, batch.stats.replaced, batch.damage)
        return batch
