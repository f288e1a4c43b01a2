"""Antialiased resizing of uint8 pixels, with torch's SIMD kernels."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from loaders.images.crop import Size
from loaders.images.decode import Region

_MAX_SHIFT = 0.02  # of an output pixel
_MAX_LEAD = 32


class _Span(NamedTuple):
    """Along one axis: the source pixels to resize, and how many leading output pixels to discard."""

    source: slice
    lead: int


def resize_region(region: Region, output: Size, interpolation: str = "bilinear") -> np.ndarray:
    """An upright (H, W, 3) view."""
    pixels, box, orientation = region
    height, width = orientation.turn(output)
    rows, columns = _span(box.top, box.height, height), _span(box.left, box.width, width)
    kernel = _kernel(interpolation)
    if rows is None or columns is None or kernel is None:
        resized = _resize_with_pillow(region, Size(height, width), interpolation)
    else:
        # Rows first: that pass vectorises three times better, and leaves the other one less to do.
        source = pixels[rows.source, columns.source]
        source = _resize(kernel, source, (rows.lead + height, source.shape[1]), height / box.height, 1.0)[rows.lead :]
        resized = _resize(kernel, source, (height, columns.lead + width), 1.0, width / box.width)[:, columns.lead :]
    return orientation.upright(resized)[..., :3]


@functools.lru_cache(maxsize=None)
def _kernel(interpolation: str) -> Any:
    """What `interpolate` calls. Unlike it, this takes both an output size and an exact scale."""
    kernel = getattr(torch.ops.aten, f"_upsample_{interpolation}2d_aa").default
    try:
        kernel(torch.zeros((1, 3, 2, 2), dtype=torch.uint8, device="cpu"), (1, 1), False)
    except RuntimeError:  # torch 2.0 has no bicubic one for uint8
        return None
    return kernel


def _resize(
    kernel: Any, pixels: np.ndarray, size: tuple[int, int], row_scale: float, column_scale: float
) -> np.ndarray:
    if pixels.shape[:2] == size:
        return pixels
    # Not pixels[None]: given a batch stride of 0, torch 2.0.1 scrambles four-channel pixels.
    batch = np.ascontiguousarray(pixels).reshape(1, *pixels.shape).transpose(0, 3, 1, 2)
    planes = kernel(torch.from_numpy(batch), size, False, row_scale, column_scale)
    return planes.numpy()[0].transpose(1, 2, 0)


def _span(start: float, length: float, outputs: int) -> _Span | None:
    """The kernel starts on a whole pixel, and rounding `start` would shift the picture.

    So step back by whole output pixels until one begins on a source pixel's edge. None if none does.
    """
    step = length / outputs
    for lead in range(_MAX_LEAD + 1):
        origin = start - lead * step
        if origin < 0:
            break
        if abs(origin - round(origin)) <= _MAX_SHIFT * step:
            return _Span(slice(round(origin), math.ceil(start + length)), lead)
    return None


def _resize_with_pillow(region: Region, size: Size, interpolation: str) -> np.ndarray:
    """Takes any fractional box, but is five times slower."""
    pixels, box, _ = region
    top, left = max(0, box.top), max(0, box.left)  # a scaled box can stick out by a rounding error
    part = pixels[int(top) : math.ceil(top + box.height), int(left) : math.ceil(left + box.width)]
    (height, width, channels), top, left = part.shape, top % 1, left % 1
    mode = "RGBX"[:channels]
    image = Image.frombuffer(mode, (width, height), np.ascontiguousarray(part), "raw", mode, 0, 1)
    corners = (left, top, min(width, left + box.width), min(height, top + box.height))
    return np.asarray(image.resize((size.width, size.height), Image.Resampling[interpolation.upper()], corners))
