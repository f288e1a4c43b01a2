"""Chooses which part of a picture is kept."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple, Sequence

from loaders.checks import interval
from loaders.errors import SettingError

_ATTEMPTS = 10


class Size(NamedTuple):
    height: int
    width: int


class Box(NamedTuple):
    """Fractional where a picture was decoded at reduced size."""

    top: float
    left: float
    height: float
    width: float


@dataclass(frozen=True)
class Crop:
    """The default is the largest centred crop of the output's shape, never flipped.

    scale: (low, high) share of the picture's area. Setting it makes the crop random, with the distribution of
        torchvision's RandomResizedCrop.
    ratio: (low, high) stretch of a random crop: its width / height, over the output's.
    flip: the probability of mirroring left and right.
    """

    scale: tuple[float, float] | None = None
    ratio: tuple[float, float] = (1.0, 1.0)
    flip: float = 0.0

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
        if isinstance(self.flip, bool) or not isinstance(self.flip, (int, float)) or not 0 <= self.flip <= 1:
            raise SettingError(f"Crop.flip must be a probability such as 0.5, not {self.flip!r}")

    @property
    def draws_needed(self) -> int:
        """One for the flip; a random crop adds two for its place and two per attempt."""
        return 1 if self.scale is None else 3 + 2 * _ATTEMPTS

    def flips(self, draws: Sequence[float]) -> bool:
        return draws[0] < self.flip

    def box(self, picture: Size, output: Size, draws: Sequence[float]) -> Box:
        low, high = (ratio * output.width / output.height for ratio in self.ratio)
        if self.scale is not None:
            smallest, largest = self.scale
            for area_draw, ratio_draw in zip(draws[3::2], draws[4::2]):
                area = picture.height * picture.width * (smallest + (largest - smallest) * area_draw)
                ratio = low * (high / low) ** ratio_draw
                height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
                if 0 < height <= picture.height and 0 < width <= picture.width:
                    top = int(draws[1] * (picture.height - height + 1))
                    left = int(draws[2] * (picture.width - width + 1))
                    return Box(top, left, height, width)
        height = max(1, min(picture.height, round(picture.width / low)))
        width = max(1, min(picture.width, round(picture.height * high)))
        return Box((picture.height - height) // 2, (picture.width - width) // 2, height, width)
