"""Pictures that records hold as PIL images or arrays, and not as files."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np
import torch
from PIL import Image

from loaders.errors import DamagedContent
from loaders.images.crop import Size
from loaders.images.decoding import Decoding

_CHANNELS = (1, 3, 4)
_loading = threading.Lock()  # Two workers may hold the same image, and Pillow's decoders keep their state in it.


def size_of(content: Any) -> Size:
    """Its size, with no pixel loaded or copied. An array is (H, W), (H, W, C) or (C, H, W)."""
    if isinstance(content, Image.Image):
        if not content.height or not content.width:
            raise DamagedContent(f"a PIL image of {content.width} x {content.height} has no pixels")
        return Size(content.height, content.width)
    shape = tuple(np.shape(content))
    has_channels = len(shape) == 3 and (shape[0] in _CHANNELS or shape[2] in _CHANNELS)
    if not all(shape) or not (len(shape) == 2 or has_channels):
        raise DamagedContent(f"an array of shape {shape} is no picture")
    return Size(*shape[1:]) if _is_planar(content) else Size(*shape[:2])


def as_image(content: Any, max_pixels: int) -> Image.Image:
    """A loaded PIL image. An array holds whole numbers up to 255, uint16, or floats in 0..1."""
    size_of(content).check(max_pixels)
    if isinstance(content, Image.Image):
        try:
            with _loading:
                content.load()
        except (OSError, ValueError, AttributeError, AssertionError) as error:
            raise DamagedContent(f"its PIL image cannot be loaded: {error}") from error
        return content
    pixels = _channels_last(content)
    if pixels.dtype.kind not in "biuf":
        raise DamagedContent(f"holds {pixels.dtype} values, which are no picture")
    if pixels.dtype != np.uint8:
        full = 1 if pixels.dtype.kind in "bf" else 65535 if pixels.dtype == np.uint16 else 255
        if not 0 <= pixels.min() <= pixels.max() <= full:
            raise DamagedContent(
                f"its {pixels.dtype} values run from {pixels.min()} to {pixels.max()}, not within 0..{full}"
            )
        pixels = np.rint(pixels * np.float32(255 / full)).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _is_planar(array: Any) -> bool:
    """Whether the channels come first. Where either end could be theirs, they do in a tensor."""
    shape = np.shape(array)
    if len(shape) != 3 or shape[0] not in _CHANNELS:
        return False
    return isinstance(array, torch.Tensor) or shape[2] not in _CHANNELS


def _channels_last(array: Any) -> np.ndarray:
    is_planar = _is_planar(array)
    if isinstance(array, torch.Tensor):
        array = (array.float() if array.is_floating_point() else array).detach().cpu().numpy()
    pixels: np.ndarray = np.atleast_3d(np.asarray(array))
    return pixels.transpose(1, 2, 0) if is_planar else pixels


def content_bytes(content: Any, max_pixels: int = Decoding.max_pixels) -> bytes:
    """What tells one picture from another, for a cache's key."""
    if isinstance(content, bytes):
        return content
    image = as_image(content, max_pixels)
    seen = (image.mode, image.size, image.getpalette(), *map(image.info.get, ("exif", "icc_profile", "transparency")))
    return repr(seen).encode() + image.tobytes()
