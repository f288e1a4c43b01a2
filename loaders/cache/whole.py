"""The pixel cache of pictures that keep their own sizes."""

from __future__ import annotations

import dataclasses
import functools
from time import perf_counter

import numpy as np

from loaders.cache.cached import CachedRagged
from loaders.cache.field import spread_over
from loaders.cache.folder import Folder
from loaders.cache.naming import finder_of, unaligned_settings
from loaders.cache.pixels import PixelCache
from loaders.cache.store import Store, disk_bytes
from loaders.cache.variants import FixedDraws
from loaders.fields.field import bytes_in_cells, map_cells
from loaders.fields.rows import Rows
from loaders.fields.unaligned import Unaligned
from loaders.plan.steps import Slots
from loaders.running.builder import Builder

_SAMPLES_TO_ESTIMATE = 8


class CachedWhole(PixelCache):
    """An entry holds the planes of a row's picture, or of its list of pictures, with their shapes."""

    field: Unaligned
    rows_to_prepare = 8

    def __init__(self, field: Unaligned, folder: Folder, draws: FixedDraws) -> None:
        store = Store(folder, "pixels", {"whole": unaligned_settings(field)})
        finder = finder_of([field.layer], field.files, store, draws.picture_variants)
        unflipped = dataclasses.replace(field.for_transfer(), cropping=field.cropping.unflipped())
        super().__init__(field, CachedRagged(unflipped, finder, np.dtype(np.uint8), field.is_list), draws)

    def disk_bytes(self, builder: Builder) -> int:
        samples = builder.arrangement.samples()
        tried = spread_over(samples, _SAMPLES_TO_ESTIMATE)
        rows = dataclasses.replace(builder, fields=[self.stored.field]).try_out(Slots.of(tried, 0))
        mean_bytes = bytes_in_cells(rows.arrays[self.field.name].tolist()) // len(tried)
        return len(samples) * disk_bytes([mean_bytes])

    def fill(self, rows: Rows) -> None:
        self.stored.fill(rows)
        start = perf_counter()
        cells = rows.arrays[self.field.name]
        flips = self.field.cropping.flips(rows, range(len(rows))).tolist()
        for row in rows.pending():
            cells[row] = map_cells(functools.partial(self._finished, flips[row]), np.ndarray, cells[row])
        rows.stats.cache += perf_counter() - start

    def _finished(self, is_flipped: bool, planes: np.ndarray) -> np.ndarray:
        """Returns a stored picture as the batch has it."""
        pixels = self.field.layer.pixels
        if is_flipped:
            planes = planes[..., ::-1]
        elif pixels.values.dtype == np.uint8:
            return planes
        finished = np.empty(planes.shape, pixels.values.dtype)
        pixels.write(planes, finished)
        return finished
