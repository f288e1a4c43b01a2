"""Converts pictures with an embedded colour profile to sRGB.

LittleCMS is the reference. Profiles that are three curves and a matrix, as cameras' and phones' are, also become
look-up tables, which are three times as fast and which the kernel can take.
"""

from __future__ import annotations

import functools
import io
import struct
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageCms

_MODES = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}  # by the colour space in a profile's header
_IGNORED = "ignoring its colour profile: "
_SAME_WITHIN = 2  # levels; the many sRGB profiles differ by their rounding

# Linear light is summed in 16-bit lanes, four to a word.
_LANE_SHIFTS = (0, 16, 32)  # of red, green and blue
_ONE = 1 << 14
_ZERO = 3 << 13  # leaves room for colours outside sRGB
_LANE_LOWEST = -1.4
_LANE_HIGHEST = 2.4

_LEVELS = np.arange(256) / 255
_PARAMETER_COUNTS = (1, 3, 4, 5, 7)  # by the form of a parametric curve
_DEFAULT_PARAMETERS = (1, 1, 0, 0, 0, 0, 0)


class Conversion(NamedTuple):
    """How a picture's colours become sRGB. With no `transform`, they stay as they are."""

    transform: ImageCms.ImageCmsTransform | None = None
    mode: str = "RGB"  # of the pixels that the transform takes
    fault: str | None = None  # what the user should know of these colours
    tables: MatrixTables | None = None  # a faster way to the same result, which the kernel can take

    @property
    def needs_littlecms(self) -> bool:
        return self.transform is not None and self.tables is None

    def apply(self, image: Image.Image) -> Image.Image:
        """Returns an image in sRGB, converted by LittleCMS."""
        if self.transform is None:
            return image
        if image.mode != self.mode:
            image = image.convert(self.mode)
        return self.transform.apply(image)

    def apply_to_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Returns (H, W, 3 or 4) pixels in sRGB. A fourth channel is padding."""
        if self.transform is None:
            return pixels
        if self.tables is not None:
            return self.tables.apply(pixels)
        height, width, channels = pixels.shape
        image = Image.frombytes("RGB", (width, height), pixels.tobytes(), "raw", "RGBX"[:channels])
        return np.asarray(self.apply(image))


UNCHANGED = Conversion()


def conversion_for(profile: bytes | None, stored_mode: str) -> Conversion:
    """Returns the conversion that a profile calls for, in a picture whose mode is "RGB", "L" or "CMYK"."""
    if not profile or not isinstance(profile, bytes):
        return UNCHANGED
    conversion = _parse(profile)
    is_grey_as_rgb = stored_mode == "L" and conversion.mode == "RGB"
    if conversion.fault or conversion.mode == stored_mode or is_grey_as_rgb:
        return conversion
    return Conversion(fault=f"{_IGNORED}it is for {conversion.mode} pixels, but these are {stored_mode}")


@functools.lru_cache(maxsize=64)
def _parse(profile: bytes) -> Conversion:
    """Returns the quickest conversion that agrees with LittleCMS on a grid of colours."""
    mode = _MODES.get(profile[16:20])
    if mode is None:
        return Conversion(fault=f"{_IGNORED}it is not an RGB, grey or CMYK profile")
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        srgb = ImageCms.createProfile("sRGB")
        conversion = Conversion(ImageCms.buildTransform(source, srgb, mode, "RGB"), mode)
    except (OSError, ValueError, ImageCms.PyCMSError) as error:
        return Conversion(fault=f"{_IGNORED}{error}")
    if mode != "RGB":
        return conversion

    grid = _colour_grid(9)
    if _agree(conversion.apply_to_pixels(grid), grid):
        return UNCHANGED

    tables = _matrix_tables(profile, source.profile, srgb)
    grid = _colour_grid(18)
    if tables is not None and _agree(conversion.apply_to_pixels(grid), tables.apply(grid)[..., :3]):
        return conversion._replace(tables=tables)
    return conversion


def _colour_grid(steps: int) -> np.ndarray:
    """Returns one row of pixels, with every mix of so many evenly spread levels of red, green and blue."""
    levels = np.linspace(0, 255, steps).astype(np.uint8)
    return np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(1, -1, 3)


def _agree(pixels: np.ndarray, others: np.ndarray) -> bool:
    return bool(np.abs(pixels.astype(int) - others).max() <= _SAME_WITHIN)


class MatrixTables(NamedTuple):
    """A profile of three curves and a matrix, as look-up tables."""

    shares: np.ndarray  # (3, 256) words: what each channel's level adds to the three lanes
    levels: np.ndarray  # the sRGB level for each sum of a lane

    @classmethod
    def of(cls, curves: list[np.ndarray], to_srgb: np.ndarray) -> MatrixTables:
        """Returns the tables for each channel's linear light, and the matrix that takes that to sRGB's."""
        light = np.array(curves)[..., None] * to_srgb.T[:, None]  # (channel, level, lane)
        lanes = np.rint(light * _ONE).astype(np.int64)
        lanes[0] += _ZERO
        words = (lanes << _LANE_SHIFTS).sum(axis=2)
        return cls(words.astype("<i8"), _srgb_levels())

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        """Returns (H, W, 3 or 4) pixels in sRGB as (H, W, 4). The fourth channel is padding."""
        light = self.shares[0].take(pixels[..., 0], mode="clip")
        light += self.shares[1].take(pixels[..., 1], mode="clip")
        light += self.shares[2].take(pixels[..., 2], mode="clip")
        return self.levels.take(light.view("<u2"), mode="clip").reshape(*pixels.shape[:2], 4)


def _matrix_tables(
    profile: bytes, source: ImageCms.core.CmsProfile, srgb: ImageCms.core.CmsProfile
) -> MatrixTables | None:
    """Returns a profile's tables, or None if it is of another kind. `source` is that profile, parsed by LittleCMS."""
    try:
        (tag_count,) = struct.unpack_from(">I", profile, 128)
        offsets = dict(struct.unpack_from(">4sI", profile, 132 + 12 * index) for index in range(tag_count))
        if b"A2B0" in offsets:  # a look-up table, which takes precedence
            return None
        curves = [_curve(profile, offsets[tag]) for tag in (b"rTRC", b"gTRC", b"bTRC")]
        to_srgb = np.linalg.solve(_colorants(srgb), _colorants(source))
    except (struct.error, LookupError, TypeError, ValueError, ArithmeticError):
        return None
    lowest = to_srgb.clip(None, 0).sum(axis=1).min()
    highest = to_srgb.clip(0).sum(axis=1).max()
    if lowest > _LANE_LOWEST and highest < _LANE_HIGHEST:
        return MatrixTables.of(curves, to_srgb)
    return None


