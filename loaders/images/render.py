"""Writes crops of pictures into their targets: with the kernel where it takes them, and otherwise with libraries."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from time import perf_counter
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np

from loaders import native
from loaders.images.colour import UNCHANGED, Conversion
from loaders.images.crop import Box, Size
from loaders.images.crop_plan import CropPlan
from loaders.images.decode import Opened, decode_with_library
from loaders.images.format import BYTES, PixelFormat
from loaders.images.opened_many import OpenedMany
from loaders.images.orientation import flipped
from loaders.images.resize import resize_pixels

_KERNEL_FILTERS = ("bilinear", "bicubic")
_KERNEL_NUMBERS = 9  # for each picture


class Target(NamedTuple):
    planes: np.ndarray  # contiguous (channels, height, width), such as a row of `Batch.array`
    format: PixelFormat
    flip: bool = False

    @classmethod
    def fresh(cls, size: Size) -> Target:
        """Returns one with new uint8 RGB planes."""
        return cls(np.empty((3, *size), np.uint8), BYTES)

    @property
    def size(self) -> Size:
        return Size(*self.planes.shape[1:])

    def seems_darker_than(self, level: int) -> bool:
        """Whether some evenly spread pixels are all below a level, of 255."""
        return bool(np.isin(self.planes[:, ::8, ::8], self.format.values[0, :level]).all())

    def write(self, pixels: np.ndarray) -> None:
        """Takes (H, W, 3 or 4) pixels of its own size, uint8 or float32 in 0..1."""
        planes = (pixels[:, ::-1] if self.flip else pixels).transpose(2, 0, 1)[:3]
        # A mask is the brightest channel, so that one painted in red counts in full.
        if len(self.planes) == 1:
            planes = np.maximum(np.maximum(planes[:1], planes[1:2]), planes[2:])
        self.format.write(planes, self.planes)


@dataclasses.dataclass
class Seconds:
    decode: float = 0.0
    resize: float = 0.0
    write: float = 0.0


def render(
    pictures: OpenedMany, plan: CropPlan, planes: Sequence[np.ndarray], pixels: PixelFormat, seconds: Any = None
) -> dict[int, Exception]:
    """Writes each picture's crop into its planes. Returns what went wrong, by the picture's number.

    The time is added to `seconds`, which has `Seconds`' fields.
    """
    seconds = seconds or Seconds()
    errors = {}
    outputs = _sizes_of(planes)
    pictures = pictures.reduced_for(plan.boxes, outputs, plan.interpolations)
    taken = run_kernel(pictures, plan, planes, pixels, seconds)
    for number in itertools.filterfalse(taken.__getitem__, range(len(taken))):
        try:
            _render_declined(pictures.one(number), plan.one(number), planes[number], pixels, seconds)
        except Exception as error:
            errors[number] = error
    return errors


def render_one(picture: Opened, box: Box, target: Target, interpolation: str, seconds: Any = None) -> np.ndarray:
    """Writes one crop, and returns the target's planes."""
    plan = CropPlan.of_one(picture.upright_size, box, target.flip, interpolation)
    if errors := render(OpenedMany.of([picture]), plan, [target.planes], target.format, seconds):
        raise errors.pop(0)
    return target.planes


def render_pixels(pixels: np.ndarray, box: Box, target: Target, interpolation: str) -> np.ndarray:
    """Does the same for upright (H, W, 3) pixels, uint8 or float32 in 0..1."""
    return render_one(Opened.of_pixels(pixels), box, target, interpolation)


def run_kernel(
    pictures: OpenedMany, plan: CropPlan, planes: Sequence[np.ndarray], pixels: PixelFormat, seconds: Seconds
) -> list[bool]:
    """Has the kernel render what it can, in one call. Returns which pictures it took."""
    if native.pictures is None:
        return [False] * len(planes)
    numbers = np.empty((len(planes), _KERNEL_NUMBERS))
    numbers[:, :4] = pictures.stored_boxes(plan.boxes)
    numbers[:, 4:7] = flipped(pictures.turns, plan.flips) if np.count_nonzero(plan.flips) else pictures.turns
    numbers[:, 7] = [each == "bicubic" for each in plan.interpolations]
    numbers[:, 8] = pictures.reductions
    sources = tuple(map(_kernel_source, pictures.contents, pictures.colours, plan.interpolations))
    profiles = tuple([colour.tables for colour in pictures.colours])
    taken: list[bool]
    taken, (decoding, resizing, writing) = native.pictures.render(
        sources, numbers, profiles, tuple(planes), pixels.values, native.routines == "portable"
    )
    seconds.decode += decoding
    seconds.resize += resizing
    seconds.write += writing
    return taken


def _sizes_of(planes: Sequence[np.ndarray]) -> np.ndarray:
    """Returns a row of (height, width) for each, or one row if all are alike."""
    shapes = [each.shape for each in planes]
    return np.array(shapes[:1] if shapes.count(shapes[0]) == len(shapes) else shapes)[:, 1:]


def _kernel_source(content: Any, colour: Conversion, interpolation: str) -> Any:
    """Returns a picture's content, or None unless the kernel can do all that it needs."""
    is_float = type(content) is not bytes and isinstance(content, np.ndarray) and content.dtype != np.uint8
    needs_littlecms = colour is not UNCHANGED and colour.needs_littlecms
    return None if is_float or needs_littlecms or interpolation not in _KERNEL_FILTERS else content


def _render_declined(
    picture: Opened, plan: CropPlan, planes: np.ndarray, pixels: PixelFormat, seconds: Seconds
) -> None:
    """Renders one picture with the libraries' help. The kernel still resizes what they decode, if it can."""
    target = Target(planes, pixels, plan.flips.item())
    if picture.content is None:
        planes[...] = pixels.level(255)
        return
    if picture.colour.needs_littlecms:  # It is slow, so it gets the small result.
        unconverted = Target.fresh(target.size)
        render_one(picture.without_profile(), Box(*plan.boxes[0]), unconverted, plan.interpolations[0], seconds)
        with _timed(seconds, "write"):
            target.write(picture.colour.apply_to_pixels(unconverted.planes.transpose(1, 2, 0)))
        return
    with _timed(seconds, "decode"):
        decoded = decode_with_library(picture)
    alone = OpenedMany.of([decoded])
    if decoded is not picture and run_kernel(alone, plan, [planes], pixels, seconds)[0]:
        return
    with _timed(seconds, "resize"):
        box = Box(*alone.stored_boxes(plan.boxes)[0].tolist())
        small = resize_pixels(decoded.pixels, box, decoded.orientation.turn(target.size), plan.interpolations[0])
    with _timed(seconds, "write"):
        target.write(decoded.finish(small))


@contextlib.contextmanager
def _timed(seconds: Seconds, stage: str) -> Iterator[None]:
    start = perf_counter()
    yield
    vars(seconds)[stage] += perf_counter() - start
