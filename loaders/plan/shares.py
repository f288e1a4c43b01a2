"""Repeats and mixing: which samples an epoch holds, and how often."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import NamedTuple, Sequence

import numpy as np

from loaders.plan.randomness import mix, permutation

ORDER_VERSION = 2  # Version 1 gave the last of many fractional shares more than their due.
_UNIT, _GOLDEN_STEP = 1 << 64, 0x9E3779B97F4A7C15


class Share(NamedTuple):
    """Samples of one source and bucket that are repeated alike."""

    samples: np.ndarray
    repeats: Fraction

    @property
    def copies(self) -> int:
        return math.floor(self.repeats)

    @property
    def extras(self) -> Fraction:
        """What the fractional part of `repeats` adds to an average epoch."""
        return len(self.samples) * (self.repeats - self.copies)


def count_extras(buckets: Sequence[Sequence[Share]]) -> list[int]:
    """Each bucket's whole number of extras. It is the same in every epoch, so an epoch's length is too."""
    counts, owed = [], Fraction(0)
    for shares in buckets:
        wanted = sum((share.extras for share in shares), Fraction(0))
        least = any(share.extras and not share.copies for share in shares)  # or those would never be seen
        counts.append(max(int(least), math.floor(owed + wanted + Fraction(1, 2))) if wanted else 0)
        owed += wanted - counts[-1]
    return counts


def epoch_samples(shares: Sequence[Share], extras: Sequence[np.ndarray]) -> np.ndarray:
    """All whole copies, then the extras."""
    parts = [share.samples if share.copies == 1 else np.tile(share.samples, share.copies) for share in shares]
    parts += filter(len, extras)
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def epoch_extras(shares: Sequence[Share], extras: int, key: np.ndarray, epoch: int, version: int) -> list[np.ndarray]:
    """Each share's extras in this epoch. `key` must be the same in every epoch."""
    if version == 1 or _deals_evenly(shares, extras):
        before, after = _deal(shares, extras * epoch), _deal(shares, extras * (epoch + 1))
    else:
        before, after = _deal_by_comb(shares, extras, key, epoch)
    return [
        share.samples[_turns(len(share.samples), start, end, mix(key, number)) if end > start else slice(0)]
        for number, (share, start, end) in enumerate(zip(shares, before, after))
    ]


def _deals_evenly(shares: Sequence[Share], extras: int) -> bool:
    """`_deal` passes what it rounds off to later shares. Between two, that is less than one sample in a whole run."""
    takers = [share for share in shares if share.extras]
    if len(takers) > 2:
        return False
    wanted = sum(share.extras for share in takers)
    return all(extras * share.extras <= wanted * len(share.samples) for share in takers)


def _deal_by_comb(shares: Sequence[Share], extras: int, key: np.ndarray, epoch: int) -> tuple[list[int], list[int]]:
    """What each share has had before this epoch, and after it.

    The shares lie along a line, each as long as its due. An epoch takes what the teeth of a comb touch, one to each
    unit of length. The comb starts at a random place, and moves on by the golden ratio, which spreads it most evenly.
    """
    lengths = _dues(shares, extras)
    start = mix(key, len(shares)).item() % _UNIT
    before, after = [0] * len(shares), [0] * len(shares)
    edge = passed = passed_after = 0
    for number in permutation(mix(key, len(shares) + 1), len(shares)).tolist():
        edge += lengths[number]
        teeth = _floor_sum(epoch, _GOLDEN_STEP, edge + start, _UNIT) - _floor_sum(epoch, _GOLDEN_STEP, start, _UNIT)
        teeth_after = teeth + (edge + (start + epoch * _GOLDEN_STEP) % _UNIT) // _UNIT
        before[number], after[number] = teeth - passed, teeth_after - passed_after
        passed, passed_after = teeth, teeth_after
    return before, after


def _dues(shares: Sequence[Share], extras: int) -> list[int]:
    """In `_UNIT`s, scaled to add up to `extras`, but to no more than one for each of a share's samples."""
    wanted = [math.ceil(share.extras * _UNIT) for share in shares]
    dues, left, remaining = [0] * len(shares), extras * _UNIT, sum(wanted)
    for number in sorted(range(len(shares)), key=lambda number: -wanted[number] // len(shares[number].samples)):
        if wanted[number]:
            dues[number] = min(len(shares[number].samples) * _UNIT, -(-left * wanted[number] // remaining))
            left, remaining = left - dues[number], remaining - wanted[number]
    return dues


def _floor_sum(count: int, step: int, start: int, divisor: int) -> int:
    """The sum of (start + n * step) // divisor for n below `count`, in logarithmic time."""
    total = 0
    while count:
        total += step // divisor * count * (count - 1) // 2 + start // divisor * count
        step, start = step % divisor, start % divisor
        count, start = divmod(step * count + start, divisor)
        step, divisor = divisor, step
    return total


def _deal(shares: Sequence[Share], total: int) -> list[int]:
    """Splits `total` by the shares' extras, so that no part ever shrinks as `total` grows."""
    parts, remaining = [], sum(share.extras for share in shares)
    for share in shares:
        parts.append(math.floor(total * share.extras / remaining) if share.extras else 0)
        total, remaining = total - parts[-1], remaining - share.extras
    return parts


def _turns(size: int, start: int, end: int, key: np.ndarray) -> np.ndarray:
    """Places `start` to `end` of an endless run of shuffles, so that every sample has its turn in each."""
    shuffle, offset = divmod(start, size)
    taken = permutation(mix(key, shuffle), size)[offset : offset + end - start]
    if len(taken) < end - start:
        following = permutation(mix(key, shuffle + 1), size)
        taken = np.concatenate((taken, following[~np.isin(following, taken)]))
    return np.resize(taken, end - start)
