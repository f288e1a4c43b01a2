"""`Plan`: which sample fills which row of which step."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Iterable, Iterator, NamedTuple, Sequence

import numpy as np

from loaders.errors import BatchTooLarge
from loaders.plan.arrangement import Arrangement, Bucket, PackList
from loaders.plan.locality import LaneOrder, order_in_lanes, spread_over_lanes
from loaders.plan.randomness import Purpose, epoch_key, mix, permutation
from loaders.plan.shares import ORDER_VERSION, epoch_extras, epoch_samples

INDICES_PER_BUCKET = 1 << 40  # A row's hash comes from its index, and this keeps the buckets' indices apart.

_ROWS_AT_ONCE = 480  # NumPy gives up the GIL for more than 500.


class Position(NamedTuple):
    """Where a run stands. With the data and the settings, it decides every later batch."""

    seed: int
    epoch: int
    step: int
    order_version: int = ORDER_VERSION  # An older one comes from saved state, and lasts to the end of that epoch.

    def next_epoch(self) -> Position:
        """Returns the first step of the following epoch."""
        return Position(self.seed, self.epoch + 1, 0)


@dataclass(frozen=True)
class Slots:
    """The rows of a step, or some of them.

    Attributes:
        samples: Each row's sample.
        seeds: The seed of all of each row's random choices.
        valid: False for the rows that are filler.
        bucket: The index of the bucket that all of them come from.
        epoch: The one that they belong to.
        pack_starts: With listed packs, the rows where those begin and end. A rank takes whole packs.
        next_epoch_follows: Whether they end an epoch, and their stream goes on with the next.
        sections: With `Source(rows=)`, the rows where each source's begin and end. A rank takes its share of each.
    """

    samples: np.ndarray
    seeds: np.ndarray
    valid: np.ndarray
    bucket: int = 0
    epoch: int = 0
    pack_starts: np.ndarray | None = None
    next_epoch_follows: bool = False
    sections: np.ndarray | None = None

    @classmethod
    def of(cls, samples: Sequence[int] | np.ndarray, bucket: int, seed: int = 0) -> Slots:
        """Returns rows with one seed, for samples that are needed outside any plan."""
        return cls(np.asarray(samples), np.full(len(samples), seed, np.uint64), np.ones(len(samples), bool), bucket)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, rows: slice | np.ndarray) -> Slots:
        return Slots(self.samples[rows], self.seeds[rows], self.valid[rows], self.bucket, self.epoch)

    @classmethod
    def joined(cls, parts: Sequence[Slots]) -> Slots:
        """Returns the rows of all parts, which must share a bucket."""
        if len(parts) == 1:
            return parts[0]
        samples = np.concatenate([part.samples for part in parts])
        seeds = np.concatenate([part.seeds for part in parts])
        valid = np.concatenate([part.valid for part in parts])
        return cls(samples, seeds, valid, parts[0].bucket, parts[0].epoch)

    def part(self, rank: int, world_size: int) -> Slots:
        """Returns one rank's rows of a global step, with any filler last."""
        if self.sections is not None:
            sections = np.split(np.arange(len(self)), self.sections[1:-1])
            return self[np.concatenate([section.reshape(world_size, -1)[rank] for section in sections])]
        if world_size == 1 and self.pack_starts is None and all(self.valid.tolist()):
            return self
        # A unit is a listed pack, or else a row.
        edges = range(len(self) + 1) if self.pack_starts is None else self.pack_starts.tolist()
        units_per_rank = (len(edges) - 1) // world_size
        rows = self[edges[rank * units_per_rank] : edges[(rank + 1) * units_per_rank]]
        if rows.valid.all():
            return rows
        return rows[np.argsort(~rows.valid, kind="stable")]


