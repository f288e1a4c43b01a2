"""The latent cache. Workers fetch entries, or decode the pictures of missing ones for the caller's thread to encode."""

from __future__ import annotations

import functools
from typing import Any, Iterable, Sequence

import numpy as np
import torch

from loaders.cache.folder import Folder
from loaders.cache.kept import KeptField, Tally, load_all, spread_over
from loaders.cache.model import Inputs, Model
from loaders.cache.naming import finder_of, picture_settings
from loaders.cache.results import Results, Unencoded
from loaders.cache.variants import FixedDraws
from loaders.fields.field import Entry, empty_entries
from loaders.fields.picture import Pictures
from loaders.fields.rows import MARKS, SIZE, Arrays, Name, Rows
from loaders.fields.stats import COUNTS, Stats
from loaders.images.crop import Size
from loaders.parallel.threads import Pool
from loaders.plan.steps import Slots
from loaders.running.builder import Builder
from loaders.running.feed import Feed
from loaders.storage.privacy import Readers

_SAMPLES_VERIFIED = 4
_SAME_LATENT = 0.25  # of its size; a VAE magnifies the small differences between decoders


class CachedLatents(KeptField):
    """Has the results of a model that is given `pictures`. `shapes` are the buckets'."""

    results: Results

    def __init__(
        self, pictures: Pictures, folder: Folder, sizes: str, draws: FixedDraws, model: Model, shapes: Sequence[Size]
    ) -> None:
        self._pictures = pictures
        self._maker = pictures.for_transfer()
        self._draws = draws
        inputs = [[str(layer.pixels.dtype), layer.pixels.value_range] for layer in pictures.layers]
        probes = {_label(shape): functools.partial(self._probe, shape) for shape in shapes}
        self.results = Results(folder, model, {**picture_settings(pictures, sizes), "inputs": inputs}, probes)

    def open(self, builder: Builder, readers: Readers) -> None:
        has_entries = self.results.open(readers)
        self.store = self.results.store
        self._finder = finder_of(self._pictures, self.store, self._draws.flipped_variants)
        buckets = builder.arrangement.buckets if has_entries else ()
        for number in spread_over(np.arange(len(buckets)), _SAMPLES_VERIFIED).tolist():
            samples = spread_over(buckets[number].samples, max(1, _SAMPLES_VERIFIED // len(buckets)))
            self._verify(builder, Slots.of(samples, number))

    def entries(self, shape: Any) -> dict[Name, Entry]:
        return {**self.results.entries(_label(shape)), SIZE: Entry((2,), torch.int64)}

    def stand_ins(self, shape: Any, shapes: Sequence[Any]) -> Iterable[int]:
        return self._pictures.stand_ins(shape, shapes)

    def will_read(self, rows: Rows) -> Iterable[int]:
        return self._finder.will_read(rows)

    def disk_bytes(self, builder: Builder) -> int:
        buckets = builder.arrangement.buckets
        once = sum(len(bucket.samples) * self.results.disk_bytes(_label(bucket.shape)) for bucket in buckets)
        return once * len(self._draws.seeds_of_every_crop(True))

    def prepare(self, feed: Feed, tally: Tally) -> None:
        batch_rows = [feed.batch_size * bucket.pack_rows for bucket in feed.builder.arrangement.buckets]
        load_all(feed, tally, [self._draws, self], batch_rows, self._draws.seeds_of_every_crop(True))

    def fill(self, rows: Rows) -> None:
        waiting = rows.arrays[self.results.waiting]
        waiting[:] = None  # A substitute must not inherit what its slot was waiting for.
        missing = self._finder.get_many(rows, self._gather)
        for row, planes in self._decode(rows.view(missing)).items() if missing else ():
            waiting[row] = Unencoded(rows.arrays["key"][row], missing[row], rows.arrays[SIZE][row].tolist(), planes)

    def finish(self, arrays: Arrays, shape: Any, stats: Stats) -> None:
        waiting = arrays[self.results.waiting]
        self.results.complete(
            _label(shape), arrays, lambda rows: self._inputs([waiting[n].planes for n in rows]), stats
        )

    def _gather(self, rows: Rows, records: np.ndarray) -> list[int]:
        return self.results.gather(_label(rows.shape), records, rows.arrays)

    def _decode(self, rows: Rows) -> dict[int, list[np.ndarray]]:
        """Returns the uint8 planes of each pending row's pictures."""
        arrays = {**empty_entries(self._maker.entries(rows.shape), len(rows))[1], SIZE: rows.arrays[SIZE]}
        self._maker.fill(rows.view(arrays=arrays))
        return {row: [arrays[name][row] for name in self._maker.pixel_formats] for row in rows.pending()}

    def _verify(self, builder: Builder, slots: Slots) -> None:
        """Encodes those of these samples again that are stored."""
        shape = builder.arrangement.buckets[slots.bucket].shape
        entries = {**self.entries(shape), MARKS: Entry((len(COUNTS),), torch.bool)}
        rows = builder.rows(slots, empty_entries(entries, len(slots))[1])

        def stored_pictures() -> dict[int, list[np.ndarray]]:
            self._draws.fill(rows)
            self._finder.get_many(rows, self._gather)
            return self._decode(rows.view(rows.marked("cached").nonzero()[0].tolist()))

        keys = builder.catalog.keys(slots.samples)
        for row, planes in Pool(0).submit(stored_pictures).result().items():
            self.results.verify(_label(shape), rows.arrays, row, self._inputs([planes]), keys[row], _SAME_LATENT)

    def _inputs(self, samples: Sequence[Sequence[np.ndarray]]) -> Inputs:
        """Takes each sample's pictures, as uint8 planes."""
        columns = zip(self._pictures.layers, zip(*samples))
        return {layer.name: layer.pixels.from_bytes(torch.from_numpy(np.stack(own))) for layer, own in columns}

    def _probe(self, shape: Size) -> Inputs:
        """Returns stripes that differ by channel. Changing them would make users' encoders look changed."""
        planes = []
        for layer in self._pictures.layers:
            height, width = self._pictures.size_of(layer, shape)
            channel, row, column = np.ogrid[: layer.pixels.channels, :height, :width]
            stripes = np.abs((row * (channel + 1) * 2 + column * (5 - channel) + 90 * channel) % 510 - 255)
            planes.append(stripes.astype(np.uint8))
        return self._inputs([planes])


def _label(shape: Size) -> str:
    return f"pictures of {shape[0]}x{shape[1]}"
