"""Packed batches: how many images of a size go together."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Sequence

from loaders.checks import whole_number
from loaders.errors import SettingError


@dataclass(frozen=True)
class Packs:
    """Give one of the first three. The loader's `batch_size` then counts packs, and is usually 1.

    batches: a ready list of packs, or a JSON file of one. A pack lists sample numbers or keys.
    pixels: a pack holds as many images as fit in this many pixels.
    tokens: the same, counted in squares of `patch` x `patch` pixels.
    """

    batches: Sequence[Sequence[int | str]] | str | os.PathLike[str] | None = None
    pixels: int | None = None
    tokens: int | None = None
    patch: int = 16

    def __post_init__(self) -> None:
        if sum(choice is not None for choice in (self.batches, self.pixels, self.tokens)) != 1:
            raise SettingError("Packs needs exactly one of batches, pixels and tokens")
        for name in ("pixels", "tokens", "patch"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, whole_number(f"Packs.{name}", getattr(self, name)))

    def rows(self, height: int, width: int) -> int:
        """Images of this size in one pack."""
        if self.tokens is None:
            unit, budget, cost = "pixels", self.pixels or 0, height * width
        else:
            unit, budget, cost = "tokens", self.tokens, -(-height // self.patch) * -(-width // self.patch)
        if cost > budget:
            raise SettingError(f"one {height} x {width} sample takes {cost:,} {unit}, but Packs.{unit} is {budget:,}")
        return budget // cost
