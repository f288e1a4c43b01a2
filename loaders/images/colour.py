"""Embedded colour profiles -> sRGB."""

from __future__ import annotations

import functools
import io
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageCms

_MODES = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}
_SAME_WITHIN = 2  # levels; the many sRGB profiles differ by their rounding
_PROBE_LEVELS = np.linspace(0, 255, 9).astype(np.uint8)


class Conversion(NamedTuple):
    """With no `transform`, the pixels are sRGB already, or `fault` says why the profile is ignored."""

    transform: Any = None
    mode: str = "RGB"
    fault: str | None = None

    def apply(self, image: Image.Image) -> Image.Image:
        if self.transform is None:
            return image
        converted: Image.Image = self.transform.apply(image if image.mode == self.mode else image.convert(self.mode))
        return converted

    def apply_to_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """(H, W, 3 or 4) -> (H, W, 3)."""
        if self.transform is None:
            return pixels[..., :3]
        height, width, channels = pixels.shape
        image = Image.frombytes("RGB", (width, height), pixels.tobytes(), "raw", "RGBX"[:channels])
        return np.asarray(self.apply(image))


UNCHANGED = Conversion()


def conversion_for(profile: bytes | None, stored_mode: str) -> Conversion:
    """`stored_mode` is "RGB", "L" or "CMYK"."""
    if not profile or not isinstance(profile, bytes):
        return UNCHANGED
    conversion = _parse(profile)
    if conversion.fault is None and conversion.mode not in (stored_mode, "RGB" if stored_mode == "L" else None):
        return Conversion(fault=f"it is for {conversion.mode} pixels, but these are {stored_mode}")
    return conversion


@functools.lru_cache(maxsize=64)
def _parse(profile: bytes) -> Conversion:
    mode = _MODES.get(profile[16:20])
    if mode is None:
        return Conversion(fault="it is not an RGB, grey or CMYK profile")
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        conversion = Conversion(ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB"), mode)
    except (OSError, ValueError, ImageCms.PyCMSError) as error:
        return Conversion(fault=str(error))
    probe = np.stack(np.meshgrid(*[_PROBE_LEVELS] * 3), axis=-1).reshape(1, -1, 3)
    if mode == "RGB" and np.abs(conversion.apply_to_pixels(probe).astype(int) - probe).max() <= _SAME_WITHIN:
        return UNCHANGED
    return conversion
