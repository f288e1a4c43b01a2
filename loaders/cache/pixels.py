"""The pixel cache of crops that do not vary. An entry holds each picture's finished uint8 planes, unflipped."""

from __future__ import annotations

import copy
import dataclasses
from time import perf_counter
from typing import Any, Iterable, Sequence

import numpy as np
import torch

from loaders.cache.cached import Cached
from loaders.cache.folder import Folder
from loaders.cache.kept import KeptField, Tally, load_all
from loaders.cache.naming import finder_of, picture_settings
from loaders.cache.store import Store, disk_bytes
from loaders.cache.variants import FixedDraws
from loaders.fields.field import Entry, Field, empty_entries
from loaders.fields.picture import Pictures
from loaders.fields.rows import Name, Rows
from loaders.running.builder import Builder
from loaders.running.feed import Feed

_ROWS_TO_PREPARE = 32


class CachedPixels(KeptField):
    """Has the entries of `pictures`, and makes them from those of `stored`."""

    def __init__(self, pictures: Pictures, folder: Folder, sizes: str, draws: FixedDraws) -> None:
        self.pictures = pictures
        self.pixel_formats = pictures.pixel_formats
        self.store = Store(folder, "pixels", self.settings(sizes))
        unflipped = dataclasses.replace(pictures.for_transfer(), cropping=pictures.cropping.unflipped())
        self.stored = Cached(unflipped, finder_of(pictures.layers, pictures.files, self.store, draws.picture_variants))
        self._draws = draws

    def settings(self, sizes: str) -> dict[str, Any]:
        return picture_settings(self.pictures, sizes)

    def entries(self, shape: Any) -> dict[Name, Entry]:
        return self.pictures.entries(shape)

    def stand_ins(self, shape: Any, shapes: Sequence[Any]) -> Iterable[int]:
        return self.pictures.stand_ins(shape, shapes)

    def will_read(self, rows: Rows) -> Iterable[int]:
        return self.stored.will_read(rows)

    def for_transfer(self) -> Field:
        twin = copy.copy(self)
        twin.pictures = self.pictures.for_transfer()
        return twin

    def disk_bytes(self, builder: Builder) -> int:
        total = 0
        for bucket in builder.arrangement.buckets:
            parts = [entry.nbytes for entry in self.stored.stored_entries(bucket.shape).values()]
            total += len(bucket.samples) * disk_bytes(parts)
        return total * max(1, self._draws.crops)

    def prepare(self, feed: Feed, tally: Tally) -> None:
        batch_rows = [_ROWS_TO_PREPARE] * len(feed.builder.arrangement.buckets)
        load_all(feed, tally, [self._draws, self.stored], batch_rows, self._draws.seeds_of_every_crop(False))

    def fill(self, rows: Rows) -> None:
        are_bytes = rows.arrays[self.pictures.layers[0].name].dtype == np.uint8
        stored = rows if are_bytes else self.fresh_rows(rows)  # A batch's own bytes will do as the entry.
        self.stored.fill(stored)
        start = perf_counter()
        if self.pictures.cropping.has_flips:
            flipped = self.pictures.cropping.flips(rows, range(len(rows))).nonzero()[0].tolist()
            for layer in self.pictures.layers:
                for planes in map(stored.arrays[layer.name].__getitem__, flipped):
                    planes[...] = torch.from_numpy(planes).flip(2).numpy()  # NumPy's own copy is several times slower.
        for layer in () if are_bytes else self.pictures.layers:
            layer.pixels.write(stored.arrays[layer.name], rows.arrays[layer.name])
        rows.stats.cache += perf_counter() - start

    def fresh_rows(self, rows: Rows) -> Rows:
        """Returns the rows with new arrays for the stored pictures."""
        _, arrays = empty_entries(self.stored.stored_entries(rows.shape), len(rows))
        return rows.view(arrays={**rows.arrays, **arrays})
