"""`Picture`: one image or mask of a sample, with settings of its own."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from loaders import system
from loaders.checks import MAX_SIDE, image_size, instance, interval, one_of, switch, whole_number
from loaders.errors import SettingError

INTERPOLATIONS = ("bilinear", "bicubic", "lanczos", "nearest")
PATTERN_FIELD = re.compile(r"\{(stem|name|folder)\}")


@dataclass(frozen=True)
class Picture:
    """One image or mask of a sample, with settings of its own, for `Source(images=...)` or `Source(masks=...)`.

    A sample's first image decides its bucket and crop. So that one cannot be unaligned or a pattern, and its size is
    the loader's `image_size`. It can be optional only with `image_size=None`.

    Args:
        place: A subfolder, a column, the ending of a tar's members, or a pattern such as "{stem}-mask.png" or
            `"{stem}_ref*.jpg"`. A pattern takes `{stem}`, `{name}` and `{folder}` from the first image. It is looked
            for beside that image, or from the source's root if it has a slash. The first image's place may be left out.
        size: (height, width); or a side, which keeps the shape and gives about the area of that square. The default is
            the first image's size.
        value_range: The floats that black and white become. The default is the loader's, or 0 to 1 for a mask.
        interpolation: "bilinear", "bicubic", or the slower "lanczos" or "nearest". The default is the crop's.
        aligned: Whether it gets the first image's crop, for which their aspect ratios must be within 5%. With False it
            keeps its own shape, shares only the flip, and its place may hold several pictures. The batch then has lists
            wherever shapes or counts can differ. With False and no place, it is another view of the first image, with
            a crop and a flip of its own.
        optional: Whether a sample may lack it. The batch then has a full mask or a black image there, and its entry
            "NAME_present" is false. Otherwise such a sample is skipped.
        channel: "alpha" makes a mask from the file's transparency. With no place, that is the first image's file.
        binary: For a mask. True counts every pixel that is not 0 in full, and False keeps all levels, such as class
            numbers. By default, a file that is all but black counts in full if it marks with one level, and is
            damaged if it has several.

    Example:
        ```python
        from loaders import Loader, Picture, Source

        source = Source("masked/", masks=Picture("{stem}-mask.png", size=(32, 32), optional=True))
        for batch in Loader(source, 4, image_size=256):
            assert batch["mask"].shape[1:] == (1, 32, 32)
            print(batch["mask_present"])
        ```
    """

    place: str = ""
    size: int | tuple[int, int] | None = None
    value_range: tuple[float, float] | None = None
    interpolation: str | None = None
    aligned: bool = True
    optional: bool = False
    channel: str | None = None
    binary: bool | None = None

    def __post_init__(self) -> None:
        instance("Picture.place", self.place, (str, os.PathLike), "a subfolder, a column or a pattern")
        object.__setattr__(self, "place", system.slashed(os.fspath(self.place)))
        if self.size is not None:
            if isinstance(self.size, (tuple, list)):
                object.__setattr__(self, "size", image_size("Picture.size", self.size))
            else:
                object.__setattr__(self, "size", whole_number("Picture.size", self.size, limit=MAX_SIDE))
        if self.value_range is not None:
            object.__setattr__(self, "value_range", interval("Picture.value_range", self.value_range))
        if self.interpolation is not None:
            one_of("Picture.interpolation", self.interpolation, INTERPOLATIONS)
        if self.channel is not None:
            one_of("Picture.channel", self.channel, ("alpha",))
        if self.binary is not None:
            switch("Picture.binary", self.binary)
            if self.channel:
                raise SettingError("Picture.binary is for a painted mask, and cannot go with Picture.channel")
        switch("Picture.aligned", self.aligned)
        switch("Picture.optional", self.optional)


def is_place_pattern(place: str) -> bool:
    return bool(PATTERN_FIELD.search(place))
