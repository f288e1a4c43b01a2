"""The pixel cache of crops that vary. An entry holds a smaller copy of each whole picture, as (H, W, 3)."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np
import torch

from loaders.cache.cached import Cached
from loaders.cache.folder import Folder
from loaders.cache.kept import spread_over
from loaders.cache.pixels import CachedPixels
from loaders.cache.records import LENGTH, SIZE_COLUMNS
from loaders.cache.store import disk_bytes
from loaders.cache.variants import FixedDraws
from loaders.fields.field import Entry
from loaders.fields.layer import Group, Layer
from loaders.fields.picture import Pictures
from loaders.fields.rows import SIZE, Name, Rows
from loaders.images.crop import Crop, whole_pictures
from loaders.images.crop_plan import CropPlan
from loaders.images.decode import Opened
from loaders.images.survey import survey_images
from loaders.plan.steps import Slots
from loaders.running.builder import Builder

_SAMPLES_TO_ESTIMATE = 64


class CachedCopies(CachedPixels):
    """A new copy is cropped just as a stored one is, so a batch does not depend on what the cache holds."""

    def __init__(self, pictures: Pictures, folder: Folder, sizes: str, draws: FixedDraws) -> None:
        super().__init__(pictures, folder, sizes, draws)
        self._copies = _Copies(pictures.first, pictures.layers, pictures.cropping.unflipped(), pictures.side)
        self.stored = _StoredCopies(self._copies, self.stored.finder)

    def settings(self, sizes: str) -> dict[str, Any]:
        """Only the first source's crop names a store, and a fixed one would give it finished pixels' name."""
        settings = super().settings(sizes)
        return settings if self.pictures.cropping.rules[0].crop.varies else {**settings, "copies": True}

    def disk_bytes(self, builder: Builder) -> int:
        total = 0.0
        buckets = builder.arrangement.buckets
        for number, bucket in enumerate(buckets):
            tried = spread_over(bucket.samples, max(4, _SAMPLES_TO_ESTIMATE // len(buckets)))
            rows = builder.rows(Slots.of(tried, number), {})
            picks = builder.catalog.find_all(tried)
            found = (survey_images(table, np.array([row]), 0).each_shape() for _, table, row in picks)
            sizes = np.array([each[0] if each else bucket.shape for each in found])
            shapes = self._copies.shapes(rows, range(len(rows)), sizes).values()
            total += len(bucket.samples) * np.mean([disk_bytes(np.prod(own, axis=1)) for own in zip(*shapes)])
        return int(total)

    def fill(self, rows: Rows) -> None:
        stored = self.fresh_rows(rows)
        self.stored.fill(stored)
        members = list(rows.pending())
        if not members:
            return
        plan = self.pictures.plan(rows, members, rows.arrays[SIZE][members])
        for layer in self.pictures.layers:
            copies = {row: Opened.of_pixels(stored.arrays[layer.name][row]) for row in members}
            group = Group.of(layer.name, copies, is_from_files=False)
            if layer.name == self.pictures.first.name:
                plan = _on_whole_pixels(plan, group.sizes, np.array(rows.shape))
            layer.render(rows, group, plan.carried_to(group.sizes), self.pictures.planes(rows, layer, members))


class _Copies(Pictures):
    """Makes the copies."""

    def entries(self, shape: Any) -> dict[Name, Entry]:
        return {SIZE: Entry((2,), torch.int64), **dict.fromkeys(self.pixel_formats, Entry(ragged=torch.uint8))}

    def shapes(self, rows: Rows, members: Sequence[int], sizes: np.ndarray) -> Mapping[Name, Any]:
        return {layer.name: self._shapes(rows, layer, members, sizes) for layer in self.layers}

    def plan(self, rows: Rows, members: Sequence[int], sizes: np.ndarray) -> CropPlan:
        return super().plan(rows, members, sizes)._replace(boxes=whole_pictures(sizes))

    def planes(self, rows: Rows, layer: Layer, members: Sequence[int]) -> list[np.ndarray]:
        shapes = self._shapes(rows, layer, members, rows.arrays[SIZE][members])
        for row, (height, width, channels) in zip(members, shapes):
            rows.arrays[layer.name][row] = np.empty((channels, height, width), np.uint8)
        return super().planes(rows, layer, members)

    def fill(self, rows: Rows) -> None:
        super().fill(rows)
        for cells in map(rows.arrays.__getitem__, self.pixel_formats):
            for row in rows.pending():
                cells[row] = np.dstack(tuple(cells[row]))

    def _shapes(self, rows: Rows, layer: Layer, members: Sequence[int], sizes: np.ndarray) -> list[list[int]]:
        scale = max(np.divide(self.size_of(layer, rows.shape), rows.shape))
        outputs = np.full(sizes.shape, np.rint(np.multiply(rows.shape, scale)), np.int64)
        shapes = np.full((len(members), 3), 3)
        for (crop, enlarge), places in self.cropping.by_rule(rows, members):
            shapes[places, :2] = _copy_sizes(crop, sizes[places], outputs[places], enlarge)
        return list(shapes.tolist())


class _StoredCopies(Cached):
    """Caches the copies. Their shapes are not stored, since they follow from the original's size in the index."""

    field: _Copies

    def gather(self, rows: Rows, records: np.ndarray) -> list[int]:
        stored = np.flatnonzero(records[:, LENGTH]).tolist()
        for name, shapes in self.field.shapes(rows, stored, records[stored, SIZE_COLUMNS]).items():
            for row, shape in zip(stored, shapes):
                rows.arrays[name][row] = np.empty(shape, np.uint8)
        return [row for row in stored if self.finder.store.gather(records[[row]], self.parts_of(rows, row))]


def _copy_sizes(crop: Crop, pictures: np.ndarray, outputs: np.ndarray, enlarge: bool) -> np.ndarray:
    """Returns the smallest sizes at which no crop has fewer pixels than its output. None exceeds its picture's."""
    least = 1 if enlarge else np.minimum(pictures, outputs)
    sides: Any = pictures if crop.stretch else np.maximum(least, crop.largest_sides(pictures, outputs))
    if crop.scale is not None:
        areas = pictures.prod(axis=1) * crop.scale[0]
        low, high = crop.aspects(outputs)
        sides = np.minimum(sides, np.sqrt(np.column_stack((areas / high, areas * low))))
    factors = np.minimum(1, (outputs / np.maximum(1, sides)).max(axis=1, keepdims=True))
    sizes: np.ndarray = np.minimum(pictures, np.maximum(outputs, np.rint(pictures * factors)))
    return sizes


def _on_whole_pixels(plan: CropPlan, copies: np.ndarray, output: np.ndarray) -> CropPlan:
    """Returns the crops in the copies, of just the output's size where they nearly are: then none is resized twice."""
    boxes = plan.carried_to(copies).boxes
    is_near = (copies < plan.sizes) & (np.abs(boxes[:, 2:] - output) < 1.5)
    sides = np.minimum(copies, np.where(is_near, output, np.maximum(1, np.rint(boxes[:, 2:]))))
    corners = np.minimum(np.rint(boxes[:, :2]), copies - sides)
    return plan._replace(sizes=copies, boxes=np.hstack((corners, sides)))
