"""Repeats and mixing: which samples an epoch holds, and how often."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import NamedTuple, Sequence

import numpy as np

from loaders.plan.randomness import mix, permutation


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


def epoch_samples(shares: Sequence[Share], extras: int, key: np.ndarray, epoch: int) -> np.ndarray:
    """All whole copies, then this epoch's extras. `key` must be the same in every epoch."""
    parts = [share.samples if share.copies == 1 else np.tile(share.samples, share.copies) for share in shares]
    before, after = _deal(shares, extras * epoch), _deal(shares, extras * (epoch + 1))
    for number, (share, start, end) in enumerate(zip(shares, before, after)):
        if end > start:
            parts.append(share.samples[_turns(len(share.samples), start, end, mix(key, number))])
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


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
