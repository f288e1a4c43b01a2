"""Which sample fills which slot of which step."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Iterable, Iterator, NamedTuple, Sequence

import numpy as np

from loaders.errors import BatchTooLarge
from loaders.plan.arrangement import Arrangement, Bucket, PackList
from loaders.plan.locality import order_in_lanes, spread_over_lanes
from loaders.plan.randomness import Purpose, epoch_key, mix, permutation
from loaders.plan.shares import ORDER_VERSION, epoch_extras, epoch_samples

PLACES_PER_BUCKET = 1 << 40  # keeps the buckets' hashes apart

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
    """Rows of a batch: each one's sample, the seed of all its random choices, and False where it is filler."""

    samples: np.ndarray
    seeds: np.ndarray
    valid: np.ndarray
    bucket: int = 0
    epoch: int = 0
    pack_starts: np.ndarray | None = None  # where listed packs begin and end; ranks take them whole
    leads_on: bool = False  # They end an epoch, and the next one's follow.
    sections: np.ndarray | None = None  # where each source's rows begin and end; a rank takes its share of each

    @classmethod
    def of(cls, samples: Sequence[int] | np.ndarray, bucket: int, seed: int = 0) -> Slots:
        """For samples that are wanted outside any plan."""
        return cls(np.asarray(samples), np.full(len(samples), seed, np.uint64), np.ones(len(samples), bool), bucket)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, rows: slice | np.ndarray) -> Slots:
        return Slots(self.samples[rows], self.seeds[rows], self.valid[rows], self.bucket, self.epoch)

    @classmethod
    def joined(cls, parts: Sequence[Slots]) -> Slots:
        """They must share a bucket."""
        if len(parts) == 1:
            return parts[0]
        samples, seeds, valid = map(np.concatenate, zip(*[(part.samples, part.seeds, part.valid) for part in parts]))
        return cls(samples, seeds, valid, parts[0].bucket, parts[0].epoch)

    def part(self, rank: int, world_size: int) -> Slots:
        if world_size == 1 and self.sections is None and self.pack_starts is None and all(self.valid.tolist()):
            return self
        if self.sections is not None:
            sections = np.split(np.arange(len(self)), self.sections[1:-1])
            return self[np.concatenate([section.reshape(world_size, -1)[rank] for section in sections])]
        edges = range(len(self) + 1) if self.pack_starts is None else self.pack_starts.tolist()
        units = (len(edges) - 1) // world_size
        own = self[edges[rank * units] : edges[(rank + 1) * units]]
        return own if own.valid.all() else own[np.argsort(~own.valid, kind="stable")]  # filler comes last


