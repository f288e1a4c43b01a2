"""`Padding`: makes one tensor of rows that differ in their first length."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np

from loaders.fields.rows import Name


class Padding(NamedTuple):
    """How a ragged entry is padded to the batch's longest row. `mask` names the entry that tells rows from padding."""

    mask: Name
    value: int = 0
    is_left: bool = False

    @classmethod
    def with_zeros(cls, name: str) -> Padding:
        """Returns the padding of an entry of arrays."""
        return cls(f"{name}_mask")

    def apply(self, cells: Sequence[np.ndarray | None]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the padded rows, and a mask that is 0 for padding and otherwise 1. A row of None is all padding."""
        filled = [(row, cell) for row, cell in enumerate(cells) if cell is not None]
        longest = max((cell for _, cell in filled), key=len, default=np.empty(0, np.int64))
        shape = len(cells), *longest.shape
        padded = np.full(shape, self.value, longest.dtype) if self.value else np.zeros(shape, longest.dtype)
        mask = np.zeros(shape[:2], np.int64)
        for row, cell in filled:
            start = len(longest) - len(cell) if self.is_left else 0
            padded[row, start : start + len(cell)] = cell
            mask[row, start : start + len(cell)] = 1
        return padded, mask
