"""The channels, number type and range of delivered pixels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np
import torch

from loaders.checks import interval, one_of
from loaders.errors import SettingError

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16, "uint8": torch.uint8}
UNIT_RANGE = (0.0, 1.0)
_WORD = np.dtype("<u4")
_FULL_LEVEL = np.float32(255)


@dataclass(frozen=True)
class PixelFormat:
    dtype: torch.dtype
    value_range: tuple[float, float] = UNIT_RANGE
    channels: int = 3

    @classmethod
    def parse(cls, dtype: str | torch.dtype, value_range: Any = UNIT_RANGE) -> PixelFormat:
        name = one_of("dtype", str(dtype).replace("torch.", ""), _DTYPES)
        value_range = interval("value_range", value_range)
        if name == "uint8" and value_range != UNIT_RANGE:
            raise SettingError(f"value_range={value_range} needs a float dtype; uint8 is always 0..255")
        return cls(_DTYPES[name], value_range)

    def as_bytes(self) -> PixelFormat:
        return PixelFormat(torch.uint8, channels=self.channels)

    def for_masks(self) -> PixelFormat:
        return PixelFormat(self.dtype, channels=1)

    def from_bytes(self, pixels: torch.Tensor) -> torch.Tensor:
        """Converts uint8 pixels on whatever device holds them."""
        if pixels.dtype == self.dtype:
            return pixels
        # CUDA would multiply by the reciprocal of a Python number, and differ from the host in the last bit.
        return self.from_unit(pixels.float().div_(pixels.new_full((), 255, dtype=torch.float32)))

    def from_unit(self, pixels: torch.Tensor) -> torch.Tensor:
        """Converts float32 pixels in 0..1, which it may overwrite."""
        if self.value_range != UNIT_RANGE:
            low, high = self.value_range
            pixels.mul_(high - low).add_(low)
        return pixels.to(self.dtype)

    def write(self, rows: Sequence[tuple[np.ndarray, int, bool]], images: torch.Tensor) -> None:
        """Takes (pixels, row, flip). Pixels are (H, W, 3 or 4), uint8 or float32 in 0..1; `images` is on the host."""
        if self.dtype == torch.uint8:
            batch = images.numpy()
            # All are set up first: Python that follows a copy finds the CPU's cache emptied.
            for target, source in [each for pixels, row, flip in rows for each in _copies(pixels, batch[row], flip)]:
                target[...] = source
            return
        for pixels, row, flip in rows:
            planes = np.empty((self.channels, *pixels.shape[:2]), pixels.dtype)
            self.write_planes(to_planes(pixels, planes, flip), images, row)

    def write_planes(self, planes: np.ndarray, images: torch.Tensor, rows: int | slice) -> None:
        if self.dtype == torch.uint8:
            images.numpy()[rows] = planes
            return
        direct = self.dtype == torch.float32
        unit = images.numpy()[rows] if direct else np.empty(planes.shape, np.float32)
        np.divide(planes, _FULL_LEVEL if planes.dtype == np.uint8 else np.float32(1), out=unit, dtype=np.float32)
        if not direct:
            images[rows] = self.from_unit(torch.from_numpy(unit))
        elif self.value_range != UNIT_RANGE:
            self.from_unit(torch.from_numpy(unit))


def to_planes(pixels: np.ndarray, planes: np.ndarray, flip: bool = False) -> np.ndarray:
    """Fills contiguous (3, H, W) `planes`. A single plane is a mask."""
    for target, source in _copies(pixels, planes, flip):
        target[...] = source
    return planes


def _copies(pixels: np.ndarray, planes: np.ndarray, flip: bool) -> Sequence[tuple[np.ndarray, np.ndarray]]:
    if flip:
        pixels = pixels[:, ::-1]
    if len(planes) == 1:  # the brightest channel, so that a mask painted in red counts in full
        return [(planes[0], np.maximum(np.maximum(pixels[..., 0], pixels[..., 1]), pixels[..., 2]))]
    if pixels.shape[2] == 3 or not pixels.flags.c_contiguous:
        return [(planes, pixels[..., :3].transpose(2, 0, 1))]
    # Narrowing a word to its low byte is vectorised, and picking every fourth byte is not. The last pixel's words
    # would end outside the array.
    flat = planes.reshape(3, -1)
    flat[:, -1] = pixels[-1, -1, :3]
    return [(flat[:, :-1], np.ndarray((3, flat.shape[1] - 1), _WORD, pixels, 0, (1, 4)))]
