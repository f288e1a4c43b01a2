"""The plan for `Source(rows=n)`: every step takes a fixed portion from each source, all in one bucket."""

from __future__ import annotations

import dataclasses
import math
from fractions import Fraction
from functools import cached_property
from typing import Iterator, Sequence

import numpy as np

from loaders.plan.arrangement import Arrangement, Bucket
from loaders.plan.randomness import Purpose, epoch_key, mix, permutation
from loaders.plan.steps import PLACES_PER_BUCKET, Plan, Position, Slots


class PortionPlan(Plan):
    """An epoch is long enough for every sample. A source that runs out starts again, in a new order."""

    @cached_property
    def _sections(self) -> list[int]:
        """Each source's rows in a global step."""
        rows = self.arrangement.rows
        return [self.global_batch * each // sum(rows) for each in rows]

    @cached_property
    def steps_per_bucket(self) -> list[int]:
        needed = [
            [Fraction(0 if part.is_borrowed else part.size, rows) for part, rows in zip(bucket.parts, self._sections)]
            for bucket in self.arrangement.buckets
        ]
        totals = list(map(sum, zip(*needed)))
        # The first source's samples come about equally often, whatever shapes the others have.
        steps = [max(*own, own[0] * max(totals) / totals[0]) for own in needed]
        return [math.floor(each) if self.drop_last else math.ceil(each) for each in steps]

    def steps(self, start: Position) -> Iterator[Slots]:
        sequence = np.repeat(np.arange(len(self.arrangement.buckets)), self.steps_per_bucket)
        if self.shuffle:
            sequence = sequence[permutation(epoch_key(start.seed, start.epoch, Purpose.INTERLEAVE), len(sequence))]
        done = np.bincount(sequence[: start.step], minlength=len(self.arrangement.buckets)).tolist()
        slot_key, edges = epoch_key(start.seed, start.epoch, Purpose.SLOT), np.cumsum([0, *self._sections])
        cycles: dict[int, _Cycles] = {}
        for number in map(int, sequence[start.step :]):
            samples, seeds = [], []
            for source, (part, rows) in enumerate(zip(self.arrangement.buckets[number].parts, self._sections)):
                own, places = number * len(self._sections) + source, np.arange(rows) + done[number] * rows
                if own not in cycles:
                    cycles[own] = _Cycles(self, part, rows, start, own)
                samples.append(cycles[own].at(places))
                seeds.append(mix(slot_key, places + own * PLACES_PER_BUCKET))
            done[number] += 1
            valid = np.ones(self.global_batch, bool)
            yield Slots(np.concatenate(samples), np.concatenate(seeds), valid, number, start.epoch, sections=edges)


class _Cycles:
    """One source's samples in one bucket, again and again."""

    def __init__(self, plan: Plan, part: Bucket, rows: int, start: Position, number: int) -> None:
        alone = Arrangement((part,), locality=plan.arrangement.locality)
        self._alone = Plan(alone, rows, plan.shuffle, False, False)
        self._size = part.size
        self._start = start
        self._key = mix(epoch_key(start.seed, 0, Purpose.CYCLE), number)
        self._last: tuple[int, np.ndarray] = -1, np.empty(0, np.int64)

    def at(self, places: np.ndarray) -> np.ndarray:
        cycles, within = np.divmod(places, self._size)
        return np.concatenate([self._order(cycle)[within[cycles == cycle]] for cycle in np.unique(cycles).tolist()])

    def _order(self, cycle: int) -> np.ndarray:
        if self._last[0] != cycle:
            alone = dataclasses.replace(self._alone)  # A plan keeps the orders that it has laid out.
            self._last = cycle, alone.order(0, self._start._replace(seed=mix(self._key, cycle).item()))
        return self._last[1]


def describe_rows(rows: Sequence[int]) -> list[str] | None:
    """As shares, which stay the same at another world size."""
    return [str(Fraction(each, sum(rows))) for each in rows] or None
