"""Runs a user's transform."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
import torch
from PIL import Image

from loaders.images.draws import own_draws
from loaders.images.format import PixelFormat
from loaders.images.pillow import rgb_pixels

Transform = Callable[[Image.Image], Any]

_OVERSHOOT = 0.5  # Sharpening and noise take pixels a little out of 0..1, and normalising takes them further.


def apply_transform(transform: Transform, pixels: np.ndarray, seed: int) -> np.ndarray:
    """Returns its result as (H, W, 3) pixels, uint8 or float32."""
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


def check_floats(pixels: np.ndarray, wanted: PixelFormat) -> None:
    """Refuses a transform's floats if the loader's settings would spoil them."""
    if wanted.dtype == torch.uint8:
        raise TypeError("transform returned floats but dtype is uint8; return a PIL image, or use a float dtype")
    if wanted.scaling and (pixels.min() < -_OVERSHOOT or pixels.max() > 1 + _OVERSHOOT):
        raise ValueError(
            f"transform returned values from {pixels.min():.2g} to {pixels.max():.2g}, and "
            f"{wanted.scaling} would scale them again as if they lay in 0..1; leave out one of the two scalings"
        )
