"""Turns a sample's image files into rows of a batch, all with one crop and flip."""

from __future__ import annotations

import dataclasses
import logging
from time import perf_counter
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence

import numpy as np
import torch

from loaders.checks import non_defaults
from loaders.engine.batch import CONDITIONING, Batch, Entry, EntryName
from loaders.engine.content import Content, Failures, Pick, WriteRows, note_failure
from loaders.engine.memory import keep_freed_memory
from loaders.engine.stats import Stats
from loaders.engine.survey import lost_orientation
from loaders.errors import DamagedContent
from loaders.images.colour import Conversion
from loaders.images.crop import Crop, Size
from loaders.images.decode import open_picture, upright_pixels
from loaders.images.decoding import Decoding
from loaders.images.format import PixelFormat
from loaders.images.framing import Framing
from loaders.images.render import Job, Target, render, render_pixels
from loaders.images.transform import Transform, apply_transform
from loaders.plan.buckets import misfit
from loaders.plan.randomness import Purpose, mix, uniform
from loaders.plan.steps import Slots

log = logging.getLogger("loaders")


class File(NamedTuple):
    name: str  # of its entry in the batch
    path: str
    data: bytes


class _Waiting(NamedTuple):
    row: int
    file: File
    job: Job


TargetFor = Callable[[int, str, Framing], Target]  # takes a row, an entry's name, and a framing that has its box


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
        seeds = mix(slots.seeds, Purpose.TRANSFORM).tolist() if self.transform else None

        def target_for(row: int, name: str, framing: Framing) -> Target:
            return Target(batch.array(name)[row], self.formats[name], framing.flipped)

        def write(picks: Sequence[Pick], stats: Stats) -> Failures:
            failures: Failures = {}
            work = [
                (pick, files, Framing(self.crop, size, draws[pick.row], self.enlarge))
                for pick, files in self.read(picks, failures, stats)
            ]
            self.render(work, target_for, failures, stats, seeds)
            framed = {pick.row: framing.conditioning() for pick, _, framing in work if framing.first}
            write_conditioning(batch, size, framed)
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
                    files.append(File(name, paths[name], pick.of.read(pick.place, name, paths[name])))
                read.append((pick, files))
            except DamagedContent as damage:
                failures[pick.row] = DamagedContent(f"{paths[name]}: {damage}")
            except Exception as error:
                failures[pick.row] = error
                break
        stats.read += perf_counter() - start
        return read

    def render(
        self,
        work: Sequence[tuple[Pick, list[File], Framing]],
        target_for: TargetFor,
        failures: Failures,
        stats: Stats,
        transform_seeds: Sequence[int] | None = None,
    ) -> None:
        """Writes each row's pictures into their targets. A row that fails is added to `failures` instead."""
        keep_freed_memory()
        waiting: list[_Waiting] = []
        for pick, files, framing in work:
            try:
                for file in files:
                    if transform_seeds:
                        self._transform(pick, file, framing, target_for, transform_seeds[pick.row], stats)
                    else:
                        waiting.append(_Waiting(pick.row, file, self._job(pick, file, framing, target_for, stats)))
            except Exception as error:
                if note_failure(failures, pick.row, _naming(file, error)):
                    break
            # JPEGs are small, so they wait to share one call. Other pictures are held at full size by now.
            if not all(each.job.picture.is_jpeg for each in waiting[-len(files) :]):
                self._finish(waiting, failures, stats)
        self._finish(waiting, failures, stats)

    def _decoding_of(self, file: File) -> Decoding:
        return self.decoding.for_masks() if self.formats[file.name].channels == 1 else self.decoding

    def _job(self, pick: Pick, file: File, framing: Framing, target_for: TargetFor, stats: Stats) -> Job:
        start = perf_counter()
        picture = open_picture(file.data, self._decoding_of(file), lost_orientation(pick.of, pick.place))
        stats.decode += perf_counter() - start
        box = framing.box(picture.upright_size)
        target = target_for(pick.row, file.name, framing)
        return Job(picture.reduced_for(box, framing.output), box, target, self.crop.interpolation)

    def _finish(self, waiting: list[_Waiting], failures: Failures, stats: Stats) -> None:
        errors = render([each.job for each in waiting], stats) if waiting else {}
        while waiting:  # backwards, so that a sample's failure is that of its first bad file
            row, file, job = waiting.pop()
            if len(waiting) in errors:
                note_failure(failures, row, _naming(file, errors.pop(len(waiting))))
            else:
                self._warn_of(job.picture.colour, file)

    def _transform(
        self, pick: Pick, file: File, framing: Framing, target_for: TargetFor, seed: int, stats: Stats
    ) -> None:
        assert self.transform is not None
        start = perf_counter()
        pixels, colour = upright_pixels(file.data, self._decoding_of(file), lost_orientation(pick.of, pick.place))
        self._warn_of(colour, file)
        decoded = perf_counter()
        pixels = apply_transform(self.transform, pixels, seed)
        transformed = perf_counter()
        if pixels.dtype != np.uint8 and self.formats[file.name].dtype == torch.uint8:
            raise TypeError("transform returned floats but dtype is uint8; return a PIL image, or use a float dtype")
        box = framing.box(Size(*pixels.shape[:2]))
        render_pixels(pixels, box, target_for(pick.row, file.name, framing), self.crop.interpolation)
        stats.decode += decoded - start
        stats.transform += transformed - decoded
        stats.resize += perf_counter() - transformed

    def _warn_of(self, colour: Conversion, file: File) -> None:
        if colour.fault and file.path not in self._warned:
            self._warned.add(file.path)
            log.warning("%s: ignoring its colour profile: %s", file.path, colour.fault)


def write_conditioning(batch: Batch, size: Size, rows: Mapping[int, Sequence[int]]) -> None:
    """Takes each row's `Framing.conditioning()`."""
    if rows and CONDITIONING[0] in batch.tensors:
        places, values = np.array(list(rows)), np.array(list(rows.values()))
        for name, pairs in zip(CONDITIONING, (values[:, :2], values[:, 2:], size)):
            batch.array(name)[places] = pairs


def _naming(file: File, error: Exception) -> Exception:
    return DamagedContent(f"{file.path}: {error}") if isinstance(error, DamagedContent) else error
