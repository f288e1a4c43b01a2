"""The fields of a `FileType`, whose files the user's own function turns into arrays."""

from __future__ import annotations

import dataclasses
from time import perf_counter
from typing import Any, Iterable, Sequence

import numpy as np

from loaders.fields.array import Headers, entry_for, fits
from loaders.fields.field import Entry, Field
from loaders.fields.rows import MARKS, Name, Rows
from loaders.images.draws import seeded_draws
from loaders.images.user_files import read_array
from loaders.memory import as_array
from loaders.plan.randomness import Purpose
from loaders.sources.file_type import FileType


@dataclasses.dataclass
class UserArrays(Field):
    """Gives each row the array that is read from its file, whatever its shape. `types` has one for each source."""

    name: str
    types: Sequence[FileType]
    runs_user_code = True

    def __post_init__(self) -> None:
        self.files = [self.name]
        self.dtype: Any = self.types[0].dtype  # All sources have the same.

    def entries(self, shape: Any) -> dict[Name, Entry]:
        return {self.name: Entry(ragged=self.dtype)}

    def fill(self, rows: Rows) -> None:
        contents = rows.read(self.name)
        start = perf_counter()
        for row in rows.pending():
            try:
                with seeded_draws(rows.seed(row, Purpose.RECORD)):
                    tensor = read_array(self.types[rows.sources.item(row)], contents[row])
                rows.arrays[self.name][row] = as_array(tensor)
            except Exception as error:
                rows.fail(row, error, self.name)
        rows.stats.decode += perf_counter() - start


@dataclasses.dataclass
class UserFiles(Field):
    """Delivers the entry of a `FileType`, in the form that its `headers` allow.

    It takes the arrays from `uncached`, or from a field that stands in for that.
    """

    uncached: UserArrays
    headers: Headers
    cached: Field | None = None
    runs_user_code = True

    def __post_init__(self) -> None:
        self.name = self.uncached.name
        self.files = [self.name]
        self._arrays = self.cached or self.uncached

    def entries(self, shape: Any) -> dict[Name, Entry]:
        return {self.name: entry_for(self.name, self.headers[shape], self.uncached.dtype)}

    def fingerprint(self) -> dict[str, Any]:
        identities = [file_type.identity for file_type in self.uncached.types]
        return {f"FileType of {self.name}": identities[0] if len(set(identities)) == 1 else identities}

    def will_read(self, rows: Rows) -> Iterable[int]:
        return self._arrays.will_read(rows)

    def fill(self, rows: Rows) -> None:
        arrays = np.empty(len(rows), object)
        self._arrays.fill(rows.view(arrays={self.name: arrays, MARKS: rows.arrays[MARKS]}))
        for row in rows.pending():
            shape = arrays[row].shape
            if fits(self.headers[rows.shape], (self.uncached.dtype.is_floating_point, *shape)):
                rows.arrays[self.name][row] = arrays[row]
            else:
                cause = (
                    f"FileType.read gave the shape {shape}, but another is on record for this file. If read has "
                    "changed, give the FileType a new version. If it has a shape function, the two must agree"
                )
                rows.fail(row, ValueError(cause))
