"""The pixel cache of pictures that keep their own sizes. An entry holds a row's uint8 planes, unflipped."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from time import perf_counter
from typing import Any, Iterable

import numpy as np

from loaders.cache.folder import Folder
from loaders.cache.kept import KeptField, Tally, load_all, spread_over
from loaders.cache.naming import finder_of, unaligned_settings
from loaders.cache.ragged import arrays_in, with_shapes
from loaders.cache.store import Item, Store, disk_bytes
from loaders.cache.variants import FixedDraws
from loaders.fields.field import Entry, Field, bytes_in_cells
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
        self._maker = dataclasses.replace(field.for_transfer(), cropping=field.cropping.unflipped())
        self.pixel_formats = field.pixel_formats
        self.store = Store(folder, "pixels", {"whole": unaligned_settings(field)})
        self._finder = finder_of([field.layer], field.files, self.store, draws.picture_variants)

    def entries(self, shape: Any) -> dict[Name, Entry]:
        return self._field.entries(shape)

    def will_read(self, rows: Rows) -> Iterable[int]:
        return self._finder.will_read(rows)

    def for_transfer(self) -> Field:
        twin = copy.copy(self)
        twin._field = self._field.for_transfer()
        return twin

    def disk_bytes(self, builder: Builder) -> int:
        samples = builder.arrangement.samples()
        tried = spread_over(samples, _SAMPLES_TO_ESTIMATE)
        rows = dataclasses.replace(builder, fields=[self._maker]).try_out(Slots.of(tried, 0))
        cells = rows.arrays[self._field.name].tolist()
        return len(samples) * disk_bytes([bytes_in_cells(cells) // len(tried)])

    def prepare(self, feed: Feed, tally: Tally) -> None:
        load_all(feed, tally, [self.for_transfer()], [_ROWS_TO_PREPARE], [0])

    def fill(self, rows: Rows) -> None:
        missing = self._finder.get_many(rows, self._gather)
        if missing:
            self._maker.fill(rows.view(missing))
        start = perf_counter()
        cells = rows.arrays[self._field.name]
        made = (row for row in missing if row not in rows.failures)
        rows.stats.kept += self.store.put([Item(missing[row], with_shapes(_as_list(cells[row]))) for row in made])
        flips = self._field.cropping.flips(rows, range(len(rows))).tolist()
        for row in rows.pending():
            cells[row] = self._field.cell_of([self._finished(planes, flips[row]) for planes in _as_list(cells[row])])
        rows.stats.cache += perf_counter() - start

    def _gather(self, rows: Rows, records: np.ndarray) -> list[int]:
        entries = self.store.read(records)
        for row, entry in entries.items():
            rows.arrays[self._field.name][row] = arrays_in(entry, itertools.repeat(entry.dtype))
        return list(entries)

    def _finished(self, planes: np.ndarray, flip: bool) -> np.ndarray:
        pixels = self._field.layer.pixels
        if not flip and pixels.values.dtype == np.uint8:
            return planes
        finished = np.empty(planes.shape, pixels.values.dtype)
        pixels.write(planes[..., ::-1] if flip else planes, finished)
        return finished


def _as_list(cell: Any) -> list[np.ndarray]:
    if cell is None:
        return []
    return cell if isinstance(cell, list) else [cell]
