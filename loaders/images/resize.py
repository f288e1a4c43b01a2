"""Antialiased resizing of uint8 pixels, with torch's SIMD kernels."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, NamedTuple

import numpy as np
import torch
from PIL import Image

from loaders.images.crop import Box, Size
from loaders.images.decode import Region

_MAX_SHIFT = 0.02  # of an output pixel
_MAX_LEAD = 32
_CHEAP_TO_COPY = 1 << 14  # pixels
# What `interpolate` calls. Unlike it, these take both an output size and an exact scale.
_NATIVE: Any = torch._C._nn
_KERNELS = {"bilinear": _NATIVE._upsample_bilinear2d_aa}
if torch.__version__ >= "2.1":  # the earlier one takes uint8 too, but is up to 30 levels off
    _KERNELS["bicubic"] = _NATIVE._upsample_bicubic2d_aa


class _Span(NamedTuple):
    """Along one axis: the source pixels to resize, padding before them, and leading output pixels to discard."""

    source: slice
    padding: int
    lead: int


class _Call(NamedTuple):
    """One call of a kernel."""

    rows: _Span
    columns: _Span
    arguments: tuple[tuple[int, int], bool, float, float]
    in_place: tuple[tuple[int, ...], int, tuple[int, ...]] | None  # shape, offset and strides in the decoder's memory


def resize_region(region: Region, output: Size, interpolation: str = "bilinear") -> np.ndarray:
    """Upright (H, W, 3) pixels."""
    return resize_padded(region, output, interpolation)[..., :3]


def resize_padded(region: Region, output: Size, interpolation: str) -> np.ndarray:
    """Upright pixels that may keep a fourth, unused channel."""
    if (in_place := resize_in_place(region, output, interpolation)) is not None:
        return finish_resized(region, in_place[1], in_place[0]())
    pixels, box, orientation = region[:3]
    call, kernel = _plan_call(pixels.shape, box, output, orientation.transpose), _KERNELS.get(interpolation)
    if call is None or kernel is None:
        return region.finish_padded(_resize_with_pillow(region, orientation.turn(output), interpolation))
    rows, columns, arguments, _ = call
    source = _padded(_padded(pixels[rows.source, columns.source], rows.padding, 0), columns.padding, 1)
    if source.shape[:2] == arguments[0]:
        return region.finish_padded(source[rows.lead :, columns.lead :])
    # Not source[None]: given a batch stride of 0, torch 2.0.1 scrambles four-channel pixels.
    planes = np.ascontiguousarray(source).reshape(1, *source.shape).transpose(0, 3, 1, 2)
    return finish_resized(region, call, kernel(torch.from_numpy(planes), *arguments))


def resize_in_place(
    region: Region, output: Size, interpolation: str
) -> tuple[Callable[[], torch.Tensor], _Call] | None:
    """A call that reads the decoder's memory, which need not be filled yet. None if the crop has to be copied."""
    call = _plan_call(region.pixels.shape, region.box, output, region.orientation.transpose)
    if region.memory is None or call is None or call.in_place is None or interpolation not in _KERNELS:
        return None
    shape, offset, strides = call.in_place
    planes = torch.from_numpy(np.ndarray(shape, np.uint8, region.memory, offset, strides))
    return functools.partial(_KERNELS[interpolation], planes, *call.arguments), call


def finish_resized(region: Region, call: _Call, planes: torch.Tensor) -> np.ndarray:
    pixels = planes.numpy()[0].transpose(1, 2, 0)
    rows, columns = call.rows.lead, call.columns.lead
    return region.finish_padded(pixels[rows:, columns:] if rows or columns else pixels)


@functools.lru_cache(maxsize=1024)
def _plan_call(shape: tuple[int, int, int], box: Box, output: Size, transpose: bool) -> _Call | None:
    height, width = output[::-1] if transpose else output
    rows, columns = _span(box.top, box.height, height), _span(box.left, box.width, width)
    if rows is None or columns is None:
        return None
    size, scales = (rows.lead + height, columns.lead + width), (height / box.height, width / box.width)
    # The kernel wants whole rows, one after another. So rather than copy the crop, start each row at the crop's left
    # edge and let it run on into the next. The kernel must then not read past the picture's right edge.
    top, bottom, left = rows.source.start, min(rows.source.stop, shape[0]), columns.source.start
    read_beyond = math.ceil(2 * max(1, 1 / scales[1])) + 1  # bicubic's reach
    in_place = None
    if (
        (bottom - top) * box.width > _CHEAP_TO_COPY
        and not (rows.padding or columns.padding)
        and (left == 0 or columns.source.stop + read_beyond <= shape[1])
        and size[1] not in (shape[1], columns.source.stop - left)  # the kernel skips an axis whose length stays
    ):
        row_bytes = shape[1] * shape[2]
        strides = ((bottom - top) * row_bytes, 1, row_bytes, shape[2])
        in_place = (1, shape[2], bottom - top, shape[1]), top * row_bytes + left * shape[2], strides
    return _Call(rows, columns, (size, False, *scales), in_place)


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
