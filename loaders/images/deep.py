"""Scales values of more than 8 bits to levels of 0..255. Pillow's own conversion clips them instead."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class Range(NamedTuple):
    """The values that become black and white."""

    black: float
    white: float

    @classmethod
    def of(cls, values: np.ndarray) -> Range:
        """Floats and 32-bit numbers have no fixed range, so values that do not fit the usual one take their own."""
        usual = _usual_range(values)
        if values.dtype.kind == "u" and values.dtype.itemsize == 2:
            return usual
        finite = values[np.isfinite(values)]
        low = float(finite.min()) if finite.size else 0.0
        high = float(finite.max()) if finite.size else 0.0
        if values.dtype.kind != "f" and low >= 0 and high <= 255:
            return cls(0, 255)
        margin = usual.white / 10  # Resampling overshoots a little.
        if -margin <= low and high <= usual.white + margin:
            return usual
        return cls(low, high) if low < high else cls(min(0, low), max(255, high))

    @classmethod
    def of_alpha(cls, values: np.ndarray) -> Range:
        """Only 0 is clear, however high the lowest value is."""
        return cls.of(np.append(values, values.dtype.type(0)))

    def levels(self, values: np.ndarray) -> np.ndarray:
        floats = values.astype(np.float64 if values.dtype.itemsize == 8 else np.float32)
        above_black = np.nan_to_num(floats).clip(self.black, self.white) - self.black
        levels: np.ndarray = np.rint(above_black * floats.dtype.type(255 / (self.white - self.black)))
        return levels.astype(np.uint8)

    def remark(self, values: np.ndarray) -> str | None:
        """What the user should know of how these values will look, if anything."""
        if self != _usual_range(values):
            return f"its values have no fixed range, so {self.black:g} becomes black and {self.white:g} white"
        peak = float(np.nan_to_num(values).max())
        if 0 < peak < self.white / 64:
            return f"it looks black, since its values reach only {peak:g} of {self.white:g}"
        return None


def _usual_range(values: np.ndarray) -> Range:
    return Range(0, 1 if values.dtype.kind == "f" else 65535)
