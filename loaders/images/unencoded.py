"""Pictures that records hold as PIL images or arrays, and not as files."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np
import torch
from PIL import Image

from loaders.errors import DamagedContent

_CHANNELS = (1, 3, 4)
_loading = threading.Lock()  # Two workers may hold the same image, and Pillow's decoders keep their state in it.


def as_image(content: Any) -> Image.Image:
    """An array is (H, W), (H, W, C) or (C, H, W): whole numbers up to 255, uint16, or floats in 0..1."""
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


def _channels_last(content: Any) -> np.ndarray:
    is_tensor = isinstance(content, torch.Tensor)
    if is_tensor:
        content = (content.float() if content.is_floating_point() else content).detach().cpu().numpy()
    pixels: np.ndarray = np.asarray(content)
    if pixels.ndim == 2 and pixels.size:
        return pixels[..., None]
    if pixels.ndim != 3 or not pixels.size or not {pixels.shape[0], pixels.shape[2]} & set(_CHANNELS):
        raise DamagedContent(f"an array of shape {pixels.shape} is no picture")
    is_planar = pixels.shape[0] in _CHANNELS and (is_tensor or pixels.shape[2] not in _CHANNELS)
    return pixels.transpose(1, 2, 0) if is_planar else pixels


def content_bytes(content: Any) -> bytes:
    """What tells one picture from another, for a cache's key."""
    if isinstance(content, bytes):
        return content
    image = as_image(content)
    seen = (image.mode, image.size, image.getpalette(), *map(image.info.get, ("exif", "icc_profile", "transparency")))
    return repr(seen).encode() + image.tobytes()
