"""Colour profiles that are three curves and a matrix, as cameras' and phones' are, applied as table look-ups.

This is about three times as fast as LittleCMS through Pillow, which stays the reference: see colour.py.
"""

from __future__ import annotations

import functools
import struct
from typing import Any, NamedTuple

import numpy as np

_ONE = 1 << 14  # linear light is summed in 16-bit lanes, four to a word
_ZERO = 3 << 13  # leaves room for colours outside sRGB
_LEVELS = np.arange(256) / 255
_PARAMETER_COUNTS = (1, 3, 4, 5, 7)
_UNSTATED = (1, 1, 0, 0, 0, 0, 0)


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
