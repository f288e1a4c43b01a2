"""The field of a sample's aligned pictures and masks, which all get one crop and flip."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Collection, Iterable, Sequence

import numpy as np
import torch

from loaders.errors import DamagedContent
from loaders.fields.cropping import Cropping
from loaders.fields.field import Entry, Field
from loaders.fields.layer import Group, Layer
from loaders.fields.rows import SIZE, Name, Rows, as_index
from loaders.images.crop import Crop, Size
from loaders.images.crop_plan import CropPlan
from loaders.plan.buckets import misfit

_LARGEST_MISFIT = 1.05  # between a sample's images; tools round a resized copy's sides


@dataclasses.dataclass
class Pictures(Field):
    """Delivers `layers`, each cropped in proportion to the sample's `first` picture, which need not be among them.

    `side` is that of a square with the buckets' area, if they have only one.
    """

    first: Layer
    layers: Sequence[Layer]
    cropping: Cropping
    side: float | None = None

    def __post_init__(self) -> None:
        self.pixel_formats = {layer.name: layer.pixels for layer in self.layers}
        self.files = list(dict.fromkeys([self.first.name, *self.pixel_formats]))
        self.runs_user_code = self.first.transform is not None

    def only(self, names: Collection[str]) -> Pictures:
        """Returns the field of some of these pictures, cropped as before."""
        return dataclasses.replace(self, layers=[layer for layer in self.layers if layer.name in names])

    def for_transfer(self) -> Pictures:
        return dataclasses.replace(self, layers=[layer.as_bytes() for layer in self.layers])

    def size_of(self, layer: Layer, shape: Size) -> Size:
        """Returns a picture's size in a bucket of this shape."""
        size = layer.options.size
        if size is None:
            return shape
        if isinstance(size, tuple):
            return Size(*size)
        scale = size / (self.side or math.sqrt(shape.height * shape.width))
        return Size(*(max(1, round(side * scale)) for side in shape))

    def entries(self, shape: Any) -> dict[Name, Entry]:
        entries: dict[Name, Entry] = {SIZE: Entry((2,), torch.int64)}
        for layer in self.layers:
            entries[layer.name] = Entry((layer.pixels.channels, *self.size_of(layer, shape)), layer.pixels.dtype)
        return entries

    def described_options(self) -> dict[str, str]:
        """Returns the pictures' own options, for those that have any."""
        described = {layer.name: layer.described_options() for layer in (self.first, *self.layers)}
        return {name: text for name, text in described.items() if text}

    def fingerprint(self) -> dict[str, Any]:
        return {**self.cropping.fingerprint(), **self.first.fingerprint(), "pictures": self.described_options() or None}

    def stand_ins(self, shape: Any, shapes: Sequence[Any]) -> Iterable[int]:
        sizes = np.array(shapes, np.int64)
        target = np.array(shape)
        too_small = np.zeros(len(sizes), bool) if self.cropping.rules[0].enlarge else (sizes < target).any(axis=1)
        return list(map(int, np.lexsort((misfit(sizes, target), too_small))))

    def fill(self, rows: Rows) -> None:
        if self.first.name not in self.pixel_formats:  # It is not delivered, but its size decides the crop.
            for group in self.first.open(rows, self.first.name):
                rows.arrays[SIZE][as_index(group.members)] = group.sizes
        for layer in self.layers:
            for group in layer.open(rows, layer.name):
                plan = self._plan_of(rows, group)
                layer.render(rows, group, plan, self.planes(rows, layer, group.members))
            if layer.options.optional:
                absent = [row for row in rows.pending() if not rows.has_file(row, layer.name)]
                for planes in self.planes(rows, layer, absent):
                    layer.fill_blank(planes)

    def _plan_of(self, rows: Rows, group: Group) -> CropPlan:
        """Returns a group's crops. The first pictures' sizes are noted, and the others' crops follow from those."""
        if group.slot == self.first.name:
            rows.arrays[SIZE][as_index(group.members)] = group.sizes
            return self.plan(rows, group.members, group.sizes)
        first_sizes = rows.arrays[SIZE][as_index(group.members)]
        self._fail_misfits(rows, group, first_sizes)
        return self.plan(rows, group.members, first_sizes).carried_to(group.sizes)

    def plan(self, rows: Rows, members: Sequence[int], sizes: np.ndarray) -> CropPlan:
        """Returns the crops of these rows' first pictures."""
        return self.cropping.plan(rows, members, sizes)

    def planes(self, rows: Rows, layer: Layer, members: Sequence[int]) -> list[np.ndarray]:
        """Returns where one picture of each of these rows is to be written."""
        return list(map(rows.arrays[layer.name].__getitem__, members))

    def _fail_misfits(self, rows: Rows, group: Group, first_sizes: np.ndarray) -> None:
        for row, first, other in zip(group.members, first_sizes.tolist(), group.sizes.tolist()):
            try:
                check_aligned(self.cropping.rule(rows, row).crop, first, other)
            except DamagedContent as damage:
                rows.fail(row, damage, group.slot)


def check_aligned(crop: Crop, first: Sequence[int], other: Sequence[int]) -> None:
    """Raises DamagedContent if pictures of these sizes cannot share a crop."""
    if other != first and not crop.stretch and misfit(np.array(other), np.array(first)) > _LARGEST_MISFIT:
        raise DamagedContent(
            f"is {other[1]} x {other[0]}, but the sample's first image is {first[1]} x {first[0]}, so they cannot "
            "share a crop; Crop(stretch=True) takes any shapes"
        )
