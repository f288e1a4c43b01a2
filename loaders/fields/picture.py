"""The field of a sample's pictures and masks, which all get one crop and flip."""

from __future__ import annotations

import dataclasses
import logging
from time import perf_counter
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence

import numpy as np
import torch

from loaders.checks import non_defaults
from loaders.errors import DamagedContent
from loaders.fields.field import Entry, Field, Name, Rows
from loaders.images.colour import Conversion
from loaders.images.crop import Crop, Framing, Size
from loaders.images.decode import open_picture, upright_pixels
from loaders.images.decoding import Decoding
from loaders.images.format import PixelFormat
from loaders.images.render import Job, Target, render, render_pixels
from loaders.images.survey import lost_orientation
from loaders.images.transform import Transform, apply_transform, settings_of
from loaders.memory import keep_freed_memory
from loaders.plan.buckets import misfit
from loaders.plan.randomness import Purpose, mix, uniform
from loaders.storage.files import MAX_IMAGE_BYTES, try_reading

log = logging.getLogger("loaders")

CONDITIONING = ("original_size", "crop_offset", "target_size")

TargetFor = Callable[[int, str, Framing], Target]  # It takes a row, an entry's name, and a framing that has its box.


class _Waiting(NamedTuple):
    row: int
    name: str
    job: Job


