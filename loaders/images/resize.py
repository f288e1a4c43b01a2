"""Antialiased resizing of uint8 pixels, with torch's SIMD kernels."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from loaders.images.crop import Size
from loaders.images.decode import Region

_MAX_SHIFT = 0.02  # of an output pixel
_MAX_LEAD = 32
# What `interpolate` calls. Unlike it, these take both an output size and an exact scale.
_KERNELS = {"bilinear": torch.ops.aten._upsample_bilinear2d_aa.default}
if torch.__version__ >= "2.1":  # the earlier one takes uint8 too, but is up to 30 levels off
    _KERNELS["bicubic"] = torch.ops.aten._upsample_bicubic2d_aa.default


class _Span(NamedTuple):
    """Along one axis: the source pixels to resize, padding before them, and leading output pixels to discard."""

    source: slice
    padding: int
    lead: int


def resize_region(region: Region, output: Size, interpolation: str = "bilinear") -> np.ndarray:
    """Upright (H, W, 3) pixels."""
    pixels, box, orientation, _ = region
    height, width = orientation.turn(output)
    rows, columns = _span(box.top, box.height, height), _span(box.left, box.width, width)
    kernel = _KERNELS.get(interpolation)
    if rows is None or columns is None or kernel is None:
        resized = _resize_with_pillow(region, Size(height, width), interpolation)
    else:
        # Rows first: that pass vectorises three times better, and leaves the other one less to do.
        source = _padded(pixels[rows.source, columns.source], rows.padding, axis=0)
        source = _resize(kernel, source, (rows.lead + height, source.shape[1]), height / box.height, 1.0)[rows.lead :]
        source = _padded(source, columns.padding, axis=1)
        resized = _resize(kernel, source, (height, columns.lead + width), 1.0, width / box.width)[:, columns.lead :]
    return region.finish(resized)


def _resize(
    kernel: Any, pixels: np.ndarray, size: tuple[int, int], row_scale: float, column_scale: float
) -> np.ndarray:
    if pixels.shape[:2] == size:
        return pixels
    # Not pixels[None]: given a batch stride of 0, torch 2.0.1 scrambles four-channel pixels.
    batch = np.ascontiguousarray(pixels).reshape(1, *pixels.shape).transpose(0, 3, 1, 2)
    planes = kernel(torch.from_numpy(batch), size, False, row_scale, column_scale)
    return planes.numpy()[0].transpose(1, 2, 0)


def _padded(pixels: np.ndarray, count: int, axis: int) -> np.ndarray:
    """With its first row or column repeated, where a span starts outside the picture."""
    return np.concatenate((pixels.take([0] * count, axis), pixels), axis) if count else pixels


def _span(start: float, length: float, outputs: int) -> _Span | None:
    """The kernel starts on a whole pixel, and rounding `start` would shift the picture.

    So step back by whole output pixels until one begins on a source pixel's edge. None if none does.
    """
    step = length / outputs
    for lead in range(_MAX_LEAD + 1):
        origin = start - lead * step
        if abs(origin - round(origin)) <= _MAX_SHIFT * step:
            return _Span(slice(max(0, round(origin)), math.ceil(start + length)), max(0, -round(origin)), lead)
    return None


def _resize_with_pillow(region: Region, size: Size, interpolation: str) -> np.ndarray:
    """Takes any fractional box, but is five times slower."""
    pixels, box = region[:2]
    top, left = max(0, box.top), max(0, box.left)  # a scaled box can stick out by a rounding error
    part = pixels[int(top) : math.ceil(top + box.height), int(left) : math.ceil(left + box.width)]
    (height, width, channels), top, left = part.shape, top % 1, left % 1
    mode = "RGBX"[:channels]
    image = Image.frombuffer(mode, (width, height), np.ascontiguousarray(part), "raw", mode, 0, 1)
    corners = (left, top, min(width, left + box.width), min(height, top + box.height))
    return np.asarray(image.resize((size.width, size.height), Image.Resampling[interpolation.upper()], corners))