def _colorants(profile: ImageCms.core.CmsProfile) -> np.ndarray:
    """Returns the matrix from a profile's linear RGB to XYZ. Raises TypeError if it has none."""
    colorants = profile.red_colorant, profile.green_colorant, profile.blue_colorant
    return np.array([colorant[0] for colorant in colorants]).T  # type: ignore[index]


def _curve(profile: bytes, offset: int) -> np.ndarray:
    """Returns the linear light of each 8-bit level, from an ICC curve of either type."""
    with np.errstate(all="raise", under="ignore"):
        if profile[offset : offset + 4] == b"curv":
            return _sampled_curve(profile, offset)
        return _parametric_curve(profile, offset)


def _sampled_curve(profile: bytes, offset: int) -> np.ndarray:
    """Reads a curve that is a list of points. A single point is a gamma, and none at all is a straight line."""
    (count,) = struct.unpack_from(">I", profile, offset + 8)
    points = np.frombuffer(profile, ">u2", count, offset + 12)
    if count == 0:
        return _LEVELS
    if count == 1:
        return _LEVELS ** (points[0] / 256)
    return np.interp(_LEVELS, np.linspace(0, 1, count), points / 65535)


def _parametric_curve(profile: bytes, offset: int) -> np.ndarray:
    """Reads a curve that is a straight line up to a knee, and a power from there."""
    (form,) = struct.unpack_from(">H", profile, offset + 8)
    stated = np.frombuffer(profile, ">i4", _PARAMETER_COUNTS[form], offset + 12) / 65536
    gamma, gain, shift, slope, knee, lift, floor = np.append(stated, _DEFAULT_PARAMETERS[len(stated) :])
    if form == 2:  # Its fourth parameter is the lift.
        lift = slope
        slope = 0
    power = (gain * _LEVELS + shift).clip(0) ** gamma + lift
    return np.where(knee <= _LEVELS, power, slope * _LEVELS + floor).clip(0, 1)


@functools.lru_cache(maxsize=None)
def _srgb_levels() -> np.ndarray:
    """Returns the sRGB level for each value that a lane can hold."""
    light = ((np.arange(1 << 16) - _ZERO) / _ONE).clip(0, 1)
    encoded = np.where(light <= 0.0031308, light * 12.92, 1.055 * light ** (1 / 2.4) - 0.055)
    return np.rint(encoded * 255).astype(np.uint8)
