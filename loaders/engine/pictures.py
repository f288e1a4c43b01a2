"""Turns a sample's image files into rows of a batch, all with one crop and flip."""

from __future__ import annotations

import dataclasses
import logging
from time import perf_counter
from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np
import torch

from loaders.checks import non_defaults
from loaders.engine.batch import CONDITIONING, Batch, Entry, EntryName
from loaders.engine.content import Content, Failures, Pick, WriteRows, note_failure
from loaders.engine.stats import Stats
from loaders.engine.survey import lost_orientation
from loaders.errors import DamagedContent
from loaders.images.crop import Crop, Size, whole_picture
from loaders.images.decode import Decode, start_decoding
from loaders.images.decoding import Decoding
from loaders.images.format import PixelFormat
from loaders.images.framing import Framing
from loaders.images.jpeg_run import run_jpegs
from loaders.images.resize import resize_padded
from loaders.images.transform import Transform, apply_transform, fit_transformed
from loaders.plan.buckets import misfit
from loaders.plan.randomness import Purpose, mix, uniform
from loaders.plan.steps import Slots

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
        seeds = mix(slots.seeds, Purpose.TRANSFORM).tolist() if self.transform else None

        def write(picks: Sequence[Pick], stats: Stats) -> Failures:
            failures: Failures = {}
            work = [
                (pick, files, Framing(self.crop, size, draws[pick.row], self.enlarge))
                for pick, files in self.read(picks, failures, stats)
            ]
            rendered, start = list(self.render(work, failures, stats, seeds)), perf_counter()
            write_conditioning(batch, size, {row: framing.conditioning() for row, framing, _ in rendered})
            for number, (name, output) in enumerate(self.formats.items()):
                rows = [(pictures[number], row, framing.flipped) for row, framing, pictures in rendered]
                output.write(rows, batch.tensors[name])
            stats.write += perf_counter() - start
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
        failures: Failures,
        stats: Stats,
        transform_seeds: Sequence[int] | None = None,
    ) -> Iterator[tuple[int, Framing, list[np.ndarray]]]:
        """Each row's unflipped (H, W, 3 or 4) pictures. A row that fails is added to `failures` instead."""
        firsts = [self._start(pick, files[0], framing) for pick, files, framing in work]
        ready: Sequence[np.ndarray | None] = [None] * len(work)
        if self.transform is None:
            sized = [(decode, framing.output) for decode, (_, _, framing) in zip(firsts, work)]
            ready, decoding, resizing = run_jpegs(sized, self.crop.interpolation)
            stats.decode, stats.resize = stats.decode + decoding, stats.resize + resizing
        for (pick, files, framing), first, pixels in zip(work, firsts, ready):
            seed = transform_seeds[pick.row] if transform_seeds else 0
            try:
                pictures = [self._picture(files[0], first, framing, seed, stats) if pixels is None else pixels]
                for file in files[1:]:
                    pictures.append(self._picture(file, self._start(pick, file, framing), framing, seed, stats))
            except Exception as error:
                if note_failure(failures, pick.row, error):
                    return
            else:
                yield pick.row, framing, pictures

    def _start(self, pick: Pick, file: File, framing: Framing) -> Decode:
        """Reads the header. What goes wrong is raised by the call that decodes."""
        decoding = self.decoding.for_masks() if self.formats[file.name].channels == 1 else self.decoding
        try:
            turn = lost_orientation(pick.of, pick.place)
            if self.transform:
                return start_decoding(file.data, whole_picture, None, decoding, turn)
            return start_decoding(file.data, framing.box, framing.output_for, decoding, turn)
        except Exception as error:
            return _raising(error)

    def _picture(self, file: File, decode: Decode, framing: Framing, seed: int, stats: Stats) -> np.ndarray:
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


def write_conditioning(batch: Batch, size: Size, rows: Mapping[int, Sequence[int]]) -> None:
    """Takes each row's `Framing.conditioning()`."""
    if rows and CONDITIONING[0] in batch.tensors:
        places, values = np.array(list(rows)), np.array(list(rows.values()))
        for name, pairs in zip(CONDITIONING, (values[:, :2], values[:, 2:], size)):
            batch.array(name)[places] = pairs


def _raising(error: Exception) -> Decode:
    waiting = [error]  # taken out when raised, or it and its traceback would keep the batch in a cycle

    def fail() -> Any:
        raise waiting.pop()

    return fail
