"""The field of a picture that keeps its own shape and crop, or of a list of them, such as an edit's references."""

from __future__ import annotations

import dataclasses
from typing import Any, Sequence

import numpy as np

from loaders.fields.cropping import Cropping
from loaders.fields.field import Entry, Field
from loaders.fields.layer import Layer
from loaders.fields.rows import Name, Rows
from loaders.images.crop import Size
from loaders.plan.buckets import Buckets
from loaders.plan.randomness import Purpose, mix


@dataclasses.dataclass
class Unaligned(Field):
    """Delivers one entry of pictures that do not share the first picture's crop.

    With a `size` for all, and one slot, the entry is one tensor. Otherwise it is ragged.

    A row then has a tensor, or None where an optional picture is missing; with several slots, a list of tensors.
    Without a `size`, a picture gets that of the bucket that it would fall in, of `buckets` with this `area`.
    Without those too, it keeps its own.

    view: for another view of the first picture, its number from 1. It then has its own draws, even for the flip.
    has_fixed_draws: whether its crop follows `Rows.crop_seeds`, as an encoder's input must.
    """

    layer: Layer
    slots: Sequence[str]
    cropping: Cropping
    buckets: Buckets | None = None
    area: int = 0
    size: Size | None = None
    view: int = 0
    has_fixed_draws: bool = False

    def __post_init__(self) -> None:
        self.pixel_formats = {self.layer.name: self.layer.pixels}
        self.files = self.slots
        self.is_list = list(self.slots) != [self.layer.name]
        self.is_ragged = self.is_list or self.size is None
        self.keeps_sizes = self.size is None and self.buckets is None
        self.runs_user_code = self.layer.transform is not None

    @property
    def name(self) -> str:
        return self.layer.name

    def entries(self, shape: Any) -> dict[Name, Entry]:
        pixels = self.layer.pixels
        if self.is_ragged:
            return {self.layer.name: Entry(ragged=pixels.dtype)}
        return {self.layer.name: Entry((pixels.channels, *(self.size or ())), pixels.dtype)}

    def fingerprint(self) -> dict[str, Any]:
        options = {f"picture {self.layer.name}": self.layer.described_options()}
        if self.keeps_sizes and self.layer.options.aligned:  # No other field then tells these.
            return {**self.cropping.fingerprint(), **self.layer.fingerprint(), **options}
        return {**options, f"view {self.layer.name}": self.view or None}

    def for_transfer(self) -> Unaligned:
        return dataclasses.replace(self, layer=self.layer.as_bytes())

    def output_sizes(self, sizes: np.ndarray) -> np.ndarray:
        """Returns the sizes at which pictures of these sizes are delivered."""
        if self.size is not None:
            return np.full(sizes.shape, self.size, np.int64)
        return sizes if self.buckets is None else self.buckets.assign(sizes, self.area)[1]

    def fill(self, rows: Rows) -> None:
        layer = self.layer
        seeds = rows.crop_seeds if self.has_fixed_draws else rows.slots.seeds
        if self.view:
            rows = rows.view()
            seeds = mix(mix(seeds, Purpose.VIEW), self.view)
            rows.crop_seeds = seeds  # They decide the flip.
        by_row: dict[int, list[np.ndarray]] = {row: [] for row in rows.pending()}
        for slot in self.slots:
            for group in layer.open(rows, slot):
                outputs = self.output_sizes(group.sizes)
                plan = self.cropping.plan_own(rows, group.members, group.sizes, outputs, seeds)
                planes = [np.empty((layer.pixels.channels, *size), layer.pixels.values.dtype) for size in outputs]
                layer.render(rows, group, plan, planes)
                for row, picture in zip(group.members, planes):
                    by_row[row].append(picture)
        cells = rows.arrays[layer.name]
        for row, pictures in by_row.items():
            if self.is_ragged or pictures:
                cells[row] = self.cell_of(pictures)
            else:
                layer.fill_blank(cells[row])

    def cell_of(self, pictures: list[np.ndarray]) -> Any:
        """Returns what a row with these pictures holds: their list, the only one, or None."""
        return pictures if self.is_list else next(iter(pictures), None)
