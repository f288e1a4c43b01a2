"""Embedded colour profiles -> sRGB."""

from __future__ import annotations

import functools
import io
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageCms

from loaders.images.matrix_profile import MatrixTables, matrix_tables

_MODES = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}
_SAME_WITHIN = 2  # levels; the many sRGB profiles differ by their rounding


class Conversion(NamedTuple):
    """With no `transform`, the pixels are sRGB already, or `fault` says why the profile is ignored."""

    transform: Any = None
    mode: str = "RGB"
    fault: str | None = None
    tables: MatrixTables | None = None  # a faster way to the same result, which the kernel can take

    @property
    def needs_littlecms(self) -> bool:
        return self.transform is not None and self.tables is None

    def apply(self, image: Image.Image) -> Image.Image:
        if self.transform is None:
            return image
        converted: Image.Image = self.transform.apply(image if image.mode == self.mode else image.convert(self.mode))
        return converted

    def apply_to_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """(H, W, 3 or 4) -> the same. A fourth channel is padding."""
        if self.transform is None:
            return pixels
        if self.tables is not None:
            return self.tables.apply(pixels)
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
        source, srgb = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
        conversion = Conversion(ImageCms.buildTransform(source, srgb, mode, "RGB"), mode)
    except (OSError, ValueError, ImageCms.PyCMSError) as error:
        return Conversion(fault=str(error))
    if mode != "RGB":
        return conversion
    if _agree(conversion.apply_to_pixels(_probe(9)), _probe(9)):
        return UNCHANGED
    tables = matrix_tables(profile, source.profile, srgb)
    if tables is not None and _agree(conversion.apply_to_pixels(_probe(18)), tables.apply(_probe(18))[..., :3]):
        return conversion._replace(tables=tables)
    return conversion


def _probe(levels: int) -> np.ndarray:
    return np.stack(np.meshgrid(*[np.linspace(0, 255, levels).astype(np.uint8)] * 3), axis=-1).reshape(1, -1, 3)


def _agree(some: np.ndarray, others: np.ndarray) -> bool:
    return bool(np.abs(some.astype(int) - others).max() <= _SAME_WITHIN)
