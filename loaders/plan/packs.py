"""Packed batches: how many images of a size go together."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from typing import Sequence

from loaders.checks import whole_number
from loaders.errors import SettingError


@dataclass(frozen=True)
class Packs:
    """Batches whose number of pictures varies, for `Loader(packs=...)`. A pack is a group of pictures of one bucket.

    Give exactly one of `batches`, `pixels` and `tokens`. The loader's `batch_size` then counts packs, and is usually 1.
    Packs cannot be used on an IPU.

    Args:
        batches: A ready list of packs, or the path of a JSON file that holds one. A pack lists keys, or sample numbers
            from 0. Packs are shuffled, and the order within each is kept. It needs one source, one resolution and no
            split.
        pixels: A pack holds as many pictures as fit in this many pixels.
        tokens: A pack holds as many pictures as fit in this many squares of `patch` by `patch` pixels.
        patch: The side of a token's square. For stored latents, sizes count the cells of the last two axes.

    Example:
        ```python
        from loaders import Buckets, Loader, Packs, demo_folder

        loader = Loader(demo_folder(), 1, buckets=Buckets(resolutions=[128, 256]), packs=Packs(tokens=1024))
        rows, _, height, width = next(iter(loader))["image"].shape
        assert rows * (height // 16) * (width // 16) <= 1024
        ```
    """

    batches: Sequence[Sequence[int | str]] | str | os.PathLike[str] | None = None
    pixels: int | None = None
    tokens: int | None = None
    patch: int = 16

    def __post_init__(self) -> None:
        choices = [choice for choice in (self.batches, self.pixels, self.tokens) if choice is not None]
        if len(choices) != 1:
            raise SettingError("Packs needs exactly one of batches, pixels and tokens")
        for name in ("pixels", "tokens", "patch"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, whole_number(f"Packs.{name}", getattr(self, name)))

    def rows(self, height: int, width: int) -> int:
        """Returns how many pictures of this size go into one pack."""
        if self.tokens is None:
            unit = "pixels"
            cost = height * width
        else:
            unit = "tokens"
            cost = math.ceil(height / self.patch) * math.ceil(width / self.patch)
        budget: int = getattr(self, unit)
        if cost > budget:
            raise SettingError(f"one {height} x {width} sample takes {cost:,} {unit}, but Packs.{unit} is {budget:,}")
        return budget // cost
