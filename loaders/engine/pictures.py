"""Turns a sample's image files into rows of a batch, all with one crop and flip."""

from __future__ import annotations

import dataclasses
import logging
from time import perf_counter
from typing import Any, Iterable, Mapping, Sequence

import numpy as np
import torch

from loaders.checks import non_defaults
from loaders.engine.batch import CONDITIONING, Batch, Entry, EntryName
from loaders.engine.content import Content, WriteRow
from loaders.engine.stats import Stats
from loaders.engine.survey import lost_orientation
from loaders.errors import DamagedContent
from loaders.images.crop import Box, Crop, Size, whole_picture
from loaders.images.decode import MAX_IMAGE_BYTES, decode_region
from loaders.images.decoding import Decoding
from loaders.images.format import PixelFormat
from loaders.images.orientation import Orientation
from loaders.images.resize import resize_region
from loaders.images.transform import Transform, apply_transform, fit_transformed
from loaders.plan.buckets import misfit
from loaders.plan.randomness import Purpose, mix, uniform
from loaders.plan.steps import Slots
from loaders.sources.index import Index
from loaders.storage.files import read_file

log = logging.getLogger("loaders")

_LARGEST_MISFIT = 1.05  # between a sample's images; tools round a resized copy's sides


@dataclasses.dataclass(frozen=True)
class Pictures(Content):
    formats: Mapping[str, PixelFormat]  # the first decides the crop
    crop: Crop
    transform: Transform | None = None
    enlarge: bool = True
    decoding: Decoding = Decoding()
    _warned: set[str] = dataclasses.field(default_factory=set)

    def entries(self, shape: Any, details: bool) -> dict[EntryName, Entry]:
        entries: dict[EntryName, Entry] = {
            name: Entry((pixels.channels, *shape), pixels.dtype) for name, pixels in self.formats.items()
        }
        if details and self.transform is None:  # nobody knows what a transform did to the geometry
            entries.update(dict.fromkeys(CONDITIONING, Entry((2,), torch.int64)))
        return entries

    def fingerprint(self) -> dict[str, Any]:
        colours = dataclasses.replace(self.decoding, max_pixels=Decoding.max_pixels)
        return {
            "crop": non_defaults(self.crop),
            "decoding": non_defaults(colours),
            "transform": self.transform is not None or None,
        }

    def for_transfer(self) -> Content:
        if self.transform:  # it may return floats
            return self
        return dataclasses.replace(self, formats={name: pixels.as_bytes() for name, pixels in self.formats.items()})

    def stand_ins(self, shape: Any, shapes: Sequence[Any]) -> Iterable[int]:
        sizes, wanted = np.array(shapes), np.array(shape)
        too_small = (sizes < wanted).any(axis=1) & (not self.enlarge)
        return list(map(int, np.lexsort((misfit(sizes, wanted), too_small))))

    def writer(self, slots: Slots, shape: Any, batch: Batch) -> WriteRow:
        crop_draws = uniform(slots.seeds, Purpose.CROP, self.crop.draws_needed)
        transform_seeds = mix(slots.seeds, Purpose.TRANSFORM)
        conditioning = [batch.tensors[name].numpy() for name in CONDITIONING if name in batch.tensors]

        def write(row: int, index: Index, sample: int, stats: Stats) -> None:
            paths = index.paths(sample)
            framing = _Framing(self.crop, Size(*shape), crop_draws[row].tolist(), self.enlarge)
            for name, output in self.formats.items():
                try:
                    start = perf_counter()
                    data = read_file(paths[name], MAX_IMAGE_BYTES)
                    turn = lost_orientation(index, sample)
                    stats.read += perf_counter() - start
                    pixels = self._picture(paths[name], data, turn, framing, output, transform_seeds.item(row), stats)
                except DamagedContent as damage:
                    raise DamagedContent(f"{paths[name]}: {damage}") from damage
                start = perf_counter()
                output.write(pixels[:, ::-1] if framing.flipped else pixels, batch.tensors[name], row)
                stats.write += perf_counter() - start
            if conditioning:
                for column, pair in zip(conditioning, framing.conditioning()):
                    column[row] = pair

        return write

    def _picture(
        self,
        path: str,
        data: bytes,
        turn: Orientation | None,
        framing: _Framing,
        output: PixelFormat,
        seed: int,
        stats: Stats,
    ) -> np.ndarray:
        size, is_mask = framing.output, output.channels == 1
        start = perf_counter()
        if self.transform is None:
            region = decode_region(
                data, framing.box, size, self.decoding.for_masks() if is_mask else self.decoding, turn
            )
            decoded = transformed = perf_counter()
            pixels = resize_region(region, size, self.crop.interpolation)
            if is_mask:  # the brightest channel, so that a mask painted in red counts in full
                pixels = np.maximum(np.maximum(pixels[..., :1], pixels[..., 1:2]), pixels[..., 2:])
        else:
            region = decode_region(data, whole_picture, None, self.decoding, turn)
            pixels = region.finish(region.pixels)
            decoded = perf_counter()
            pixels = apply_transform(self.transform, pixels, seed)
            transformed = perf_counter()
            stats.transform += transformed - decoded
            if pixels.dtype != np.uint8 and output.dtype == torch.uint8:
                raise TypeError(
                    "transform returned floats but dtype is uint8; return a PIL image, or use a float dtype"
                )
            pixels = fit_transformed(pixels, framing.box(Size(*pixels.shape[:2])), size, self.crop.interpolation)
        if region.colour.fault and path not in self._warned:
            self._warned.add(path)
            log.warning("%s: ignoring its colour profile: %s", path, region.colour.fault)
        stats.decode += decoded - start
        stats.resize += perf_counter() - transformed
        return pixels


class _Framing:
    """One sample's crop: chosen on its first picture, and carried over in proportion to the others."""

    def __init__(self, crop: Crop, output: Size, draws: list[float], enlarge: bool) -> None:
        self.output = output
        self.flipped = crop.flips(draws)
        self._crop, self._draws, self._enlarge = crop, draws, enlarge
        self._first: tuple[Size, Box] | None = None

    def box(self, picture: Size) -> Box:
        if self._first is None:
            self._first = picture, self._crop.box(picture, self.output, self._draws, self._enlarge)
        first, box = self._first
        if picture == first:
            return box
        if self._crop.stretch:
            return whole_picture(picture)
        if misfit(np.array(picture), np.array(first)) > _LARGEST_MISFIT:
            raise DamagedContent(
                f"is {picture.width} x {picture.height}, but the sample's first image is {first.width} x "
                f"{first.height}, so they cannot share a crop; Crop(stretch=True) takes any shapes"
            )
        return Box(*[edge * new / old for edge, new, old in zip(box, picture * 2, first * 2)])

    def conditioning(self) -> tuple[Size, tuple[int, int], Size]:
        """As SDXL defines it: the offset is in the resized, flipped picture."""
        assert self._first is not None
        picture, box = self._first
        left = picture.width - box.left - box.width if self.flipped else box.left
        offset = round(box.top * self.output.height / box.height), round(left * self.output.width / box.width)
        return picture, offset, self.output