@dataclass(frozen=True)
class Plan:
    """The global steps of every epoch. It knows nothing of ranks, which take their rows afterwards.

    Each step comes from one bucket. For an epoch, each bucket's samples are put in an order and cut into steps, and
    the buckets' steps are interleaved. All of that follows from a `Position`. Methods take a bucket by its index.

    Attributes:
        arrangement: The samples.
        global_batch: The batch size times the number of ranks.
        shuffle: Whether each epoch has a new random order.
        drop_last: Whether each bucket's last, partial step is dropped.
        fill_last: Whether that step is filled up with repeats otherwise, so that the ranks can share it.
    """

    arrangement: Arrangement
    global_batch: int
    shuffle: bool
    drop_last: bool
    fill_last: bool
    _lane_orders: dict[tuple[int, int, int], LaneOrder] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if len(self) == 0:
            largest = max(self.arrangement.buckets, key=lambda bucket: bucket.size)
            holder = "dataset" if len(self.arrangement.buckets) == 1 else "largest bucket"
            unit = "packs" if self.arrangement.packs else "samples"
            raise BatchTooLarge(
                f"one step takes {self.global_batch * largest.pack_rows} {unit} over all "
                f"ranks, but the {holder} has {largest.size} and a partial step is dropped; "
                "use a smaller batch or more data"
            )

    def __len__(self) -> int:
        return sum(self.steps_per_bucket)

    @cached_property
    def steps_per_bucket(self) -> list[int]:
        """How many steps each bucket has in an epoch. It is the same in all epochs."""
        return list(map(self.steps_in, self.arrangement.buckets))

    def steps_in(self, bucket: Bucket) -> int:
        """Returns how many steps a bucket makes. It need not be one of this plan's."""
        steps, spare = divmod(bucket.size, self.global_batch * bucket.pack_rows)
        return steps + 1 if spare and not self.drop_last else steps

    def starved(self) -> np.ndarray:
        """Returns the samples that no epoch holds, because their buckets never fill a step."""
        if all(self.steps_per_bucket):
            return np.empty(0, np.int64)
        by_bucket = [bucket.samples for bucket in self.arrangement.buckets]
        used = [samples for samples, steps in zip(by_bucket, self.steps_per_bucket) if steps]
        return np.setdiff1d(np.concatenate(by_bucket), np.concatenate(used))

    def steps(self, start: Position) -> Iterator[Slots]:
        """Yields the steps from `start` to the end of its epoch."""
        sequence = self._bucket_sequence(start)
        steps_done = np.bincount(sequence[: start.step], minlength=len(self.arrangement.buckets)).tolist()
        # These are generators, so a bucket's order is worked out only when its first step is due.
        streams = [self._steps_of_bucket(bucket, start, done) for bucket, done in enumerate(steps_done)]
        for bucket in map(int, sequence[start.step :]):
            slots = next(streams[bucket])
            yield _unpack(slots, self.arrangement.packs) if self.arrangement.packs else slots

    def delivered(self, at: Position) -> Iterator[tuple[Bucket, np.ndarray]]:
        """Yields each bucket with the samples, apart from filler, that its epoch's steps before `at` took from it."""
        steps_done = np.bincount(self._bucket_sequence(at)[: at.step]).tolist()
        for bucket, done in enumerate(steps_done):
            if done:
                yield self.arrangement.buckets[bucket], self.order(bucket, at)[: done * self._step_size(bucket)]

    def table(self, at: Position) -> tuple[np.ndarray, np.ndarray]:
        """Returns each step's bucket and its samples, for a whole epoch without packs. Every step is filled up."""
        sequence = self._bucket_sequence(at)
        samples = np.empty((len(self), self.global_batch), np.int64)
        for bucket, steps in enumerate(self.steps_per_bucket):
            samples[sequence == bucket] = np.resize(self.order(bucket, at), (steps, self.global_batch))
        return sequence, samples

    def order(self, bucket: int, at: Position) -> np.ndarray:
        """Returns all of a bucket's samples for this epoch, in the order that its steps take them."""
        if self._has_lanes:
            return self._in_lanes(bucket, at).samples
        samples = self._unshuffled(bucket, at)
        if not self.shuffle:
            return samples
        key = epoch_key(at.seed, at.epoch, Purpose.ORDER)
        return samples[permutation(key, len(samples), bucket * INDICES_PER_BUCKET)]

    def extras(self, bucket: int, at: Position) -> list[np.ndarray]:
        """Returns, for each of a bucket's shares, the samples that its fractional repeats add to this epoch."""
        members = self.arrangement.buckets[bucket]
        key = mix(epoch_key(at.seed, 0, Purpose.EXTRAS), bucket)
        return epoch_extras(members.shares, members.extras, key, at.epoch, at.order_version)

    @property
    def _has_lanes(self) -> bool:
        """Whether the order is that of `locality.py`."""
        return self.shuffle and self.arrangement.locality is not None

    def _step_size(self, bucket: int) -> int:
        return self.global_batch * self.arrangement.buckets[bucket].pack_rows

    def _steps_of_bucket(self, bucket: int, start: Position, done: int) -> Iterator[Slots]:
        """Yields a bucket's steps after those that are `done`. Many are worked out at once, which costs less."""
        order = self.order(bucket, start)
        slot_key = epoch_key(start.seed, start.epoch, Purpose.SLOT)
        step_size = self._step_size(bucket)
        in_whole_steps = len(order) - len(order) % step_size
        at_once = step_size * max(1, _ROWS_AT_ONCE // step_size)
        for first in range(done * step_size, in_whole_steps, at_once):
            indices = np.arange(first, min(first + at_once, in_whole_steps))
            samples = order[indices].reshape(-1, step_size)
            seeds = mix(slot_key, indices + bucket * INDICES_PER_BUCKET).reshape(samples.shape)
            for columns in zip(samples, seeds, np.ones(samples.shape, bool)):
                yield Slots(*columns, bucket, start.epoch)

        # `steps` asks for one more only if the bucket has a partial step.
        taken, seed_indices, valid = self._partial_step(in_whole_steps, len(order))
        seeds = mix(slot_key, seed_indices + bucket * INDICES_PER_BUCKET)
        yield Slots(order[taken], seeds, valid, bucket, start.epoch)

    def _partial_step(self, first: int, stop: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Lays out the step that has the end of a bucket's order, from `first` to `stop`.

        Returns:
            For each row: its index in that order, the index that its seed comes from, and False if it is filler.
        """
        count = stop - first
        filler = -count % self.global_batch if self.fill_last else 0
        indices = np.arange(first, stop + filler)
        if not (filler and self._has_lanes):  # Filler comes from the start of the order.
            return indices % stop, indices, indices < stop
        taken, valid = spread_over_lanes(count, len(indices))
        taken += first
        return taken, np.where(valid, taken, indices + count), valid

    def _bucket_sequence(self, at: Position) -> np.ndarray:
        """Returns the bucket of each step of an epoch."""
        if len(self.arrangement.buckets) == 1:
            return self._bucket_by_bucket()
        if self.shuffle and not self._has_lanes:
            return self._interleaved(at)
        times = [self._step_times(bucket, at)[:steps] for bucket, steps in enumerate(self.steps_per_bucket)]
        return self._bucket_by_bucket()[np.argsort(np.concatenate(times), kind="stable")]

    def _bucket_by_bucket(self) -> np.ndarray:
        """Returns each bucket's index, once for each of its steps."""
        return np.repeat(np.arange(len(self.arrangement.buckets)), self.steps_per_bucket)

    def _interleaved(self, at: Position) -> np.ndarray:
        """Returns the same in this epoch's random order."""
        key = epoch_key(at.seed, at.epoch, Purpose.INTERLEAVE)
        return self._bucket_by_bucket()[permutation(key, len(self))]

    def _step_times(self, bucket: int, at: Position) -> np.ndarray:
        """Returns what a bucket's steps are sorted by among all steps. Unshuffled, that is each one's first sample."""
        if self._has_lanes:
            return self._in_lanes(bucket, at).step_times
        return self.order(bucket, at)[:: self._step_size(bucket)]

    def _unshuffled(self, bucket: int, at: Position) -> np.ndarray:
        """Returns a bucket's samples for this epoch, with their repeats."""
        shares = self.arrangement.buckets[bucket].shares
        if len(shares) == 1 and shares[0].repeats == 1:
            return shares[0].samples
        return epoch_samples(shares, self.extras(bucket, at))

    def _in_lanes(self, bucket: int, at: Position) -> LaneOrder:
        """Returns a bucket's order in lanes. It is kept, since both its samples and its times are asked for."""
        locality = self.arrangement.locality
        assert locality is not None
        key = at.seed, at.epoch, bucket
        if key not in self._lane_orders:
            self._lane_orders[key] = order_in_lanes(
                self._unshuffled(bucket, at),
                locality,
                key=epoch_key(at.seed, at.epoch, Purpose.ORDER),
                lanes=self._step_size(bucket),
                epoch_stages=self.arrangement.size / locality.stage_samples(self.global_batch),
                first_index=(bucket + 1) * INDICES_PER_BUCKET,
            )
        return self._lane_orders[key]


def _unpack(slots: Slots, packs: PackList) -> Slots:
    """Returns a row for each sample of a step that has a row for each listed pack."""
    members = [packs[pack] for pack in slots.samples.tolist()]
    lengths = [len(pack) for pack in members]
    starts = np.cumsum([0, *lengths])
    index_in_pack = np.arange(starts[-1]) - np.repeat(starts[:-1], lengths)
    seeds = mix(np.repeat(slots.seeds, lengths), index_in_pack)
    valid = np.repeat(slots.valid, lengths)
    return Slots(np.concatenate(members), seeds, valid, slots.bucket, slots.epoch, pack_starts=starts)


def regroup(groups: Iterable[Slots], rows: int) -> Iterator[Slots]:
    """Yields the same rows in the same order, `rows` at a time. They must share a bucket."""
    waiting = None
    for group in groups:
        waiting = Slots.joined([waiting, group]) if waiting else group
        while len(waiting) >= rows:
            yield waiting[:rows]
            waiting = waiting[rows:]
    if waiting:
        yield waiting
