"""The pixel cache: finished rows for a fixed crop, and a larger copy for one that varies."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
import torch

from loaders.cache.cached_field import Tally, spread_over
from loaders.cache.folder import Folder
from loaders.cache.pictures import CachedPictures, Keys
from loaders.cache.records import Record
from loaders.cache.shelf import Item, Shelf, disk_bytes
from loaders.fields.field import Rows
from loaders.fields.picture import Pictures, write_conditioning
from loaders.images.crop import Framing, Size
from loaders.images.larger_copy import CopyFraming, box_in_copy, copy_size
from loaders.images.render import Target, render_pixels
from loaders.images.survey import survey_images
from loaders.running.builder import Builder
from loaders.running.feed import Feed

_ROWS_TO_PREPARE = 32
_SAMPLES_TO_ESTIMATE = 64


class _CachedPixels(CachedPictures):
    def __init__(self, field: Pictures, folder: Folder, sizes: str) -> None:
        super().__init__(field, folder, sizes)
        self.shelf = Shelf(folder, "pixels", self.settings)

    def prepare(self, feed: Feed, tally: Tally) -> None:
        batch_rows = [_ROWS_TO_PREPARE] * len(feed.builder.arrangement.buckets)
        self.wrapping(self.field.as_bytes()).prepare_turns(
            feed, tally, batch_rows, self.field.cropping.fixed_draws or 1
        )


class FinishedPixels(_CachedPixels):
    """An entry holds each picture's uint8 planes, unflipped."""

    def disk_bytes(self, builder: Builder) -> int:
        return (self.field.cropping.fixed_draws or 1) * sum(
            len(bucket.samples) * disk_bytes([each.nbytes for each in self._as_stored(bucket.shape, 1)])
            for bucket in builder.arrangement.buckets
        )

    def _as_stored(self, shape: Size, count: int) -> list[np.ndarray]:
        return [
            np.empty((count, pixels.channels, *self.field.size_of(name, shape)), np.uint8)
            for name, pixels in self.pixel_formats.items()
        ]

    def serve(self, rows: Rows, records: np.ndarray) -> list[int]:
        targets = [rows.arrays[name] for name in self.pixel_formats]
        stored = targets if targets[0].dtype == np.uint8 else self._as_stored(rows.shape, len(rows))
        served, flips = self.shelf.gather(records, stored), self.field.cropping.flips(rows)
        for pixels, planes, target in zip(self.pixel_formats.values(), stored, targets):
            for row in filter(flips.__getitem__, served):
                planes[row] = _mirrored(planes[row])
            if planes is not target:
                for part in [slice(None)] if len(served) == len(rows) else served:
                    pixels.write(planes[part], target[part])
        self.write_stored_conditioning(rows, records, served, flips)
        return served

    def target(self, rows: Rows, row: int, name: str, framing: Framing) -> Target:
        if rows.arrays[name].dtype == np.uint8 and not framing.flipped:  # The row itself will do as the entry.
            return Target(rows.arrays[name][row], self.pixel_formats[name])
        return Target.fresh(self.field.size_of(name, rows.shape), self.pixel_formats[name])

    def keep(self, rows: Rows, row: int, framing: Framing, planes: list[np.ndarray], keys: Keys) -> Item:
        for (name, pixels), own in zip(self.pixel_formats.items(), planes):
            if own.flags.owndata:
                pixels.write(_mirrored(own) if framing.flipped else own, rows.arrays[name][row])
        return Item(keys, planes, framing.conditioning()[:2])


def _mirrored(planes: np.ndarray) -> np.ndarray:
    return torch.from_numpy(planes).flip(2).numpy()  # This is several times as fast as NumPy's own copy.


class LargerCopies(_CachedPixels):
    """An entry holds each picture whole, as (H, W, 3). A new one is cropped just as a stored one is."""

    def fingerprint(self) -> dict[str, Any]:
        return {**super().fingerprint(), "crops from cached copies": True}

    def disk_bytes(self, builder: Builder) -> int:
        total, buckets = 0.0, builder.arrangement.buckets
        for bucket in buckets:
            picks = builder.catalog.find_all(spread_over(bucket.samples, max(4, _SAMPLES_TO_ESTIMATE // len(buckets))))
            sizes = [
                (n, size) for n, table, row in picks for size in survey_images(table, np.array([row]), 0).each_shape()
            ]
            entries = [self._as_stored(n, Size(*size), bucket.shape) for n, size in sizes or [(0, bucket.shape)]]
            total += len(bucket.samples) * np.mean([disk_bytes([each.nbytes for each in entry]) for entry in entries])
        return int(total)

    def _copy_size(self, source: int, name: str, picture: Size, shape: Size) -> Size:
        crop, enlarge = self.field.cropping.own.get(source, self.field.cropping.usual)
        own = self.field.size_of(name, shape)
        scale = max(own.height / shape.height, own.width / shape.width)
        return copy_size(crop, picture, Size(*(round(side * scale) for side in shape)), enlarge)

    def _as_stored(self, source: int, picture: Size, shape: Size) -> list[np.ndarray]:
        return [np.empty((*self._copy_size(source, name, picture, shape), 3), np.uint8) for name in self.pixel_formats]

    def serve(self, rows: Rows, records: np.ndarray) -> list[int]:
        served, framings = [], self.field.cropping.framings(rows)
        for row, record in enumerate(map(Record._make, records.tolist())):
            if record.length:
                picture = Size(record.height, record.width)
                copies = self._as_stored(rows.picks[row][0], picture, rows.shape)
                if self.shelf.gather(records[row : row + 1], copies):
                    self._crop(rows, row, framings[row], picture, copies)
                    served.append(row)
        write_conditioning(rows, {row: framings[row].conditioning() for row in served})
        return served

    def framings_to_keep(self, rows: Rows) -> Sequence[Framing]:
        return list(map(CopyFraming, self.field.cropping.framings(rows)))

    def target(self, rows: Rows, row: int, name: str, framing: Framing) -> Target:
        assert framing.first
        return Target.fresh(self._copy_size(rows.picks[row][0], name, framing.first[0], rows.shape))

    def keep(self, rows: Rows, row: int, framing: Any, planes: list[np.ndarray], keys: Keys) -> Item:
        copies, picture = [np.dstack(tuple(own)) for own in planes], framing.first[0]
        self._crop(rows, row, framing.wanted, picture, copies)
        return Item(keys, copies, picture)

    def _crop(self, rows: Rows, row: int, framing: Framing, picture: Size, copies: Sequence[np.ndarray]) -> None:
        for (name, pixels), copy in zip(self.pixel_formats.items(), copies):
            target = Target(rows.arrays[name][row], pixels, framing.flipped)
            box = box_in_copy(framing.box(picture), picture, Size(*copy.shape[:2]), target.size)
            look = self.field.looks.get(name)
            render_pixels(copy, box, target, (look and look.interpolation) or framing.crop.interpolation)
