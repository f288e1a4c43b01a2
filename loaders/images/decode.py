"""Chooses a decoder by content, and decodes no more pixels than the crop needs."""

from __future__ import annotations

from typing import Callable, NamedTuple

import numpy as np

from loaders.errors import DamagedContent
from loaders.images import jpeg, pillow
from loaders.images.crop import Box, Size
from loaders.images.orientation import Orientation

MAX_PIXELS = 250_000_000
MAX_IMAGE_BYTES = 1 << 30
# Reduced decoding blurs and aliases a little. Leaving the resize at least this factor hides it (docs/performance.md).
_RESIZE_MARGIN = 1.75
# Below this, two of libjpeg's scales can give the same size, and it may pick the other one.
_SMALLEST_REDUCIBLE_SIDE = 64


class Region(NamedTuple):
    """Stored (H, W, 3 or 4) pixels, the part of them that is wanted, and how to turn it upright."""

    pixels: np.ndarray
    box: Box
    orientation: Orientation


def decode_region(
    data: bytes, choose_box: Callable[[Size], Box], output: Size | None, background: int = pillow.WHITE
) -> Region:
    """`choose_box` gets the upright size. With no `output` size, decoding is at full size."""
    if not data:
        raise DamagedContent("the file is empty")
    if data.startswith(jpeg.SIGNATURE):
        try:
            return _jpeg_region(data, choose_box, output)
        except jpeg.UnusualJpeg:
            pass
    pixels, orientation = pillow.decode(data, check_size, background)
    size = Size(*pixels.shape[:2])
    return Region(pixels, orientation.stored_box(choose_box(orientation.turn(size)), size), orientation)


def decode_upright(data: bytes) -> np.ndarray:
    """The whole picture, as (H, W, 3)."""
    region = decode_region(data, lambda size: Box(0, 0, *size), None)
    return region.orientation.upright(region.pixels)[..., :3]


def _jpeg_region(data: bytes, choose_box: Callable[[Size], Box], output: Size | None) -> Region:
    size, orientation = jpeg.read_header(data)
    check_size(size)
    box = choose_box(orientation.turn(size))
    reduction = 1
    if output is not None and min(size) >= _SMALLEST_REDUCIBLE_SIDE:
        spare = min(box.height / output.height, box.width / output.width) / _RESIZE_MARGIN
        reduction = 8 if spare >= 8 else 4 if spare >= 4 else 2 if spare >= 2 else 1
    reduced_box = Box(*[edge / reduction for edge in orientation.stored_box(box, size)])
    return Region(jpeg.decode(data, size, reduction), reduced_box, orientation)


def check_size(size: Size) -> None:
    if not 0 < size.height * size.width <= MAX_PIXELS:
        raise DamagedContent(f"claims {size.width} x {size.height} pixels; the limit is {MAX_PIXELS:,}")
