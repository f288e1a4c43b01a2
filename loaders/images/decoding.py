"""`Decoding`: how a file becomes RGB pixels."""

from __future__ import annotations

from dataclasses import dataclass

from loaders.checks import switch, whole_number
from loaders.errors import SettingError


@dataclass(frozen=True)
class Decoding:
    """How a file becomes RGB pixels, for `Loader(decoding=...)`. The default shows it as a photo viewer does.

    Args:
        background: The (red, green, blue) that shows through transparent pixels, each from 0 to 255.
        srgb: Whether to convert a picture that carries a colour profile to sRGB. A broken profile is ignored, with a
            warning.
        max_pixels: A picture with more pixels counts as damaged, and is never decoded or copied.

    Example:
        ```python
        from loaders import Decoding, Loader, demo_folder

        loader = Loader(demo_folder(), 8, decoding=Decoding(background=(0, 0, 0), max_pixels=50_000_000))
        ```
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
        """Returns the settings for masks, whose levels are no colours, and whose transparent pixels are 0."""
        return Decoding(background=(0, 0, 0), srgb=False, max_pixels=self.max_pixels)
