"""The field of a sample's aligned pictures and masks, which all get one crop and flip."""

from __future__ import annotations

import dataclasses
import math
from functools import cached_property
from time import perf_counter
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence

import numpy as np
import torch

from loaders.checks import non_defaults
from loaders.errors import LoaderError
from loaders.fields.field import Entry, Field, Name, Rows
from loaders.images.colour import Conversion
from loaders.images.crop import Crop, Framing, Size, fixed_conditioning
from loaders.images.decode import Opened, open_alpha, open_faint_mask, open_picture, upright_pixels
from loaders.images.decoding import Decoding
from loaders.images.format import PixelFormat
from loaders.images.render import Job, Target, render, render_pixels
from loaders.images.survey import lost_orientation
from loaders.images.transform import Transform, apply_transform
from loaders.memory import keep_freed_memory
from loaders.plan.buckets import misfit
from loaders.plan.randomness import Purpose, mix, uniform
from loaders.sources.account import warn_of_case
from loaders.sources.picture import Picture
from loaders.storage.files import MAX_IMAGE_BYTES, try_reading

CONDITIONING = ("original_size", "crop_offset", "target_size")
_PLAIN = Picture()
_UNFLIPPED = 1 - 2.0**-53  # the largest draw

TargetFor = Callable[[int, str, Framing], Target]  # It takes a row, an entry's name, and a framing that has its box.


class CropRule(NamedTuple):
    crop: Crop = Crop()
    enlarge: bool = True


@dataclasses.dataclass(frozen=True)
class Cropping:
    """`own` has the rules of the sources that differ from the `usual` one.

    fixed_draws: a crop that varies is one of only so many for each sample, so that a cache can hold them all.
    turn: takes this one of those draws, or of the two flips, whatever the slot is.
    """

    usual: CropRule = CropRule()
    own: Mapping[int, CropRule] = dataclasses.field(default_factory=dict)
    fixed_draws: int = 0
    turn: int | None = None

    @cached_property
    def crops(self) -> list[Crop]:
        return [rule.crop for rule in (self.usual, *self.own.values())]

    @cached_property
    def varies(self) -> bool:
        return any(crop.varies for crop in self.crops)

    @cached_property
    def is_random(self) -> bool:
        return self.varies or any(crop.flip for crop in self.crops)

    @property
    def turns(self) -> int:
        """How many results a sample can have, if its draws are fixed."""
        return max(self.fixed_draws if crop.varies else 1 + (0 < crop.flip < 1) for crop in self.crops)

    def fingerprint(self) -> dict[str, Any]:
        return {
            "crop": non_defaults(self.usual.crop),
            "sources' crops": {source: non_defaults(rule.crop) for source, rule in self.own.items()} or None,
            "crop variants": self.fixed_draws or None,
        }

    def rule(self, rows: Rows, row: int) -> CropRule:
        return self.own.get(rows.picks[row][0], self.usual)

    def draws(self, rows: Rows, purpose: Purpose = Purpose.CROP) -> Sequence[Sequence[float]]:
        """For each row's flip, and then its box."""
        if not self.is_random:
            return [(0.0,)] * len(rows)
        count = max(crop.draws_needed for crop in self.crops)
        draws: list[list[float]] = uniform(rows.slots.seeds, purpose, count).tolist()
        if not (self.own or self.fixed_draws or self.turn is not None):
            return draws
        fixed = uniform(self._fixed_seeds(rows), purpose, count).tolist() if self.fixed_draws else draws
        for row in range(len(rows)):
            crop = self.rule(rows, row).crop
            if crop.varies:
                draws[row] = fixed[row][: crop.draws_needed]
            else:
                draws[row] = draws[row][:1] if self.turn is None else [0.0 if self.turn % 2 else _UNFLIPPED]
        return draws

    def _fixed_seeds(self, rows: Rows) -> Any:
        return rows.fixed_seeds(self.fixed_draws, Purpose.CROP, self.turn)

    def flips(self, rows: Rows) -> list[bool]:
        if not self.is_random:
            return [False] * len(rows)
        return [self.rule(rows, row).crop.flips(draws) for row, draws in enumerate(self.draws(rows))]

    def framings(self, rows: Rows) -> list[Framing]:
        rules = (self.rule(rows, row) for row in range(len(rows))) if self.own else [self.usual] * len(rows)
        return [Framing(crop, rows.shape, draws, enlarge) for (crop, enlarge), draws in zip(rules, self.draws(rows))]

    def labels(self, rows: Rows) -> list[str]:
        """What tells each row's box from the usual rule's one box, for a cache."""
        seeds = self._fixed_seeds(rows).tolist() if self.fixed_draws else None
        rules = (self.rule(rows, row) for row in range(len(rows)))
        return [
            f" {_label(rule)} draw {seeds[row]:x}"
            if seeds and rule.crop.varies
            else f" {_label(rule)}" * (rule is not self.usual)
            for row, rule in enumerate(rules)
        ]

    def conditioning(self, rows: Rows, sizes: Mapping[int, Sequence[int]], flips: Sequence[bool]) -> dict[int, Any]:
        """`Framing.conditioning()` for rows whose pictures had these sizes."""
        if not (self.varies or self.own):
            rest = rows.shape, self.usual.crop.stretch, self.usual.enlarge
            return {row: fixed_conditioning(*size, *rest, flips[row]) for row, size in sizes.items()}
        framings = self.framings(rows)
        for row, size in sizes.items():
            framings[row].box(Size(*size))
        return {row: framings[row].conditioning() for row in sizes}


