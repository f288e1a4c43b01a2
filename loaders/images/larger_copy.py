"""The copy of a whole picture that a cache keeps for crops that vary."""

from __future__ import annotations

import math

from loaders.images.crop import Box, Crop, Framing, Size


def copy_size(crop: Crop, picture: Size, output: Size, enlarge: bool) -> Size:
    """The smallest at which no crop has fewer pixels than the output. It is never larger than the picture."""
    height, width = Crop(scale=crop.scale, ratio=crop.ratio, stretch=crop.stretch).box(picture, output, (), enlarge)[2:]
    if crop.scale is not None:
        area = picture.height * picture.width * crop.scale[0]
        low, high = (ratio * output.width / output.height for ratio in crop.ratio)
        height, width = min(height, math.sqrt(area / high)), min(width, math.sqrt(area * low))
    factor = min(1, max(output.height / max(1, height), output.width / max(1, width)))
    return Size(*(min(side, max(least, round(side * factor))) for side, least in zip(picture, output)))


def box_in_copy(box: Box, picture: Size, copy: Size, output: Size) -> Box:
    """On whole pixels, and of just the output's size where it nearly is: then nothing is resampled twice."""
    starts, lengths = [], []
    for start, length, full, kept, wanted in zip(box[:2], box[2:], picture, copy, output):
        scaled = length * kept / full
        lengths.append(min(kept, wanted if kept < full and abs(scaled - wanted) < 1.5 else max(1, round(scaled))))
        starts.append(min(round(start * kept / full), kept - lengths[-1]))
    return Box(*starts, *lengths)


class CopyFraming(Framing):
    """Frames all of a sample's pictures whole. `wanted` is then cut from the copies."""

    __slots__ = ("wanted",)

    def __init__(self, wanted: Framing) -> None:
        super().__init__(
            Crop(stretch=wanted.crop.stretch, interpolation=wanted.crop.interpolation), wanted.output, (0.0,), True
        )
        self.wanted = wanted

    def box(self, picture: Size) -> Box:
        self.first = self.first or (picture, Box(0, 0, *picture))
        return super().box(picture)

    def conditioning(self) -> tuple[int, int, int, int]:
        return self.wanted.conditioning()
