"""The orders in which substitutes for a damaged sample are tried, and the record of those that were passed over."""

from __future__ import annotations

import itertools
from typing import Iterator, NamedTuple, Sequence

import numpy as np

from loaders.errors import DamagedContent, DatasetError
from loaders.plan.arrangement import Bucket
from loaders.plan.randomness import substitutes


class Damage(NamedTuple):
    """A damaged sample that a row has passed over."""

    sample: int
    label: str
    problem: DamagedContent


def onward_from(sample: int, samples: np.ndarray) -> Iterator[int]:
    """Returns the sorted `samples` that come after this one, and then those from the start."""
    after = int(samples.searchsorted(sample, "right"))
    return map(int, itertools.chain(samples[after:], samples[:after]))


def in_hashed_order(seed: int, buckets: Iterator[Bucket]) -> Iterator[int]:
    """Yields one bucket's samples after another's, each in an order that follows from a row's seed."""
    for bucket in buckets:
        yield from map(bucket.samples.item, substitutes(seed, len(bucket.samples)))


def no_substitute(passed_over: Sequence[Damage]) -> DatasetError:
    """Returns the error for a row that has run out of substitutes."""
    first = passed_over[0].problem
    if len(passed_over) == 1:
        return DatasetError(f"no other sample can stand in for a damaged one: {first}")
    return DatasetError(f"{len(passed_over)} samples in a row are damaged, starting with {first}")
