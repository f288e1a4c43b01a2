"""Embedded colour profiles -> sRGB.

LittleCMS is the reference. Profiles that are three curves and a matrix, as cameras' and phones' are, also become
look-up tables, which are three times as fast and which the kernel can take.
"""

from __future__ import annotations

import functools
import io
import struct
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageCms

_MODES = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}
_IGNORED = "ignoring its colour profile: "
_SAME_WITHIN = 2  # levels; the many sRGB profiles differ by their rounding
_ONE = 1 << 14  # linear light is summed in 16-bit lanes, four to a word
_ZERO = 3 << 13  # leaves room for colours outside sRGB
_LEVELS = np.arange(256) / 255
_PARAMETER_COUNTS = (1, 3, 4, 5, 7)
_UNSTATED = (1, 1, 0, 0, 0, 0, 0)


class Conversion(NamedTuple):
    """With no `transform`, the pixels are sRGB already, or `fault` says what the user should know of them."""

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
        return Conversion(fault=f"{_IGNORED}it is for {conversion.mode} pixels, but these are {stored_mode}")
    return conversion


@functools.lru_cache(maxsize=64)
def _parse(profile: bytes) -> Conversion:
    mode = _MODES.get(profile[16:20])
    if mode is None:
        return Conversion(fault=f"{_IGNORED}it is not an RGB, grey or CMYK profile")
    try:
        source, srgb = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
        conversion = Conversion(ImageCms.buildTransform(source, srgb, mode, "RGB"), mode)
    except (OSError, ValueError, ImageCms.PyCMSError) as error:
        return Conversion(fault=f"{_IGNORED}{error}")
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


class MatrixTables(NamedTuple):
    shares: np.ndarray  # (3, 256) words: each channel's level -> its share of the three lanes
    levels: np.ndarray  # a lane's sum -> an sRGB level

    @classmethod
    def of(cls, curves: list[np.ndarray], to_srgb: np.ndarray) -> MatrixTables:
        lanes = np.rint(np.array(curves)[..., None] * to_srgb.T[:, None] * _ONE).astype(np.int64)
        lanes[0] += _ZERO
        return cls((lanes << (0, 16, 32)).sum(axis=2).astype("<i8"), _srgb_levels())

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        """(H, W, 3 or 4) -> (H, W, 4), where the fourth channel is padding."""
        light = self.shares[0].take(pixels[..., 0], mode="clip")
        light += self.shares[1].take(pixels[..., 1], mode="clip")
        light += self.shares[2].take(pixels[..., 2], mode="clip")
        return self.levels.take(light.view("<u2"), mode="clip").reshape(*pixels.shape[:2], 4)


def matrix_tables(profile: bytes, source: Any, srgb: Any) -> MatrixTables | None:
    """`source` and `srgb` are LittleCMS's parsed profiles. None if this is another kind of profile."""
    try:
        (count,) = struct.unpack_from(">I", profile, 128)
        places = dict(struct.unpack_from(">4sI", profile, 132 + 12 * tag) for tag in range(count))
        if b"A2B0" in places:  # a look-up table, which takes precedence
            return None
        curves = [_curve(profile, places[tag]) for tag in (b"rTRC", b"gTRC", b"bTRC")]
        to_srgb = np.linalg.solve(_colorants(srgb), _colorants(source))
    except (struct.error, LookupError, TypeError, ValueError, ArithmeticError):
        return None
    fits_the_lanes = to_srgb.clip(0).sum(axis=1).max() < 2.4 and to_srgb.clip(None, 0).sum(axis=1).min() > -1.4
    return MatrixTables.of(curves, to_srgb) if fits_the_lanes else None


def _colorants(profile: Any) -> np.ndarray:
    return np.array([profile.red_colorant[0], profile.green_colorant[0], profile.blue_colorant[0]]).T


def _curve(profile: bytes, at: int) -> np.ndarray:
    """The linear light of each 8-bit level, from an ICC curve of either type."""
    with np.errstate(all="raise", under="ignore"):
        if profile[at : at + 4] == b"curv":
            points = np.frombuffer(profile, ">u2", struct.unpack_from(">I", profile, at + 8)[0], at + 12)
            if len(points) > 1:
                return np.interp(_LEVELS, np.linspace(0, 1, len(points)), points / 65535)
            return _LEVELS ** (points[0] / 256 if len(points) else 1)
        (form,) = struct.unpack_from(">H", profile, at + 8)
        given = np.frombuffer(profile, ">i4", _PARAMETER_COUNTS[form], at + 12) / 65536
        gamma, gain, shift, slope, knee, lift, floor = np.append(given, _UNSTATED[len(given) :])
        if form == 2:  # its fourth number is an offset
            slope, lift = 0, slope
        power = (gain * _LEVELS + shift).clip(0) ** gamma + lift
        return np.where(knee <= _LEVELS, power, slope * _LEVELS + floor).clip(0, 1)


@functools.lru_cache(maxsize=None)
def _srgb_levels() -> np.ndarray:
    light = ((np.arange(1 << 16) - _ZERO) / _ONE).clip(0, 1)
    encoded = np.where(light <= 0.0031308, light * 12.92, 1.055 * light ** (1 / 2.4) - 0.055)
    return np.rint(encoded * 255).astype(np.uint8)
