"""Writes crops of pictures into their targets: with the kernel where it takes them, and otherwise with libraries."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from time import perf_counter
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np

from loaders import native
from loaders.images.crop import Box, Size
from loaders.images.decode import Opened, decode_with_library
from loaders.images.format import BYTES, PixelFormat
from loaders.images.resize import resize_pixels

_KERNEL_FILTERS = ("bilinear", "bicubic")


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
        return bool(np.isin(self.planes[:, ::8, ::8], self.format.values[:level]).all())

    def write(self, pixels: np.ndarray) -> None:
        """Takes (H, W, 3 or 4) pixels of its own size, uint8 or float32 in 0..1."""
        planes = (pixels[:, ::-1] if self.flip else pixels).transpose(2, 0, 1)[:3]
        # A mask is the brightest channel, so that one painted in red counts in full.
        if len(self.planes) == 1:
            planes = np.maximum(np.maximum(planes[:1], planes[1:2]), planes[2:])
        self.format.write(planes, self.planes)


class Job(NamedTuple):
    picture: Opened
    box: Box  # in the upright picture
    target: Target
    interpolation: str = "bilinear"

    @classmethod
    def of(cls, picture: Opened, box: Box, target: Target, interpolation: str) -> Job:
        """It is decoded no larger than it needs to be, unless that would blend the pixels that "nearest" picks."""
        return cls(
            picture if interpolation == "nearest" else picture.reduced_for(box, target.size), box, target, interpolation
        )


@dataclasses.dataclass
class Seconds:
    decode: float = 0.0
    resize: float = 0.0
    write: float = 0.0


def render(jobs: Sequence[Job], seconds: Any = None) -> dict[int, Exception]:
    """Returns what went wrong, by the job's number. The time is added to `seconds`, which has `Seconds`' fields."""
    seconds, errors = seconds or Seconds(), {}
    for number, (job, taken) in enumerate(zip(jobs, _run_kernel(jobs, seconds))):
        if not taken:
            try:
                _render_declined(job, seconds)
            except Exception as error:
                errors[number] = error
    return errors


def render_pixels(pixels: np.ndarray, box: Box, target: Target, interpolation: str) -> np.ndarray:
    """Takes upright (H, W, 3) pixels, uint8 or float32 in 0..1. Returns the target's planes."""
    if errors := render([Job(Opened.of_pixels(pixels), box, target, interpolation)]):
        raise errors.pop(0)
    return target.planes


def _run_kernel(jobs: Sequence[Job], seconds: Seconds) -> list[bool]:
    """Says which it took."""
    if native.pictures is None:
        return [False] * len(jobs)
    offered = list(map(_suits_kernel, jobs))
    fields = tuple(map(_kernel_fields, itertools.compress(jobs, offered)))
    taken, (decoding, resizing, writing) = native.pictures.render(fields, native.routines == "portable")
    seconds.decode += decoding
    seconds.resize += resizing
    seconds.write += writing
    outcomes = iter(taken)
    return [offer and next(outcomes) for offer in offered]


def _suits_kernel(job: Job) -> bool:
    picture = job.picture
    if picture.content is None or picture.is_float or picture.colour.needs_littlecms:
        return False
    return job.interpolation in _KERNEL_FILTERS


def _kernel_fields(job: Job) -> tuple[Any, ...]:
    picture, box, target, interpolation = job
    return (
        (picture.content, picture.reduction) if picture.is_jpeg else picture.content,
        picture.stored_box(box),
        picture.orientation.flipped() if target.flip else picture.orientation,
        interpolation == "bicubic",
        picture.colour.tables,
        target.planes,
        target.format.values,
    )


def _render_declined(job: Job, seconds: Seconds) -> None:
    picture, box, target, interpolation = job
    if picture.content is None:
        target.planes[...] = target.format.values[-1]
        return
    if picture.colour.needs_littlecms:  # it is slow, so it gets the small result
        unconverted = Job(picture.without_profile(), box, Target.fresh(target.size), interpolation)
        if not _run_kernel([unconverted], seconds)[0]:
            _render_declined(unconverted, seconds)
        with _timed(seconds, "write"):
            target.write(picture.colour.apply_to_pixels(unconverted.target.planes.transpose(1, 2, 0)))
        return
    with _timed(seconds, "decode"):
        decoded = decode_with_library(picture)
    if decoded is not picture and _run_kernel([job._replace(picture=decoded)], seconds)[0]:
        return
    with _timed(seconds, "resize"):
        size = decoded.orientation.turn(target.size)
        small = resize_pixels(decoded.pixels, decoded.stored_box(box), size, interpolation)
    with _timed(seconds, "write"):
        target.write(decoded.finish(small))


@contextlib.contextmanager
def _timed(seconds: Seconds, stage: str) -> Iterator[None]:
    start = perf_counter()
    yield
    vars(seconds)[stage] += perf_counter() - start
