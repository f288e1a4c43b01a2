"""The channels, number type and range of delivered pixels."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from loaders.checks import interval, one_of
from loaders.errors import SettingError
from loaders.memory import as_array

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16, "uint8": torch.uint8}
UNIT_RANGE = (0.0, 1.0)


class Normalization(NamedTuple):
    """Each channel's mean and standard deviation, of values in 0..1."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def parse(cls, value: Any) -> Normalization:
        """Returns the user's `normalize`, checked."""
        try:
            mean, std = (np.broadcast_to(np.asarray(part, float), 3) for part in value)
        except (TypeError, ValueError):
            raise SettingError(f"normalize must be (mean, std), each of one number or three, not {value!r}") from None
        is_valid = (mean >= 0) & (mean <= 1) & (std > 0) & (std <= 1)
        if not is_valid.all():
            raise SettingError(
                "normalize applies to values in 0..1, so each mean must lie from 0 to 1, and each std above 0 and at "
                f"most 1; it is {value!r}"
            )
        return cls(tuple(mean.tolist()), tuple(std.tolist()))


@dataclass(frozen=True)
class PixelFormat:
    """What pixels are like in a batch, with the conversions to and from that."""

    dtype: torch.dtype
    value_range: tuple[float, float] = UNIT_RANGE
    channels: int = 3
    normalize: Normalization | None = None
    values: np.ndarray = field(init=False, compare=False, repr=False)  # (3, 256): what each level becomes

    def __post_init__(self) -> None:
        levels = torch.arange(256, dtype=torch.uint8, device="cpu").repeat(3, 1, 1)
        object.__setattr__(self, "values", as_array(self.from_bytes(levels))[:, 0])

    @classmethod
    def parse(cls, dtype: str | torch.dtype, value_range: Any = UNIT_RANGE, normalize: Any = None) -> PixelFormat:
        """Returns the format that the user's settings describe, checked."""
        name = one_of("dtype", str(dtype).replace("torch.", ""), _DTYPES)
        value_range = interval("value_range", value_range)
        if normalize is not None:
            if value_range != UNIT_RANGE:
                raise SettingError("normalize and value_range both scale the pixels; set only one")
            normalize = Normalization.parse(normalize)
        pixels = cls(_DTYPES[name], value_range, normalize=normalize)
        if name == "uint8" and pixels.scaling:
            raise SettingError(f"{pixels.scaling} needs a float dtype; uint8 is always 0..255")
        return pixels

    @property
    def scaling(self) -> str:
        """The setting that takes pixels out of 0..1, as messages name it, or ""."""
        if self.normalize:
            return "normalize"
        if self.value_range != UNIT_RANGE:
            return f"value_range={self.value_range}"
        return ""

    def level(self, level: int) -> np.ndarray:
        """Returns what one of the 256 levels becomes, as (channels, 1, 1)."""
        return self.values[: self.channels, level, None, None]

    def as_bytes(self) -> PixelFormat:
        """Returns the uint8 format with as many channels."""
        return BYTES if self.channels == 3 else _MASK_BYTES

    def for_masks(self) -> PixelFormat:
        """Returns the format of the masks beside such pictures: one channel, which is never scaled."""
        return PixelFormat(self.dtype, channels=1)

    def from_bytes(self, pixels: torch.Tensor) -> torch.Tensor:
        """Converts uint8 pixels on whatever device holds them."""
        if pixels.dtype == self.dtype:
            return pixels
        # CUDA would multiply by the reciprocal of a Python number, and differ from the host in the last bit.
        full_level = pixels.new_full((), 255, dtype=torch.float32)
        return self.from_unit(pixels.float().div_(full_level))

    def from_unit(self, pixels: torch.Tensor) -> torch.Tensor:
        """Converts float32 pixels in 0..1, which it may overwrite. Their last axes are (channels, height, width)."""
        if self.normalize:
            for plane, mean, std in zip(pixels.unbind(-3), *self.normalize):
                plane.sub_(mean).div_(pixels.new_full((), std))
        if self.value_range != UNIT_RANGE:
            low, high = self.value_range
            pixels.mul_(high - low).add_(low)
        return pixels.to(self.dtype)

    def to_unit(self, pixels: torch.Tensor) -> torch.Tensor:
        """Converts delivered pixels back into floats in 0..1."""
        black = self._level_as_float(0)
        white = self._level_as_float(255)
        return ((pixels.float() - black) / (white - black)).nan_to_num().clamp(0, 1)

    def _level_as_float(self, level: int) -> torch.Tensor:
        return torch.from_numpy(self.level(level).copy()).view(self.dtype).float()

    def write(self, planes: np.ndarray, target: np.ndarray) -> None:
        """Converts uint8 planes, or float32 ones in 0..1, into part of an `as_array` view."""
        if self.dtype == torch.uint8:
            target[...] = planes
            return
        white = np.float32(255 if planes.dtype == np.uint8 else 1)
        if self.dtype == torch.float32:  # All of it can happen in the target.
            np.divide(planes, white, out=target, dtype=np.float32)
            if self.scaling:
                self.from_unit(torch.from_numpy(target))
        else:
            unit = np.divide(planes, white, dtype=np.float32, order="C")
            target[...] = as_array(self.from_unit(torch.from_numpy(unit)))


BYTES = PixelFormat(torch.uint8)
_MASK_BYTES = BYTES.for_masks()
