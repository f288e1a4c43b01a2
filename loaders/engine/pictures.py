"""Turns a sample's image files into rows of a batch, all with one crop and flip."""

from __future__ import annotations

import dataclasses
import logging
from time import perf_counter
from typing import Any, Iterable, Mapping, NamedTuple, Sequence

import numpy as np
import torch

from loaders.checks import non_defaults
from loaders.engine.batch import CONDITIONING, Batch, Entry, EntryName
from loaders.engine.content import Content, Failures, Pick, WriteRows, note_failure
from loaders.engine.stats import Stats
from loaders.engine.survey import lost_orientation
from loaders.errors import DamagedContent
from loaders.images.crop import Crop, Size, whole_picture
from loaders.images.decode import MAX_IMAGE_BYTES, Decode, start_decoding
from loaders.images.decoding import Decoding
from loaders.images.format import PixelFormat, to_planes
from loaders.images.framing import Framing
from loaders.images.resize import resize_padded
from loaders.images.transform import Transform, apply_transform, fit_transformed
from loaders.plan.buckets import misfit
from loaders.plan.randomness import Purpose, mix, uniform
from loaders.plan.steps import Slots
from loaders.storage.files import read_file

log = logging.getLogger("loaders")


class File(NamedTuple):
    name: str  # of its entry in the batch
    path: str
    data: bytes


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

    def for_transfer(self) -> Pictures:
        if self.transform:  # it may return floats
            return self
        return dataclasses.replace(self, formats={name: pixels.as_bytes() for name, pixels in self.formats.items()})

    def stand_ins(self, shape: Any, shapes: Sequence[Any]) -> Iterable[int]:
        sizes, wanted = np.array(shapes), np.array(shape)
        too_small = (sizes < wanted).any(axis=1) & (not self.enlarge)
        return list(map(int, np.lexsort((misfit(sizes, wanted), too_small))))

    def writer(self, slots: Slots, shape: Any, batch: Batch) -> WriteRows:
        size, draws = Size(*shape), self.draws(slots)
        seeds = mix(slots.seeds, Purpose.TRANSFORM).tolist() if self.transform else [0] * len(slots)

        def write(picks: Sequence[Pick], stats: Stats) -> Failures:
            failures: Failures = {}
            started, written = [], []
            for pick, files in self.read(picks, failures, stats):
                framing = Framing(self.crop, size, draws[pick.row], self.enlarge)
                started.append((pick, framing, files, self.start(pick, files[0], framing)))
            for pick, framing, files, first in started:
                row = pick.row
                try:
                    for file in files:
                        decode = first if file is files[0] else self.start(pick, file, framing)
                        pixels = self.picture(file, decode, framing, seeds[row], stats)
                        start = perf_counter()
                        self.formats[file.name].write(pixels, batch.tensors[file.name], row, framing.flipped)
                        stats.write += perf_counter() - start
                    written.append((row, framing))
                except Exception as error:
                    if note_failure(failures, row, error):
                        break
            write_conditioning(batch, size, {row: framing.conditioning() for row, framing in written})
            return failures

        return write

    def draws(self, slots: Slots) -> Sequence[Sequence[float]]:
        """For each row's crop."""
        if self.crop.draws_needed == 1 and not self.crop.flip:
            return [(0.0,)] * len(slots)
        draws: list[list[float]] = uniform(slots.seeds, Purpose.CROP, self.crop.draws_needed).tolist()
        return draws

    def read(self, picks: Sequence[Pick], failures: Failures, stats: Stats) -> list[tuple[Pick, list[File]]]:
        """The picks that could be read. The others are added to `failures`."""
        start, read = perf_counter(), []
        for pick in picks:
            paths, files = pick.of.paths(pick.place), []
            try:
                for name in self.formats:
                    files.append(File(name, paths[name], read_file(paths[name], MAX_IMAGE_BYTES)))
                read.append((pick, files))
            except DamagedContent as damage:
                failures[pick.row] = DamagedContent(f"{paths[name]}: {damage}")
            except Exception as error:
                failures[pick.row] = error
                break
        stats.read += perf_counter() - start
        return read

    def start(self, pick: Pick, file: File, framing: Framing) -> Decode:
        """Reads the header. What goes wrong is raised by the call that decodes."""
        decoding = self.decoding.for_masks() if self.formats[file.name].channels == 1 else self.decoding
        try:
            turn = lost_orientation(pick.of, pick.place)
            if self.transform:
                return start_decoding(file.data, whole_picture, None, decoding, turn)
            return start_decoding(file.data, framing.box, framing.output_for, decoding, turn)
        except Exception as error:
            return _raising(error)

    def picture(self, file: File, decode: Decode, framing: Framing, seed: int, stats: Stats) -> np.ndarray:
        """Unflipped (H, W, 3 or 4) pixels."""
        start = perf_counter()
        try:
            region = decode()
        except DamagedContent as damage:
            raise DamagedContent(f"{file.path}: {damage}") from damage
        decoded = perf_counter()
        stats.decode += decoded - start
        if self.transform is None:
            pixels = resize_padded(region, framing.output, self.crop.interpolation)
        else:
            pixels = apply_transform(self.transform, region.finish(region.pixels), seed)
            start, decoded = decoded, perf_counter()
            stats.transform += decoded - start
            if pixels.dtype != np.uint8 and self.formats[file.name].dtype == torch.uint8:
                raise TypeError(
                    "transform returned floats but dtype is uint8; return a PIL image, or use a float dtype"
                )
            box = framing.box(Size(*pixels.shape[:2]))
            pixels = fit_transformed(pixels, box, framing.output, self.crop.interpolation)
        if region.colour.fault and file.path not in self._warned:
            self._warned.add(file.path)
            log.warning("%s: ignoring its colour profile: %s", file.path, region.colour.fault)
        stats.resize += perf_counter() - decoded
        return pixels

    def planes(
        self, pick: Pick, files: Sequence[File], framing: Framing, stats: Stats, flip: bool = False
    ) -> list[np.ndarray]:
        """Each picture as uint8 (channels, H, W), without a transform."""
        return [
            to_planes(
                self.picture(file, self.start(pick, file, framing), framing, 0, stats),
                np.empty((self.formats[file.name].channels, *framing.output), np.uint8),
                flip,
            )
            for file in files
        ]


def write_conditioning(batch: Batch, size: Size, rows: Mapping[int, Sequence[int]]) -> None:
    """Takes each row's `Framing.conditioning()`."""
    if rows and CONDITIONING[0] in batch.tensors:
        places, values = np.array(list(rows)), np.array(list(rows.values()))
        for name, pairs in zip(CONDITIONING, (values[:, :2], values[:, 2:], size)):
            batch.array(name)[places] = pairs


def _raising(error: Exception) -> Decode:
    def fail() -> Any:
        raise error

    return fail
