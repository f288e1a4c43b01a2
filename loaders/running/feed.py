"""`Feed`: this rank's share of the plan, and the workers that fill it."""

from __future__ import annotations

import contextlib
import dataclasses
from functools import cached_property
from typing import Any, Generator, Iterable, Iterator

from loaders.memory import Allocate
from loaders.plan.portions import PortionPlan
from loaders.plan.rest import Rest
from loaders.plan.steps import Plan, Position, Slots
from loaders.running.batch import Batch
from loaders.running.budget import DamageLedger
from loaders.running.builder import Builder
from loaders.running.collating import Collate
from loaders.running.ranks import Ranks, launcher_ranks
from loaders.running.traits import Traits
from loaders.running.workers import Workers


@dataclasses.dataclass
class ChangedEpoch:
    """What is left of an epoch in which data or settings were changed, if there is one. Loading state sets it."""

    rest: Rest | None = None


@dataclasses.dataclass(frozen=True)
class Feed:
    """What a device adapter draws its batches from. It has no position of its own.

    `dataclasses.replace` and pickle copy only these attributes. A copy starts its own workers once it needs some.

    Attributes:
        builder: Fills the batches.
        ledger: Holds their damage against the error budget.
        batch_size: On one rank.
        shuffle: Whether each epoch has a new random order.
        drop_last: Whether each bucket's last, partial step is dropped.
        workers: The number of threads or processes.
        processes: Whether they are processes.
        fixed_ranks: The ranks, unless they are to be the launcher's.
        fixed_shape: Whether a partial step is filled up even on one rank.
        repeats_one_batch: Whether the data is synthetic, so that a device makes one batch and repeats it.
        repeats_first_epoch: Whether every epoch has the first one's batches. Epochs are still counted as usual.
        traits: What the report's advice depends on.
        collate: The user's `collate_fn`.
        changed_epoch: It is shared with the copies that `dataclasses.replace` makes, so all follow loaded state.
    """

    builder: Builder
    ledger: DamageLedger
    batch_size: int
    shuffle: bool
    drop_last: bool
    workers: int
    processes: bool = False
    fixed_ranks: Ranks | None = None
    fixed_shape: bool = False
    repeats_one_batch: bool = False
    repeats_first_epoch: bool = False
    traits: Traits = Traits()
    collate: Collate | None = None
    changed_epoch: ChangedEpoch = dataclasses.field(default_factory=ChangedEpoch)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the cached properties, which hold workers and batches."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def ranks(self) -> Ranks:
        """This process's rank, and the number of ranks.

        They are looked up at each use, since frameworks often set up their processes after the loader is built.
        """
        return self.fixed_ranks or launcher_ranks()

    @property
    def plan(self) -> Plan:
        """The plan of whole epochs, for the ranks as they are now."""
        world_size = self.ranks.world_size
        fill_last = self.fixed_shape or world_size > 1
        kind = PortionPlan if self.builder.arrangement.rows else Plan
        return kind(self.builder.arrangement, self.batch_size * world_size, self.shuffle, self.drop_last, fill_last)

    def fingerprint(self) -> dict[str, Any]:
        """Returns what saved state must match. Ranks, workers, device and dtype do not change the samples."""
        arrangement = self.builder.arrangement
        fingerprint = {
            **self.builder.fingerprint(),
            **arrangement.settings,
            **arrangement.fingerprint(),
            "global batch": self.plan.global_batch,
            "shuffle": self.shuffle,
            "drop_last": self.drop_last,
        }
        if self.repeats_first_epoch:
            fingerprint["fixed"] = True
        return fingerprint

    def rest_at(self, position: Position) -> Rest | None:
        """Returns the rest of a changed epoch, if this position lies in it."""
        rest = self.changed_epoch.rest
        return rest if rest and rest.holds(position) else None

    def steps(self, start: Position) -> Iterator[Slots]:
        """Returns the steps over all ranks, from `start` to the end of its epoch."""
        if rest := self.rest_at(start):
            return rest.plan(self.plan).steps(rest.within(start))
        return self.plan.steps(start)

    def slots(self, start: Position) -> Iterator[Slots]:
        """Returns this rank's rows of each step, from `start` to the end of its epoch."""
        ranks = self.ranks
        if not self.repeats_first_epoch:
            return (step.part(*ranks) for step in self.steps(start))
        # They get their real epoch back, since prefetch must know where one pass ends and the next begins.
        steps = self.steps(start._replace(epoch=0))
        return (dataclasses.replace(step.part(*ranks), epoch=start.epoch) for step in steps)

    def slots_onward(self, start: Position) -> Iterator[Slots]:
        """Yields the same through all later epochs, so that batches are prefetched across an epoch's end.

        A user's code never runs ahead of its epoch, so with any the steps stop at the end of this one.
        """
        if self.builder.runs_user_code or self.collate is not None:
            yield from self.slots(start)
            return
        last_step = len(self.plan) - 1
        while True:
            for step, slots in enumerate(self.slots(start), start.step):
                yield dataclasses.replace(slots, next_epoch_follows=True) if step == last_step else slots
            start = start.next_epoch()

    def fill(self, steps: Iterable[Slots], allocate: Allocate | None = None) -> Generator[Batch, None, None]:
        """Yields a batch for each of `steps`, in host memory from `allocate`."""
        batches = self._workers.batches(steps, allocate, self.batch_size, self.ranks.world_size)
        with contextlib.closing(batches):
            yield from map(self._within_budget, batches)

    def one(self, sample: int, seed: int = 0, bucket: int = 0) -> Batch:
        """Returns a batch of one sample, for datasets that are read item by item."""
        return self._within_budget(self.builder.one(sample, seed, bucket))

    @property
    def for_transfer(self) -> Feed:
        """The feed for a device that calls `finish_on_device`. Its workers leave pixels as uint8.

        A `collate_fn` must get finished rows, so with one it is this very feed.
        """
        return self._unfinished if self.collate is None else self

    def finish_on_device(self, batch: Batch) -> None:
        """Completes a batch from `for_transfer`, which is on the device by now."""
        if self.collate is None:
            self.builder.finish_on_device(batch)

    @cached_property
    def synthetic_batches(self) -> dict[str, Batch]:
        """With `repeats_one_batch`, where a device keeps that batch under its name, from one epoch to the next."""
        return {}

    @cached_property
    def _unfinished(self) -> Feed:
        return dataclasses.replace(self, builder=self.builder.for_transfer())

    @cached_property
    def _workers(self) -> Workers:
        return Workers(self.builder, self.workers, self.processes, self.collate)

    def _within_budget(self, batch: Batch) -> Batch:
        """Returns the batch, unless its damage takes the run past the error budget."""
        self.ledger.add(batch.stats.samples, batch.stats.replaced, batch.damage)
        return batch
