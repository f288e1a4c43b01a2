"""The plan for `Source(rows=n)`: every step takes a fixed portion from each source, all in one bucket."""

from __future__ import annotations

import dataclasses
import math
from fractions import Fraction
from functools import cached_property
from typing import Iterator, Sequence

import numpy as np

from loaders.plan.arrangement import Arrangement, Bucket
from loaders.plan.randomness import Purpose, epoch_key, mix
from loaders.plan.steps import INDICES_PER_BUCKET, Plan, Position, Slots


class PortionPlan(Plan):
    """A plan whose steps have a fixed number of rows from each source.

    An epoch is long enough for every sample. A source that runs out starts again, in a new order.
    """

    @cached_property
    def _portions(self) -> list[int]:
        """Each source's rows in a global step."""
        rows = self.arrangement.rows
        return [self.global_batch * source_rows // sum(rows) for source_rows in rows]

    @cached_property
    def steps_per_bucket(self) -> list[int]:
        needs = [self._steps_by_source(bucket) for bucket in self.arrangement.buckets]
        totals_by_source = [sum(column) for column in zip(*needs)]
        # The first source's samples come about equally often, whatever shapes the others have.
        cycles_of_first = max(totals_by_source) / totals_by_source[0]
        rounded = math.floor if self.drop_last else math.ceil
        return [rounded(max(*by_source, by_source[0] * cycles_of_first)) for by_source in needs]

    def _steps_by_source(self, bucket: Bucket) -> list[Fraction]:
        """Returns how many steps each source needs to give each of its samples in this bucket a row."""
        return [
            Fraction(0 if part.is_borrowed else part.size, rows) for part, rows in zip(bucket.parts, self._portions)
        ]

    def _bucket_sequence(self, at: Position) -> np.ndarray:
        return self._interleaved(at) if self.shuffle else self._bucket_by_bucket()

    def _steps_of_bucket(self, bucket: int, start: Position, done: int) -> Iterator[Slots]:
        parts = self.arrangement.buckets[bucket].parts
        streams = [
            _PartStream(self, part, rows, start, bucket * len(parts) + source)
            for source, (part, rows) in enumerate(zip(parts, self._portions))
        ]
        sections = np.cumsum([0, *self._portions])
        for step in range(done, self.steps_per_bucket[bucket]):
            samples = np.concatenate([stream.samples(step) for stream in streams])
            seeds = np.concatenate([stream.seeds(step) for stream in streams])
            yield Slots(samples, seeds, np.ones(self.global_batch, bool), bucket, start.epoch, sections=sections)


class _PartStream:
    """One source's samples in one bucket, cycle after cycle, of which each step takes `rows`.

    `part_index` is unique among all parts of all buckets.
    """

    def __init__(self, plan: Plan, part: Bucket, rows: int, start: Position, part_index: int) -> None:
        alone = Arrangement((part,), locality=plan.arrangement.locality)
        self._plan = Plan(alone, rows, plan.shuffle, drop_last=False, fill_last=False)
        self._size = part.size
        self._rows = rows
        self._start = start
        self._first_index = part_index * INDICES_PER_BUCKET
        self._slot_key = epoch_key(start.seed, start.epoch, Purpose.SLOT)
        self._cycle_key = mix(epoch_key(start.seed, 0, Purpose.CYCLE), part_index)
        self._cycle = -1  # the one whose order is kept
        self._order = np.empty(0, np.int64)

    def samples(self, step: int) -> np.ndarray:
        """Returns its samples in one of its bucket's steps."""
        cycles, within_cycle = np.divmod(self._indices(step), self._size)
        pieces = [self._order_of(cycle)[within_cycle[cycles == cycle]] for cycle in np.unique(cycles).tolist()]
        return np.concatenate(pieces)

    def seeds(self, step: int) -> np.ndarray:
        """Returns the seeds of its rows in one of its bucket's steps."""
        return mix(self._slot_key, self._indices(step) + self._first_index)

    def _indices(self, step: int) -> np.ndarray:
        return np.arange(self._rows) + step * self._rows

    def _order_of(self, cycle: int) -> np.ndarray:
        if cycle != self._cycle:
            plan = dataclasses.replace(self._plan)  # It is a copy, since a plan keeps every order that it has laid out.
            self._order = plan.order(0, self._start._replace(seed=mix(self._cycle_key, cycle).item()))
            self._cycle = cycle
        return self._order


def describe_rows(rows: Sequence[int]) -> list[str] | None:
    """Returns each source's share of a batch, for saved state. Shares stay the same at another world size."""
    return [str(Fraction(source_rows, sum(rows))) for source_rows in rows] or None
