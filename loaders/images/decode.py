"""Chooses a decoder by content, and decodes no more pixels than the crop needs."""

from __future__ import annotations

from typing import Callable, NamedTuple

import numpy as np

from loaders.errors import DamagedContent
from loaders.images import jpeg, pillow
from loaders.images.colour import UNCHANGED, Conversion, conversion_for
from loaders.images.crop import Box, Size
from loaders.images.decoding import Decoding
from loaders.images.orientation import Orientation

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

    def finish(self, pixels: np.ndarray) -> np.ndarray:
        """Any part of the stored pixels -> upright sRGB (H, W, 3)."""
        return self.orientation.upright(self.colour.apply_to_pixels(pixels))


def decode_region(
    data: bytes,
    choose_box: Callable[[Size], Box],
    output: Size | None,
    decoding: Decoding = Decoding(),
    turn: Orientation | None = None,
) -> Region:
    """`choose_box` gets the upright size. With no `output` size, decoding is at full size.

    `turn` stands in for an orientation that the file has lost.
    """
    if not data:
        raise DamagedContent("the file is empty")
    if data.startswith(jpeg.SIGNATURE):
        try:
            return _jpeg_region(data, choose_box, output, decoding, turn)
        except jpeg.UnusualJpeg:
            pass
    pixels, orientation, profile_fault = pillow.decode(data, decoding)
    size, orientation = Size(*pixels.shape[:2]), turn or orientation
    box = orientation.stored_box(choose_box(orientation.turn(size)), size)
    return Region(pixels, box, orientation, Conversion(fault=profile_fault))


def _jpeg_region(
    data: bytes, choose_box: Callable[[Size], Box], output: Size | None, decoding: Decoding, turn: Orientation | None
) -> Region:
    size, orientation, stored_mode, profile = jpeg.read_header(data)
    decoding.check_size(size)
    colour = conversion_for(profile, stored_mode) if profile and decoding.srgb else UNCHANGED
    orientation = turn or orientation
    box = choose_box(orientation.turn(size))
    reduction = 1
    if output is not None and min(size) >= _SMALLEST_REDUCIBLE_SIDE:
        spare = min(box.height / output.height, box.width / output.width) / _RESIZE_MARGIN
        reduction = 8 if spare >= 8 else 4 if spare >= 4 else 2 if spare >= 2 else 1
    reduced_box = Box(*[edge / reduction for edge in orientation.stored_box(box, size)])
    if stored_mode == "CMYK":
        jpeg.decode(data, size, 8)  # it notices lost pixels that Pillow would paint over
        raise jpeg.UnusualJpeg
    return Region(jpeg.decode(data, size, reduction), reduced_box, orientation, colour)
