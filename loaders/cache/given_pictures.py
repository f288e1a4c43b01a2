"""`GivenPictures`: the pictures that an encoder gets. They are decoded only for the rows that have no result yet."""

from __future__ import annotations

import dataclasses
from typing import Any, Sequence

import numpy as np
import torch

from loaders.cache.finder import Finder, Variants
from loaders.cache.model import Inputs
from loaders.cache.naming import finder_of, picture_settings, unaligned_settings
from loaders.cache.store import Store
from loaders.fields.field import Entry, empty_entries, map_cells
from loaders.fields.layer import Layer
from loaders.fields.picture import Pictures
from loaders.fields.rows import SIZE, Name, Rows
from loaders.fields.unaligned import Unaligned

_PROBE_SIZE = 224, 224  # of a picture that keeps its own size


class GivenPictures:
    """`aligned` is the field of just the aligned ones, if there are any. `sizes` lead to the buckets' shapes."""

    def __init__(self, aligned: Pictures | None, unaligned: Sequence[Unaligned], sizes: str) -> None:
        self.aligned = aligned
        self._unaligned = list(unaligned)
        self._sizes = sizes
        self._fields: list[Any] = [aligned, *unaligned] if aligned else list(unaligned)
        self._makers = [field.for_transfer() for field in self._fields]
        self._layers: list[Layer] = [*(aligned.layers if aligned else ()), *(field.layer for field in unaligned)]
        self.files = [slot for field in self._fields for slot in field.files]

    def settings(self) -> dict[str, Any]:
        """Returns its part of a store's name."""
        formats = (layer.pixels for layer in self._layers)
        settings = picture_settings(self.aligned, self._sizes) if self.aligned else {}
        settings["inputs"] = [[str(pixels.dtype), pixels.normalize or pixels.value_range] for pixels in formats]
        if self._unaligned:
            settings["unaligned"] = list(map(unaligned_settings, self._unaligned))
        return settings

    def finder(self, store: Store, variants: Variants) -> Finder:
        return finder_of(self._layers, self.files, store, variants)

    def label(self, shape: Any) -> str:
        """Names the inputs' shape in a bucket."""
        return f"pictures of {shape[0]}x{shape[1]}" if self.aligned else "pictures"

    def decode(self, rows: Rows) -> dict[int, list[Any]]:
        """Returns each pending row's cell of each picture: uint8 planes, a list of them, or None."""
        entries: dict[Name, Entry] = {}
        for maker in self._makers:
            entries.update(maker.entries(rows.shape))
        _, arrays = empty_entries(entries, len(rows))
        if SIZE in rows.arrays:
            arrays[SIZE] = rows.arrays[SIZE]
        for maker in self._makers:
            maker.fill(rows.view(arrays=arrays))
        return {row: [arrays[layer.name][row] for layer in self._layers] for row in rows.pending()}

    def inputs(self, samples: Sequence[Sequence[Any]]) -> Inputs:
        """Takes each sample's cells, and returns them as a batch would have them."""
        ragged = {field.name for field in self._unaligned if field.is_ragged}
        inputs = {}
        for layer, cells in zip(self._layers, zip(*samples)):
            planes = list(cells) if layer.name in ragged else np.stack(cells)
            tensors = map_cells(torch.from_numpy, np.ndarray, planes)
            inputs[layer.name] = map_cells(layer.pixels.from_bytes, torch.Tensor, tensors)
        return inputs

    def probe(self, shape: Any, count: int = 1) -> Inputs:
        """Returns made-up rows, which are all alike."""
        cells: list[Any] = []
        if self.aligned:
            cells += [_stripes(layer, self.aligned.size_of(layer, shape)) for layer in self.aligned.layers]
        for field in self._unaligned:
            planes = _stripes(field.layer, field.output_sizes(np.array([_PROBE_SIZE]))[0].tolist())
            cells.append([planes] if field.is_list else planes)
        return self.inputs([cells] * count)


def with_fixed_draws(field: Unaligned) -> Unaligned:
    """Returns the field with the crops that `Cache(variants=)` allows."""
    return dataclasses.replace(field, has_fixed_draws=True)


def _stripes(layer: Layer, size: Sequence[int]) -> np.ndarray:
    """Returns planes that differ by channel. Changing them would make users' encoders look changed."""
    channel, row, column = np.ogrid[: layer.pixels.channels, : size[0], : size[1]]
    stripes: np.ndarray = np.abs((row * (channel + 1) * 2 + column * (5 - channel) + 90 * channel) % 510 - 255)
    return stripes.astype(np.uint8)
