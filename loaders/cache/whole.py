"""The pixel cache of pictures that keep their own sizes. An entry holds a row's uint8 planes, unflipped."""

from __future__ import annotations

import copy
import dataclasses
import functools
from time import perf_counter
from typing import Any, Iterable

import numpy as np

from loaders.cache.cached import CachedRagged
from loaders.cache.folder import Folder
from loaders.cache.kept import KeptField, Tally, load_all, spread_over
from loaders.cache.naming import finder_of, unaligned_settings
from loaders.cache.store import Store, disk_bytes
from loaders.cache.variants import FixedDraws
from loaders.fields.field import Entry, Field, bytes_in_cells, map_cells
from loaders.fields.rows import Name, Rows
from loaders.fields.unaligned import Unaligned
from loaders.plan.steps import Slots
from loaders.running.builder import Builder
from loaders.running.feed import Feed

_ROWS_TO_PREPARE = 8
_SAMPLES_TO_ESTIMATE = 8


class CachedWhole(KeptField):
    """Has the entry of `field`."""

    def __init__(self, field: Unaligned, folder: Folder, draws: FixedDraws) -> None:
        self._field = field
        self.pixel_formats = field.pixel_formats
        self.store = Store(folder, "pixels", {"whole": unaligned_settings(field)})
        unflipped = dataclasses.replace(field.for_transfer(), cropping=field.cropping.unflipped())
        finder = finder_of([field.layer], field.files, self.store, draws.picture_variants)
        self.stored = CachedRagged(unflipped, finder, np.dtype(np.uint8), field.is_list)

    def entries(self, shape: Any) -> dict[Name, Entry]:
        return self._field.entries(shape)

    def will_read(self, rows: Rows) -> Iterable[int]:
        return self.stored.will_read(rows)

    def for_transfer(self) -> Field:
        twin = copy.copy(self)
        twin._field = self._field.for_transfer()
        return twin

    def disk_bytes(self, builder: Builder) -> int:
        samples = builder.arrangement.samples()
        tried = spread_over(samples, _SAMPLES_TO_ESTIMATE)
        rows = dataclasses.replace(builder, fields=[self.stored.field]).try_out(Slots.of(tried, 0))
        cells = rows.arrays[self._field.name].tolist()
        return len(samples) * disk_bytes([bytes_in_cells(cells) // len(tried)])

    def prepare(self, feed: Feed, tally: Tally) -> None:
        load_all(feed, tally, [self.stored], [_ROWS_TO_PREPARE], [0])

    def fill(self, rows: Rows) -> None:
        self.stored.fill(rows)
        start = perf_counter()
        cells = rows.arrays[self._field.name]
        flips = self._field.cropping.flips(rows, range(len(rows))).tolist()
        for row in rows.pending():
            cells[row] = map_cells(functools.partial(self._finished, flip=flips[row]), np.ndarray, cells[row])
        rows.stats.cache += perf_counter() - start

    def _finished(self, planes: np.ndarray, flip: bool) -> np.ndarray:
        pixels = self._field.layer.pixels
        if not flip and pixels.values.dtype == np.uint8:
            return planes
        finished = np.empty(planes.shape, pixels.values.dtype)
        pixels.write(planes[..., ::-1] if flip else planes, finished)
        return finished
