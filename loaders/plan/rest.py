"""What is left of an epoch, once part of it has been delivered under other settings."""

from __future__ import annotations

import json
from fractions import Fraction
from typing import Any, Dict, List, NamedTuple

import numpy as np

from loaders.errors import StateError
from loaders.plan.arrangement import Arrangement, Bucket
from loaders.plan.randomness import Purpose, epoch_key, mix
from loaders.plan.shares import Share
from loaders.plan.steps import Plan, Position

# For each `shape_name`: the samples, or listed packs, that were delivered in that shape, once for each time.
Seen = Dict[str, List[np.ndarray]]

_ONE = np.int32(1)  # It has the credit's type, so that `np.add.at` need not convert.
_MOST_SEPARATE_COPIES = 16


class Rest(NamedTuple):
    """The part of an epoch that follows a change.

    It is planned like a small epoch of its own. Its steps are counted as the last ones of the whole epoch.
    """

    arrangement: Arrangement  # of the samples that are left
    start: Position  # of its first step, in the whole epoch
    seed: int  # It is not the run's, so that no slot repeats the draws of one that was delivered.
    global_batch: int

    def holds(self, position: Position) -> bool:
        """Whether the step at this position is one of its own."""
        is_same_epoch = position.seed == self.start.seed and position.epoch == self.start.epoch
        return is_same_epoch and position.step >= self.start.step

    def check_fits(self, whole: Plan) -> None:
        """Raises StateError if the global batch has changed since the rest was worked out."""
        if self.global_batch != whole.global_batch:
            raise StateError(
                f"the state was loaded at a global batch of {self.global_batch}, which is now {whole.global_batch}; "
                "load it after the ranks are set up"
            )

    def plan(self, whole: Plan) -> Plan:
        """Returns the plan of its steps, with the settings of the `whole` epoch's plan."""
        self.check_fits(whole)
        return Plan(self.arrangement, self.global_batch, whole.shuffle, whole.drop_last, whole.fill_last)

    def within(self, position: Position) -> Position:
        """Returns the position in `plan` that stands for a position in the whole epoch."""
        return Position(self.seed, position.epoch, position.step - self.start.step)


def shape_name(shape: Any) -> str:
    """Returns a bucket's shape as text, which is the same after the shape has been through JSON."""
    return json.dumps(shape, default=int)


def rest_of(whole: Plan, at: Position, seen: Seen, units: int, changes: int) -> Rest:
    """Returns the epoch of `whole`, without what was seen.

    Each time that a sample was seen gives it one *credit*, and each credit strikes it out of the epoch once.

    Args:
        whole: The plan under the new settings.
        at: Gives the seed and the epoch.
        seen: It is emptied, to free its memory.
        units: The number of samples, or of listed packs, that `seen` can name.
        changes: How many changes this epoch has had, with this one.
    """
    buckets = whole.arrangement.buckets
    remainders = [_Remainder(bucket, whole.extras(index, at)) for index, bucket in enumerate(buckets)]
    credit = np.zeros(units, np.int32)
    if len(buckets) > 1 and _lists_a_sample_twice(whole.arrangement, units):
        # With several resolutions, a sample has had its turn in the shape that it was seen in, if that is still there.
        for remainder in remainders:
            remainder.strike_seen_in_its_shape(seen, credit)
    while seen:
        _, parts = seen.popitem()
        for part in parts:
            np.add.at(credit, part, _ONE)
    for remainder in remainders:
        remainder.strike(credit)
    for index, bucket in enumerate(buckets):
        if bucket.extras:
            remainders[index].cut_extras(whole.extras(index, at), credit)

    left = tuple(remainder.into_bucket() for remainder in remainders)
    arrangement = Arrangement(left, whole.arrangement.packs, locality=whole.arrangement.locality)
    start = at._replace(step=len(whole) - sum(map(whole.steps_in, left)))
    seed = mix(epoch_key(at.seed, at.epoch, Purpose.REST), changes).item()
    return Rest(arrangement, start, seed, whole.global_batch)


class _Remainder:
    """What is still to come of one bucket, while the samples that were seen are struck out of it."""

    def __init__(self, bucket: Bucket, extras: list[np.ndarray]) -> None:
        self._bucket = bucket
        # For each share: its whole copies, and last its extras.
        self._parts = [[*_copies(share), share_extras] for share, share_extras in zip(bucket.shares, extras)]

    def strike(self, credit: np.ndarray) -> None:
        """Takes each sample out as often as it has credit, which that uses up."""
        for parts in self._parts:
            parts[:] = [_strike(part, credit) for part in parts]

    def strike_seen_in_its_shape(self, seen: Seen, credit: np.ndarray) -> None:
        """Takes out what was seen in this bucket's shape, and leaves in `seen` only what found no match.

        `credit` is all zeros before and after.
        """
        shape = shape_name(self._bucket.shape)
        samples = np.concatenate([np.empty(0, np.int32), *seen.get(shape, ())])
        np.add.at(credit, samples, _ONE)
        self.strike(credit)
        samples = np.unique(samples)
        seen[shape] = [samples.repeat(credit[samples])]
        credit[samples] = 0

    def cut_extras(self, extras: list[np.ndarray], credit: np.ndarray) -> None:
        """Drops one of a share's `extras` for each that went to another sample before the change.

        Otherwise every change would give a source with a low weight its whole part anew.
        """
        for share, parts, chosen in zip(self._bucket.shares, self._parts, extras):
            if share.extras:
                with_credit = share.samples[credit[share.samples] > 0]
                others = np.setdiff1d(with_credit, chosen)
                credit[others] -= 1
                parts[-1] = parts[-1][: max(0, len(parts[-1]) - len(others))]

    def into_bucket(self) -> Bucket:
        """Returns a bucket of what is left, and frees the parts."""
        samples = np.concatenate([part for parts in self._parts for part in parts])
        self._parts.clear()
        bucket = self._bucket
        return Bucket(bucket.shape, bucket.samples, (Share(samples, Fraction(1)),), pack_rows=bucket.pack_rows)


def occurrences(values: np.ndarray) -> np.ndarray:
    """Returns, for each value, how often it has come before."""
    order = np.argsort(values, kind="stable")
    rising = values[order]
    counts = np.empty(len(values), np.int64)
    counts[order] = np.arange(len(values)) - rising.searchsorted(rising)
    return counts


def _copies(share: Share) -> list[np.ndarray]:
    """Returns a share's whole copies. A few stay apart, since distinct samples are quicker to strike."""
    if share.copies > _MOST_SEPARATE_COPIES:
        return [np.tile(share.samples, share.copies)]
    return [share.samples] * share.copies


def _lists_a_sample_twice(arrangement: Arrangement, units: int) -> bool:
    """Whether any sample is in more than one share."""
    is_listed = np.zeros(units, bool)
    count = 0
    for bucket in arrangement.buckets:
        for share in bucket.shares:
            is_listed[share.samples] = True
            count += len(share.samples)
    return count > int(np.count_nonzero(is_listed))


def _strike(samples: np.ndarray, credit: np.ndarray) -> np.ndarray:
    """Returns the samples with each taken out as often as it has credit, which that uses up."""
    are_distinct = (samples[1:] > samples[:-1]).all()
    times_before = 0 if are_distinct else occurrences(samples)
    is_struck = credit[samples] > times_before
    np.subtract.at(credit, samples[is_struck], _ONE)
    kept: np.ndarray = samples[~is_struck]
    return kept