@dataclasses.dataclass(frozen=True)
class Picture(Field):
    """The first of `pixel_formats` decides the crop. `conditioning` adds SDXL's three sizes."""

    pixel_formats: Mapping[str, PixelFormat] = dataclasses.field()
    crop: Crop = Crop()
    transform: Transform | None = None
    enlarge: bool = True
    decoding: Decoding = Decoding()
    conditioning: bool = True
    _warned: set[str] = dataclasses.field(default_factory=set)

    def entries(self, shape: Any) -> dict[Name, Entry]:
        entries: dict[Name, Entry] = {
            name: Entry((pixels.channels, *shape), pixels.dtype) for name, pixels in self.pixel_formats.items()
        }
        if self.conditioning and self.transform is None:  # Nobody knows what a transform did to the geometry.
            entries.update(dict.fromkeys(CONDITIONING, Entry((2,), torch.int64)))
        return entries

    def fingerprint(self) -> dict[str, Any]:
        colours = dataclasses.replace(self.decoding, max_pixels=Decoding.max_pixels)
        return {
            "crop": non_defaults(self.crop),
            "decoding": non_defaults(colours),
            "transform": self.transform is not None or None,
        }

    def outside_state(self) -> Any:
        return self.transform and settings_of(self.transform)

    def as_bytes(self) -> Picture:
        if self.transform:  # It may return floats.
            return self
        formats = {name: pixels.as_bytes() for name, pixels in self.pixel_formats.items()}
        return dataclasses.replace(self, pixel_formats=formats)

    def stand_ins(self, shape: Any, shapes: Sequence[Any]) -> Iterable[int]:
        sizes, wanted = np.array(shapes), np.array(shape)
        too_small = (sizes < wanted).any(axis=1) & (not self.enlarge)
        return list(map(int, np.lexsort((misfit(sizes, wanted), too_small))))

    def will_read(self, rows: Rows) -> Iterable[int]:
        return range(len(rows))

    def fill(self, rows: Rows) -> None:
        def target_for(row: int, name: str, framing: Framing) -> Target:
            return Target(rows.arrays[name][row], self.pixel_formats[name], framing.flipped)

        framings = self.framings(rows)
        self.render(rows, self.read(rows, list(rows.sound())), framings, target_for)
        write_conditioning(rows, {row: framings[row].conditioning() for row in rows.sound()})

    def draws(self, rows: Rows) -> Sequence[Sequence[float]]:
        """For each row's crop and flip."""
        if not (self.crop.varies or self.crop.flip):
            return [(0.0,)] * len(rows)
        draws: list[list[float]] = uniform(rows.slots.seeds, Purpose.CROP, self.crop.draws_needed).tolist()
        return draws

    def framings(self, rows: Rows) -> list[Framing]:
        return [Framing(self.crop, rows.shape, draws, self.enlarge) for draws in self.draws(rows)]

    def read(self, rows: Rows, wanted: Sequence[int]) -> dict[int, list[bytes]]:
        """Row -> each of its files, for the rows that could be read."""
        start, samples = perf_counter(), rows.slots.samples[list(wanted)]
        files: dict[int, list[bytes]] = {row: [] for row in wanted}
        for name in self.pixel_formats:
            found = dict(zip(wanted, try_reading(rows.catalog.loose_files(samples, name), MAX_IMAGE_BYTES)))
            for row in rows.sound(wanted):
                try:
                    files[row].append(found[row] or rows.picks[row][1].read(rows.picks[row][2], name))
                except Exception as error:
                    _fail(rows, row, name, error)
        rows.stats.read += perf_counter() - start
        return {row: files[row] for row in rows.sound(wanted)}

    def render(
        self, rows: Rows, files: Mapping[int, list[bytes]], framings: Sequence[Framing], target_for: TargetFor
    ) -> None:
        """Writes each row's pictures into their targets, or fails the row."""
        keep_freed_memory()
        waiting: list[_Waiting] = []
        for row in rows.sound(files):
            try:
                for name, data in zip(self.pixel_formats, files[row]):
                    if self.transform is None:
                        waiting.append(_Waiting(row, name, self._job(rows, row, name, data, framings[row], target_for)))
                    else:
                        self._transform(rows, row, name, data, framings[row], target_for)
            except Exception as error:
                self._run(rows, waiting)  # A sample's failure is that of its first bad file.
                _fail(rows, row, name, error)
            # JPEGs are small, so they wait to share one call. Other pictures are held at full size by now.
            if not all(each.job.picture.is_jpeg for each in waiting[-len(files[row]) :]):
                self._run(rows, waiting)
        self._run(rows, waiting)

    def _opening(self, rows: Rows, row: int, name: str) -> tuple[Decoding, Any]:
        _, index, place = rows.picks[row]
        decoding = self.decoding.for_masks() if self.pixel_formats[name].channels == 1 else self.decoding
        return decoding, lost_orientation(index, place) if place in index.orientations else None

    def _job(self, rows: Rows, row: int, name: str, data: bytes, framing: Framing, target_for: TargetFor) -> Job:
        start = perf_counter()
        picture = open_picture(data, *self._opening(rows, row, name))
        rows.stats.decode += perf_counter() - start
        box = framing.box(picture.upright_size)
        target = target_for(row, name, framing)
        return Job(picture.reduced_for(box, framing.output), box, target, self.crop.interpolation)

    def _transform(self, rows: Rows, row: int, name: str, data: bytes, framing: Framing, target_for: TargetFor) -> None:
        """It writes at once, since a transform may return floats, which the kernel does not take."""
        assert self.transform is not None
        start = perf_counter()
        pixels, colour = upright_pixels(data, *self._opening(rows, row, name))
        self._warn_of(colour, rows, row, name)
        decoded = perf_counter()
        pixels = apply_transform(self.transform, pixels, mix(rows.slots.seeds[[row]], Purpose.TRANSFORM).item())
        transformed = perf_counter()
        if pixels.dtype != np.uint8 and self.pixel_formats[name].dtype == torch.uint8:
            raise TypeError("transform returned floats but dtype is uint8; return a PIL image, or use a float dtype")
        box = framing.box(Size(*pixels.shape[:2]))
        render_pixels(pixels, box, target_for(row, name, framing), self.crop.interpolation)
        rows.stats.decode += decoded - start
        rows.stats.transform += transformed - decoded
        rows.stats.resize += perf_counter() - transformed

    def _run(self, rows: Rows, waiting: list[_Waiting]) -> None:
        errors = render([each.job for each in waiting], rows.stats) if waiting else {}
        for number, (row, name, job) in enumerate(waiting):
            if number in errors:
                _fail(rows, row, name, errors.pop(number))
            elif job.picture.colour.fault:
                self._warn_of(job.picture.colour, rows, row, name)
        waiting.clear()

    def _warn_of(self, colour: Conversion, rows: Rows, row: int, name: str) -> None:
        if colour.fault and (path := _path(rows, row, name)) not in self._warned:
            self._warned.add(path)
            log.warning("%s: ignoring its colour profile: %s", path, colour.fault)


def write_conditioning(rows: Rows, found: Mapping[int, Sequence[int]]) -> None:
    """Takes each row's `Framing.conditioning()`."""
    if found and CONDITIONING[0] in rows.arrays:
        places = slice(None) if list(found) == list(range(len(rows))) else list(found)
        values = np.array(list(found.values()))
        for name, pairs in zip(CONDITIONING, (values[:, :2], values[:, 2:], rows.shape)):
            rows.arrays[name][places] = pairs


def _path(rows: Rows, row: int, name: str) -> str:
    _, index, place = rows.picks[row]
    return index.path(place, name)


def _fail(rows: Rows, row: int, name: str, error: Exception) -> None:
    is_damage = isinstance(error, DamagedContent)
    rows.fail(row, DamagedContent(f"{_path(rows, row, name)}: {error}") if is_damage else error)
