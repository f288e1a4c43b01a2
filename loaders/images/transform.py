"""Runs a user's transform, and fits its result to the batch."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
import torch
from PIL import Image

from loaders.images.crop import Box, Size
from loaders.images.decode import Region
from loaders.images.draws import own_draws
from loaders.images.orientation import UPRIGHT
from loaders.images.pillow import rgb_pixels
from loaders.images.resize import resize_region

Transform = Callable[[Image.Image], Any]


def apply_transform(transform: Transform, pixels: np.ndarray, seed: int) -> np.ndarray:
    """The result as (H, W, 3) pixels, uint8 or float32."""
    image = Image.fromarray(np.ascontiguousarray(pixels))
    with own_draws(seed):
        result = transform(image)
    if isinstance(result, Image.Image):
        return rgb_pixels(result)
    if isinstance(result, torch.Tensor) and result.ndim == 3 and len(result) == 3:
        planes = result.detach().as_subclass(torch.Tensor)
        if planes.dtype == torch.uint8 or planes.is_floating_point():
            return (planes.float() if planes.is_floating_point() else planes).numpy().transpose(1, 2, 0)
    found = f"{result.dtype} {tuple(result.shape)}" if isinstance(result, torch.Tensor) else type(result).__name__
    raise TypeError(f"transform must return a PIL image or a uint8 or float (3, H, W) tensor, not {found}")


def fit_transformed(pixels: np.ndarray, box: Box, size: Size, interpolation: str) -> np.ndarray:
    """Crops and resizes a transform's result."""
    if pixels.dtype == np.uint8:
        return resize_region(Region(pixels, box, UPRIGHT), size, interpolation)
    top, left, height, width = map(int, box)
    pixels = pixels[top : top + height, left : left + width]
    if (height, width) == size:
        return pixels
    planes = torch.from_numpy(pixels.transpose(2, 0, 1))[None]
    resized = torch.nn.functional.interpolate(planes, tuple(size), mode=interpolation, antialias=True)
    return resized[0].numpy().transpose(1, 2, 0)
