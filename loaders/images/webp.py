"""Decodes a still, opaque WebP with Pillow's own libwebp, straight into an array.

Pillow treats every WebP as an animation, and copies its pixels five times. That is a fifth of a photo's time.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
from typing import Callable

import numpy as np

from loaders.images.crop import Size

_FIRST_CHUNK = 12  # its offset in the file
_CHUNK_HEADER = 8  # bytes: a name and a length
_PICTURES = (b"VP8 ", b"VP8L")
_BEFORE_PICTURE = (b"VP8X", b"ICCP")


def is_webp(data: bytes) -> bool:
    return data.startswith(b"RIFF") and data.startswith(b"WEBP", 8)


def decode_opaque(data: bytes, size: Size) -> np.ndarray | None:
    """Returns (H, W, 3) pixels of a file that Pillow has opened, or None if Pillow must decode or judge it."""
    decode = _library_function()
    chunk = _picture_chunk(data)
    if decode is None or chunk is None:
        return None
    pixels = np.empty((*size, 3), np.uint8)
    succeeded = decode(chunk, len(chunk), pixels.ctypes.data, pixels.nbytes, 3 * size.width)
    return pixels if succeeded else None


def _picture_chunk(data: bytes) -> bytes | None:
    """Returns the chunk that has the pixels, unless transparency, an animation or anything unknown comes first."""
    start = _FIRST_CHUNK
    for _ in range(1 + len(_BEFORE_PICTURE)):
        name = data[start : start + 4]
        length = int.from_bytes(data[start + 4 : start + _CHUNK_HEADER], "little")
        end = start + _CHUNK_HEADER + length + length % 2
        if name in _PICTURES:
            return data[start:end]
        if name not in _BEFORE_PICTURE:
            break
        start = end
    return None


@functools.lru_cache(maxsize=None)
def _library_function() -> Callable[..., int | None] | None:
    """Returns libwebp's function, or None where Pillow keeps it to itself, as on Windows."""
    try:
        function = ctypes.CDLL(importlib.import_module("PIL._webp").__file__).WebPDecodeRGBInto
    except (AttributeError, ImportError, OSError):
        return None
    function.argtypes = ctypes.c_char_p, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    function.restype = ctypes.c_void_p
    return function