def _label(rule: CropRule) -> str:
    return f"{non_defaults(dataclasses.replace(rule.crop, flip=0))} {rule.enlarge}"


class _Waiting(NamedTuple):
    row: int
    name: str
    job: Job
    content: Any


@dataclasses.dataclass(frozen=True)
class Pictures(Field):
    """The first of `pixel_formats` decides the crop. `conditioning` adds SDXL's three sizes.

    looks: the settings of those that have their own.
    side: the side of a square with the buckets' area, if they have only one.
    guide: a picture that is not delivered, and decides the crop instead.
    """

    pixel_formats: Mapping[str, PixelFormat] = dataclasses.field()
    cropping: Cropping = Cropping()
    transform: Transform | None = None
    decoding: Decoding = Decoding()
    conditioning: bool = True
    looks: Mapping[str, Picture] = dataclasses.field(default_factory=dict)
    side: float | None = None
    guide: str | None = None
    _warned: set[str] = dataclasses.field(default_factory=set)

    @cached_property
    def files(self) -> list[str]:
        return [*filter(None, [self.guide]), *self.pixel_formats]

    def size_of(self, name: str, shape: Size) -> Size:
        size = self.looks.get(name, _PLAIN).size
        if size is None or isinstance(size, tuple):
            return shape if size is None else Size(*size)
        scale = size / (self.side or math.sqrt(shape.height * shape.width))
        return Size(*(max(1, round(side * scale)) for side in shape))

    def entries(self, shape: Any) -> dict[Name, Entry]:
        entries: dict[Name, Entry] = {
            name: Entry((pixels.channels, *self.size_of(name, shape)), pixels.dtype)
            for name, pixels in self.pixel_formats.items()
        }
        entries.update({presence(name): Entry((), torch.bool) for name in self._optional})
        if self.conditioning and self.transform is None:  # Nobody knows what a transform did to the geometry.
            entries.update(dict.fromkeys(CONDITIONING, Entry((2,), torch.int64)))
        return entries

    @cached_property
    def _optional(self) -> list[str]:
        return [name for name in self.pixel_formats if self.looks.get(name, _PLAIN).optional]

    def described_looks(self) -> dict[str, str]:
        """What changes their pixels."""
        looks = {name: describe_look(look) for name, look in self.looks.items() if name in self.files}
        return {name: text for name, text in looks.items() if text}

    def fingerprint(self) -> dict[str, Any]:
        colours = dataclasses.replace(self.decoding, max_pixels=Decoding.max_pixels)
        return {
            **self.cropping.fingerprint(),
            "decoding": non_defaults(colours),
            "transform": self.transform is not None or None,
            "pictures": self.described_looks() or None,
        }

    @property
    def runs_user_code(self) -> bool:  # type: ignore[override]
        return self.transform is not None

    def as_bytes(self) -> Pictures:
        if self.transform:  # It may return floats.
            return self
        formats = {name: pixels.as_bytes() for name, pixels in self.pixel_formats.items()}
        return dataclasses.replace(self, pixel_formats=formats)

    def only(self, names: Sequence[str]) -> Pictures:
        """Some of the later pictures, cropped as before."""
        formats = {name: self.pixel_formats[name] for name in names}
        return dataclasses.replace(self, pixel_formats=formats, conditioning=False, guide=self.files[0])

    def stand_ins(self, shape: Any, shapes: Sequence[Any]) -> Iterable[int]:
        sizes, wanted = np.array(shapes, np.int64), np.array(shape)
        too_small = (sizes < wanted).any(axis=1) & (not self.cropping.usual.enlarge)
        return list(map(int, np.lexsort((misfit(sizes, wanted), too_small))))

    def will_read(self, rows: Rows) -> Iterable[int]:
        return range(len(rows))

    def fill(self, rows: Rows) -> None:
        def target_for(row: int, name: str, framing: Framing) -> Target:
            return Target(rows.arrays[name][row], self.pixel_formats[name], framing.flipped)

        framings = self.cropping.framings(rows)
        self.render(rows, self.read(rows, list(rows.sound())), framings, target_for)
        write_conditioning(rows, {row: framings[row].conditioning() for row in rows.sound()})
        self.mark_present(rows)

    def mark_present(self, rows: Rows) -> None:
        """An alpha channel counts as a mask only if it hides something."""
        for name in self._optional:
            for row in rows.sound() if presence(name) in rows.arrays else ():
                _, table, place = rows.picks[row]
                is_present = bool(table.files[name][place])
                if is_present and self.looks[name].channel and name in rows.arrays:
                    is_present = (rows.arrays[name][row] != self.pixel_formats[name].values[-1]).any()
                rows.arrays[presence(name)][row] = is_present

    def read(self, rows: Rows, wanted: Sequence[int]) -> dict[int, list[Any]]:
        """Row -> each of its files, for the rows that could be read. One that a sample lacks is None."""
        start, samples = perf_counter(), rows.slots.samples[list(wanted)]
        files: dict[int, list[Any]] = {row: [] for row in wanted}
        for name in self.files:
            found = dict(zip(wanted, try_reading(rows.catalog.loose_files(samples, name), MAX_IMAGE_BYTES)))
            for row in rows.sound(wanted):
                _, table, place = rows.picks[row]
                try:
                    is_absent = name in self._optional and not table.files[name][place]
                    files[row].append(found[row] or (None if is_absent else table.read(place, name)))
                except Exception as error:
                    fail_on_file(rows, row, name, error)
        rows.stats.read += perf_counter() - start
        return {row: files[row] for row in rows.sound(wanted)}

    def render(
        self, rows: Rows, files: Mapping[int, list[Any]], framings: Sequence[Framing], target_for: TargetFor
    ) -> None:
        """Writes each row's pictures into their targets, or fails the row."""
        keep_freed_memory()
        waiting: list[_Waiting] = []
        for row in rows.sound(files):
            try:
                for name, content in zip(self.files, files[row]):
                    if self.transform is not None:
                        self._transform(rows, row, name, content, framings[row], target_for)
                    elif job := self._job(rows, row, name, content, framings[row], target_for):
                        waiting.append(_Waiting(row, name, job, content))
            except Exception as error:
                self._run(rows, waiting)  # A sample's failure is that of its first bad file.
                fail_on_file(rows, row, name, error)
            # JPEGs are small, so they wait to share one call. Other pictures are held at full size by now.
            if not all(each.job.picture.is_jpeg for each in waiting[-len(files[row]) :]):
                self._run(rows, waiting)
        self._run(rows, waiting)

    def _opening(self, rows: Rows, row: int, name: str) -> tuple[Decoding, Any]:
        _, table, place = rows.picks[row]
        is_mask = name in self.pixel_formats and self.pixel_formats[name].channels == 1
        turn = lost_orientation(table, place) if table.reader.turns is not None else None
        return self.decoding.for_masks() if is_mask else self.decoding, turn

    def _job(
        self, rows: Rows, row: int, name: str, content: Any, framing: Framing, target_for: TargetFor
    ) -> Job | None:
        start, look = perf_counter(), self.looks.get(name, _PLAIN)
        picture: Opened | None = None
        if content is not None:
            picture = (open_alpha if look.channel else open_picture)(content, *self._opening(rows, row, name))
        rows.stats.decode += perf_counter() - start
        if picture is None:
            planes, pixels, _ = target_for(row, name, framing)
            planes[...] = pixels.values[-1 if self.pixel_formats[name].channels == 1 else 0]
            return None
        box = framing.box(picture.upright_size)
        if name == self.guide:
            return None
        target = target_for(row, name, framing)
        return Job.of(picture, box, target, look.interpolation or framing.crop.interpolation)

    def _transform(
        self, rows: Rows, row: int, name: str, content: Any, framing: Framing, target_for: TargetFor
    ) -> None:
        """It writes at once, since a transform may return floats, which the kernel does not take."""
        assert self.transform is not None
        start = perf_counter()
        pixels, colour = upright_pixels(content, *self._opening(rows, row, name))
        self._warn_of(colour, rows, row, name)
        decoded = perf_counter()
        pixels = apply_transform(self.transform, pixels, mix(rows.slots.seeds[[row]], Purpose.TRANSFORM).item())
        transformed = perf_counter()
        if pixels.dtype != np.uint8 and self.pixel_formats[name].dtype == torch.uint8:
            raise TypeError("transform returned floats but dtype is uint8; return a PIL image, or use a float dtype")
        box = framing.box(Size(*pixels.shape[:2]))
        interpolation = self.looks.get(name, _PLAIN).interpolation or framing.crop.interpolation
        render_pixels(pixels, box, target_for(row, name, framing), interpolation)
        rows.stats.decode += decoded - start
        rows.stats.transform += transformed - decoded
        rows.stats.resize += perf_counter() - transformed

    def _run(self, rows: Rows, waiting: list[_Waiting]) -> None:
        errors = render([each.job for each in waiting], rows.stats) if waiting else {}
        for number, (row, name, job, content) in enumerate(waiting):
            if number in errors:
                fail_on_file(rows, row, name, errors.pop(number))
            elif self._looks_blank(name, job) and (mask := open_faint_mask(content, *self._opening(rows, row, name))):
                render([job._replace(picture=mask)], rows.stats)
            elif job.picture.colour.fault:
                self._warn_of(job.picture.colour, rows, row, name)
        waiting.clear()

    def _looks_blank(self, name: str, job: Job) -> bool:
        is_painted_mask = self.pixel_formats[name].channels == 1 and not self.looks.get(name, _PLAIN).channel
        return is_painted_mask and job.target.is_all_but_black()

    def _warn_of(self, colour: Conversion, rows: Rows, row: int, name: str) -> None:
        if colour.fault and (path := _path(rows, row, name)) not in self._warned:
            self._warned.add(path)
            warn_of_case(len(self._warned), f"{path}: {colour.fault}", "pictures with such colours")


