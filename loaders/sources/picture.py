"""`Picture`: one image or mask of a sample, with settings of its own."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from loaders import system
from loaders.checks import image_size, instance, interval, one_of, switch, whole_number

INTERPOLATIONS = ("bilinear", "bicubic", "lanczos", "nearest")
PATTERN_FIELD = re.compile(r"\{(stem|name|folder)\}")


@dataclass(frozen=True)
class Picture:
    """Stands in for a place in `Source.images` or `Source.masks`.

    place: a subfolder, a column, a tar member's ending, or a pattern such as "{stem}-mask.png" or "{stem}_ref*.jpg".
        A pattern is filled in from the sample's first image. It lies beside that image, or with a slash in it, starts
        from the source's root. With no place, a mask is read from the first image's own file.
    size: (height, width); or a side, which keeps the shape and gives the area of that square.
    value_range, interpolation: instead of the loader's. "lanczos" and "nearest" are slower than the other two.
    aligned: with False it keeps its own shape and gets its own crop, and its place may hold several pictures.
    optional: a sample may lack it. The batch then has a full mask or a black image, and "NAME_present" says so.
    channel: "alpha" makes a mask from the file's transparency.

    Example:
        Source("set/", masks=Picture("{stem}-mask.png", optional=True))
    """

    place: str = ""
    size: int | tuple[int, int] | None = None
    value_range: tuple[float, float] | None = None
    interpolation: str | None = None
    aligned: bool = True
    optional: bool = False
    channel: str | None = None

    def __post_init__(self) -> None:
        instance("Picture.place", self.place, (str, os.PathLike), "a subfolder, a column or a pattern")
        object.__setattr__(self, "place", system.slashed(os.fspath(self.place)))
        if self.size is not None:
            check = image_size if isinstance(self.size, (tuple, list)) else whole_number
            object.__setattr__(self, "size", check("Picture.size", self.size))
        if self.value_range is not None:
            object.__setattr__(self, "value_range", interval("Picture.value_range", self.value_range))
        if self.interpolation is not None:
            one_of("Picture.interpolation", self.interpolation, INTERPOLATIONS)
        if self.channel is not None:
            one_of("Picture.channel", self.channel, ("alpha",))
        switch("Picture.aligned", self.aligned)
        switch("Picture.optional", self.optional)


def is_place_pattern(place: str) -> bool:
    return bool(PATTERN_FIELD.search(place))
