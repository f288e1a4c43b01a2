"""A JPEG's header, and its pixels through libjpeg-turbo."""

from __future__ import annotations

import struct
from typing import NamedTuple

import numpy as np
import simplejpeg

from loaders.errors import DamagedContent
from loaders.images.crop import Size
from loaders.images.orientation import EXIF_PREFIX, UPRIGHT, Orientation, exif_orientation

SIGNATURE = b"\xff\xd8\xff"
_APP1, _APP2, _START_OF_SCAN = 0xE1, 0xE2, 0xDA
_PROFILE_PREFIX = b"ICC_PROFILE\0"
_MODES = {1: "L", 4: "CMYK"}
START_OF_FRAME = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
# libjpeg's warnings that mean lost pixels. Pillow would ignore most of them and paint the rest grey.
_LOST_PIXELS = ("premature end", "bad huffman code", "bad arithmetic code", "instead of rst")


class UnusualJpeg(Exception):
    """Not for this decoder, but Pillow may read it."""


class Header(NamedTuple):
    size: Size
    orientation: Orientation
    mode: str
    profile: bytes


def read_header(data: bytes) -> Header:
    """In one walk over the segments before the pixels."""
    if not data.startswith(SIGNATURE):
        raise UnusualJpeg
    size, orientation, mode, at, last = None, None, "RGB", 2, len(data) - 10
    profile_parts: list[tuple[bytes, bytes]] = []
    while at <= last and data[at] == 0xFF:
        marker = data[at + 1]
        if marker == _START_OF_SCAN and size is not None:
            profile = b"".join([part for _, part in sorted(profile_parts)]) if profile_parts else b""
            return Header(size, orientation or UPRIGHT, mode, profile)
        if marker == 0xFF:  # a fill byte
            at += 1
            continue
        end = at + 2 + (data[at + 2] << 8 | data[at + 3])
        if marker in START_OF_FRAME and size is None:
            size = Size(*struct.unpack_from(">HH", data, at + 5))
            mode = _MODES.get(data[at + 9], "RGB")
        elif marker == _APP1 and orientation is None and data.startswith(EXIF_PREFIX, at + 4):
            orientation = exif_orientation(data[at + 4 : end])
        elif marker == _APP2 and data.startswith(_PROFILE_PREFIX, at + 4):
            profile_parts.append((data[at + 16 : at + 17], data[at + 18 : end]))
        at = end
    raise UnusualJpeg


def decode(data: bytes, size: Size, reduction: int) -> np.ndarray:
    """(H, W, 4) pixels, whose fourth channel is padding: libraries resize four faster than three."""
    height, width = -(-size.height // reduction), -(-size.width // reduction)
    least = (height, width) if reduction > 1 else (0, 0)
    memory = np.empty(4 * height * width, np.uint8)  # with its own, libjpeg could pass the limit on pixels
    try:
        pixels: np.ndarray = simplejpeg.decode_jpeg(data, "RGBX", False, False, *least, 1, memory)
    except ValueError as error:
        if any(warning in str(error).lower() for warning in _LOST_PIXELS):
            raise DamagedContent(str(error)) from error
        raise UnusualJpeg from error
    if pixels.shape != (height, width, 4):
        raise UnusualJpeg
    return pixels
