"""The pictures that an encoder gets. They are decoded only for the rows that have no result yet."""

from __future__ import annotations

import dataclasses
from typing import Any, Collection, NamedTuple, Sequence

import numpy as np
import torch

from loaders.cache.finder import Finder, Variants
from loaders.cache.model import Inputs
from loaders.cache.naming import finder_of, picture_settings, unaligned_settings
from loaders.cache.store import Store
from loaders.fields.cropping import Cropping
from loaders.fields.field import Entry, Field, empty_entries, map_cells
from loaders.fields.layer import Layer
from loaders.fields.picture import Pictures
from loaders.fields.rows import SIZE, Name, Rows
from loaders.fields.unaligned import Unaligned

_PROBE_SIZE = 224, 224  # of a picture that keeps its own size


class PictureFields(NamedTuple):
    """The fields of some pictures and masks: one for all that are aligned, and one for each other."""

    aligned: Pictures | None
    unaligned: list[Unaligned]

    @classmethod
    def among(cls, fields: Sequence[Field], with_fixed_draws: Collection[str]) -> PictureFields:
        """Returns those of a builder's fields that a cache deals with, which are all but further views.

        The unaligned pictures that are named get only the crops that `Cache(variants=)` allows.
        """
        aligned = next((field for field in fields if isinstance(field, Pictures)), None)
        unaligned = [
            dataclasses.replace(field, has_fixed_draws=field.name in with_fixed_draws)
            for field in fields
            if isinstance(field, Unaligned) and not field.view
        ]
        return cls(aligned, unaligned)

    @property
    def fields(self) -> list[Pictures | Unaligned]:
        return [field for field in (self.aligned, *self.unaligned) if field]

    @property
    def aligned_layers(self) -> Sequence[Layer]:
        return self.aligned.layers if self.aligned else ()

    @property
    def layers(self) -> list[Layer]:
        return [*self.aligned_layers, *(field.layer for field in self.unaligned)]

    @property
    def names(self) -> list[str]:
        return [layer.name for layer in self.layers]

    @property
    def cropping(self) -> Cropping:
        """That of the first field."""
        return self.fields[0].cropping if self.fields else Cropping([])

    def only(self, names: Collection[str]) -> PictureFields:
        """Returns the fields of just these pictures."""
        unaligned = [field for field in self.unaligned if field.name in names]
        if self.aligned and any(layer.name in names for layer in self.aligned.layers):
            return PictureFields(self.aligned.only(names), unaligned)
        return PictureFields(None, unaligned)


class PictureInputs:
    """Decodes these pictures for an encoder. `sizes` describes the settings that lead to the buckets' shapes.

    A *cell* is what a row holds of one picture: uint8 planes, a list of them, or None.
    """

    def __init__(self, pictures: PictureFields, sizes: str) -> None:
        self.aligned = pictures.aligned
        self._unaligned = pictures.unaligned
        self._sizes = sizes
        self._layers = pictures.layers
        self._decoders = [field.for_transfer() for field in pictures.fields]

    def settings(self) -> dict[str, Any]:
        """Returns its part of a store's name."""
        settings = picture_settings(self.aligned, self._sizes) if self.aligned else {}
        formats = (layer.pixels for layer in self._layers)
        settings["inputs"] = [[str(pixels.dtype), pixels.normalize or pixels.value_range] for pixels in formats]
        if self._unaligned:
            settings["unaligned"] = list(map(unaligned_settings, self._unaligned))
        return settings

    def finder(self, store: Store, variants: Variants) -> Finder:
        """Returns the finder of results that are made from these pictures."""
        slots = [slot for field in self._decoders for slot in field.files]
        return finder_of(self._layers, slots, store, variants)

    def label(self, shape: Any) -> str:
        """Names the inputs' shape in a bucket."""
        return f"pictures of {shape[0]}x{shape[1]}" if self.aligned else "pictures"

    def decode(self, rows: Rows) -> dict[int, list[Any]]:
        """Returns each pending row's cells."""
        entries: dict[Name, Entry] = {}
        for field in self._decoders:
            entries.update(field.entries(rows.shape))
        _, arrays = empty_entries(entries, len(rows))
        if SIZE in rows.arrays:
            arrays[SIZE] = rows.arrays[SIZE]
        for field in self._decoders:
            field.fill(rows.view(arrays=arrays))
        return {row: [arrays[layer.name][row] for layer in self._layers] for row in rows.pending()}

    def inputs(self, cells_by_row: Sequence[Sequence[Any]]) -> Inputs:
        """Returns some rows' pictures as a batch would have them."""
        ragged = {field.name for field in self._unaligned if field.is_ragged}
        inputs = {}
        for layer, cells in zip(self._layers, zip(*cells_by_row)):
            planes = list(cells) if layer.name in ragged else np.stack(cells)
            tensors = map_cells(torch.from_numpy, np.ndarray, planes)
            inputs[layer.name] = map_cells(layer.pixels.from_bytes, torch.Tensor, tensors)
        return inputs

    def made_up(self, shape: Any, count: int) -> Inputs:
        """Returns made-up rows, which are all alike."""
        cells: list[Any] = []
        if self.aligned:
            cells += [_stripes(layer, self.aligned.size_of(layer, shape)) for layer in self.aligned.layers]
        for field in self._unaligned:
            (size,) = field.output_sizes(np.array([_PROBE_SIZE])).tolist()
            cells.append(field.cell_of([_stripes(field.layer, size)]))
        return self.inputs([cells] * count)


def _stripes(layer: Layer, size: Sequence[int]) -> np.ndarray:
    """Returns planes that differ by channel. Changing them would make users' encoders look changed."""
    height, width = size
    channel, row, column = np.ogrid[: layer.pixels.channels, :height, :width]
    ramp = row * (channel + 1) * 2 + column * (5 - channel) + 90 * channel
    stripes: np.ndarray = np.abs(ramp % 510 - 255)
    return stripes.astype(np.uint8)
