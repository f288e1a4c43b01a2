"""Antialiased resizing with libraries, for where the kernel is not built."""

from __future__ import annotations

import math

import numpy as np
import torch
from PIL import Image

from loaders.images.crop import Box, Size

# Earlier versions take uint8 for bicubic too, but are up to 30 levels off.
_TORCH_FILTERS = ("bilinear", "bicubic") if torch.__version__ >= "2.1" else ("bilinear",)


def resize_pixels(pixels: np.ndarray, box: Box, size: Size, interpolation: str) -> np.ndarray:
    """Part of (H, W, 3 or 4) pixels -> the same at `size`. Floats need a box of whole pixels."""
    top, left = max(0, box.top), max(0, box.left)  # a scaled box can stick out by a rounding error
    part = pixels[int(top) : math.ceil(top + box.height), int(left) : math.ceil(left + box.width)]
    (height, width, channels), top, left = part.shape, top % 1, left % 1
    is_whole = (height, width) == box[2:]
    if is_whole and (height, width) == size:
        return part
    part = np.ascontiguousarray(part)
    if part.dtype != np.uint8 and interpolation not in ("bilinear", "bicubic"):
        kind = Image.Resampling[interpolation.upper()]
        return np.dstack([np.asarray(Image.fromarray(part[..., n]).resize(size[::-1], kind)) for n in range(channels)])
    if part.dtype != np.uint8 or (is_whole and interpolation in _TORCH_FILTERS):
        # Not part[None]: given a batch stride of 0, torch 2.0.1 scrambles four-channel pixels.
        planes = torch.from_numpy(part.reshape(1, *part.shape).transpose(0, 3, 1, 2))
        resized = torch.nn.functional.interpolate(planes, tuple(size), mode=interpolation, antialias=True)
        return resized[0].numpy().transpose(1, 2, 0)
    # Pillow is several times slower, but it takes a fractional box, and rounding that would shift the picture.
    mode = "RGBX"[:channels]
    image = Image.frombuffer(mode, (width, height), part, "raw", mode, 0, 1)
    corners = (left, top, min(width, left + box.width), min(height, top + box.height))
    return np.asarray(image.resize((size.width, size.height), Image.Resampling[interpolation.upper()], corners))
