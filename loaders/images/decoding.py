"""`Decoding`: how a file becomes RGB pixels."""

from __future__ import annotations

from dataclasses import dataclass

from loaders.checks import switch, whole_number
from loaders.errors import SettingError


@dataclass(frozen=True)
class Decoding:
    """The default shows a picture as a photo viewer does.

    background: the (red, green, blue) that shows through transparent pixels.
    srgb: converts a picture that carries a colour profile to sRGB.
    max_pixels: a file whose header claims more counts as damaged, and is never decoded.
    """

    background: tuple[int, int, int] = (255, 255, 255)
    srgb: bool = True
    max_pixels: int = 250_000_000

    def __post_init__(self) -> None:
        if not isinstance(self.background, (tuple, list)) or len(self.background) != 3:
            raise SettingError(f"Decoding.background must be (red, green, blue), not {self.background!r}")
        levels = tuple(whole_number("a level of Decoding.background", level, 0, 255) for level in self.background)
        object.__setattr__(self, "background", levels)
        object.__setattr__(self, "max_pixels", whole_number("Decoding.max_pixels", self.max_pixels))
        switch("Decoding.srgb", self.srgb)

    def for_masks(self) -> Decoding:
        return Decoding((0, 0, 0), False, self.max_pixels)