def presence(name: str) -> str:
    return f"{name}_present"


def describe_look(look: Picture) -> str | None:
    return non_defaults(dataclasses.replace(look, place="", value_range=None))


def write_conditioning(rows: Rows, found: Mapping[int, Sequence[int]]) -> None:
    """Takes each row's `Framing.conditioning()`. A resized copy gets its original's size, where that is known."""
    if found and CONDITIONING[0] in rows.arrays:
        places = slice(None) if list(found) == list(range(len(rows))) else list(found)
        values = np.array(list(found.values()))
        if any(table.reader.originals is not None for table in rows.catalog.tables):
            for own, (_, table, place) in zip(values, map(rows.picks.__getitem__, found)):
                if table.reader.originals is not None and table.reader.originals.item(place, 0):
                    own[:2] = table.reader.originals[place]
        for name, pairs in zip(CONDITIONING, (values[:, :2], values[:, 2:], rows.shape)):
            rows.arrays[name][places] = pairs


def _path(rows: Rows, row: int, name: str) -> str:
    _, table, place = rows.picks[row]
    return table.path(place, name)


def fail_on_file(rows: Rows, row: int, name: str, error: Exception) -> None:
    if isinstance(error, LoaderError):
        error.path = _path(rows, row, name)
    rows.fail(row, error)
