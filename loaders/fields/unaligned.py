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


@dataclasses.dataclass
class Unaligned(Field):
    """With a `size` for all, and one slot, the entry is one tensor. Otherwise it is ragged.

    A row then has a tensor, or None where an optional picture is missing; with several slots, a list of tensors.
    Without a `size`, a picture gets that of the bucket that it would fall in, of `buckets` with this `area`.
    """

    layer: Layer
    slots: Sequence[str]
    cropping: Cropping
    buckets: Buckets
    area: int
    size: Size | None

    def __post_init__(self) -> None:
        self.pixel_formats = {self.layer.name: self.layer.pixels}
        self.files = self.slots
        self.is_list = list(self.slots) != [self.layer.name]
        self.is_ragged = self.is_list or self.size is None

    @property
    def name(self) -> str:
        return self.layer.name

    def entries(self, shape: Any) -> dict[Name, Entry]:
        pixels = self.layer.pixels
        if self.is_ragged:
            return {self.layer.name: Entry(ragged=pixels.dtype)}
        return {self.layer.name: Entry((pixels.channels, *(self.size or ())), pixels.dtype)}

    def fingerprint(self) -> dict[str, Any]:
        return {f"picture {self.layer.name}": self.layer.described_options()}

    def for_transfer(self) -> Unaligned:
        return dataclasses.replace(self, layer=self.layer.as_bytes())

    def output_sizes(self, sizes: np.ndarray) -> np.ndarray:
        if self.size is None:
            return self.buckets.assign(sizes, self.area)[1]
        return np.full(sizes.shape, self.size, np.int64)

    def fill(self, rows: Rows) -> None:
        layer = self.layer
        made: dict[int, list[np.ndarray]] = {row: [] for row in rows.pending()}
        for slot in self.slots:
            for group in layer.open(rows, slot):
                outputs = self.output_sizes(group.sizes)
                plan = self.cropping.plan_own(rows, group.members, group.sizes, outputs)
                planes = [np.empty((layer.pixels.channels, *size), layer.pixels.values.dtype) for size in outputs]
                layer.render(rows, group, plan, planes)
                for row, own in zip(group.members, planes):
                    made[row].append(own)
        cells = rows.arrays[layer.name]
        for row, pictures in made.items():
            if self.is_list:
                cells[row] = pictures
            elif pictures:
                cells[row] = pictures[0]
            elif self.is_ragged:
                cells[row] = None
            else:
                layer.fill_blank(cells[row])
