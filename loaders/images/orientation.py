"""EXIF orientation. Crops are chosen upright and mapped back, so only the small result gets turned."""

from __future__ import annotations

import itertools
import struct
import zlib
from typing import NamedTuple, Sequence

import numpy as np

from loaders.images.crop import Size

EXIF_PREFIX = b"Exif\0\0"
PNG_END_BYTES = 1 << 17
_ORIENTATION_TAG = 0x0112


class Orientation(NamedTuple):
    """What makes stored pixels upright: first the reversals, then the transpose."""

    reverse_rows: bool = False
    reverse_columns: bool = False
    transpose: bool = False

    def turn(self, size: Size) -> Size:
        """Stored size -> upright size, and back."""
        return Size(size.width, size.height) if self.transpose else size

    def upright(self, pixels: np.ndarray) -> np.ndarray:
        view = pixels[:: -1 if self.reverse_rows else 1, :: -1 if self.reverse_columns else 1]
        return view.swapaxes(0, 1) if self.transpose else view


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
_TURNS = {value: bytes(turn) for value, turn in BY_EXIF_VALUE.items()}


def turns_of(exif_values: Sequence[int]) -> np.ndarray:
    """Returns a row of `Orientation`'s three truth values for each of EXIF's values."""
    rows = map(_TURNS.get, exif_values, itertools.repeat(bytes(UPRIGHT)))  # NumPy's `take` would give up the GIL.
    return np.frombuffer(b"".join(rows), bool).reshape(-1, 3)


def transposed(pairs: np.ndarray, turns: np.ndarray) -> np.ndarray:
    """Turns rows of (height, width) or (top, left) from stored to upright, or back."""
    return np.where(turns[:, 2:], pairs[:, ::-1], pairs)


def stored_boxes(upright: np.ndarray, stored_sizes: np.ndarray, turns: np.ndarray) -> np.ndarray:
    """Returns where boxes of the upright pictures lie in the stored ones."""
    corners = transposed(upright[:, :2], turns)
    sides = transposed(upright[:, 2:], turns)
    return np.hstack((np.where(turns[:, :2], stored_sizes - corners - sides, corners), sides))


def flipped(turns: np.ndarray, flips: np.ndarray) -> np.ndarray:
    """Returns the turns that also mirror some of the upright pictures, left to right."""
    result = turns.copy()
    result[:, 0] ^= flips & turns[:, 2]
    result[:, 1] ^= flips & ~turns[:, 2]
    return result


def exif_orientation(exif: bytes) -> Orientation:
    """Reads this one tag, so that no other, however malformed, can get in the way."""
    tiff = exif[len(EXIF_PREFIX) :] if exif.startswith(EXIF_PREFIX) else exif
    order = "<" if tiff.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(order + "I", tiff, 4)
        (entries,) = struct.unpack_from(order + "H", tiff, directory)
        for entry in range(directory + 2, directory + 2 + 12 * entries, 12):
            tag, kind = struct.unpack_from(order + "HH", tiff, entry)
            if tag == _ORIENTATION_TAG:
                (value,) = struct.unpack_from(order + ("H" if kind == 3 else "I"), tiff, entry + 8)
                return BY_EXIF_VALUE.get(value, UPRIGHT)
    except struct.error:
        pass
    return UPRIGHT


def png_end_orientation(end: bytes) -> Orientation:
    """A PNG's EXIF chunk may follow its pixels. The checksum tells it from pixels that spell its name."""
    at = end.rfind(b"eXIf")
    if at < 4:
        return UPRIGHT
    after = at + 4 + int.from_bytes(end[at - 4 : at], "big")
    genuine = zlib.crc32(end[at:after]).to_bytes(4, "big") == end[after : after + 4]
    return exif_orientation(end[at + 4 : after]) if genuine else UPRIGHT
