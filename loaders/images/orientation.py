"""EXIF orientation. Crops are chosen upright and mapped back, so only the small result gets turned.

The orientations of many pictures are an array, with a row of `Orientation`'s three truth values for each.
"""

from __future__ import annotations

import itertools
import struct
import zlib
from typing import NamedTuple, Sequence

import numpy as np

from loaders.images.crop import Size

EXIF_PREFIX = b"Exif\0\0"
ORIENTATION_TAG = 0x0112  # in EXIF and in TIFF
PNG_END_BYTES = 1 << 17  # how far from a PNG's end its EXIF is looked for
_TAG_BYTES = 12
_SHORT = 3  # the type of a tag whose value has 16 bits


class Orientation(NamedTuple):
    """What makes stored pixels upright: first the reversals, then the transpose."""

    reverse_rows: bool = False
    reverse_columns: bool = False
    transpose: bool = False

    def turn(self, size: Size) -> Size:
        """Returns the upright size for a stored one, or the other way round."""
        return Size(size.width, size.height) if self.transpose else size

    def upright(self, pixels: np.ndarray) -> np.ndarray:
        """Returns an upright view of stored (H, W, C) pixels."""
        if self.reverse_rows:
            pixels = pixels[::-1]
        if self.reverse_columns:
            pixels = pixels[:, ::-1]
        if self.transpose:
            pixels = pixels.swapaxes(0, 1)
        return pixels


UPRIGHT = Orientation()
BY_EXIF_VALUE = {
    2: Orientation(False, True, False),
    3: Orientation(True, True, False),
    4: Orientation(True, False, False),
    5: Orientation(False, False, True),
    6: Orientation(True, False, True),
    7: Orientation(True, True, True),
    8: Orientation(False, True, True),
}
_BYTES_BY_EXIF_VALUE = {value: bytes(orientation) for value, orientation in BY_EXIF_VALUE.items()}


def orientations_of(exif_values: Sequence[int]) -> np.ndarray:
    """Returns the orientations that these values of EXIF's stand for."""
    # The rows are joined as bytes, since NumPy's `take` would give up the GIL.
    rows = map(_BYTES_BY_EXIF_VALUE.get, exif_values, itertools.repeat(bytes(UPRIGHT)))
    return np.frombuffer(b"".join(rows), bool).reshape(-1, 3)


def transposed(pairs: np.ndarray, orientations: np.ndarray) -> np.ndarray:
    """Returns rows of (height, width) or (top, left), turned from stored to upright, or back."""
    is_transposed = orientations[:, 2:]
    return np.where(is_transposed, pairs[:, ::-1], pairs)


def stored_boxes(upright_boxes: np.ndarray, stored_sizes: np.ndarray, orientations: np.ndarray) -> np.ndarray:
    """Returns where boxes of the upright pictures lie in the stored ones."""
    corners = transposed(upright_boxes[:, :2], orientations)
    sides = transposed(upright_boxes[:, 2:], orientations)
    is_reversed = orientations[:, :2]
    corners = np.where(is_reversed, stored_sizes - corners - sides, corners)
    return np.hstack((corners, sides))


def flipped(orientations: np.ndarray, flips: np.ndarray) -> np.ndarray:
    """Returns orientations that also mirror some of the upright pictures, left to right."""
    if not np.count_nonzero(flips):
        return orientations
    is_transposed = orientations[:, 2]
    result = orientations.copy()
    result[:, 0] ^= flips & is_transposed  # Its stored rows become the upright columns.
    result[:, 1] ^= flips & ~is_transposed
    return result


def exif_orientation(exif: bytes) -> Orientation:
    """Returns the orientation that a block of EXIF states.

    It reads this one tag, so that no other, however malformed, can get in the way.
    """
    if exif.startswith(EXIF_PREFIX):
        exif = exif[len(EXIF_PREFIX) :]
    order = "<" if exif.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(order + "I", exif, 4)
        (tag_count,) = struct.unpack_from(order + "H", exif, directory)
        for index in range(tag_count):
            offset = directory + 2 + index * _TAG_BYTES
            tag, value_type = struct.unpack_from(order + "HH", exif, offset)
            if tag == ORIENTATION_TAG:
                value_format = "H" if value_type == _SHORT else "I"
                (value,) = struct.unpack_from(order + value_format, exif, offset + 8)
                return BY_EXIF_VALUE.get(value, UPRIGHT)
    except struct.error:
        pass
    return UPRIGHT


def png_end_orientation(file_end: bytes) -> Orientation:
    """Returns the orientation in an EXIF chunk that follows a PNG's pixels.

    The checksum tells such a chunk from pixels that spell its name.
    """
    name_start = file_end.rfind(b"eXIf")
    if name_start < 4:
        return UPRIGHT
    length = int.from_bytes(file_end[name_start - 4 : name_start], "big")
    body_start = name_start + 4
    body_end = body_start + length
    checksum = zlib.crc32(file_end[name_start:body_end]).to_bytes(4, "big")
    if not file_end.startswith(checksum, body_end):
        return UPRIGHT
    return exif_orientation(file_end[body_start:body_end])
