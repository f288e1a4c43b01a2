"""Antialiased resizing with libraries, for what the kernel does not take, or where it is not built."""

from __future__ import annotations

import math

import numpy as np
import torch
from PIL import Image

from loaders.images.crop import Box, Size

_TORCH_FLOAT_FILTERS = ("bilinear", "bicubic")
# Earlier versions take uint8 for bicubic too, but are up to 30 levels off.
_TORCH_UINT8_FILTERS = _TORCH_FLOAT_FILTERS if torch.__version__ >= "2.1" else ("bilinear",)


def resize_pixels(pixels: np.ndarray, box: Box, size: Size, interpolation: str) -> np.ndarray:
    """Returns a box of (H, W, 3 or 4) pixels at another size. Floats need a box of whole pixels."""
    # A scaled box can stick out by a rounding error.
    top = max(0, box.top)
    left = max(0, box.left)
    part = pixels[int(top) : math.ceil(top + box.height), int(left) : math.ceil(left + box.width)]
    is_whole = part.shape[:2] == (box.height, box.width)
    if is_whole and part.shape[:2] == size:
        return part

    part = np.ascontiguousarray(part)
    if part.dtype != np.uint8:
        if interpolation in _TORCH_FLOAT_FILTERS:
            return _with_torch(part, size, interpolation)
        return _floats_with_pillow(part, size, interpolation)
    if is_whole and interpolation in _TORCH_UINT8_FILTERS:
        return _with_torch(part, size, interpolation)
    # Pillow is several times slower, but it takes a fractional box, and rounding that would shift the picture.
    return _with_pillow(part, box._replace(top=top % 1, left=left % 1), size, interpolation)


def _with_torch(pixels: np.ndarray, size: Size, interpolation: str) -> np.ndarray:
    # Not pixels[None]: given a batch stride of 0, torch 2.0.1 scrambles four-channel pixels.
    planes = torch.from_numpy(pixels.reshape(1, *pixels.shape).transpose(0, 3, 1, 2))
    resized = torch.nn.functional.interpolate(planes, tuple(size), mode=interpolation, antialias=True)
    return resized[0].numpy().transpose(1, 2, 0)


def _with_pillow(pixels: np.ndarray, box: Box, size: Size, interpolation: str) -> np.ndarray:
    height, width, channels = pixels.shape
    mode = "RGBX"[:channels]
    image = Image.frombuffer(mode, (width, height), pixels, "raw", mode, 0, 1)
    right = min(width, box.left + box.width)
    bottom = min(height, box.top + box.height)
    return _resize_image(image, size, interpolation, (box.left, box.top, right, bottom))


def _floats_with_pillow(pixels: np.ndarray, size: Size, interpolation: str) -> np.ndarray:
    """Resizes each channel apart, since Pillow's images of floats have only one."""
    planes = pixels.transpose(2, 0, 1)
    return np.dstack([_resize_image(Image.fromarray(plane), size, interpolation) for plane in planes])


def _resize_image(
    image: Image.Image, size: Size, interpolation: str, corners: tuple[float, float, float, float] | None = None
) -> np.ndarray:
    return np.asarray(image.resize((size.width, size.height), Image.Resampling[interpolation.upper()], corners))
