"""The pixel cache of crops that vary. An entry holds a smaller copy of each whole picture, as (H, W, 3)."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
import torch

from loaders.cache.cached import Cached
from loaders.cache.field import spread_over
from loaders.cache.folder import Folder
from loaders.cache.naming import finder_of, picture_settings
from loaders.cache.pixels import PixelCache
from loaders.cache.records import LENGTH, SIZE_COLUMNS
from loaders.cache.store import Store, disk_bytes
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
_NEARLY = 1.5  # pixels


class CachedCopies(PixelCache):
    """Crops each picture from its copy.

    A new copy is cropped just as a stored one is, so a batch does not depend on what the cache holds.
    """

    field: Pictures

    def __init__(self, field: Pictures, folder: Folder, sizes: str, draws: FixedDraws) -> None:
        settings = picture_settings(field, sizes)
        # Only the first source's crop names a store, and a fixed one would give it the name of finished pixels.
        if not field.cropping.rules[0].crop.varies:
            settings["copies"] = True
        finder = finder_of(field.layers, field.files, Store(folder, "pixels", settings), draws.picture_variants)
        self._copies = _Copies(field.first, field.layers, field.cropping.unflipped(), field.side)
        super().__init__(field, _StoredCopies(self._copies, finder), draws)

    def disk_bytes(self, builder: Builder) -> int:
        total = 0.0
        buckets = builder.arrangement.buckets
        for index, bucket in enumerate(buckets):
            tried = spread_over(bucket.samples, max(4, _SAMPLES_TO_ESTIMATE // len(buckets)))
            total += len(bucket.samples) * self._mean_bytes(builder.rows(Slots.of(tried, index), {}))
        return int(total)

    def _mean_bytes(self, rows: Rows) -> float:
        """Returns what one of these rows' entries takes on average, judging by their pictures' headers."""
        sizes = np.array([_size_in_header(rows, row) for row in range(len(rows))])
        shapes = [self._copies.shapes(rows, layer, range(len(rows)), sizes) for layer in self.field.layers]
        part_bytes_by_row = np.prod(shapes, axis=2).T
        return float(np.mean(list(map(disk_bytes, part_bytes_by_row))))

    def fill(self, rows: Rows) -> None:
        stored = self.with_new_arrays(rows)
        self.stored.fill(stored)
        members = list(rows.pending())
        if not members:
            return
        plan = self.field.plan(rows, members, rows.arrays[SIZE][members])
        for layer in self.field.layers:
            copies = {row: Opened.of_pixels(stored.arrays[layer.name][row]) for row in members}
            group = Group.of(layer.name, copies, is_from_files=False)
            if layer.name == self.field.first.name:
                plan = _on_whole_pixels(plan, group.sizes, np.array(rows.shape))
            layer.render(rows, group, plan.carried_to(group.sizes), self.field.planes(rows, layer, members))


class _Copies(Pictures):
    """Makes the copies."""

    def entries(self, shape: Any) -> dict[Name, Entry]:
        return {SIZE: Entry((2,), torch.int64), **dict.fromkeys(self.pixel_formats, Entry(ragged=torch.uint8))}

    def plan(self, rows: Rows, members: Sequence[int], sizes: np.ndarray) -> CropPlan:
        return super().plan(rows, members, sizes)._replace(boxes=whole_pictures(sizes))

    def planes(self, rows: Rows, layer: Layer, members: Sequence[int]) -> list[np.ndarray]:
        shapes = self.shapes(rows, layer, members, rows.arrays[SIZE][members])
        for row, (height, width, channels) in zip(members, shapes):
            rows.arrays[layer.name][row] = np.empty((channels, height, width), np.uint8)
        return super().planes(rows, layer, members)

    def fill(self, rows: Rows) -> None:
        super().fill(rows)
        for layer in self.layers:
            cells = rows.arrays[layer.name]
            for row in rows.pending():
                cells[row] = np.dstack(tuple(cells[row]))  # The channels go last.

    def shapes(self, rows: Rows, layer: Layer, members: Sequence[int], sizes: np.ndarray) -> list[list[int]]:
        """Returns the shape of one picture's copy for each of these rows, whose first pictures have these sizes."""
        scale = max(np.divide(self.size_of(layer, rows.shape), rows.shape))
        outputs = np.full(sizes.shape, np.rint(np.multiply(rows.shape, scale)), np.int64)
        shapes = np.full((len(members), 3), 3)
        for (crop, enlarge), positions in self.cropping.by_rule(rows, members):
            shapes[positions, :2] = _copy_sizes(crop, sizes[positions], outputs[positions], enlarge)
        return list(shapes.tolist())


class _StoredCopies(Cached):
    """Caches the copies. Their shapes are not stored, since they follow from the original's size in the index."""

    field: _Copies

    def gather(self, rows: Rows, records: np.ndarray) -> list[int]:
        stored = np.flatnonzero(records[:, LENGTH]).tolist()
        sizes = records[stored, SIZE_COLUMNS]
        for layer in self.field.layers:
            for row, shape in zip(stored, self.field.shapes(rows, layer, stored, sizes)):
                rows.arrays[layer.name][row] = np.empty(shape, np.uint8)
        columns = self.columns(rows)
        return [row for row in stored if self.finder.store.gather(records[[row]], [cells[row] for cells in columns])]


def _size_in_header(rows: Rows, row: int) -> Sequence[int]:
    """Returns the size of a row's first picture, or that of its bucket if the header cannot be read."""
    _, table, table_row = rows.pick(row)
    sizes = survey_images(table, np.array([table_row]), 0).each_shape()
    return tuple(sizes[0] if sizes else rows.shape)


def _copy_sizes(crop: Crop, pictures: np.ndarray, outputs: np.ndarray, enlarge: bool) -> np.ndarray:
    """Returns the smallest sizes at which no crop has fewer pixels than its output. None exceeds its picture's."""
    crop_sides = _smallest_crops(crop, pictures, outputs, enlarge)
    scales = (outputs / np.maximum(1, crop_sides)).max(axis=1, keepdims=True)
    scaled = np.rint(pictures * np.minimum(1, scales))
    sizes: np.ndarray = np.minimum(pictures, np.maximum(outputs, scaled))
    return sizes


def _smallest_crops(crop: Crop, pictures: np.ndarray, outputs: np.ndarray, enlarge: bool) -> np.ndarray:
    """Returns the least height and the least width that a crop of each picture can have."""
    sides = pictures
    if not crop.stretch:
        least = 1 if enlarge else np.minimum(pictures, outputs)
        sides = np.maximum(least, crop.largest_sides(pictures, outputs))
    if crop.scale is not None:
        areas = pictures.prod(axis=1) * crop.scale[0]
        narrowest, widest = crop.aspects(outputs)
        sides = np.minimum(sides, np.sqrt(np.column_stack((areas / widest, areas * narrowest))))
    return sides


def _on_whole_pixels(plan: CropPlan, copies: np.ndarray, output: np.ndarray) -> CropPlan:
    """Returns the crops in copies of these sizes, rounded to whole pixels.

    A side that is nearly the output's gets just that length, so that it is not resized twice.
    """
    boxes = plan.carried_to(copies).boxes
    corners = boxes[:, :2]
    sides = boxes[:, 2:]
    is_near = (copies < plan.sizes) & (np.abs(sides - output) < _NEARLY)
    sides = np.where(is_near, output, np.maximum(1, np.rint(sides)))
    sides = np.minimum(copies, sides)
    corners = np.minimum(np.rint(corners), copies - sides)
    return plan._replace(sizes=copies, boxes=np.hstack((corners, sides)))
