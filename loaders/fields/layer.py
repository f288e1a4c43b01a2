"""`Layer`: the one path from a picture's bytes to its pixels in a batch.

Whoever fills pictures takes three steps: `open` the files, plan their crops as arrays, and `render` them.
"""

from __future__ import annotations

import dataclasses
from time import perf_counter
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np

from loaders.checks import non_defaults
from loaders.fields.rows import Rows
from loaders.images.colour import Conversion
from loaders.images.crop import Box
from loaders.images.crop_plan import CropPlan
from loaders.images.decode import Opened, open_picture, upright_pixels
from loaders.images.decoding import Decoding
from loaders.images.format import PixelFormat
from loaders.images.masks import HIGHEST_LABEL, open_alpha, open_binary_mask, open_faint_mask
from loaders.images.opened_many import OpenedMany, open_plain_jpegs
from loaders.images.orientation import Orientation
from loaders.images.render import Target, render, render_one
from loaders.images.survey import lost_orientation
from loaders.images.transform import Transform, apply_transform, check_floats
from loaders.memory import keep_freed_memory
from loaders.plan.randomness import Purpose
from loaders.sources.account import warn_of_case
from loaders.sources.picture import Picture
from loaders.sources.table import SampleTable

_MOST_PIXELS_HELD = 1 << 18  # decoded ones; they are rendered while they are still in the CPU's cache
_DARK = 2 * HIGHEST_LABEL  # Resizing overshoots a level by less than this.


class Group(NamedTuple):
    """Pictures that are open, and are rendered together."""

    slot: str
    members: list[int]  # their rows
    pictures: OpenedMany
    is_from_files: bool = True  # False for pixels that have been rendered before

    @classmethod
    def of(cls, slot: str, pictures: dict[int, Opened], is_from_files: bool = True) -> Group:
        return cls(slot, list(pictures), OpenedMany.of(list(pictures.values())), is_from_files)

    @property
    def sizes(self) -> np.ndarray:
        """Each picture's (height, width), upright."""
        return self.pictures.upright_sizes


