"""The fast path: JPEG through libjpeg-turbo."""

from __future__ import annotations

import struct

import numpy as np
import simplejpeg

from loaders.errors import DamagedContent
from loaders.images.crop import Size
from loaders.images.orientation import EXIF_PREFIX, UPRIGHT, Orientation, exif_orientation

SIGNATURE = b"\xff\xd8\xff"
_APP1, _START_OF_SCAN = 0xE1, 0xDA
_START_OF_FRAME = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
# libjpeg's warnings that mean lost pixels. Pillow would ignore most of them and paint the rest grey.
_LOST_PIXELS = ("premature end", "bad huffman code", "bad arithmetic code", "instead of rst")


class UnusualJpeg(Exception):
    """Not for this decoder, but Pillow may read it."""


def read_header(data: bytes) -> tuple[Size, Orientation]:
    """The stored size and the orientation, in one walk over the segments before the pixels."""
    size, orientation, at = None, None, 2
    while at + 9 <= len(data) and data[at] == 0xFF:
        marker = data[at + 1]
        if marker == _START_OF_SCAN and size is not None:
            return size, orientation or UPRIGHT
        if marker == 0xFF:  # a fill byte
            at += 1
            continue
        end = at + 2 + (data[at + 2] << 8 | data[at + 3])
        if marker in _START_OF_FRAME and size is None:
            size = Size(*struct.unpack_from(">HH", data, at + 5))
        elif marker == _APP1 and orientation is None and data.startswith(EXIF_PREFIX, at + 4):
            orientation = exif_orientation(data[at + 4 : end])
        at = end
    raise UnusualJpeg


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
