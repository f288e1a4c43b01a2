"""Randomness as a hash of (seed, epoch, position, purpose).

Only integer arithmetic is used, so the numbers are the same on every NumPy and platform.
"""

from __future__ import annotations

import enum
import math
from typing import Iterator

import numpy as np

MAX_SEED = 2**64 - 1
_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_SHIFTS = np.uint64(30), np.uint64(27), np.uint64(31)


class Purpose(enum.IntEnum):
    """What a hash is for, which keeps the choices independent.

    Renumbering a member changes every user's data.
    """

    ORDER = 1
    SLOT = 2
    CAPTION = 3
    CROP = 4
    SUBSTITUTE = 5
    TRANSFORM = 6
    RANDOM_DATA = 7
    INTERLEAVE = 8
    EXTRAS = 9
    DROPOUT = 10
    TAGS = 11
    CAPTION_COLUMN = 12
    TAG_DROPOUT = 13
    WILDCARDS = 14
    CAPTION_FUNCTION = 15
    VARIANT = 16
    OWN_CROP = 17
    CYCLE = 18
    REST = 19
    RECORD = 20
    CAPTION_GLOBALS = 21
    VIEW = 22
    COLLATE = 23


def mix(keys: np.ndarray, values: np.ndarray | int) -> np.ndarray:
    """Returns the outputs at the indices `values` of SplitMix64 generators that are seeded with `keys`.

    One key never gives two values the same hash.
    """
    if isinstance(values, int):  # NumPy would warn of an overflow in scalars, so Python's integers do this sum.
        state = keys + np.uint64((values + 1) * int(_GOLDEN_GAMMA) & MAX_SEED)
    else:
        state = keys + (np.atleast_1d(np.asarray(values, np.uint64)) * _GOLDEN_GAMMA + _GOLDEN_GAMMA)
    state = (state ^ (state >> _SHIFTS[0])) * _MULTIPLIERS[0]
    state = (state ^ (state >> _SHIFTS[1])) * _MULTIPLIERS[1]
    return state ^ (state >> _SHIFTS[2])


def epoch_key(seed: int, epoch: int, purpose: Purpose) -> np.ndarray:
    """Returns the key for all of an epoch's choices of one kind, as an array of one number."""
    return mix(mix(mix(np.array([seed], np.uint64), 0), epoch), purpose)


def uniform(slot_seeds: np.ndarray, purpose: Purpose, count: int = 1) -> np.ndarray:
    """Returns `count` floats in [0, 1) for each seed."""
    keys = mix(slot_seeds, purpose)[:, None]
    bits = mix(keys, np.arange(count) if count > 1 else 0)  # `mix` is quicker for a plain integer.
    return (bits >> np.uint64(11)) * 2.0**-53


def permutation(key: np.ndarray, size: int, first_index: int = 0) -> np.ndarray:
    """Returns the numbers below `size` in a random order.

    The hashes all differ, so no sorting algorithm can order them another way.
    """
    return np.argsort(mix(key, np.arange(first_index, first_index + size)))


def substitutes(slot_seed: int, size: int) -> Iterator[int]:
    """Yields every index below `size` once, in an order that follows from one row's seed."""
    if not size:
        return
    (draws,) = uniform(np.array([slot_seed], np.uint64), Purpose.SUBSTITUTE, 2)
    start, stride = (draws * size).astype(int).tolist()
    while math.gcd(stride, size) != 1:  # Only such a stride comes to every index.
        stride += 1
    for attempt in range(size):
        yield (start + attempt * stride) % size
