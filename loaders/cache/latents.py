"""The latent cache. Workers fetch entries, or decode the pictures of missing ones for the caller's thread to encode."""

from __future__ import annotations

import copy
import functools
from typing import Any, Iterable, Sequence

import numpy as np
import torch

from loaders.cache.cached_field import Tally
from loaders.cache.folder import Folder
from loaders.cache.pictures import CachedPictures, Keys
from loaders.cache.pixels import FinishedPixels
from loaders.cache.results import Inputs, Results, Unencoded
from loaders.cache.settings import Cache
from loaders.fields.field import Arrays, Entry, Field, Name, Rows
from loaders.fields.picture import Pictures, presence
from loaders.fields.stats import Stats
from loaders.images.crop import Framing, Size
from loaders.images.render import Target
from loaders.running.builder import Builder
from loaders.running.feed import Feed


class CachedLatents(CachedPictures):
    """Its results take the place of the pictures that the encoder reads. `shapes` are the buckets'."""

    results: Results

    def __init__(
        self, field: Pictures, folder: Folder, sizes: str, shapes: Sequence[Size], cache: Cache, device: str
    ) -> None:
        super().__init__(field, folder, sizes)
        assert cache.latents
        self.pixel_formats, self._shapes = {}, shapes
        self._sizes = sizes if cache.pixels else None
        self._rest: Any = None  # the field of the pictures that stay in the batch, or False if none does
        inputs = [[str(pixels.dtype), pixels.value_range] for pixels in field.pixel_formats.values()]
        self.results = Results(folder, "latent", cache.latents, {**self.settings, "inputs": inputs}, device)

    def begin(self) -> None:
        self.results.open({_label(shape): functools.partial(self._probe, shape) for shape in self._shapes})
        self.shelf = self.results.shelf
        if self._rest is None:
            self._rest = bool(names := self._staying()) and self.field.only(names)
            if names and self._sizes is not None:
                self._rest = FinishedPixels(self._rest, self.folder, self._sizes)
                self._rest.counts_as_cached = False
        if self._rest:
            self._rest.begin()

    def _staying(self) -> list[str]:
        """A loss needs its mask even if the encoder reads that too."""
        returned, (_, *later) = self.results.forms[_label(self._shapes[0])], self.field.pixel_formats.items()
        wanted = (name for name, pixels in later if pixels.channels == 1 or not self.results.reads(name))
        return [name for name in wanted if name not in returned]

    def entries(self, shape: Any) -> dict[Name, Entry]:
        replaced = [name for name in self.field.pixel_formats if not self._rest or name not in self._rest.pixel_formats]
        # Whether an alpha channel hides anything shows only in its pixels.
        replaced += [presence(name) for name, look in self.field.looks.items() if look.channel and name in replaced]
        rest = {name: entry for name, entry in self.field.entries(shape).items() if name not in replaced}
        return {**self.results.entries(_label(shape)), **rest}

    def will_read(self, rows: Rows) -> Iterable[int]:
        return [*super().will_read(rows), *(self._rest.will_read(rows) if self._rest else ())]

    def as_bytes(self) -> Field:
        return self

    def disk_bytes(self, builder: Builder) -> int:
        sizes = (
            len(each.samples) * self.results.disk_bytes(_label(each.shape)) for each in builder.arrangement.buckets
        )
        rest = self._rest.disk_bytes(builder) if isinstance(self._rest, FinishedPixels) else 0
        return self.field.cropping.turns * sum(sizes) + rest

    def prepare(self, feed: Feed, tally: Tally) -> None:
        batch_rows = [feed.batch_size * bucket.pack_rows for bucket in feed.builder.arrangement.buckets]
        alone = copy.copy(self)
        alone._rest = False
        alone.prepare_turns(feed, tally, batch_rows, self.field.cropping.turns)
        if isinstance(self._rest, FinishedPixels):
            self._rest.prepare(feed, tally)

    def variants(self, rows: Rows) -> list[str]:
        flips = self.field.cropping.flips(rows)
        return [variant + " flipped" * flipped for variant, flipped in zip(super().variants(rows), flips)]

    def fill(self, rows: Rows) -> None:
        rows.arrays[self.results.waiting][:] = None  # A substitute must not inherit what its slot was waiting for.
        super().fill(rows)
        if self._rest:
            self._rest.fill(rows)

    def serve(self, rows: Rows, records: np.ndarray) -> list[int]:
        served = self.results.gather(_label(rows.shape), records, rows.arrays)
        self.write_stored_conditioning(rows, records, served, self.field.cropping.flips(rows))
        return served

    def target(self, rows: Rows, row: int, name: str, framing: Framing) -> Target:
        return Target.fresh(self.field.size_of(name, rows.shape), self.field.pixel_formats[name], framing.flipped)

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
        planes = []
        for name, pixels in self.field.pixel_formats.items():
            height, width = self.field.size_of(name, shape)
            channel, row, column = np.ogrid[: pixels.channels, :height, :width]
            stripes = np.abs((row * (channel + 1) * 2 + column * (5 - channel) + 90 * channel) % 510 - 255)
            planes.append(stripes[None].astype(np.uint8))
        return self._inputs(planes)


def _label(shape: Size) -> str:
    return f"pictures of {shape[0]}x{shape[1]}"
