"""The fields that describe a row's pictures, once another field has filled those in."""

from __future__ import annotations

import dataclasses
from typing import Any, Sequence

import numpy as np
import torch

from loaders.fields.cropping import Cropping
from loaders.fields.field import Entry, Field
from loaders.fields.layer import Layer
from loaders.fields.rows import SIZE, Name, Rows

CONDITIONING = ("original_size", "crop_offset", "target_size")


@dataclasses.dataclass
class Conditioning(Field):
    """Delivers SDXL's three sizes. A resized copy gets its original's size, where the dataset tells that."""

    cropping: Cropping

    def entries(self, shape: Any) -> dict[Name, Entry]:
        return dict.fromkeys(CONDITIONING, Entry((2,), torch.int64))

    def fill(self, rows: Rows) -> None:
        sizes = rows.arrays[SIZE]
        if rows.failures:
            sizes[list(rows.failures)] = 1  # They were never written.
        original_sizes, offsets, outputs = (rows.arrays[name] for name in CONDITIONING)
        original_sizes[:] = sizes
        outputs[:] = rows.shape
        offsets[:] = self.cropping.plan(rows, range(len(rows)), sizes).offsets(outputs)
        for source, members, table_rows in rows.catalog.by_source(rows.slots.samples):
            originals = rows.catalog.tables[source].reader.originals
            if originals is not None and (recorded := originals[table_rows]).any():
                is_recorded = recorded[:, :1] != 0
                original_sizes[members] = np.where(is_recorded, recorded, sizes[members])


@dataclasses.dataclass
class Presence(Field):
    """Tells whether a row has an optional picture in any of its `slots`. An alpha channel must hide something."""

    layer: Layer
    slots: Sequence[str]

    def entries(self, shape: Any) -> dict[Name, Entry]:
        return {presence(self.layer.name): Entry((), torch.bool)}

    def fill(self, rows: Rows) -> None:
        for row in rows.pending():
            is_present = any(rows.has_file(row, slot) for slot in self.slots)
            if is_present and self.layer.options.channel:
                is_present = any(map(self._hides_something, rows.arrays[self.layer.name][row]))
            rows.arrays[presence(self.layer.name)][row] = is_present

    def _hides_something(self, mask: np.ndarray) -> bool:
        return bool((mask != self.layer.target(mask).format.level(255)).any())


def presence(name: str) -> str:
    """Returns the name of the entry that tells which rows have an optional picture."""
    return f"{name}_present"
