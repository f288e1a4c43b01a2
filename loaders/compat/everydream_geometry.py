"""EveryDream's bucket table and crops."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from loaders.checks import MAX_SIDE, whole_number
from loaders.images.crop import POSITION_DRAWS, Crop, near_centre
from loaders.plan.buckets import Buckets

# These are the original's sizes as width x height, by the side of the square.
_LANDSCAPES = {
    256: "384x192 512x128",
    384: "448x320 512x256 704x192",
    448: "512x384 640x320 768x256",
    512: "576x448 640x384 768x320 832x256 896x256 960x256 1024x256",
    576: "640x512 640x448 704x448 832x384 1024x320 1280x256",
    640: "704x576 768x512 896x448 1024x384 1280x320 1408x256 1472x256 1536x256 1600x256",
    704: "768x640 832x576 896x512 960x512 1024x448 1088x448 1152x384 1216x384 1280x384 1280x320 1408x320 1536x320",
    768: "832x704 896x640 960x576 1024x576 1088x512 1152x512 1216x448 1280x448 1344x384 1408x384 1472x320 1536x320",
}
_STEP = 64
_SQUARE_TRIM = 0.04  # the most that a square picture loses of each side, as a share of the output's


def get_aspect_buckets(resolution: int) -> list[list[int]]:
    """Returns EveryDream's image sizes as [width, height]: the square, then each landscape followed by its portrait.

    Args:
        resolution: The square's side, at least 256. It is rounded down to a multiple of 64.

    Example:
        ```python
        from loaders.compat.everydream import get_aspect_buckets

        assert get_aspect_buckets(512)[:3] == [[512, 512], [576, 448], [448, 576]]
        ```
    """
    side = whole_number("resolution", resolution, min(_LANDSCAPES), limit=MAX_SIDE) // _STEP * _STEP
    sizes = [[side, side]]
    for width, height in _landscapes(side):
        sizes += [[width, height], [height, width]]
    return sizes


def _landscapes(side: int) -> list[tuple[int, ...]]:
    """Returns the (width, height) of each landscape that goes with a square, be it listed or not."""
    if side in _LANDSCAPES:
        return [tuple(map(int, size.split("x"))) for size in _LANDSCAPES[side].split()]
    sizes = Buckets(step=_STEP).generate(side * side)
    landscapes = [(width, height) for height, width in sizes if width > height]
    return sorted(landscapes, key=lambda size: size[0] / size[1])


@dataclass(frozen=True)
class EveryDreamBuckets(Buckets):
    """EveryDream's buckets for one resolution, in its order. An image takes the one with the nearest width / height."""

    @cached_property
    def _table(self) -> list[tuple[int, int]]:
        """Each bucket's (height, width)."""
        (resolution,) = self.resolutions or ()
        return [(height, width) for width, height in get_aspect_buckets(resolution)]

    def assign(self, images: np.ndarray, area: int) -> tuple[np.ndarray, np.ndarray]:
        table = np.array(self._table)
        image_aspects = images[:, 1] / images[:, 0]
        bucket_aspects = table[:, 1] / table[:, 0]
        nearest = np.abs(image_aspects[:, None] - bucket_aspects).argmin(axis=1)
        return np.arange(len(images)), table[nearest]

    def sort_key(self, shape: tuple[int, int]) -> int:
        return self._table.index(shape)


@dataclass(frozen=True)
class EveryDreamCrop(Crop):
    """EveryDream's crop: the largest of the output's shape, at a position that varies.

    In a square bucket it lies anywhere. In others it lies within `jitter` of the centre, in the source's pixels.
    """

    interpolation: str = "bicubic"

    @property
    def draws_needed(self) -> int:
        return POSITION_DRAWS.stop

    def boxes(self, pictures: np.ndarray, outputs: np.ndarray, draws: np.ndarray, enlarge: bool = True) -> np.ndarray:
        position_draws = draws[:, POSITION_DRAWS]
        output_is_square = outputs[:, :1] == outputs[:, 1:]
        picture_is_square = pictures[:, :1] == pictures[:, 1:]

        # Each side follows from the picture's other side and the output's shape, as far as the picture allows.
        sides = np.clip(pictures[:, ::-1] * outputs // outputs[:, ::-1], 1, pictures)
        reach = np.where(output_is_square, pictures.max(axis=1, keepdims=True), self.jitter)
        cropped = np.hstack((near_centre(pictures - sides, reach, position_draws), sides))

        # A square picture in a square bucket loses a little of each edge instead.
        trim = np.clip(pictures - outputs, 0, (_SQUARE_TRIM * outputs).astype(np.int64))
        before = (trim * position_draws).astype(np.int64)
        after = (trim * (1 - position_draws)).astype(np.int64)
        trimmed = np.hstack((before, pictures - before - after))
        return np.where(output_is_square & picture_is_square, trimmed, cropped)
