"""The latent cache. Workers fetch entries, or decode the pictures of missing ones for the caller's thread to encode."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Sequence

import numpy as np
import torch

from loaders.cache.cached_field import Tally
from loaders.cache.encoder import Encoder
from loaders.cache.folder import Folder
from loaders.cache.pictures import CachedPictures, Keys
from loaders.cache.results import Inputs, Results, Unencoded
from loaders.fields.field import Arrays, Entry, Field, Name, Rows, Stats
from loaders.fields.picture import Picture
from loaders.images.crop import Framing, Size
from loaders.images.render import Target
from loaders.running.builder import Builder
from loaders.running.feed import Feed


class CachedLatents(CachedPictures):
    """Its results take the pictures' place in the batch. `shapes` are the buckets'."""

    results: Results

    def __init__(
        self, field: Picture, folder: Folder, sizes: str, shapes: Sequence[Size], encoder: Encoder, device: str
    ) -> None:
        super().__init__(field, folder, sizes)
        self.pixel_formats, self._shapes = {}, shapes
        inputs = [[str(pixels.dtype), pixels.value_range] for pixels in field.pixel_formats.values()]
        self.results = Results(folder, "latent", encoder, {**self.settings, "inputs": inputs}, device)

    def begin(self) -> None:
        self.results.open({_label(shape): functools.partial(self._probe, shape) for shape in self._shapes})
        self.shelf = self.results.shelf

    def entries(self, shape: Any) -> dict[Name, Entry]:
        rest = {
            name: entry for name, entry in self.field.entries(shape).items() if name not in self.field.pixel_formats
        }
        return {**self.results.entries(_label(shape)), **rest}

    def as_bytes(self) -> Field:
        return self

    def disk_bytes(self, builder: Builder) -> int:
        sizes = (
            len(each.samples) * self.results.disk_bytes(_label(each.shape)) for each in builder.arrangement.buckets
        )
        return len(self._possible_flips()) * sum(sizes)

    def prepare(self, feed: Feed, tally: Tally) -> None:
        batch_rows = [feed.batch_size * bucket.pack_rows for bucket in feed.builder.arrangement.buckets]
        for flip in self._possible_flips():
            field = dataclasses.replace(self.field, crop=dataclasses.replace(self.field.crop, flip=flip))
            self.wrapping(field).prepare_in_batches(feed, tally, batch_rows)

    def _possible_flips(self) -> Sequence[float]:
        return (0, 1) if 0 < self.field.crop.flip < 1 else (self.field.crop.flip,)

    def variants(self, rows: Rows) -> list[str]:
        return [variant + " flipped" * flipped for variant, flipped in zip(super().variants(rows), self.flips(rows))]

    def fill(self, rows: Rows) -> None:
        rows.arrays[self.results.waiting][:] = None  # A substitute must not inherit what its slot was waiting for.
        super().fill(rows)

    def serve(self, rows: Rows, records: np.ndarray) -> list[int]:
        served = self.results.gather(_label(rows.shape), records, rows.arrays)
        self.write_fixed_conditioning(rows, records, served, self.flips(rows))
        return served

    def target(self, rows: Rows, row: int, name: str, framing: Framing) -> Target:
        return Target.fresh(rows.shape, self.field.pixel_formats[name], framing.flipped)

    def keep(self, rows: Rows, row: int, framing: Framing, planes: list[np.ndarray], keys: Keys) -> None:
        unencoded = Unencoded(rows.arrays["key"][row], keys, framing.conditioning()[:2], planes)
        rows.arrays[self.results.waiting][row] = unencoded

    def finish(self, arrays: Arrays, shape: Any, stats: Stats) -> None:
        waiting = arrays[self.results.waiting]

        def inputs(rows: list[int]) -> Inputs:
            return self._inputs(list(map(np.stack, zip(*[waiting[row].planes for row in rows]))))

        self.results.complete(_label(shape), arrays, inputs, stats)

    def _inputs(self, planes: Sequence[np.ndarray]) -> Inputs:
        formats = self.field.pixel_formats.items()
        return {name: pixels.from_bytes(torch.from_numpy(each)) for (name, pixels), each in zip(formats, planes)}

    def _probe(self, shape: Size) -> Inputs:
        """Stripes that differ by channel. Changing them would make users' encoders look changed."""
        channel, row, column = np.ogrid[:3, : shape.height, : shape.width]
        stripes = np.abs((row * (channel + 1) * 2 + column * (5 - channel) + 90 * channel) % 510 - 255).astype(np.uint8)
        return self._inputs([stripes[None, : pixels.channels].copy() for pixels in self.field.pixel_formats.values()])


def _label(shape: Size) -> str:
    return f"pictures of {shape[0]}x{shape[1]}"
