"""Aspect buckets: their sizes, and which image goes where."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np

from loaders.checks import MAX_SIDE, image_size, number, side, switch, whole_number
from loaders.errors import SettingError

_LARGEST_DEFAULT_STEP = 64
_MOST_SIZES, _MOST_RESOLUTIONS = 20_000, 256  # Every picture's shape is compared with each size.


@dataclass(frozen=True)
class Buckets:
    """The sizes that batches may have, for `Loader(buckets=...)`, so that pictures keep about their own shape.

    Each picture goes to the size, or bucket, with the nearest aspect ratio, and among equals to the nearest in area. At
    each step, all ranks take their batches from one bucket. The default is the same as `buckets=True`: every shape up
    to 4:1 within the area of the loader's `image_size`. An IPU takes only one bucket.

    Args:
        sizes: Your own list of (height, width), used as it is. It cannot go with the next three arguments.
        resolutions: The sides of squares whose areas to use, instead of `image_size`. An epoch holds each picture once
            at each resolution.
        step: Generated sides are multiples of this. The default is 64, or below a resolution of 512 the largest power
            of two within an eighth of it.
        max_ratio: The most that a generated size's longer side may be, as a multiple of its shorter side.
        enlarge: Whether pictures may be scaled up. With False, a small picture goes to a smaller bucket, and one that
            fits none is listed in `loader.skipped`.

    Example:
        ```python
        from loaders import Buckets, Loader, demo_folder

        loader = Loader(demo_folder(), 8, buckets=Buckets(resolutions=[128, 256], max_ratio=2))
        batch = next(iter(loader))
        assert batch["image"].shape[2:] in loader.buckets
        ```
    """

    sizes: Sequence[tuple[int, int]] | None = None
    resolutions: Sequence[int] | None = None
    step: int | None = None
    max_ratio: float = 4.0
    enlarge: bool = True

    def __post_init__(self) -> None:
        switch("Buckets.enlarge", self.enlarge)
        object.__setattr__(self, "max_ratio", number("Buckets.max_ratio", self.max_ratio, 1))
        if self.step is not None:
            object.__setattr__(self, "step", whole_number("Buckets.step", self.step, limit=MAX_SIDE))
        if self.resolutions is not None:
            sides = {side("a resolution", each) for each in _listed("resolutions", self.resolutions, _MOST_RESOLUTIONS)}
            object.__setattr__(self, "resolutions", tuple(sorted(sides)))
        if self.sizes is not None:
            if (self.resolutions, self.step, self.max_ratio) != (None, None, Buckets.max_ratio):
                raise SettingError("Buckets.sizes is a complete list; leave out resolutions, step and max_ratio")
            for size in _listed("sizes", self.sizes, _MOST_SIZES):
                if not isinstance(size, (tuple, list)):
                    raise SettingError(
                        f"a bucket is (height, width), not {size!r}; for several areas use Buckets(resolutions=...)"
                    )
            object.__setattr__(self, "sizes", tuple(sorted({image_size("a bucket", size) for size in self.sizes})))

    @classmethod
    def parse(cls, buckets: Any) -> Buckets | None:
        if buckets is None or isinstance(buckets, bool):
            return cls() if buckets else None
        if isinstance(buckets, (list, tuple)):
            return cls(sizes=buckets)
        if not isinstance(buckets, cls):
            raise SettingError(f"buckets must be True, a list of (height, width) or a loaders.Buckets, not {buckets!r}")
        return buckets

    def generate(self, area: int) -> list[tuple[int, int]]:
        """For each short side, the longest side that stays within `area`; both ways round, and the square."""
        step = self._step(area)
        square = math.isqrt(area) // step * step
        if not square:
            raise SettingError(f"Buckets.step is {step}, more than the resolution of {math.isqrt(area)}")
        sizes = {(square, square)}
        longest = int(min(area // step, math.sqrt(area * self.max_ratio) + 1))
        for height in range(step, longest + 1, step):
            width = area // height // step * step
            if max(height, width) <= self.max_ratio * min(height, width):
                sizes |= {(height, width), (width, height)}
            if len(sizes) > _MOST_SIZES:
                raise SettingError(
                    f"a resolution of {math.isqrt(area)} in steps of {step} gives over {_MOST_SIZES:,} buckets; "
                    "raise Buckets.step or lower Buckets.max_ratio"
                )
        return sorted(sizes)

    def assign(self, images: np.ndarray, area: int) -> tuple[np.ndarray, np.ndarray]:
        """Rows of `images`, which is (N, 2), and the size that each takes. A row that is absent is too small."""
        if self.sizes is not None:
            return _fitting(_nearest(images, self.sizes, self.enlarge))
        parts = []
        for place, each_area in enumerate([each * each for each in self.resolutions or ()] or [area]):
            sizes = _nearest(images, self.generate(each_area), enlarge=True)
            if not self.enlarge:
                small = (images < sizes).any(axis=1)
                step = self._step(each_area)
                # Too small even for the lowest resolution, an image keeps about its own size.
                sizes[small] = np.minimum(images, sizes)[small] // step * step if place == 0 else 0
            parts.append(_fitting(sizes))
        return np.concatenate([rows for rows, _ in parts]), np.concatenate([sizes for _, sizes in parts])

    def sort_key(self, shape: Any) -> Any:
        """The buckets are numbered in this order, on which an epoch's order depends."""
        return shape

    def _step(self, area: int) -> int:
        eighth = max(1, math.isqrt(area) // 8)
        return self.step or min(_LARGEST_DEFAULT_STEP, 1 << eighth.bit_length() - 1)


def misfit(images: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The factor between two shapes' ratios, 1 or more. Unlike a logarithm, it is the same on every platform."""
    wide, tall = images[..., 1] * sizes[..., 0], images[..., 0] * sizes[..., 1]
    return np.maximum(wide, tall) / np.minimum(wide, tall)


def _nearest(images: np.ndarray, sizes: Sequence[tuple[int, int]], enlarge: bool) -> np.ndarray:
    """By shape, then by area; (0, 0) where none is allowed."""
    chosen = np.zeros_like(images)
    best_shape, best_area = np.full((2, len(images)), np.inf)
    areas = images.prod(axis=1)
    for size in np.array(sizes, np.int64):
        shape, area = misfit(images, size), np.maximum(areas / size.prod(), size.prod() / areas)
        better = (shape < best_shape) | ((shape == best_shape) & (area < best_area))
        if not enlarge:
            better &= (images >= size).all(axis=1)
        chosen[better], best_shape[better], best_area[better] = size, shape[better], area[better]
    return chosen


def _fitting(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows = np.flatnonzero(sizes.all(axis=1))
    return rows, sizes[rows]


def _listed(name: str, values: Any, most: int) -> Sequence[Any]:
    if not isinstance(values, (list, tuple)) or not values:
        raise SettingError(f"Buckets.{name} must be a list with at least one entry, not {values!r}")
    if len(values) > most:
        raise SettingError(f"Buckets.{name} may have at most {most:,} entries, not {len(values):,}")
    return values
