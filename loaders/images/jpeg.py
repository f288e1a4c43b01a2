"""The fast path: JPEG through libjpeg-turbo."""

from __future__ import annotations

import numpy as np
import simplejpeg

from loaders.errors import DamagedContent
from loaders.images.crop import Size
from loaders.images.orientation import EXIF_PREFIX, UPRIGHT, Orientation, exif_orientation

SIGNATURE = b"\xff\xd8\xff"
_APP1, _START_OF_SCAN = 0xE1, 0xDA
# libjpeg's warnings that mean lost pixels. Pillow would ignore most of them and paint the rest grey.
_LOST_PIXELS = ("premature end", "bad huffman code", "bad arithmetic code", "instead of rst")


class UnusualJpeg(Exception):
    """Not for this decoder, but Pillow may read it."""


def stored_size(data: bytes) -> Size:
    try:
        height, width, _, _ = simplejpeg.decode_jpeg_header(data, strict=False)
    except (ValueError, KeyError) as error:  # KeyError: a chroma layout that simplejpeg has no name for
        raise UnusualJpeg from error
    return Size(int(height), int(width))


def orientation(data: bytes) -> Orientation:
    at = 2
    while at + 4 <= len(data) and data[at] == 0xFF and data[at + 1] != _START_OF_SCAN:
        if data[at + 1] == 0xFF:  # a fill byte
            at += 1
            continue
        end = at + 2 + (data[at + 2] << 8 | data[at + 3])
        if data[at + 1] == _APP1 and data.startswith(EXIF_PREFIX, at + 4):
            return exif_orientation(data[at + 4 : end])
        at = end
    return UPRIGHT


def decode(data: bytes, size: Size, reduction: int) -> np.ndarray:
    """(H, W, 4) RGBX pixels at 1/reduction of `size`. Four channels resize faster than three."""
    height, width = -(-size.height // reduction), -(-size.width // reduction)
    minimum = (height, width) if reduction > 1 else (0, 0)
    try:
        return simplejpeg.decode_jpeg(data, "RGBX", min_height=minimum[0], min_width=minimum[1])
    except ValueError as error:
        if any(warning in str(error).lower() for warning in _LOST_PIXELS):
            raise DamagedContent(str(error)) from error
        raise UnusualJpeg from error
