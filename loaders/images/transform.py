"""Runs a user's transform."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
import torch
from PIL import Image

from loaders.images.draws import seeded_draws
from loaders.images.format import PixelFormat
from loaders.images.pillow import rgb_pixels

Transform = Callable[[Image.Image], Any]

_OVERSHOOT = 0.5  # Sharpening and noise take pixels a little out of 0..1, and normalising takes them further.
_WRONG_RESULT = "transform must return a PIL image or a uint8 or float (3, H, W) tensor, not "


def apply_transform(transform: Transform, pixels: np.ndarray, seed: int) -> np.ndarray:
    """Returns what a transform makes of these pixels, as (H, W, 3) uint8 or float32."""
    image = Image.fromarray(np.ascontiguousarray(pixels))
    with seeded_draws(seed):
        result = transform(image)
    if isinstance(result, Image.Image):
        return rgb_pixels(result)
    if not isinstance(result, torch.Tensor):
        raise TypeError(_WRONG_RESULT + type(result).__name__)

    planes = result.detach().as_subclass(torch.Tensor)
    if planes.is_floating_point():
        planes = planes.float()
    if planes.ndim != 3 or len(planes) != 3 or planes.dtype not in (torch.uint8, torch.float32):
        raise TypeError(f"{_WRONG_RESULT}{result.dtype} {tuple(result.shape)}")
    return planes.numpy().transpose(1, 2, 0)


def check_floats(pixels: np.ndarray, pixel_format: PixelFormat) -> None:
    """Refuses a transform's floats if the loader's settings would spoil them."""
    if pixel_format.dtype == torch.uint8:
        raise TypeError("transform returned floats but dtype is uint8; return a PIL image, or use a float dtype")
    if pixel_format.scaling and (pixels.min() < -_OVERSHOOT or pixels.max() > 1 + _OVERSHOOT):
        raise ValueError(
            f"transform returned values from {pixels.min():.2g} to {pixels.max():.2g}, and "
            f"{pixel_format.scaling} would scale them again as if they lay in 0..1; leave out one of the two scalings"
        )
