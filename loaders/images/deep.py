"""Scales deep values, those of more than 8 bits, to levels of 0..255. Pillow's own conversion clips them instead."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from PIL import Image


class Range(NamedTuple):
    """The values that become black and white."""

    black: float
    white: float

    @classmethod
    def of(cls, values: np.ndarray) -> Range:
        """Returns the range in which to show these values.

        Floats and 32-bit numbers have no fixed range, so values that do not fit the usual one take their own.
        """
        usual = _usual_range(values)
        if values.dtype.kind == "u" and values.dtype.itemsize == 2:
            return usual
        finite = values[np.isfinite(values)]
        if not finite.size:
            return usual
        low = float(finite.min())
        high = float(finite.max())
        if values.dtype.kind != "f" and low >= 0 and high <= 255:
            return cls(0, 255)
        margin = usual.white / 10  # Resampling overshoots a little.
        if -margin <= low and high <= usual.white + margin:
            return usual
        if low == high:
            return cls(min(0, low), max(255, high))
        return cls(low, high)

    @classmethod
    def of_alpha(cls, values: np.ndarray) -> Range:
        """Returns the range of an alpha channel, in which only 0 is clear, however high the lowest value is."""
        return cls.of(np.append(values, values.dtype.type(0)))

    def levels(self, values: np.ndarray) -> np.ndarray:
        """Returns these values as uint8."""
        float_type = np.float64 if values.dtype.itemsize == 8 else np.float32
        above_black = np.nan_to_num(values.astype(float_type)).clip(self.black, self.white) - self.black
        return np.rint(above_black * float_type(255 / (self.white - self.black))).astype(np.uint8)

    def remark(self, values: np.ndarray) -> str | None:
        """Returns what the user should know of how these values will look, if anything."""
        if self != _usual_range(values):
            return f"its values have no fixed range, so {self.black:g} becomes black and {self.white:g} white"
        peak = float(np.nan_to_num(values).max())
        if 0 < peak < self.white / 64:
            return f"it looks black, since its values reach only {peak:g} of {self.white:g}"
        return None


def is_deep(image: Image.Image) -> bool:
    """Whether Pillow holds an image as one channel of deep values."""
    return image.mode.startswith(("I", "F"))


def as_eight_bits(image: Image.Image) -> Image.Image:
    """Returns a deep image as a grey one, with an alpha channel if one of its values stands for transparency."""
    values = _values_of(image)
    levels = Range.of(values).levels(values)
    if "transparency" in image.info:
        alpha = np.where(values == image.info["transparency"], np.uint8(0), np.uint8(255))
        levels = np.dstack((levels, alpha))
    return Image.fromarray(levels)


def remark_on(image: Image.Image) -> str | None:
    """Returns what the user should know of how a deep image will look, if anything."""
    values = _values_of(image)
    return Range.of(values).remark(values)


def _values_of(image: Image.Image) -> np.ndarray:
    values = np.asarray(image)
    if image.format == "PNG":  # Older releases of Pillow widen its 16 bits to 32.
        return values.astype(np.uint16)
    return values


def _usual_range(values: np.ndarray) -> Range:
    return Range(0, 1 if values.dtype.kind == "f" else 65535)
