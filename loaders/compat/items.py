"""What the map-style datasets share: their indices, and the seeds of their items."""

from __future__ import annotations

import operator
from typing import Any

import torch

from loaders.images.format import PixelFormat

SIGNED_FLOATS = PixelFormat(torch.float32, (-1.0, 1.0))


class SeededIndex(int):
    """A sample number that carries its slot's seed, so that the item is the same on any worker and after a resume."""

    seed: int

    def __new__(cls, sample: int, seed: int = 0) -> Any:
        index = super().__new__(cls, sample)
        index.seed = seed
        return index


def checked_index(index: int, size: int) -> int:
    if not -size <= operator.index(index) < size:
        raise IndexError(f"index {index} is out of range for {size} samples")
    return operator.index(index) % size


def seed_of(index: object) -> int:
    """The seed that an index carries, or else one from torch's global generator."""
    return index.seed if isinstance(index, SeededIndex) else draw_below(2**63 - 1)


def draw_below(limit: int) -> int:
    return int(torch.randint(limit, (), device="cpu"))
