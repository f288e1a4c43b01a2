"""The channels, number type and range of delivered pixels."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from loaders.checks import interval, one_of
from loaders.errors import SettingError
from loaders.memory import as_array

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16, "uint8": torch.uint8}
UNIT_RANGE = (0.0, 1.0)
_FULL_LEVEL = np.float32(255)


@dataclass(frozen=True)
class PixelFormat:
    dtype: torch.dtype
    value_range: tuple[float, float] = UNIT_RANGE
    channels: int = 3
    values: np.ndarray = field(init=False, compare=False, repr=False)  # what each of the 256 levels becomes

    def __post_init__(self) -> None:
        levels = torch.arange(256, dtype=torch.uint8, device="cpu")
        object.__setattr__(self, "values", as_array(self.from_bytes(levels)))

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

    def write(self, planes: np.ndarray, target: np.ndarray) -> None:
        """Converts uint8 planes, or float32 ones in 0..1, into part of an `as_array` view."""
        if self.dtype == torch.uint8:
            target[...] = planes
            return
        direct = self.dtype == torch.float32
        unit = target if direct else np.empty(planes.shape, np.float32)
        np.divide(planes, _FULL_LEVEL if planes.dtype == np.uint8 else np.float32(1), out=unit, dtype=np.float32)
        if not direct:
            target[...] = as_array(self.from_unit(torch.from_numpy(unit)))
        elif self.value_range != UNIT_RANGE:
            self.from_unit(torch.from_numpy(unit))


BYTES = PixelFormat(torch.uint8)
