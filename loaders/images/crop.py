"""Chooses which part of a picture is kept, and carries that over to a sample's other pictures."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple, Sequence

import numpy as np

from loaders.checks import interval, number, one_of, switch, whole_number
from loaders.errors import DamagedContent, SettingError
from loaders.plan.buckets import misfit
from loaders.sources.picture import INTERPOLATIONS

_ATTEMPTS = 10
_LARGEST_MISFIT = 1.05  # between a sample's images; tools round a resized copy's sides


class Size(NamedTuple):
    height: int
    width: int

    def check(self, max_pixels: int) -> None:
        """For what a file's header claims."""
        if min(self) < 1 or self.height * self.width > max_pixels:
            raise DamagedContent(
                f"claims {self.width} x {self.height} pixels; the limit is {max_pixels:,} (Decoding.max_pixels)"
            )


class Box(NamedTuple):
    """Fractional where a picture was decoded at reduced size."""

    top: float
    left: float
    height: float
    width: float


def whole_picture(size: Size) -> Box:
    return Box(0, 0, *size)


@dataclass(frozen=True)
class Crop:
    """Which part of each picture is kept and how it is resized, for `Loader(crop=...)` or `Source(crop=...)`.

    The default is the largest centred crop of the output's shape, never flipped. Set at most one of `scale`, `jitter`,
    `random` and `stretch`. Random choices follow the loader's seed, and a sample's aligned images and masks share them.

    Args:
        scale: The (low, high) share of the picture's area to keep. Setting it makes the crop random, with the
            distribution of torchvision's `RandomResizedCrop`.
        ratio: The (low, high) range of such a crop's width / height, divided by the output's. The default distorts
            nothing. It needs `scale`.
        flip: The probability of mirroring left and right.
        jitter: Moves the centred crop by up to this many output pixels, where the picture has room.
        stretch: Whether to keep the whole picture, distorted to the output's shape.
        interpolation: "bilinear" or "bicubic", both antialiased; or the slower "lanczos" or "nearest".
        random: Whether the largest crop lies anywhere in the picture, as with torchvision's `Resize` and `RandomCrop`.

    Example:
        ```python
        from loaders import Crop, Loader, demo_folder

        loader = Loader(demo_folder(), 8, image_size=64, crop=Crop(scale=(0.5, 1), flip=0.5))
        assert next(iter(loader))["image"].shape == (8, 3, 64, 64)
        ```
    """

    scale: tuple[float, float] | None = None
    ratio: tuple[float, float] = (1.0, 1.0)
    flip: float = 0.0
    jitter: int = 0
    stretch: bool = False
    interpolation: str = "bilinear"
    random: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "ratio", interval("Crop.ratio", self.ratio))
        if self.ratio[0] <= 0:
            raise SettingError(f"Crop.ratio must be above 0, not {self.ratio}")
        if self.scale is not None:
            object.__setattr__(self, "scale", interval("Crop.scale", self.scale))
            if self.scale[0] < 0 or not 0 < self.scale[1] <= 1:
                raise SettingError(f"Crop.scale must lie in 0..1, not {self.scale}")
        elif self.ratio != (1.0, 1.0):
            raise SettingError("Crop.ratio applies to random crops only: set Crop.scale too")
        object.__setattr__(self, "flip", number("Crop.flip", self.flip, 0, 1))
        object.__setattr__(self, "jitter", whole_number("Crop.jitter", self.jitter, 0))
        one_of("Crop.interpolation", self.interpolation, INTERPOLATIONS)
        if (self.scale is not None) + bool(self.jitter) + switch("Crop.stretch", self.stretch) > 1:
            raise SettingError("Crop.scale, Crop.jitter and Crop.stretch each decide what is kept; set only one")
        if switch("Crop.random", self.random) and (self.scale is not None or self.jitter or self.stretch):
            raise SettingError("Crop.random decides what is kept, so it cannot go with scale, jitter or stretch")

    @property
    def moves(self) -> bool:
        """Whether the box has a fixed size, and a place that varies."""
        return self.random or bool(self.jitter)

    @property
    def varies(self) -> bool:
        """Whether one picture can get different boxes."""
        return self.draws_needed > 1

    @property
    def draws_needed(self) -> int:
        """One for the flip, two for a place that varies, and two per attempt at a random size."""
        return 3 + 2 * _ATTEMPTS if self.scale is not None else 3 if self.moves else 1

    def flips(self, draws: Sequence[float]) -> bool:
        return draws[0] < self.flip

    def box(self, picture: Size, output: Size, draws: Sequence[float], enlarge: bool = True) -> Box:
        """Without `enlarge`, the box is no smaller than the output, as far as the picture allows."""
        if self.stretch:
            return whole_picture(picture)
        low, high = (ratio * output.width / output.height for ratio in self.ratio)
        least = Size(1, 1) if enlarge else Size(*map(min, picture, output))
        if self.scale is not None:
            smallest, largest = self.scale
            for area_draw, ratio_draw in zip(draws[3::2], draws[4::2]):
                area = picture.height * picture.width * (smallest + (largest - smallest) * area_draw)
                ratio = low * (high / low) ** ratio_draw
                height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
                if 0 < height <= picture.height and 0 < width <= picture.width:
                    height, width = max(height, least.height), max(width, least.width)
                    top = int(draws[1] * (picture.height - height + 1))
                    left = int(draws[2] * (picture.width - width + 1))
                    return Box(top, left, height, width)
        height = max(least.height, min(picture.height, round(picture.width / low)))
        width = max(least.width, min(picture.width, round(picture.height * high)))
        if not self.moves:
            return Box((picture.height - height) // 2, (picture.width - width) // 2, height, width)
        reach = max(picture) if self.random else self.jitter * height // output.height
        top = near_centre(picture.height - height, reach, draws[1])
        return Box(top, near_centre(picture.width - width, reach, draws[2]), height, width)


_CENTRE = Crop()


def near_centre(room: int, reach: int, draw: float) -> int:
    """An offset in 0..room, uniform over those within `reach` of the middle."""
    first, last = max(0, room // 2 - reach), min(room, room // 2 + reach)
    return first + int(draw * (last - first + 1))


class Framing:
    """One sample's crop. It is chosen on the first picture, and carried over in proportion to the others."""

    __slots__ = ("_draws", "_enlarge", "crop", "first", "flipped", "output")

    def __init__(self, crop: Crop, output: Size, draws: Sequence[float], enlarge: bool) -> None:
        self.output = output
        self.flipped = crop.flips(draws)
        self.first: tuple[Size, Box] | None = None
        self.crop, self._draws, self._enlarge = crop, draws, enlarge

    def box(self, picture: Size) -> Box:
        if self.first is None:
            if len(self._draws) == 1:
                self.first = picture, _fixed_box(picture, self.output, self.crop.stretch, self._enlarge)
            else:
                self.first = picture, self.crop.box(picture, self.output, self._draws, self._enlarge)
        first, box = self.first
        if picture == first:
            return box
        if self.crop.stretch:
            return whole_picture(picture)
        if misfit(np.array(picture), np.array(first)) > _LARGEST_MISFIT:
            raise DamagedContent(
                f"is {picture.width} x {picture.height}, but the sample's first image is {first.width} x "
                f"{first.height}, so they cannot share a crop; Crop(stretch=True) takes any shapes"
            )
        return Box(*[edge * new / old for edge, new, old in zip(box, picture * 2, first * 2)])

    def conditioning(self) -> tuple[int, int, int, int]:
        """The original height and width, then the crop's offset as SDXL defines it: in the resized, flipped picture."""
        assert self.first is not None
        (height, width), box = self.first
        left = width - box.left - box.width if self.flipped else box.left
        return (
            height,
            width,
            round(box.top * self.output.height / box.height),
            round(left * self.output.width / box.width),
        )


@functools.lru_cache(maxsize=4096)
def _fixed_box(picture: Size, output: Size, stretch: bool, enlarge: bool) -> Box:
    return whole_picture(picture) if stretch else _CENTRE.box(picture, output, (), enlarge)


@functools.lru_cache(maxsize=4096)
def fixed_conditioning(
    height: int, width: int, output: Size, stretch: bool, enlarge: bool, flipped: bool
) -> tuple[int, int, int, int]:
    """`Framing.conditioning()` for a crop that draws nothing but its flip."""
    framing, picture = Framing(_CENTRE, output, (0.0,), enlarge), Size(height, width)
    framing.flipped, framing.first = flipped, (picture, _fixed_box(picture, output, stretch, enlarge))
    return framing.conditioning()
