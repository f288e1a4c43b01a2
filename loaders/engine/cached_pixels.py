"""The pixel cache: finished rows for a fixed crop, and a larger copy for one that varies."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
import torch

from loaders.cache.folder import Folder
from loaders.cache.records import Record
from loaders.cache.shelf import Item, Shelf, disk_bytes, split_entry
from loaders.engine.cached import CachedContent, CachedRows
from loaders.engine.pictures import Pictures, write_conditioning
from loaders.images.crop import Size
from loaders.images.framing import Framing
from loaders.images.larger_copy import CopyFraming, box_in_copy, copy_size
from loaders.images.render import Target, render_pixels


class _FinishedRows(CachedRows):
    """An entry holds each picture's uint8 planes, unflipped."""

    def serve(self, rows: range, records: Sequence[Record]) -> list[bool]:
        part, formats = slice(rows.start, rows.stop), self.pictures.formats
        planes = [
            self.batch.array(name)[part]
            if pixels.dtype == torch.uint8
            else np.empty((len(rows), pixels.channels, *self.size), np.uint8)
            for name, pixels in formats.items()
        ]
        self.write_fixed_conditioning(rows, records)
        whole = self.shelf.gather(records, [each.reshape(len(rows), -1) for each in planes])
        flipped = [place for place, row in enumerate(rows) if self.flipped(row)] if self.pictures.crop.flip else []
        for (name, pixels), gathered in zip(formats.items(), planes):
            for place in flipped:
                gathered[place] = torch.from_numpy(gathered[place]).flip(2).numpy()
            if pixels.dtype != torch.uint8:
                pixels.write(gathered, self.batch.array(name)[part])
        return whole

    def target(self, name: str, framing: Framing) -> Target:
        return Target.fresh(self.size, self.pictures.formats[name])

    def make(self, row: int, framing: Framing, pictures: list[np.ndarray], keys: Sequence[bytes | None]) -> Item:
        for (name, pixels), planes in zip(self.pictures.formats.items(), pictures):
            turned = torch.from_numpy(planes).flip(2).numpy() if framing.flipped else planes
            pixels.write(turned, self.batch.array(name)[row])
        conditioning = framing.conditioning()
        write_conditioning(self.batch, self.size, {row: conditioning})
        return Item(keys, pictures, conditioning[:2])


class _CopyRows(CachedRows):
    """An entry holds each picture whole, as (H, W, 3). A new one is cropped just as a stored one is."""

    def serve(self, rows: range, records: Sequence[Record]) -> list[bool]:
        whole = []
        for row, record in zip(rows, records):
            entry, picture = self.shelf.read(record), Size(record.height, record.width)
            whole.append(entry is not None)
            if entry is not None:
                shape = (*self.content.copy_size(picture, self.size), 3)
                parts = split_entry(entry, [shape[0] * shape[1] * 3] * len(self.pictures.formats))
                self._crop(row, picture, [part.reshape(shape) for part in parts])
        return whole

    def framing_to_keep(self, row: int) -> Framing:
        return CopyFraming(self.pictures.crop, self.size, self.pictures.enlarge)

    def target(self, name: str, framing: Framing) -> Target:
        return Target.fresh(framing.output)

    def make(self, row: int, framing: Framing, pictures: list[np.ndarray], keys: Sequence[bytes | None]) -> Item:
        copies = [np.dstack(tuple(planes)) for planes in pictures]
        picture = Size(*framing.conditioning()[:2])
        self._crop(row, picture, copies)
        return Item(keys, copies, picture)

    def _crop(self, row: int, picture: Size, copies: Sequence[np.ndarray]) -> None:
        framing = self.framing(row)
        box = box_in_copy(framing.box(picture), picture, Size(*copies[0].shape[:2]), self.size)
        for (name, output), copy in zip(self.pictures.formats.items(), copies):
            target = Target(self.batch.array(name)[row], output, framing.flipped)
            render_pixels(copy, box, target, self.pictures.crop.interpolation)
        write_conditioning(self.batch, self.size, {row: framing.conditioning()})


class CachedPixels(CachedContent):
    def __init__(self, pictures: Pictures, sizes: str, folder: Folder) -> None:
        super().__init__(pictures, sizes)
        self.needs_sizes = pictures.crop.varies
        self.rows_type = _CopyRows if pictures.crop.varies else _FinishedRows
        self.shelf = Shelf(folder, "pixels", self.settings())

    def fingerprint(self) -> dict[str, Any]:
        return {**super().fingerprint(), "crops from cached copies": self.pictures.crop.varies or None}

    def copy_size(self, picture: Size, shape: Size) -> Size:
        return copy_size(self.pictures.crop, picture, shape, self.pictures.enlarge)

    def disk_bytes(self, picture: Size | None, shape: Size) -> int:
        if picture is None:
            return disk_bytes([pixels.channels * shape.height * shape.width for pixels in self.formats.values()])
        height, width = self.copy_size(picture, shape)
        return disk_bytes([3 * height * width] * len(self.formats))
