"""`Cached`: wraps any field that reads files. It gets what is stored, has the field make the rest, and stores that."""

from __future__ import annotations

import dataclasses
from time import perf_counter
from typing import Any, Callable, Iterable, Mapping, Sequence

import numpy as np

from loaders.cache.finder import Finder, Keys
from loaders.cache.records import LENGTH, SIZE_COLUMNS
from loaders.cache.store import Item
from loaders.fields.field import Entry, Field
from loaders.fields.rows import SIZE, Arrays, Name, Rows
from loaders.fields.stats import Stats

# Takes some rows and their first pictures' sizes, and gives each ragged entry a shape for each of those rows.
Shapes = Callable[[Rows, Sequence[int], np.ndarray], Mapping[Name, Sequence[Sequence[int]]]]


@dataclasses.dataclass
class Cached(Field):
    """It has the field's entries, which are either all of fixed shapes, or all ragged bytes with these `shapes`."""

    field: Field
    finder: Finder
    shapes: Shapes | None = None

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
        missing = self.finder.get_many(rows, self._gather)
        if missing:
            self.field.fill(rows.view(missing))
            start = perf_counter()
            items = [self._item(rows, row, keys) for row, keys in missing.items() if row not in rows.failures]
            rows.stats.kept += self.finder.store.put(items)
            rows.stats.cache += perf_counter() - start

    def _columns(self, rows: Rows) -> list[np.ndarray]:
        return [rows.arrays[name] for name in self.entries(rows.shape) if name != SIZE]

    def _gather(self, rows: Rows, records: np.ndarray) -> list[int]:
        if self.shapes is None:
            return self.finder.store.gather(records, self._columns(rows))
        stored = np.flatnonzero(records[:, LENGTH]).tolist()
        for name, shapes in self.shapes(rows, stored, records[stored, SIZE_COLUMNS]).items():
            for row, shape in zip(stored, shapes):
                rows.arrays[name][row] = np.empty(shape, np.uint8)
        columns = self._columns(rows)
        return [row for row in stored if self.finder.store.gather(records[[row]], [each[row] for each in columns])]

    def _item(self, rows: Rows, row: int, keys: Keys) -> Item:
        size = rows.arrays[SIZE][row].tolist() if SIZE in rows.arrays else (0, 0)
        return Item(keys, [np.asarray(column[row]) for column in self._columns(rows)], size)
