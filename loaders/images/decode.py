"""Chooses a decoder by content, and decodes no more pixels than the crop needs."""

from __future__ import annotations

import functools
from typing import Callable, NamedTuple

import numpy as np

from loaders.errors import DamagedContent
from loaders.images import jpeg, pillow
from loaders.images.colour import UNCHANGED, Conversion, conversion_for
from loaders.images.crop import Box, Size
from loaders.images.decoding import Decoding
from loaders.images.orientation import UPRIGHT, Orientation

MAX_IMAGE_BYTES = 1 << 30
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


Decode = Callable[[], Region]
ChooseBox = Callable[[Size], Box]


def decode_region(data: bytes, choose_box: ChooseBox, output: Size | None, decoding: Decoding = Decoding()) -> Region:
    return start_decoding(data, choose_box, output and (lambda _: output), decoding)()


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
    colour = conversion_for(profile, stored_mode) if profile and decoding.srgb else UNCHANGED
    orientation = turn or orientation
    upright = orientation.turn(size)
    reduction, box = _reduce(size, orientation, choose_box(upright), choose_output and choose_output(upright))

    def decode() -> Region:
        try:
            if stored_mode != "CMYK":
                pixels, memory = jpeg.decode(data, size, reduction)
                return Region(pixels, box, orientation, colour, memory)
            jpeg.decode(data, size, 8)  # it notices lost pixels that Pillow would paint over
        except jpeg.UnusualJpeg:
            pass
        return through_pillow()

    return decode


@functools.lru_cache(maxsize=1024)
def _reduce(size: Size, orientation: Orientation, upright: Box, output: Size | None) -> tuple[int, Box]:
    """The factor to decode at, and the box in those pixels."""
    reduction = 1
    if output is not None and min(size) >= _SMALLEST_REDUCIBLE_SIDE:
        spare = min(upright.height / output.height, upright.width / output.width) / _RESIZE_MARGIN
        reduction = 8 if spare >= 8 else 4 if spare >= 4 else 2 if spare >= 2 else 1
    return reduction, Box(*[edge / reduction for edge in orientation.stored_box(upright, size)])
