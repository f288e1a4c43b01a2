"""What is left of an epoch, once part of it has been delivered under other settings."""

from __future__ import annotations

import json
from fractions import Fraction
from typing import Any, Dict, Iterator, List, NamedTuple

import numpy as np

from loaders.errors import StateError
from loaders.plan.arrangement import Arrangement, Bucket
from loaders.plan.randomness import Purpose, epoch_key, mix
from loaders.plan.shares import Share
from loaders.plan.steps import Plan, Position

Seen = Dict[str, List[np.ndarray]]  # by shape: samples, or listed packs, once for each time that they were delivered

_ONE = np.int32(1)
_MOST_SEPARATE_COPIES = 16


class Rest(NamedTuple):
    """It is planned like a small epoch of its own. Its steps take the numbers of the whole epoch's last ones."""

    arrangement: Arrangement
    start: Position
    seed: int  # It is not the run's, so that no slot repeats the draws of one that was delivered.
    global_batch: int

    def holds(self, position: Position) -> bool:
        return position[:2] == self.start[:2] and position.step >= self.start.step

    def check_fits(self, whole: Plan) -> None:
        if self.global_batch != whole.global_batch:
            raise StateError(
                f"the state was loaded at a global batch of {self.global_batch}, which is now {whole.global_batch}; "
                "load it after the ranks are set up"
            )

    def plan(self, whole: Plan) -> Plan:
        self.check_fits(whole)
        return Plan(self.arrangement, self.global_batch, whole.shuffle, whole.drop_last, whole.fill_last)

    def within(self, position: Position) -> Position:
        """A position in the epoch -> the same in `plan`."""
        return Position(self.seed, position.epoch, position.step - self.start.step)


def shape_name(shape: Any) -> str:
    return json.dumps(shape, default=int)


def rest_of(whole: Plan, at: Position, seen: Seen, units: int, changes: int) -> Rest:
    """The epoch of `whole`, without what was seen. `seen` has numbers below `units`, and is used up."""
    buckets = whole.arrangement.buckets
    # For each bucket and share: the whole copies, and last the extras.
    left = [
        [[*_copies(share), extras] for share, extras in zip(bucket.shares, whole.extras(number, at))]
        for number, bucket in enumerate(buckets)
    ]
    credit = np.zeros(units, np.int32)
    if len(buckets) > 1 and _share_samples(whole.arrangement, units):
        # With several resolutions, a sample has had its turn in the shape that it was seen in, if that is still there.
        for bucket, shares in zip(buckets, left):
            own = np.concatenate([np.empty(0, np.int32), *seen.get(shape_name(bucket.shape), ())])
            np.add.at(credit, own, _ONE)
            for parts in shares:
                parts[:] = [_strike(part, credit) for part in parts]
            own = np.unique(own)
            seen[shape_name(bucket.shape)] = [own.repeat(credit[own])]
            credit[own] = 0
    while seen:
        for part in seen.popitem()[1]:
            np.add.at(credit, part, _ONE)
    for shares in left:
        for parts in shares:
            parts[:] = [_strike(part, credit) for part in parts]
    rest, steps = [], 0
    for number, (bucket, shares) in enumerate(zip(buckets, left)):
        if bucket.extras:
            for share, parts, extras in zip(bucket.shares, shares, whole.extras(number, at)):
                parts[-1] = parts[-1][: max(0, len(parts[-1]) - _turns_taken(share, extras, credit))]
        samples = np.concatenate([part for parts in shares for part in parts])
        shares.clear()
        rest.append(Bucket(bucket.shape, bucket.samples, (Share(samples, Fraction(1)),), pack_rows=bucket.pack_rows))
        steps += whole.steps_in(rest[-1])
    arrangement = Arrangement(tuple(rest), whole.arrangement.packs, locality=whole.arrangement.locality)
    seed = mix(epoch_key(at.seed, at.epoch, Purpose.REST), changes).item()
    return Rest(arrangement, at._replace(step=len(whole) - steps), seed, whole.global_batch)


def occurrences(values: np.ndarray) -> np.ndarray:
    """For each value, how often it has come before."""
    order = np.argsort(values, kind="stable")
    rising = values[order]
    counts = np.empty(len(values), np.int64)
    counts[order] = np.arange(len(values)) - rising.searchsorted(rising)
    return counts


def _copies(share: Share) -> Iterator[np.ndarray]:
    if share.copies > _MOST_SEPARATE_COPIES:
        yield np.tile(share.samples, share.copies)
    else:
        yield from [share.samples] * share.copies


def _share_samples(arrangement: Arrangement, units: int) -> bool:
    """Whether any sample is listed more than once."""
    is_listed, count = np.zeros(units, bool), 0
    for bucket in arrangement.buckets:
        for share in bucket.shares:
            is_listed[share.samples] = True
            count += len(share.samples)
    return count > int(np.count_nonzero(is_listed))


def _strike(samples: np.ndarray, credit: np.ndarray) -> np.ndarray:
    """Takes each sample out as often as it has credit, which that uses up."""
    are_distinct = (samples[1:] > samples[:-1]).all()
    is_struck = credit[samples] > (0 if are_distinct else occurrences(samples))
    np.subtract.at(credit, samples[is_struck], _ONE)
    kept: np.ndarray = samples[~is_struck]
    return kept


def _turns_taken(share: Share, extras: np.ndarray, credit: np.ndarray) -> int:
    """The extras that went to other samples than this epoch now chooses.

    They count against the share. Otherwise every change would give a source with a low weight its whole part anew.
    """
    if not share.extras:
        return 0
    others = np.setdiff1d(share.samples[credit[share.samples] > 0], extras)
    credit[others] -= 1
    return len(others)
