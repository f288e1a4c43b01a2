"""`Crop`: chooses which part of a picture is kept, for many pictures at once."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from loaders.checks import interval, number, one_of, switch, whole_number
from loaders.errors import DamagedContent, SettingError
from loaders.sources.picture import INTERPOLATIONS

_ATTEMPTS = 10  # at a random size that fits
_LOWEST_RATIO = 1e-6
_HIGHEST_RATIO = 1e6
_MOST_JITTER = 2**31

# A picture's random draws are one for the flip, two for the box's position, and then an area and an aspect by turns.
POSITION_DRAWS = slice(1, 3)
_FIRST_SIZE_DRAW = 3


class Size(NamedTuple):
    height: int
    width: int

    def check(self, max_pixels: int) -> None:
        """Raises DamagedContent if this size, which a file's header claims, is empty or too large."""
        if min(self) < 1 or self.height * self.width > max_pixels:
            raise DamagedContent(
                f"claims {self.width} x {self.height} pixels; the limit is {max_pixels:,} (Decoding.max_pixels)"
            )


class Box(NamedTuple):
    """A part of a picture. It is fractional where the picture was decoded at reduced size."""

    top: float
    left: float
    height: float
    width: float


def whole_picture(size: Size) -> Box:
    """Returns the box that keeps all of a picture."""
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
        self._check_scale_and_ratio()
        object.__setattr__(self, "flip", number("Crop.flip", self.flip, 0, 1))
        object.__setattr__(self, "jitter", whole_number("Crop.jitter", self.jitter, 0, _MOST_JITTER))
        one_of("Crop.interpolation", self.interpolation, INTERPOLATIONS)
        choices = [self.scale is not None, self.jitter > 0, switch("Crop.stretch", self.stretch)]
        if choices.count(True) > 1:
            raise SettingError("Crop.scale, Crop.jitter and Crop.stretch each decide what is kept; set only one")
        if switch("Crop.random", self.random) and any(choices):
            raise SettingError("Crop.random decides what is kept, so it cannot go with scale, jitter or stretch")

    def _check_scale_and_ratio(self) -> None:
        object.__setattr__(self, "ratio", interval("Crop.ratio", self.ratio))
        if self.ratio[0] < _LOWEST_RATIO or self.ratio[1] > _HIGHEST_RATIO:
            raise SettingError(
                f"Crop.ratio must be above 0, and lie in {_LOWEST_RATIO:g}..{_HIGHEST_RATIO:g}, not {self.ratio}"
            )
        if self.scale is not None:
            object.__setattr__(self, "scale", interval("Crop.scale", self.scale))
            if self.scale[0] < 0 or not 0 < self.scale[1] <= 1:
                raise SettingError(f"Crop.scale must lie in 0..1, not {self.scale}")
        elif self.ratio != (1.0, 1.0):
            raise SettingError("Crop.ratio applies to random crops only: set Crop.scale too")

    @property
    def moves(self) -> bool:
        """Whether the box has a fixed size, and a position that varies."""
        return self.random or bool(self.jitter)

    @property
    def varies(self) -> bool:
        """Whether one picture can get different boxes."""
        return self.draws_needed > 1

    @property
    def draws_needed(self) -> int:
        """The number of random draws that a picture's flip and box take."""
        if self.scale is not None:
            return _FIRST_SIZE_DRAW + 2 * _ATTEMPTS
        return POSITION_DRAWS.stop if self.moves else 1

    def boxes(self, pictures: np.ndarray, outputs: np.ndarray, draws: np.ndarray, enlarge: bool = True) -> np.ndarray:
        """Returns a row of (top, left, height, width) for each picture.

        `pictures` and `outputs` have a row of (height, width) for each, and `draws` a row of `draws_needed` numbers.
        Without `enlarge`, a box is no smaller than its output, as far as the picture allows.
        """
        if self.stretch:
            return whole_pictures(pictures)
        least_sides = 1 if enlarge else np.minimum(pictures, outputs)
        sides = np.maximum(least_sides, self.largest_sides(pictures, outputs))
        room = pictures - sides
        corners = room // 2
        if self.moves:
            reach = self._reach(pictures, outputs, sides)
            corners = near_centre(room, reach[:, None], draws[:, POSITION_DRAWS])
        if self.scale is not None:  # A picture that no attempt fits keeps the largest centred box.
            drawn_sides, fits = self._drawn_sides(pictures, outputs, draws)
            sides = np.where(fits, np.maximum(least_sides, drawn_sides), sides)
            drawn_corners = draws[:, POSITION_DRAWS] * (pictures - sides + 1)
            corners = np.where(fits, drawn_corners.astype(np.int64), corners)
        return np.concatenate((corners, sides), axis=1)

    def aspects(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the lowest and the highest width / height that each output's box may have."""
        low, high = self.ratio
        heights, widths = outputs.T
        return low * widths / heights, high * widths / heights

    def largest_sides(self, pictures: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """Returns the (height, width) of the largest box of an allowed aspect in each picture."""
        low, high = self.aspects(outputs)
        sides = np.empty(pictures.shape)
        sides[:, 0] = pictures[:, 1] / low
        sides[:, 1] = pictures[:, 0] * high
        return np.minimum(pictures, np.rint(sides)).astype(np.int64)

    def _reach(self, pictures: np.ndarray, outputs: np.ndarray, sides: np.ndarray) -> np.ndarray:
        """Returns how far from the centre each box may move, in its picture's pixels."""
        if self.random:
            return pictures.max(axis=1)
        return self.jitter * sides[:, 0] // outputs[:, 0]

    def _drawn_sides(
        self, pictures: np.ndarray, outputs: np.ndarray, draws: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the (height, width) of each picture's first attempt that fits, and whether any does."""
        assert self.scale is not None
        smallest, largest = self.scale
        low, high = self.aspects(outputs)
        area_draws = draws[:, _FIRST_SIZE_DRAW : self.draws_needed : 2]
        aspect_draws = draws[:, _FIRST_SIZE_DRAW + 1 : self.draws_needed : 2]
        areas = pictures.prod(axis=1, keepdims=True) * (smallest + (largest - smallest) * area_draws)
        aspects = low[:, None] * (high / low)[:, None] ** aspect_draws
        attempts = np.rint(np.sqrt(np.dstack((areas / aspects, areas * aspects))))  # (picture, attempt, side)
        fits = ((attempts > 0) & (attempts <= pictures[:, None])).all(axis=2)
        first_fit = attempts[np.arange(len(pictures)), fits.argmax(axis=1)]
        return first_fit.astype(np.int64), fits.any(axis=1)[:, None]


def whole_pictures(pictures: np.ndarray) -> np.ndarray:
    """Returns the boxes that keep all of each picture."""
    return np.concatenate((np.zeros_like(pictures), pictures), axis=1)


def near_centre(room: np.ndarray, reach: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Returns offsets in 0..room, uniform over those within `reach` of the middle."""
    first = np.maximum(0, room // 2 - reach)
    last = np.minimum(room, room // 2 + reach)
    return first + (draws * (last - first + 1)).astype(np.int64)
