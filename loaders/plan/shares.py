"""Repeats and mixing: which samples an epoch holds, and how often.

Samples that are repeated 2.25 times an epoch come in two whole *copies*, and a quarter of them come once more, as
*extras*. Each epoch takes the next extras from an endless series of shuffles, so that every sample has its turn.
"""

from __future__ import annotations

import math
from fractions import Fraction
from typing import NamedTuple, Sequence

import numpy as np

from loaders.plan.randomness import mix, permutation

ORDER_VERSION = 2  # Version 1 gave the last of many fractional shares more than their due.
_UNIT = 1 << 64  # one sample, in fixed point
_GOLDEN_STEP = 0x9E3779B97F4A7C15  # the golden ratio's fractional part, in the same


class Share(NamedTuple):
    """Samples of one source and bucket that are repeated alike."""

    samples: np.ndarray
    repeats: Fraction

    @property
    def copies(self) -> int:
        """The whole part of `repeats`."""
        return math.floor(self.repeats)

    @property
    def extras(self) -> Fraction:
        """What the fractional part of `repeats` adds to an average epoch."""
        return len(self.samples) * (self.repeats - self.copies)


def count_extras(buckets: Sequence[Sequence[Share]]) -> list[int]:
    """Returns each bucket's whole number of extras. What one bucket's is rounded by carries over to the next.

    The counts are the same in every epoch, so an epoch's length is too.
    """
    counts = []
    carried = Fraction(0)
    for shares in buckets:
        exact = sum(share.extras for share in shares)
        count = 0
        if exact:
            # A share with no whole copy would never be seen if its bucket had no extras.
            fewest = 1 if any(share.extras and not share.copies for share in shares) else 0
            count = max(fewest, math.floor(carried + exact + Fraction(1, 2)))
        counts.append(count)
        carried += exact - count
    return counts


def epoch_samples(shares: Sequence[Share], extras: Sequence[np.ndarray]) -> np.ndarray:
    """Returns a bucket's samples for an epoch: all whole copies, and then the extras.

    A lone array is returned as it is, since a copy would take memory.
    """
    parts = [share.samples if share.copies == 1 else np.tile(share.samples, share.copies) for share in shares]
    parts += filter(len, extras)
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def epoch_extras(shares: Sequence[Share], extras: int, key: np.ndarray, epoch: int, version: int) -> list[np.ndarray]:
    """Returns the samples that each share gives to its bucket's `extras` in this epoch.

    `key` must be the same in every epoch, and `version` is the order's.
    """
    if version == 1 or _deals_evenly(shares, extras):
        before = _deal(shares, extras * epoch)
        after = _deal(shares, extras * (epoch + 1))
    else:
        before = _deal_by_comb(shares, extras, key, epoch)
        after = _deal_by_comb(shares, extras, key, epoch + 1)
    return [
        _from_shuffles(share.samples, before[index], after[index], mix(key, index))
        for index, share in enumerate(shares)
    ]


def _deal(shares: Sequence[Share], total: int) -> list[int]:
    """Splits `total` in proportion to the shares' extras, so that no part ever shrinks as `total` grows."""
    parts = []
    remaining = sum(share.extras for share in shares)
    for share in shares:
        part = math.floor(total * share.extras / remaining) if share.extras else 0
        parts.append(part)
        total -= part
        remaining -= share.extras
    return parts


def _deals_evenly(shares: Sequence[Share], extras: int) -> bool:
    """Whether `_deal` is fair to these shares, and asks none for more samples than it has.

    It passes what it rounds off to later shares. Between two, that is less than one sample in a whole run.
    """
    fractional = [share for share in shares if share.extras]
    if len(fractional) > 2:
        return False
    exact = sum(share.extras for share in fractional)
    return all(extras * share.extras <= exact * len(share.samples) for share in fractional)


def _deal_by_comb(shares: Sequence[Share], extras: int, key: np.ndarray, epochs: int) -> list[int]:
    """Returns how many extras each share has in the first so many epochs.

    The shares lie along a line, each as long as its due. An epoch takes what the teeth of a comb touch, one to each
    unit of length. The comb starts at a random offset, and moves on by the golden ratio, which spreads it most evenly.
    """
    lengths = _dues(shares, extras)
    offset = mix(key, len(shares)).item()
    counts = [0] * len(shares)
    edge = 0
    teeth_before = _floor_sum(epochs, _GOLDEN_STEP, offset, _UNIT)
    for index in permutation(mix(key, len(shares) + 1), len(shares)).tolist():
        edge += lengths[index]
        teeth = _floor_sum(epochs, _GOLDEN_STEP, edge + offset, _UNIT)
        counts[index] = teeth - teeth_before
        teeth_before = teeth
    return counts


def _dues(shares: Sequence[Share], extras: int) -> list[int]:
    """Returns each share's extras in `_UNIT`s, scaled to add up to `extras`, but at most one for each sample."""
    exact = [math.ceil(share.extras * _UNIT) for share in shares]
    dues = [0] * len(shares)
    to_give = extras * _UNIT
    remaining = sum(exact)
    # Those that are nearest to their limit come first, so that the others can take up what is cut from them.
    for index in sorted(range(len(shares)), key=lambda index: -exact[index] // len(shares[index].samples)):
        if exact[index]:
            scaled = math.ceil(Fraction(to_give * exact[index], remaining))
            dues[index] = min(scaled, len(shares[index].samples) * _UNIT)
            to_give -= dues[index]
            remaining -= exact[index]
    return dues


def _floor_sum(count: int, step: int, start: int, divisor: int) -> int:
    """Returns the sum of (start + n * step) // divisor for n below `count`, in logarithmic time.

    It counts the lattice points under a line. As in Euclid's algorithm, each round takes out the whole parts of the
    slope and the start, and then swaps the axes.
    """
    total = 0
    while count:
        whole_step, step = divmod(step, divisor)
        whole_start, start = divmod(start, divisor)
        total += whole_step * count * (count - 1) // 2 + whole_start * count
        count, start = divmod(step * count + start, divisor)
        step, divisor = divisor, step
    return total


def _from_shuffles(samples: np.ndarray, start: int, stop: int, key: np.ndarray) -> np.ndarray:
    """Returns items `start` to `stop` of an endless series of shuffles of these samples."""
    count = stop - start
    if count <= 0:
        return samples[:0]
    shuffle, offset = divmod(start, len(samples))
    taken = permutation(mix(key, shuffle), len(samples))[offset : offset + count]
    if len(taken) < count:  # It goes on into the next shuffle, but takes no sample twice while there are others.
        following = permutation(mix(key, shuffle + 1), len(samples))
        taken = np.concatenate((taken, following[~np.isin(following, taken)]))
    chosen: np.ndarray = samples[np.resize(taken, count)]
    return chosen
