"""The latent cache. Workers fetch entries, or decode the pictures of missing ones for the caller's thread to encode."""

from __future__ import annotations

import functools
from typing import Any, Iterable, Sequence

import numpy as np
import torch

from loaders.cache.encoder import Encoder
from loaders.cache.folder import Folder
from loaders.cache.records import Record
from loaders.cache.results import Inputs, Results
from loaders.cache.shelf import disk_bytes
from loaders.engine.batch import Batch, Entry, EntryName
from loaders.engine.cached import CachedContent, CachedRows
from loaders.engine.content import Content, Pick
from loaders.engine.encoding import Unencoded, encode_rows
from loaders.engine.pictures import Pictures, write_conditioning
from loaders.images.crop import Size
from loaders.images.framing import Framing
from loaders.images.render import Target
from loaders.tensors import byte_rows

_KIND = "latent"


class _LatentRows(CachedRows):
    def variant(self, pick: Pick) -> str:
        return super().variant(pick) + " flipped" * self.flipped(pick.row)

    def serve(self, rows: range, records: Sequence[Record]) -> list[bool]:
        targets = [byte_rows(self.batch.tensors[name])[rows.start : rows.stop] for name in self.content.form(self.size)]
        self.write_fixed_conditioning(rows, records)
        return self.shelf.gather(records, targets)

    def target(self, name: str, framing: Framing) -> Target:
        return Target.fresh(self.size, self.pictures.formats[name], framing.flipped)

    def make(self, row: int, framing: Framing, pictures: list[np.ndarray], keys: Sequence[bytes | None]) -> None:
        conditioning = framing.conditioning()
        write_conditioning(self.batch, self.size, {row: conditioning})
        self.batch.unencoded[_KIND, row] = Unencoded(self.batch.keys[row], keys, conditioning[:2], pictures)


class CachedLatents(CachedContent):
    rows_type = _LatentRows

    def __init__(self, pictures: Pictures, sizes: str, folder: Folder, encoder: Encoder, device: str) -> None:
        super().__init__(pictures, sizes)
        self.formats = {}
        inputs = [[str(pixels.dtype), pixels.value_range] for pixels in pictures.formats.values()]
        self.results = Results(folder, _KIND, encoder, {**self.settings(), "inputs": inputs}, device)

    def open(self, shapes: Iterable[Size]) -> None:
        self.results.open({_label(shape): functools.partial(self._probe, shape) for shape in shapes})
        self.shelf = self.results.shelf

    def form(self, shape: Size) -> dict[str, Entry]:
        return {name: Entry(*row) for name, row in self.results.forms[_label(shape)].items()}

    def entries(self, shape: Any, details: bool) -> dict[EntryName, Entry]:
        entries = self.pictures.entries(shape, details)
        kept = {name: entry for name, entry in entries.items() if name not in self.pictures.formats}
        return dict([*self.form(shape).items(), *kept.items()])

    def for_transfer(self) -> Content:
        return self

    def disk_bytes(self, picture: Size | None, shape: Size) -> int:
        flips = 2 if 0 < self.pictures.crop.flip < 1 else 1
        return flips * disk_bytes([entry.nbytes for entry in self.form(shape).values()])

    def complete(self, batch: Batch, shape: Any) -> None:
        waiting = batch.take_unencoded(_KIND)

        def inputs(rows: list[int]) -> Inputs:
            return self._inputs(list(map(np.stack, zip(*[waiting[row].planes for row in rows]))))

        encode_rows(self.results, _label(shape), batch, waiting, inputs)

    def _inputs(self, planes: Sequence[np.ndarray]) -> Inputs:
        formats = self.pictures.formats.items()
        return {name: pixels.from_bytes(torch.from_numpy(each)) for (name, pixels), each in zip(formats, planes)}

    def _probe(self, shape: Size) -> Inputs:
        """Stripes that differ by channel. Changing them would make users' encoders look changed."""
        channel, row, column = np.ogrid[:3, : shape.height, : shape.width]
        stripes = np.abs((row * (channel + 1) * 2 + column * (5 - channel) + 90 * channel) % 510 - 255).astype(np.uint8)
        return self._inputs([stripes[None, : pixels.channels].copy() for pixels in self.pictures.formats.values()])


def _label(shape: Size) -> str:
    return f"pictures of {shape[0]}x{shape[1]}"
