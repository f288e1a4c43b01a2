"""One sample's crop, shared by all of its pictures."""

from __future__ import annotations

import functools
from typing import Sequence

import numpy as np

from loaders.errors import DamagedContent
from loaders.images.crop import Box, Crop, Size, whole_picture
from loaders.plan.buckets import misfit

_CENTRE = Crop()
_LARGEST_MISFIT = 1.05  # between a sample's images; tools round a resized copy's sides


class Framing:
    """Chosen on the first picture, and carried over in proportion to the others."""

    __slots__ = ("_crop", "_draws", "_enlarge", "first", "flipped", "output")

    def __init__(self, crop: Crop, output: Size, draws: Sequence[float], enlarge: bool) -> None:
        self.output = output
        self.flipped = crop.flips(draws)
        self.first: tuple[Size, Box] | None = None
        self._crop, self._draws, self._enlarge = crop, draws, enlarge

    def box(self, picture: Size) -> Box:
        if self.first is None:
            if len(self._draws) == 1:
                self.first = picture, _fixed_box(picture, self.output, self._crop.stretch, self._enlarge)
            else:
                self.first = picture, self._crop.box(picture, self.output, self._draws, self._enlarge)
        first, box = self.first
        if picture == first:
            return box
        if self._crop.stretch:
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
