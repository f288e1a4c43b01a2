"""Writes crops of pictures into their targets: with the kernel where it takes them, and otherwise with libraries."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from time import perf_counter
from typing import Iterator, NamedTuple, Protocol, Sequence

import numpy as np

from loaders import native
from loaders.images.colour import UNCHANGED, Conversion
from loaders.images.crop import Box, Size
from loaders.images.crop_plan import CropPlan
from loaders.images.decode import Content, Opened, decode_with_library
from loaders.images.format import BYTES, PixelFormat
from loaders.images.opened_many import OpenedMany
from loaders.images.orientation import flipped
from loaders.images.resize import resize_pixels

_KERNEL_FILTERS = ("bilinear", "bicubic")

# These are the columns of numbers that the kernel takes for each picture.
_BOX = slice(0, 4)
_ORIENTATION = slice(4, 7)
_IS_BICUBIC = 7
_REDUCTION = 8
_COLUMN_COUNT = 9


class Target(NamedTuple):
    """Where one picture's crop is written, and in what form."""

    planes: np.ndarray  # contiguous (channels, height, width), such as a row of `Batch.array`
    format: PixelFormat
    flip: bool = False

    @classmethod
    def fresh(cls, size: Size) -> Target:
        """Returns a target with new uint8 RGB planes."""
        return cls(np.empty((3, *size), np.uint8), BYTES)

    @property
    def size(self) -> Size:
        return Size(*self.planes.shape[1:])

    def seems_darker_than(self, level: int) -> bool:
        """Whether some evenly spread pixels are all below a level, of 255."""
        some_pixels = self.planes[:, ::8, ::8]
        darker_values = self.format.values[0, :level]
        return bool(np.isin(some_pixels, darker_values).all())

    def write(self, pixels: np.ndarray) -> None:
        """Writes (H, W, 3 or 4) pixels of its own size, uint8 or float32 in 0..1."""
        if self.flip:
            pixels = pixels[:, ::-1]
        planes = pixels.transpose(2, 0, 1)[:3]
        if len(self.planes) == 1:  # A mask is the brightest channel, so that one painted in red counts in full.
            red, green, blue = planes
            planes = np.maximum(np.maximum(red, green), blue)[None]
        self.format.write(planes, self.planes)


class Timings(Protocol):
    """Running totals of the seconds that each stage of rendering takes, such as a loader's `Stats`."""

    decode: float
    resize: float
    write: float


@dataclasses.dataclass
class Seconds:
    """`Timings` for a caller that keeps none."""

    decode: float = 0.0
    resize: float = 0.0
    write: float = 0.0


def render(
    pictures: OpenedMany, plan: CropPlan, planes: Sequence[np.ndarray], pixel_format: PixelFormat, timings: Timings
) -> dict[int, Exception]:
    """Writes each picture's crop into its planes. Returns what went wrong, by the picture's index."""
    pictures = pictures.reduced_for(plan.boxes, _sizes_of(planes), plan.interpolations)
    is_taken = run_kernel(pictures, plan, planes, pixel_format, timings)
    declined = itertools.filterfalse(is_taken.__getitem__, range(len(is_taken)))  # No Python runs for the others.
    errors = {}
    for index in declined:
        try:
            target = Target(planes[index], pixel_format, plan.flips.item(index))
            _render_declined(pictures.one(index), plan.one(index), target, timings)
        except Exception as error:
            errors[index] = error
    return errors


def render_one(
    picture: Opened, box: Box, target: Target, interpolation: str, timings: Timings | None = None
) -> np.ndarray:
    """Writes one picture's crop, and returns the target's planes."""
    plan = CropPlan.of_one(picture.upright_size, box, target.flip, interpolation)
    errors = render(OpenedMany.of([picture]), plan, [target.planes], target.format, timings or Seconds())
    if errors:
        raise errors.pop(0)  # Left in the dict, it would form a cycle with this frame.
    return target.planes


