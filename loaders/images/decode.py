"""Chooses a decoder by content, and decodes no more pixels than the crop needs."""

from __future__ import annotations

import contextlib
import functools
from typing import Callable, NamedTuple, Protocol

import numpy as np

from loaders.errors import DamagedContent
from loaders.images import jpeg, pillow
from loaders.images.colour import UNCHANGED, Conversion, conversion_for
from loaders.images.crop import Box, Size
from loaders.images.decoding import Decoding
from loaders.images.orientation import UPRIGHT, Orientation

# Reduced decoding blurs and aliases a little. Leaving the resize at least this factor hides it (docs/performance.md).
_RESIZE_MARGIN = 1.75
# Below this, two of libjpeg's scales can give the same size, and it may pick the other one.
_SMALLEST_REDUCIBLE_SIDE = 64


class Region(NamedTuple):
    """Stored (H, W, 3 or 4) pixels, the part that is wanted, and what is left to do once it is small."""

    pixels: np.ndarray
    box: Box
    orientation: Orientation
    colour: Conversion = UNCHANGED
    memory: np.ndarray | None = None  # flat, starting at `pixels`, and with a row to spare

    def finish(self, pixels: np.ndarray) -> np.ndarray:
        """Any part of the stored pixels -> upright sRGB (H, W, 3)."""
        return self.finish_padded(pixels)[..., :3]

    def finish_padded(self, pixels: np.ndarray) -> np.ndarray:
        """The same, but a fourth channel may stay."""
        if self.colour.transform is not None:
            pixels = self.colour.apply_to_pixels(pixels)
        return pixels if self.orientation is UPRIGHT else self.orientation.upright(pixels)


class Decode(Protocol):
    def __call__(self) -> Region: ...


ChooseBox = Callable[[Size], Box]


class JpegDecode(NamedTuple):
    """A Decode of which everything but the pixels is known."""

    data: bytes
    shape: jpeg.Shape
    least: tuple[int, int]
    box: Box
    orientation: Orientation
    colour: Conversion
    through_pillow: Decode

    def region(self, memory: np.ndarray) -> Region:
        return Region(np.ndarray(self.shape, np.uint8, memory), self.box, self.orientation, self.colour, memory)

    def __call__(self) -> Region:
        memory = np.empty(jpeg.memory_bytes(self.shape), np.uint8)
        try:
            if jpeg.decode(self.data, self.least, memory).shape == self.shape:
                return self.region(memory)
        except jpeg.UnusualJpeg:
            pass
        return self.through_pillow()


def start_decoding(
    data: bytes,
    choose_box: ChooseBox,
    choose_output: Callable[[Size], Size] | None,
    decoding: Decoding,
    turn: Orientation | None = None,
) -> Decode:
    """Does what a JPEG's header allows, and returns the call that decodes.

    Both choices get the upright size. With no output size, decoding is at full size. `turn` stands in for an
    orientation that the file has lost.
    """
    if not data:
        raise DamagedContent("the file is empty")

    def through_pillow() -> Region:
        pixels, orientation, profile_fault = pillow.decode(data, decoding)
        size, orientation = Size(*pixels.shape[:2]), turn or orientation
        box = orientation.stored_box(choose_box(orientation.turn(size)), size)
        return Region(pixels, box, orientation, Conversion(fault=profile_fault))

    try:
        size, orientation, stored_mode, profile = jpeg.read_header(data)
    except jpeg.UnusualJpeg:
        return through_pillow
    decoding.check_size(size)
    if stored_mode == "CMYK":
        with contextlib.suppress(jpeg.UnusualJpeg):  # libjpeg notices lost pixels that Pillow would paint over
            shape = jpeg.reduced_shape(size, 8)
            jpeg.decode(data, shape[:2], np.empty(jpeg.memory_bytes(shape), np.uint8))
        return through_pillow
    colour = conversion_for(profile, stored_mode) if profile and decoding.srgb else UNCHANGED
    orientation = turn or orientation
    upright = orientation.turn(size)
    reduced = _reduce(size, orientation, choose_box(upright), choose_output and choose_output(upright))
    return JpegDecode(data, *reduced, orientation, colour, through_pillow)


@functools.lru_cache(maxsize=1024)
def _reduce(
    size: Size, orientation: Orientation, upright: Box, output: Size | None
) -> tuple[jpeg.Shape, tuple[int, int], Box]:
    """The shape to decode to, the least size that gives it, and the box in those pixels."""
    reduction = 1
    if output is not None and min(size) >= _SMALLEST_REDUCIBLE_SIDE:
        spare = min(upright.height / output.height, upright.width / output.width) / _RESIZE_MARGIN
        reduction = 8 if spare >= 8 else 4 if spare >= 4 else 2 if spare >= 2 else 1
    shape = jpeg.reduced_shape(size, reduction)
    box = Box(*[edge / reduction for edge in orientation.stored_box(upright, size)])
    return shape, shape[:2] if reduction > 1 else (0, 0), box
