"""What the pixel caches share, and the one of crops that do not vary."""

from __future__ import annotations

import copy
import dataclasses
from time import perf_counter
from typing import Any, Iterable, Sequence

import numpy as np
import torch

from loaders.cache.cached import Cached
from loaders.cache.field import CacheField, Tally, load_all
from loaders.cache.folder import Folder
from loaders.cache.naming import finder_of, picture_settings
from loaders.cache.store import Store, disk_bytes
from loaders.cache.variants import FixedDraws
from loaders.fields.field import Entry, Field, empty_entries
from loaders.fields.picture import Pictures
from loaders.fields.rows import Name, Rows
from loaders.running.builder import Builder
from loaders.running.feed import Feed


class PixelCache(CacheField):
    """Has the entries of `field`, and makes them from those of `stored`, which are uint8 and unflipped.

    So one store serves any flip, dtype and range of values.
    """

    rows_to_prepare = 32  # in one batch

    def __init__(self, field: Field, stored: Cached, draws: FixedDraws) -> None:
        self.field = field
        self.stored = stored
        self.draws = draws
        self.store = stored.finder.store
        self.pixel_formats = field.pixel_formats

    def entries(self, shape: Any) -> dict[Name, Entry]:
        return self.field.entries(shape)

    def stand_ins(self, shape: Any, shapes: Sequence[Any]) -> Iterable[int]:
        return self.field.stand_ins(shape, shapes)

    def will_read(self, rows: Rows) -> Iterable[int]:
        return self.stored.will_read(rows)

    def for_transfer(self) -> Field:
        twin = copy.copy(self)
        twin.field = self.field.for_transfer()
        return twin

    def prepare(self, feed: Feed, tally: Tally) -> None:
        fields = [self.draws, self.stored]
        load_all(feed, tally, fields, lambda bucket: self.rows_to_prepare, self.draws.seeds_of_every_crop())

    def with_new_arrays(self, rows: Rows) -> Rows:
        """Returns the rows with arrays for the stored pictures in place of the batch's."""
        _, arrays = empty_entries(self.stored.stored_entries(rows.shape), len(rows))
        return rows.view(arrays={**rows.arrays, **arrays})


class CachedPixels(PixelCache):
    """The pixel cache of crops that do not vary. An entry holds each picture's finished planes."""

    field: Pictures

    def __init__(self, field: Pictures, folder: Folder, sizes: str, draws: FixedDraws) -> None:
        store = Store(folder, "pixels", picture_settings(field, sizes))
        finder = finder_of(field.layers, field.files, store, draws.picture_variants)
        unflipped = dataclasses.replace(field.for_transfer(), cropping=field.cropping.unflipped())
        super().__init__(field, Cached(unflipped, finder), draws)

    def disk_bytes(self, builder: Builder) -> int:
        total = 0
        for bucket in builder.arrangement.buckets:
            entries = self.stored.stored_entries(bucket.shape).values()
            total += len(bucket.samples) * disk_bytes(entry.nbytes for entry in entries)
        return total * max(1, self.draws.crops)

    def fill(self, rows: Rows) -> None:
        layers = self.field.layers
        batch_has_bytes = rows.arrays[layers[0].name].dtype == np.uint8  # Entries then go straight into it.
        stored = rows if batch_has_bytes else self.with_new_arrays(rows)
        self.stored.fill(stored)
        start = perf_counter()
        if self.field.cropping.has_flips:
            self._flip(stored)
        if not batch_has_bytes:
            for layer in layers:
                layer.pixels.write(stored.arrays[layer.name], rows.arrays[layer.name])
        rows.stats.cache += perf_counter() - start

    def _flip(self, rows: Rows) -> None:
        """Mirrors the pictures of the rows that have drawn a flip, in place."""
        is_flipped = self.field.cropping.flips(rows, range(len(rows)))
        for row in is_flipped.nonzero()[0].tolist():
            for layer in self.field.layers:
                planes = rows.arrays[layer.name][row]
                planes[...] = torch.from_numpy(planes).flip(2).numpy()  # NumPy's own copy is several times slower.
