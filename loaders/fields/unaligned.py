"""The field of a picture that keeps its own shape and crop, or of a list of them, such as an edit's references."""

from __future__ import annotations

import dataclasses
import functools
from time import perf_counter
from typing import Any, Iterable, Sequence

import numpy as np
import torch

from loaders.fields.field import Arrays, Entry, Field, Name, Rows
from loaders.fields.picture import Cropping, describe_look, fail_on_file, presence
from loaders.fields.stats import Stats
from loaders.images.crop import Size
from loaders.images.decode import open_alpha, open_picture
from loaders.images.decoding import Decoding
from loaders.images.format import PixelFormat
from loaders.images.render import Job, Target, render
from loaders.plan.buckets import Buckets
from loaders.plan.randomness import Purpose
from loaders.sources.picture import Picture


@functools.lru_cache(maxsize=4096)
def own_size(picture: Sequence[int], area: int, step: int | None) -> Size:
    """The bucket that it would fall in."""
    return Size(*Buckets(step=step).assign(np.array([picture], np.int64), area)[1][0].tolist())


@dataclasses.dataclass(frozen=True)
class Unaligned(Field):
    """With a `size` for all, and no lists, the entry is one tensor. Otherwise it is a list with an item for each row.

    That item is a tensor, or None where an optional picture is missing; with `is_list`, it is a list of tensors.
    """

    name: str
    look: Picture
    pixels: PixelFormat
    cropping: Cropping
    decoding: Decoding
    area: int
    step: int | None
    size: Size | None
    is_list: bool

    @property
    def _is_stacked(self) -> bool:
        return self.size is not None and not self.is_list

    def entries(self, shape: Any) -> dict[Name, Entry]:
        stacked = Entry((self.pixels.channels, *(self.size or ())), self.pixels.dtype)
        entries: dict[Name, Entry] = {self.name: stacked if self._is_stacked else Entry()}
        return {**entries, presence(self.name): Entry((), torch.bool)} if self.look.optional else entries

    def fingerprint(self) -> dict[str, Any]:
        return {f"picture {self.name}": describe_look(self.look)}

    def will_read(self, rows: Rows) -> Iterable[int]:
        return range(len(rows))

    def fill(self, rows: Rows) -> None:
        flips, draws = self.cropping.flips(rows), self.cropping.draws(rows, Purpose.OWN_CROP)
        for row in rows.sound():
            _, table, place = rows.picks[row]
            made = []
            try:
                for slot in table.slots[self.name]:
                    if table.files[slot][place]:
                        made.append(self._made(rows, row, slot, draws[row], flips[row]))
            except Exception as error:
                fail_on_file(rows, row, slot, error)
                continue
            if self.look.optional:
                rows.arrays[presence(self.name)][row] = bool(made)
            blank = self.pixels.values[-1 if self.pixels.channels == 1 else 0] if self._is_stacked else None
            rows.arrays[self.name][row] = made if self.is_list else made[0] if made else blank

    def _made(self, rows: Rows, row: int, slot: str, draws: Sequence[float], flip: bool) -> np.ndarray:
        (_, table, place), start = rows.picks[row], perf_counter()
        content, read = table.read(place, slot), perf_counter()
        decoding = self.decoding.for_masks() if self.pixels.channels == 1 else self.decoding
        alpha = open_alpha(content, decoding) if self.look.channel else None
        picture = alpha or open_picture(content, decoding)
        rows.stats.read += read - start
        rows.stats.decode += perf_counter() - read
        size, crop = (
            self.size or own_size(picture.upright_size, self.area, self.step),
            self.cropping.rule(rows, row).crop,
        )
        planes = np.empty((self.pixels.channels, *size), self.pixels.values.dtype)
        box = crop.box(picture.upright_size, size, draws)
        job = Job.of(picture, box, Target(planes, self.pixels, flip), self.look.interpolation or crop.interpolation)
        if self.look.channel and alpha is None:
            planes[...] = self.pixels.values[-1]
        elif errors := render([job], rows.stats):
            raise errors.pop(0)
        return planes

    def finish(self, arrays: Arrays, shape: Any, stats: Stats) -> None:
        """Rows travel from worker processes as arrays."""
        if not self._is_stacked:
            cells = arrays[self.name]
            for row, cell in enumerate(cells):
                cells[row] = list(map(self._tensor, cell or ())) if self.is_list else self._tensor(cell)

    def _tensor(self, planes: np.ndarray | None) -> torch.Tensor | None:
        with torch.inference_mode(False):
            return None if planes is None else torch.from_numpy(planes).view(self.pixels.dtype)