@dataclass(frozen=True)
class Plan:
    """Global steps, each from one bucket. It knows nothing of ranks, which take slices afterwards."""

    arrangement: Arrangement
    global_batch: int
    shuffle: bool
    drop_last: bool
    fill_last: bool
    _laid: dict[tuple[int, int, int], tuple[np.ndarray, np.ndarray]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if len(self) == 0:
            largest = max(self.arrangement.buckets, key=lambda bucket: bucket.size)
            holder = "dataset" if len(self.arrangement.buckets) == 1 else "largest bucket"
            unit = "packs" if self.arrangement.packs else "samples"
            raise BatchTooLarge(
                f"one step takes {self._step_size(largest)} {unit} over all "
                f"ranks, but the {holder} has {largest.size} and a partial step is dropped; "
                "use a smaller batch or more data"
            )

    def __len__(self) -> int:
        return sum(self.steps_per_bucket)

    @cached_property
    def steps_per_bucket(self) -> list[int]:
        return list(map(self.steps_in, self.arrangement.buckets))

    def steps_in(self, bucket: Bucket) -> int:
        step = self._step_size(bucket)
        return bucket.size // step if self.drop_last else -(-bucket.size // step)

    def starved(self) -> np.ndarray:
        """The samples that no epoch holds, because their buckets never fill a step."""
        fed = [bucket.samples for bucket, steps in zip(self.arrangement.buckets, self.steps_per_bucket) if steps]
        if len(fed) == len(self.arrangement.buckets):
            return np.empty(0, np.int64)
        return np.setdiff1d(
            np.concatenate([bucket.samples for bucket in self.arrangement.buckets]), np.concatenate(fed)
        )

    def steps(self, start: Position) -> Iterator[Slots]:
        """From `start` to the end of its epoch."""
        sequence = self._bucket_sequence(start)
        done = np.bincount(sequence[: start.step], minlength=len(self.arrangement.buckets)).tolist()
        slot_key = epoch_key(start.seed, start.epoch, Purpose.SLOT)
        streams: dict[int, Iterator[Slots]] = {}
        for number in map(int, sequence[start.step :]):
            if number not in streams:
                streams[number] = self._steps_of_bucket(number, start, done[number], slot_key)
            slots = next(streams[number])
            yield _unpack(slots, self.arrangement.packs) if self.arrangement.packs else slots

    def _steps_of_bucket(self, number: int, start: Position, done: int, slot_key: np.ndarray) -> Iterator[Slots]:
        """Yields a bucket's steps after those that are `done`. Many are worked out at once, which costs less."""
        order = self.order(number, start)
        step_size = self._step_size(self.arrangement.buckets[number])
        whole_end = len(order) - len(order) % step_size
        stretch = step_size * max(1, _ROWS_AT_ONCE // step_size)
        for first in range(done * step_size, whole_end, stretch):
            places = np.arange(first, min(first + stretch, whole_end))
            columns = order[places], mix(slot_key, places + number * PLACES_PER_BUCKET), np.ones(len(places), bool)
            for samples, seeds, valid in zip(*(column.reshape(-1, step_size) for column in columns)):
                yield Slots(samples, seeds, valid, number, start.epoch)

        count = len(order) - whole_end
        places = np.arange(whole_end, len(order) + (-count % self.global_batch if self.fill_last else 0))
        taken = places % len(order)
        valid = places < len(order)
        if count < len(places) and self.shuffle and self.arrangement.locality:
            taken, valid = spread_over_lanes(count, len(places))
            taken += whole_end
            places = np.where(valid, taken, places + count)
        yield Slots(order[taken], mix(slot_key, places + number * PLACES_PER_BUCKET), valid, number, start.epoch)

    def delivered(self, at: Position) -> Iterator[tuple[Bucket, np.ndarray]]:
        """What the steps of its epoch before `at` took from each bucket, apart from filler."""
        for number, done in enumerate(np.bincount(self._bucket_sequence(at)[: at.step]).tolist()):
            if done:
                bucket = self.arrangement.buckets[number]
                yield bucket, self.order(number, at)[: done * self._step_size(bucket)]

    def table(self, at: Position) -> tuple[np.ndarray, np.ndarray]:
        """A whole epoch without packs, with every step filled: each step's bucket, and its samples."""
        sequence = self._bucket_sequence(at)
        samples = np.empty((len(self), self.global_batch), np.int64)
        for number, steps in enumerate(self.steps_per_bucket):
            samples[sequence == number] = np.resize(self.order(number, at), (steps, self.global_batch))
        return sequence, samples

    def _step_size(self, bucket: Bucket) -> int:
        return self.global_batch * bucket.pack_rows

    def _bucket_sequence(self, at: Position) -> np.ndarray:
        """Each step's bucket: interleaved afresh, or by each step's first sample when nothing is shuffled."""
        sequence = np.repeat(np.arange(len(self.arrangement.buckets)), self.steps_per_bucket)
        if len(self.arrangement.buckets) == 1:
            return sequence
        if self.shuffle and self.arrangement.locality:
            times = [self._in_lanes(number, at)[1][:steps] for number, steps in enumerate(self.steps_per_bucket)]
            return sequence[np.argsort(np.concatenate(times), kind="stable")]
        if self.shuffle:
            return sequence[permutation(epoch_key(at.seed, at.epoch, Purpose.INTERLEAVE), len(sequence))]
        firsts = [
            self.order(number, at)[:: self._step_size(bucket)][:steps]
            for number, (bucket, steps) in enumerate(zip(self.arrangement.buckets, self.steps_per_bucket))
        ]
        return sequence[np.argsort(np.concatenate(firsts), kind="stable")]

    def order(self, number: int, at: Position) -> np.ndarray:
        if self.shuffle and self.arrangement.locality:
            return self._in_lanes(number, at)[0]
        samples = self._samples(number, at)
        if not self.shuffle:
            return samples
        key = epoch_key(at.seed, at.epoch, Purpose.ORDER)
        return samples[permutation(key, len(samples), number * PLACES_PER_BUCKET)]

    def _samples(self, number: int, at: Position) -> np.ndarray:
        bucket = self.arrangement.buckets[number]
        if len(bucket.shares) == 1 and bucket.shares[0].repeats == 1:
            return bucket.shares[0].samples
        return epoch_samples(bucket.shares, self.extras(number, at))

    def extras(self, number: int, at: Position) -> list[np.ndarray]:
        """For each of a bucket's shares, the samples that its fractional repeats add to this epoch."""
        bucket, key = self.arrangement.buckets[number], mix(epoch_key(at.seed, 0, Purpose.EXTRAS), number)
        return epoch_extras(bucket.shares, bucket.extras, key, at.epoch, at.order_version)

    def _in_lanes(self, number: int, at: Position) -> tuple[np.ndarray, np.ndarray]:
        locality, key = self.arrangement.locality, (at.seed, at.epoch, number)
        assert locality is not None
        if key not in self._laid:
            self._laid[key] = order_in_lanes(
                self._samples(number, at),
                locality,
                epoch_key(at.seed, at.epoch, Purpose.ORDER),
                self._step_size(self.arrangement.buckets[number]),
                self.arrangement.size / locality.stage_samples(self.global_batch),
                (number + 1) * PLACES_PER_BUCKET,
            )
        return self._laid[key]


def _unpack(slots: Slots, packs: PackList) -> Slots:
    """One slot per pack -> one per sample."""
    members = [packs[pack] for pack in slots.samples.tolist()]
    lengths = [len(pack) for pack in members]
    starts = np.cumsum([0, *lengths])
    seeds = mix(np.repeat(slots.seeds, lengths), np.arange(starts[-1]) - np.repeat(starts[:-1], lengths))
    return Slots(np.concatenate(members), seeds, np.repeat(slots.valid, lengths), slots.bucket, slots.epoch, starts)


def regroup(groups: Iterable[Slots], rows: int) -> Iterator[Slots]:
    """The same slots in the same order, `rows` at a time. They must share a bucket."""
    rest = None
    for group in groups:
        rest = Slots.joined([rest, group]) if rest else group
        while len(rest) >= rows:
            yield rest[:rows]
            rest = rest[rows:]
    if rest:
        yield rest