@dataclasses.dataclass(frozen=True)
class Layer:
    """One of a sample's images or masks, with all the settings that decide its pixels apart from the crop."""

    name: str
    pixels: PixelFormat
    options: Picture = Picture()
    decoding: Decoding = Decoding()
    transform: Transform | None = None
    _warned: set[str] = dataclasses.field(default_factory=set, compare=False)

    @property
    def is_mask(self) -> bool:
        return self.pixels.channels == 1

    @property
    def may_be_faint(self) -> bool:
        """Whether it is a mask that is read from the colours, and whose options do not say how."""
        return self.is_mask and not self.options.channel and self.options.binary is None

    def described_options(self) -> str | None:
        """Returns those of its own options that change its pixels, as they would be typed."""
        return non_defaults(dataclasses.replace(self.options, place="", value_range=None))

    def fingerprint(self) -> dict[str, Any]:
        """Returns the settings that all of a loader's pictures share, for saved state."""
        colours = dataclasses.replace(self.decoding, max_pixels=Decoding.max_pixels)
        return {"decoding": non_defaults(colours), "transform": self.transform is not None or None}

    def as_bytes(self) -> Layer:
        """Returns the same with uint8 pixels, unless a transform may give it floats."""
        return self if self.transform else dataclasses.replace(self, pixels=self.pixels.as_bytes())

    def target(self, planes: np.ndarray, flip: bool = False) -> Target:
        """Returns where to render into. Planes of uint8 get plain levels, whatever its own format is."""
        return Target(planes, self.pixels.as_bytes() if planes.dtype == np.uint8 else self.pixels, flip)

    def fill_blank(self, planes: np.ndarray) -> None:
        """Writes what stands for an absent file: a full mask, or a black image."""
        planes[...] = self.target(planes).format.level(255 if self.is_mask else 0)

    def open(self, rows: Rows, slot: str) -> Iterator[Group]:
        """Yields the pictures that the pending rows have in a slot. A row fails if its picture cannot be opened.

        JPEGs stay encoded until they are rendered, so a whole task's make one group. Others are held at full size.
        """
        keep_freed_memory()
        contents = rows.read(slot)
        if plain := self._open_plain_jpegs(rows, slot, contents):
            contents = {row: contents[row] for row in sorted(contents.keys() - plain.members)}
            yield plain
        pictures: dict[int, Opened] = {}
        pixels_held = 0
        for row, content in contents.items():
            if content is None or row in rows.failures:
                continue
            try:
                pictures[row] = self._open(rows, row, content)
            except Exception as error:
                rows.fail(row, error, slot)
                continue
            if not pictures[row].is_jpeg:
                pixels_held += pictures[row].size.height * pictures[row].size.width
            if pixels_held > _MOST_PIXELS_HELD:
                yield Group.of(slot, pictures)
                pictures = {}
                pixels_held = 0
        if pictures:
            yield Group.of(slot, pictures)

    def render(self, rows: Rows, group: Group, plan: CropPlan, planes: Sequence[np.ndarray]) -> None:
        """Writes each picture's crop into its planes, or fails its row. The group's pictures are then let go of."""
        if self.options.interpolation:
            plan = plan._replace(interpolations=[self.options.interpolation] * len(planes))
        errors = render(group.pictures, plan, planes, self.target(planes[0]).format, rows.stats)
        group.pictures.release()
        for index in sorted(errors):
            rows.fail(group.members[index], errors.pop(index), group.slot)
        for row, colour in zip(group.members, group.pictures.colours):
            if colour.fault and row not in rows.failures:
                self._warn(rows.path(row, group.slot), colour.fault)
        if self.may_be_faint and group.is_from_files:
            for index, row in enumerate(group.members):
                target = self.target(planes[index], plan.flips.item(index))
                if target.seems_darker_than(_DARK):
                    self._render_if_faint(rows.view([row]), group.slot, plan.one(index), target)

    def _open_plain_jpegs(self, rows: Rows, slot: str, contents: dict[int, Any]) -> Group | None:
        """Returns a group of those pictures that need nothing but their header read."""
        if self.transform or self.options.channel or self.options.binary:
            return None
        start = perf_counter()
        members = list(contents)
        files = list(contents.values())
        if rows.catalog.has_exif_values:  # A dataset's own orientation is for `_open` to judge.
            exif_values = rows.catalog.gather(rows.slots.samples[members], SampleTable.exif_values)
            files = [None if exif_value else file for exif_value, file in zip(exif_values, files)]
        indexes, pictures = open_plain_jpegs(files, self._decoding)
        rows.stats.decode += perf_counter() - start
        if pictures is None:
            return None
        return Group(slot, [members[index] for index in indexes], pictures)

    def _open(self, rows: Rows, row: int, content: Any) -> Opened:
        """Opens one row's picture, in the way that its options ask for."""
        if self.transform is not None:
            return self._transformed(rows, row, content, self.transform)
        start = perf_counter()
        if self.options.channel:
            picture = open_alpha(content, self._decoding, _lost_orientation(rows, row))
        elif self.options.binary:
            picture = open_binary_mask(content, self._decoding, _lost_orientation(rows, row))
        else:
            picture = open_picture(content, self._decoding, _lost_orientation(rows, row))
        rows.stats.decode += perf_counter() - start
        return picture

    def _transformed(self, rows: Rows, row: int, content: Any, transform: Transform) -> Opened:
        """Returns what the user's transform makes of a whole picture."""
        start = perf_counter()
        pixels, colour = upright_pixels(content, self._decoding, _lost_orientation(rows, row))
        decoded = perf_counter()
        pixels = apply_transform(transform, pixels, rows.seed(row, Purpose.TRANSFORM))
        rows.stats.decode += decoded - start
        rows.stats.transform += perf_counter() - decoded
        if pixels.dtype != np.uint8:
            check_floats(pixels, self.pixels)
        return Opened.of_pixels(pixels)._replace(colour=Conversion(fault=colour.fault))

    @property
    def _decoding(self) -> Decoding:
        return self.decoding.for_masks() if self.is_mask else self.decoding

    def _render_if_faint(self, one: Rows, slot: str, plan: CropPlan, target: Target) -> None:
        """Renders the `one` pending row's mask again at full strength, if its file is all but black.

        A dark crop is only the cue to look. The whole file decides, so that all of its crops agree.
        """
        for row, content in one.read(slot).items():
            try:
                if mask := open_faint_mask(content, self._decoding, _lost_orientation(one, row)):
                    render_one(mask, Box(*plan.boxes[0]), target, plan.interpolations[0], one.stats)
            except Exception as error:
                one.fail(row, error, slot)

    def _warn(self, path: str, fault: str) -> None:
        if path not in self._warned:
            self._warned.add(path)
            warn_of_case(len(self._warned), f"{path}: {fault}", "pictures with such colours")


def _lost_orientation(rows: Rows, row: int) -> Orientation | None:
    """Returns the orientation that a dataset keeps apart from a row's picture."""
    _, table, table_row = rows.pick(row)
    return lost_orientation(table, table_row)
