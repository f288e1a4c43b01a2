"""Reads a JPEG's header, and decodes its pixels through libjpeg-turbo."""

from __future__ import annotations

import math
import struct
from typing import NamedTuple

import numpy as np
import simplejpeg

from loaders.errors import DamagedContent
from loaders.images.crop import Size
from loaders.images.orientation import EXIF_PREFIX, UPRIGHT, Orientation, exif_orientation

START = b"\xff\xd8"
END = b"\xff\xd9"
SIGNATURE = START + b"\xff"

# A segment starts with 0xFF, one of these markers, and two bytes of length.
START_OF_FRAME = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
START_OF_SCAN = 0xDA
_APP1 = 0xE1  # may hold EXIF
_APP2 = 0xE2  # may hold a part of the colour profile
SHORTEST_HEADER = 10  # bytes in the segment of a frame or a scan

MODES = {1: "L", 3: "RGB", 4: "CMYK"}  # by the number of components
_PROFILE_PREFIX = b"ICC_PROFILE\0"
# libjpeg's warnings that mean lost pixels. Pillow would ignore most of them and paint the rest grey.
_LOST_PIXELS = ("premature end", "bad huffman code", "bad arithmetic code", "instead of rst")


class UnusualJpeg(Exception):
    """The file is not for this decoder, but Pillow may read it."""


class Header(NamedTuple):
    """What a JPEG says of itself before its pixels."""

    size: Size  # as stored
    orientation: Orientation
    mode: str
    profile: bytes


def read_header(data: bytes) -> Header:
    """Returns a JPEG's header, from one walk over the segments before its pixels."""
    if not data.startswith(SIGNATURE):
        raise UnusualJpeg
    size = None
    orientation = None
    mode = "RGB"
    profile_parts: list[tuple[bytes, bytes]] = []  # each with its sequence number
    start = len(START)
    last_start = len(data) - SHORTEST_HEADER
    while start <= last_start and data[start] == 0xFF:
        marker = data[start + 1]
        if marker == START_OF_SCAN and size is not None:
            profile = b"".join([part for _, part in sorted(profile_parts)])
            return Header(size, orientation or UPRIGHT, mode, profile)
        if marker == 0xFF:  # a fill byte
            start += 1
            continue
        length = data[start + 2] << 8 | data[start + 3]
        body = start + 4
        end = start + 2 + length
        if marker in START_OF_FRAME and size is None:
            height, width, components = struct.unpack_from(">xHHB", data, body)
            size = Size(height, width)
            mode = MODES.get(components, "RGB")
        elif marker == _APP1 and orientation is None and data.startswith(EXIF_PREFIX, body):
            orientation = exif_orientation(data[body:end])
        elif marker == _APP2 and data.startswith(_PROFILE_PREFIX, body):
            part = body + len(_PROFILE_PREFIX)  # It starts with its sequence number and the count of parts.
            profile_parts.append((data[part : part + 1], data[part + 2 : end]))
        start = end
    raise UnusualJpeg


def decode(data: bytes, size: Size, reduction: int) -> np.ndarray:
    """Returns a JPEG's pixels as (H, W, 4), with its sides divided by `reduction`.

    The fourth channel is padding: libraries resize four faster than three.
    """
    height = math.ceil(size.height / reduction)
    width = math.ceil(size.width / reduction)
    least_sides = {"min_height": height, "min_width": width} if reduction > 1 else {}
    memory = np.empty(4 * height * width, np.uint8)  # With its own, libjpeg could pass the limit on pixels.
    try:
        pixels: np.ndarray = simplejpeg.decode_jpeg(data, "RGBX", buffer=memory, **least_sides)
    except ValueError as error:
        if any(warning in str(error).lower() for warning in _LOST_PIXELS):
            raise DamagedContent(str(error)) from error
        raise UnusualJpeg from error
    if pixels.shape != (height, width, 4):
        raise UnusualJpeg
    return pixels
