"""Wrappers that cache any field that reads files. They get what is stored, have the field make the rest, and put it."""

from __future__ import annotations

import dataclasses
import itertools
from time import perf_counter
from typing import Any, Iterable, Sequence

import numpy as np

from loaders.cache.finder import Finder
from loaders.cache.ragged import read_arrays, with_shapes
from loaders.cache.store import Item
from loaders.fields.field import Entry, Field
from loaders.fields.rows import SIZE, Arrays, Name, Rows
from loaders.fields.stats import Stats


@dataclasses.dataclass
class Cached(Field):
    """Has the entries of a field whose entries all have fixed shapes.

    A subclass stores entries of another form, by replacing `gather` and `parts_of`.
    """

    field: Field
    finder: Finder

    def __post_init__(self) -> None:
        self.runs_user_code = self.field.runs_user_code

    def fingerprint(self) -> dict[str, Any]:
        return self.field.fingerprint()

    def stand_ins(self, shape: Any, shapes: Sequence[Any]) -> Iterable[int]:
        return self.field.stand_ins(shape, shapes)

    def needs_finish(self, arrays: Arrays) -> bool:
        return self.field.needs_finish(arrays)

    def finish(self, arrays: Arrays, shape: Any, stats: Stats) -> None:
        self.field.finish(arrays, shape, stats)

    def entries(self, shape: Any) -> dict[Name, Entry]:
        return self.field.entries(shape)

    def will_read(self, rows: Rows) -> Iterable[int]:
        return self.finder.will_read(rows)

    def fill(self, rows: Rows) -> None:
        missing = self.finder.get_many(rows, self.gather)
        if not missing:
            return
        missing_rows = rows.view(missing)
        self.field.fill(missing_rows)
        start = perf_counter()
        items = [Item(missing[row], self.parts_of(rows, row), size_of(rows, row)) for row in missing_rows.pending()]
        rows.stats.kept += self.finder.store.put(items)
        rows.stats.cache += perf_counter() - start

    def gather(self, rows: Rows, records: np.ndarray) -> list[int]:
        """Fills the rows whose record leads to a valid entry, and returns them."""
        return self.finder.store.gather(records, self.columns(rows))

    def parts_of(self, rows: Rows, row: int) -> list[np.ndarray]:
        """Returns the arrays to store for a row that the field has filled."""
        return [np.asarray(column[row]) for column in self.columns(rows)]

    def stored_entries(self, shape: Any) -> dict[Name, Entry]:
        """Returns the entries that go into the data file. A picture's original size goes into the index."""
        return {name: entry for name, entry in self.entries(shape).items() if name != SIZE}

    def columns(self, rows: Rows) -> list[np.ndarray]:
        """Returns the rows' arrays of the stored entries."""
        return [rows.arrays[name] for name in self.stored_entries(rows.shape)]


@dataclasses.dataclass
class CachedRagged(Cached):
    """Has the entry of a field with one ragged entry. Each row's arrays are stored with their shapes.

    dtype: that of all the field's arrays. It is not stored, so the store's settings must decide it.
    is_list: whether a row holds a list of arrays, as opposed to one array or None.
    """

    dtype: np.dtype
    is_list: bool = False

    def gather(self, rows: Rows, records: np.ndarray) -> list[int]:
        (cells,) = self.columns(rows)
        stored = read_arrays(self.finder.store, records, itertools.repeat(self.dtype))
        for row, arrays in stored.items():
            cells[row] = arrays if self.is_list else next(iter(arrays), None)
        return list(stored)

    def parts_of(self, rows: Rows, row: int) -> list[np.ndarray]:
        (cells,) = self.columns(rows)
        arrays = cells[row]
        if not self.is_list:
            arrays = [] if arrays is None else [arrays]
        # An array of another type raises, since its bytes would be read back as other numbers.
        return with_shapes([array.astype(self.dtype, order="C", casting="no", copy=False) for array in arrays])


def size_of(rows: Rows, row: int) -> Sequence[int]:
    """Returns the original height and width of a row's first picture, or zeros if the rows hold none."""
    return rows.arrays[SIZE][row].tolist() if SIZE in rows.arrays else (0, 0)
