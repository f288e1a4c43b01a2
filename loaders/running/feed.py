"""This rank's share of the plan, and the workers that fill it."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import logging
import os
import time
from functools import cached_property, lru_cache, partial
from typing import Any, Generator, Iterable, Iterator, NamedTuple

import torch.distributed

from loaders.checks import whole_number
from loaders.errors import SettingError
from loaders.memory import Allocate, RecyclingAllocator
from loaders.plan.portions import PortionPlan
from loaders.plan.rest import Rest
from loaders.plan.shares import ORDER_VERSION
from loaders.plan.steps import Plan, Position, Slots
from loaders.running.budget import DamageLedger
from loaders.running.builder import Batch, Builder
from loaders.running.prefetch import Prefetch
from loaders.running.processes import Processes
from loaders.running.read_ahead import read_ahead

log = logging.getLogger("loaders")

# An sbatch script is one task, though it has SLURM_NTASKS too. Only srun sets the step's count.
_SLURM_VARIABLES = "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"
_LAUNCHER_VARIABLES = (("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), _SLURM_VARIABLES)


@dataclasses.dataclass
class Course:
    """What loaded state decides besides the position. A feed shares it with its copies."""

    order_version: int = ORDER_VERSION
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
    course: Course = dataclasses.field(default_factory=Course)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @cached_property
    def for_transfer(self) -> Feed:
        """The same samples with uint8 pixels, where a device can finish converting them."""
        return dataclasses.replace(self, builder=self.builder.as_bytes())

    @property
    def is_converted_on_device(self) -> bool:
        return "for_transfer" in vars(self)

    @cached_property
    def _allocator(self) -> Allocate:
        return RecyclingAllocator()

    @cached_property
    def _worker_processes(self) -> Processes:
        return Processes(self.builder, self.workers)

    @property
    def ranks(self) -> Ranks:
        """They are looked up at each use, since frameworks often set up their processes after the loader is built."""
        return self.fixed_ranks or _launcher_ranks()

    @property
    def plan(self) -> Plan:
        world_size = self.ranks.world_size
        fill_last = self.fixed_shape or world_size > 1
        kind = PortionPlan if self.builder.arrangement.rows else Plan
        rows, version = self.batch_size * world_size, self.course.order_version
        return kind(self.builder.arrangement, rows, self.shuffle, self.drop_last, fill_last, version)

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
        """The same, through all later epochs. Batches from these are prefetched across an epoch's end."""
        last = len(self.plan) - 1
        later = (Position(start.seed, epoch, 0) for epoch in itertools.count(start.epoch + 1))
        for position in itertools.chain([start], later):
            for step, slots in enumerate(self.slots(position), position.step):
                yield dataclasses.replace(slots, leads_on=True) if step == last else slots

    def fill(self, steps: Iterable[Slots], allocate: Allocate | None = None) -> Generator[Batch, None, None]:
        """A batch for each of `steps`, in host memory from `allocate`."""
        self.builder.begin()
        steps = map(self.builder.without_excluded, steps)  # This comes first, so that they are not fetched.
        allocate = allocate or self._allocator
        with contextlib.ExitStack() as stack:
            if any(table.reader.fetcher for table in self.builder.catalog.tables):
                steps = read_ahead(self.builder, steps, self.batch_size, self.ranks.world_size)
                stack.callback(steps.close)
            if self.processes and self.workers:
                batches = self._worker_processes.batches(steps, allocate)
            elif self.workers:
                batches = Prefetch(self.builder, self.workers, allocate, self.builder.fill).watching_gil(steps)
            else:  # The calling thread hands its reads to another, whose CPU time must count too.
                fill = partial(self.builder.fill, cpu_time=time.process_time)
                batches = Prefetch(self.builder, 0, allocate, fill).batches(steps)
            stack.callback(batches.close)
            yield from map(self._within_budget, batches)

    def one(self, sample: int, seed: int = 0, bucket: int = 0) -> Batch:
        """Returns a batch of one sample, for datasets that are read item by item."""
        return self._within_budget(self.builder.one(sample, seed, bucket))

    def _within_budget(self, batch: Batch) -> Batch:
        self.ledger.add(batch.stats.samples, batch.stats.replaced, batch.damage)
        return batch


class Ranks(NamedTuple):
    rank: int
    world_size: int


def given_ranks(rank: int | None, world_size: int | None) -> Ranks | None:
    if rank is None and world_size in (None, 1):
        return None if world_size is None else Ranks(0, 1)
    if rank is None or world_size is None:
        raise SettingError(f"give both rank and world_size or neither, not rank={rank}, world_size={world_size}")
    return checked_ranks(rank, world_size)


def checked_ranks(rank: int, world_size: int) -> Ranks:
    world_size = whole_number("world_size", world_size)
    return Ranks(whole_number("rank", rank, 0, world_size - 1), world_size)


def _launcher_ranks() -> Ranks:
    """From torch.distributed if it is set up, else from torchrun's, MPI's or srun's environment."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return Ranks(torch.distributed.get_rank(), torch.distributed.get_world_size())
    for rank_name, size_name in _LAUNCHER_VARIABLES:
        rank, size = os.environ.get(rank_name), os.environ.get(size_name)
        if rank and size:
            if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
                raise SettingError(f"the environment's {rank_name}={rank} and {size_name}={size} name no rank")
            if rank_name in _SLURM_VARIABLES:
                if "SLURM_PTY_PORT" in os.environ:  # What is typed into srun --pty runs in one task alone.
                    break
                _announce_srun(int(rank), int(size))
            return Ranks(int(rank), int(size))
    return Ranks(0, 1)


@lru_cache(maxsize=None)
def _announce_srun(rank: int, size: int) -> None:
    if size > 1:
        log.warning(
            "this is task %d of srun's %d, so it takes that rank's share; if the tasks are separate runs, "
            "pass world_size=1",
            rank,
            size,
        )