def render_pixels(pixels: np.ndarray, box: Box, target: Target, interpolation: str) -> np.ndarray:
    """Writes a crop of upright (H, W, 3) pixels, uint8 or float32 in 0..1, and returns the target's planes."""
    return render_one(Opened.of_pixels(pixels), box, target, interpolation)


def run_kernel(
    pictures: OpenedMany, plan: CropPlan, planes: Sequence[np.ndarray], pixel_format: PixelFormat, timings: Timings
) -> list[bool]:
    """Has the kernel render what it can, in one call. Returns whether it took each picture."""
    if native.pictures is None:
        return [False] * len(planes)
    numbers = np.empty((len(planes), _COLUMN_COUNT))
    numbers[:, _BOX] = pictures.stored_boxes(plan.boxes)
    numbers[:, _ORIENTATION] = flipped(pictures.orientations, plan.flips)
    numbers[:, _IS_BICUBIC] = [interpolation == "bicubic" for interpolation in plan.interpolations]
    numbers[:, _REDUCTION] = pictures.reductions
    sources = tuple(map(_kernel_source, pictures.contents, pictures.colours, plan.interpolations))
    profiles = tuple([colour.tables for colour in pictures.colours])
    is_taken, (decoding, resizing, writing) = native.pictures.render(
        sources, numbers, profiles, tuple(planes), pixel_format.values, native.routines == "portable"
    )
    timings.decode += decoding
    timings.resize += resizing
    timings.write += writing
    return is_taken


def _sizes_of(planes: Sequence[np.ndarray]) -> np.ndarray:
    """Returns a row of (height, width) for each picture's planes, or one row if all are alike."""
    shapes = [array.shape for array in planes]
    if shapes.count(shapes[0]) == len(shapes):
        shapes = shapes[:1]
    return np.array(shapes)[:, 1:]


def _kernel_source(content: Content, colour: Conversion, interpolation: str) -> Content:
    """Returns a picture's content, or None unless the kernel can do all that it needs.

    It runs for each picture, so each condition starts with a quick test that rules out a plain JPEG.
    """
    is_float = type(content) is not bytes and isinstance(content, np.ndarray) and content.dtype != np.uint8
    needs_littlecms = colour is not UNCHANGED and colour.needs_littlecms
    if is_float or needs_littlecms or interpolation not in _KERNEL_FILTERS:
        return None
    return content


def _render_declined(picture: Opened, plan: CropPlan, target: Target, timings: Timings) -> None:
    """Renders one picture with the libraries' help. The kernel still resizes what they decode, if it can."""
    (interpolation,) = plan.interpolations
    if picture.content is None:
        target.planes[...] = target.format.level(255)
        return

    if picture.colour.needs_littlecms:  # It is slow, so it gets the small result.
        unconverted = Target.fresh(target.size)
        render_one(picture.without_profile(), Box(*plan.boxes[0]), unconverted, interpolation, timings)
        with _timed(timings, "write"):
            target.write(picture.colour.apply_to_pixels(unconverted.planes.transpose(1, 2, 0)))
        return

    with _timed(timings, "decode"):
        decoded = decode_with_library(picture)
    alone = OpenedMany.of([decoded])
    if decoded is not picture:  # The kernel has not been offered these pixels.
        (is_taken,) = run_kernel(alone, plan, [target.planes], target.format, timings)
        if is_taken:
            return
    with _timed(timings, "resize"):
        box = Box(*alone.stored_boxes(plan.boxes)[0].tolist())
        resized = resize_pixels(decoded.pixels, box, decoded.orientation.turn(target.size), interpolation)
    with _timed(timings, "write"):
        target.write(decoded.finish(resized))


@contextlib.contextmanager
def _timed(timings: Timings, stage: str) -> Iterator[None]:
    """Adds the time of its block to one stage's total."""
    start = perf_counter()
    yield
    vars(timings)[stage] += perf_counter() - start
