"""What the map-style datasets share: their indices, and the seeds of their items."""

from __future__ import annotations

import operator

import torch

from loaders.images.format import PixelFormat

SIGNED_FLOATS = PixelFormat(torch.float32, (-1.0, 1.0))


class SeededIndex(int):
    """A sample's index that carries its row's seed, so that the item is the same on any worker and after a resume."""

    seed: int

    def __new__(cls, sample: int, seed: int = 0) -> SeededIndex:
        index = super().__new__(cls, sample)
        index.seed = seed
        return index


def checked_index(index: int, size: int) -> int:
    """Returns an index as an int from 0 up. A negative one counts from the end."""
    position = operator.index(index)
    if not -size <= position < size:
        raise IndexError(f"index {index} is out of range for {size} samples")
    return position % size


def seed_of(index: object) -> int:
    """Returns the seed that an index carries, or else one from torch's global generator."""
    return index.seed if isinstance(index, SeededIndex) else draw_below(2**63 - 1)


def draw_below(limit: int) -> int:
    """Returns a random whole number from torch's global generator."""
    return int(torch.randint(limit, (), device="cpu"))
