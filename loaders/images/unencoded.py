"""Pictures that records hold as PIL images or arrays, and not as files.

An array or a tensor is (H, W), (H, W, C) or (C, H, W). It holds whole numbers up to 255, uint16, or floats in 0..1.
"""

from __future__ import annotations

import threading
from typing import Union

import numpy as np
import torch
from PIL import Image

from loaders.errors import DamagedContent
from loaders.images.crop import Size
from loaders.images.decoding import Decoding

Array = Union[np.ndarray, torch.Tensor]
PictureData = Union[bytes, Image.Image, Array]  # a file's bytes, or what a record holds instead

_CHANNEL_COUNTS = (1, 3, 4)
_loading = threading.Lock()  # Two workers may hold the same image, and Pillow's decoders keep their state in it.


def size_of(picture: Image.Image | Array) -> Size:
    """Returns a picture's size, with no pixel loaded or copied."""
    if isinstance(picture, Image.Image):
        if not picture.height or not picture.width:
            raise DamagedContent(f"a PIL image of {picture.width} x {picture.height} has no pixels")
        return Size(picture.height, picture.width)
    shape = tuple(np.shape(picture))
    if all(shape):
        if _is_planar(picture):
            return Size(*shape[1:])
        if len(shape) == 2 or (len(shape) == 3 and shape[2] in _CHANNEL_COUNTS):
            return Size(*shape[:2])
    raise DamagedContent(f"an array of shape {shape} is no picture")


def as_image(picture: Image.Image | Array, max_pixels: int) -> Image.Image:
    """Returns a picture as a loaded PIL image."""
    size_of(picture).check(max_pixels)
    if isinstance(picture, Image.Image):
        try:
            with _loading:
                picture.load()
        except (OSError, ValueError, AttributeError, AssertionError) as error:
            raise DamagedContent(f"its PIL image cannot be loaded: {error}") from error
        return picture
    pixels = _as_uint8(_channels_last(picture))
    if pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    return Image.fromarray(pixels)


def content_bytes(data: PictureData, max_pixels: int = Decoding.max_pixels) -> bytes:
    """Returns what tells one picture from another, for a cache's key."""
    if isinstance(data, bytes):
        return data
    image = as_image(data, max_pixels)
    notes = [image.info.get(name) for name in ("exif", "icc_profile", "transparency")]
    description = (image.mode, image.size, image.getpalette(), *notes)
    return repr(description).encode() + image.tobytes()


def _is_planar(array: Array) -> bool:
    """Whether an array's channels come first. Where either end could be theirs, they do in a tensor."""
    shape = np.shape(array)
    if len(shape) != 3 or shape[0] not in _CHANNEL_COUNTS:
        return False
    return isinstance(array, torch.Tensor) or shape[2] not in _CHANNEL_COUNTS


def _channels_last(array: Array) -> np.ndarray:
    """Returns an array or a tensor as an (H, W, C) array."""
    is_planar = _is_planar(array)
    if isinstance(array, torch.Tensor):
        if array.is_floating_point():
            array = array.float()  # NumPy has no bfloat16.
        array = array.detach().cpu().numpy()
    pixels = np.atleast_3d(np.asarray(array))
    return pixels.transpose(1, 2, 0) if is_planar else pixels


def _as_uint8(pixels: np.ndarray) -> np.ndarray:
    """Returns pixels as levels of 0..255. They must lie in the range that their type calls for."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind in "bf":
        white = 1
    elif pixels.dtype == np.uint16:
        white = 65535
    elif pixels.dtype.kind in "iu":
        white = 255
    else:
        raise DamagedContent(f"holds {pixels.dtype} values, which are no picture")
    low = pixels.min()
    high = pixels.max()
    if not 0 <= low <= high <= white:
        raise DamagedContent(f"its {pixels.dtype} values run from {low} to {high}, not within 0..{white}")
    return np.rint(pixels * np.float32(255 / white)).astype(np.uint8)
