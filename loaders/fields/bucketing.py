"""How the samples of a kind of field are sorted into buckets."""

from __future__ import annotations

import abc
import dataclasses
from typing import Any, Sequence

import numpy as np

from loaders.images.crop import Size
from loaders.images.decoding import Decoding
from loaders.images.survey import Survey, survey_images
from loaders.plan.buckets import Buckets
from loaders.sources.table import SampleTable


class Bucketing(abc.ABC):
    """Finds samples' shapes, and tells which bucket each shape belongs in. A shape is any tuple of plain values.

    By default, only samples of the very same shape share a bucket.
    """

    can_crop = False  # Its samples can be fitted to another bucket's shape.
    size: Size | None = None  # the image size, if that has a part in the buckets' shapes

    @abc.abstractmethod
    def survey(self, table: SampleTable, rows: np.ndarray, workers: int) -> Survey:
        """Finds out these rows' shapes, from as little of their files as it can."""

    def assign(self, shapes: list[Any]) -> tuple[np.ndarray, list[Any]]:
        """Returns the indexes of the shapes that have a bucket, once for each, and those buckets' shapes."""
        return np.arange(len(shapes)), shapes

    def merged(self, shapes: list[Any]) -> list[Any]:
        """Returns a shape for each of all sources' shapes. Those that can share a batch get the same one."""
        return shapes

    def dimensions(self, shape: Any) -> Sequence[int]:
        """Returns a bucket's shape as users see it, with the height and width last."""
        return tuple(shape)

    def describe(self, shape: Any) -> str:
        """Returns a bucket's shape as a message shows it."""
        return str(self.dimensions(shape))


@dataclasses.dataclass
class PictureBucketing(Bucketing):
    """Sends a picture to the nearest of `buckets`. Without any, all pictures get `image_size`."""

    image_size: Size
    buckets: Buckets | None
    decoding: Decoding
    can_crop = True

    def __post_init__(self) -> None:
        if not (self.buckets and (self.buckets.sizes or self.buckets.resolutions)):
            self.size = self.image_size

    def survey(self, table: SampleTable, rows: np.ndarray, workers: int) -> Survey:
        if self.buckets:
            return survey_images(table, rows, workers, self.decoding)
        return Survey(rows, [self.image_size], np.zeros(len(rows), np.int8), [])

    def assign(self, shapes: list[Any]) -> tuple[np.ndarray, list[Any]]:
        if not self.buckets:
            return np.arange(len(shapes)), [self.image_size] * len(shapes)
        area = self.image_size.height * self.image_size.width
        indexes, sizes = self.buckets.assign(np.array(shapes, np.int64).reshape(-1, 2), area)
        return indexes, [Size(*size) for size in sizes.tolist()]


class OneBucket(Bucketing):
    """Puts all samples in one bucket, for pictures that keep their own sizes."""

    def survey(self, table: SampleTable, rows: np.ndarray, workers: int) -> Survey:
        return Survey(rows, [()], np.zeros(len(rows), np.int8), [])
