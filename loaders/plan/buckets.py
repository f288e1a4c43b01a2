"""Aspect buckets: their sizes, and which image goes where."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np

from loaders.checks import MAX_SIDE, image_size, number, side, switch, whole_number
from loaders.errors import SettingError

_LARGEST_DEFAULT_STEP = 64
_MOST_SIZES = 20_000  # Every picture's shape is compared with each size.
_MOST_RESOLUTIONS = 256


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
            _check_list("resolutions", self.resolutions, _MOST_RESOLUTIONS)
            sides = {side("a resolution", resolution) for resolution in self.resolutions}
            object.__setattr__(self, "resolutions", tuple(sorted(sides)))
        if self.sizes is not None:
            if (self.resolutions, self.step, self.max_ratio) != (None, None, Buckets.max_ratio):
                raise SettingError("Buckets.sizes is a complete list; leave out resolutions, step and max_ratio")
            object.__setattr__(self, "sizes", _checked_sizes(self.sizes))

    @classmethod
    def parse(cls, buckets: Any) -> Buckets | None:
        """Returns the settings that a `buckets` argument means, or None if it asks for no buckets."""
        if buckets is None or isinstance(buckets, bool):
            return cls() if buckets else None
        if isinstance(buckets, (list, tuple)):
            return cls(sizes=buckets)
        if not isinstance(buckets, cls):
            raise SettingError(f"buckets must be True, a list of (height, width) or a loaders.Buckets, not {buckets!r}")
        return buckets

    def generate(self, area: int) -> list[tuple[int, int]]:
        """Returns the square of an area, and each short side with the longest that fits the area, both ways round."""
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
        """Chooses sizes for pictures, given as an (N, 2) array of heights and widths.

        Returns:
            Indices into `images`, and the size that goes with each. A picture comes once for each resolution, and is
            left out where it is too small.
        """
        if self.sizes is not None:
            choices = [_nearest(images, self.sizes, self.enlarge)]
        else:
            areas = [resolution**2 for resolution in self.resolutions] if self.resolutions else [area]
            choices = [self._sizes_at(images, each_area, is_lowest=each_area == areas[0]) for each_area in areas]
        fitting = [np.flatnonzero(sizes.all(axis=1)) for sizes in choices]
        fitting_sizes = [sizes[indices] for sizes, indices in zip(choices, fitting)]
        return np.concatenate(fitting), np.concatenate(fitting_sizes)

    def sort_key(self, shape: Any) -> Any:
        """Returns what the buckets are sorted by. An epoch's order depends on theirs."""
        return shape

    def _sizes_at(self, images: np.ndarray, area: int, is_lowest: bool) -> np.ndarray:
        """Returns each picture's size at one resolution. A side of 0 means that the picture is too small."""
        sizes = _nearest(images, self.generate(area), enlarge=True)
        if self.enlarge:
            return sizes
        is_small = (images < sizes).any(axis=1)
        if is_lowest:  # Too small even for this resolution, a picture keeps about its own size.
            step = self._step(area)
            sizes[is_small] = np.minimum(images, sizes)[is_small] // step * step
        else:
            sizes[is_small] = 0
        return sizes

    def _step(self, area: int) -> int:
        """Returns the number that generated sides are multiples of."""
        eighth = max(1, math.isqrt(area) // 8)
        power_of_two = 1 << (eighth.bit_length() - 1)
        return self.step or min(_LARGEST_DEFAULT_STEP, power_of_two)


def misfit(images: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Returns the factor between two shapes' aspect ratios, which is 1 or more.

    Unlike a logarithm, it is the same on every platform.
    """
    wide = images[..., 1] * sizes[..., 0]
    tall = images[..., 0] * sizes[..., 1]
    return np.maximum(wide, tall) / np.minimum(wide, tall)


def _nearest(images: np.ndarray, sizes: Sequence[tuple[int, int]], enlarge: bool) -> np.ndarray:
    """Returns each picture's nearest size, by aspect ratio and then by area. It is (0, 0) where none is allowed."""
    chosen = np.zeros_like(images)
    best_misfit = np.full(len(images), np.inf)
    best_scaling = best_misfit.copy()
    areas = images.prod(axis=1)
    for size in np.array(sizes, np.int64):
        size_misfit = misfit(images, size)
        scaling = np.maximum(areas / size.prod(), size.prod() / areas)
        is_better = (size_misfit < best_misfit) | ((size_misfit == best_misfit) & (scaling < best_scaling))
        if not enlarge:
            is_better &= (images >= size).all(axis=1)
        chosen[is_better] = size
        best_misfit[is_better] = size_misfit[is_better]
        best_scaling[is_better] = scaling[is_better]
    return chosen


def _checked_sizes(sizes: Any) -> tuple[tuple[int, int], ...]:
    """Returns the user's own sizes, sorted and without duplicates."""
    _check_list("sizes", sizes, _MOST_SIZES)
    for size in sizes:
        if not isinstance(size, (tuple, list)):
            raise SettingError(
                f"a bucket is (height, width), not {size!r}; for several areas use Buckets(resolutions=...)"
            )
    return tuple(sorted({image_size("a bucket", size) for size in sizes}))


def _check_list(name: str, values: Any, most: int) -> None:
    if not isinstance(values, (list, tuple)) or not values:
        raise SettingError(f"Buckets.{name} must be a list with at least one entry, not {values!r}")
    if len(values) > most:
        raise SettingError(f"Buckets.{name} may have at most {most:,} entries, not {len(values):,}")
