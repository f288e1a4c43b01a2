"""The field of one column of a source's records, such as a label or a score."""

from __future__ import annotations

import copy
import datetime
from typing import Any, Callable, Mapping, Sequence

import numpy as np
import torch
import xxhash

from loaders.errors import DatasetError
from loaders.fields.field import Entry, Field
from loaders.fields.rows import Name, Rows
from loaders.sources.catalog import Catalog
from loaders.sources.columns import Column, translated, typed
from loaders.sources.tables.records import Content

_DTYPES = {"b": np.bool_, "i": np.int64, "f": np.float64}  # by NumPy's letter for a kind of number
_SCALAR_FORMS = {bool: ("b", ()), float: ("f", ()), str: None, type(None): None}
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


class Value(Field):
    """Whole numbers arrive as int64, other numbers as float32, truth values as bool, and arrays of one shape stacked.

    Anything else arrives as a list. `columns` names the column in each of the catalog's sources.
    """

    def __init__(self, name: str, columns: Sequence[str], catalog: Catalog) -> None:
        self.name, self._columns = name, list(columns)
        found: list[Column] = [table.columns[column] for table, column in zip(catalog.tables, columns)]
        self.classes = _shared_classes(found)
        usable = [table.usable() for table in catalog.tables]
        samples = np.concatenate([start + rows for start, rows in zip(catalog.starts, usable)])
        parts = [_renumbered(column, self.classes)[rows] for column, rows in zip(found, usable)]
        is_of_one_type = len({part.dtype for part in parts}) == 1
        cells = np.concatenate(parts if is_of_one_type else [part.astype(object) for part in parts])

        def where(cell: int) -> str:
            source, _, row = catalog.find(samples.item(cell))
            return found[source].where(row)

        values = _checked(_typed(cells.tolist(), where) if cells.dtype == object else cells, cells, where)
        self._values = np.zeros((catalog.starts[-1], *values.shape[1:]), values.dtype)
        self._values[samples] = values
        self._digest = xxhash.xxh3_64_hexdigest(
            _spelled(cells.tolist()) if values.dtype == object else values.tobytes()
        )[:8]

    def entries(self, shape: Any) -> dict[Name, Entry]:
        if self._values.dtype == object:
            return {self.name: Entry()}
        dtype = torch.float32 if self._values.dtype.kind == "f" else torch.from_numpy(self._values).dtype
        return {self.name: Entry(self._values.shape[1:], dtype)}

    def fingerprint(self) -> dict[str, Any]:
        return {f"column {self.name}": self._columns, f"values of {self.name}": self._digest}

    def fill(self, rows: Rows) -> None:
        rows.arrays[self.name][:] = self.cells(rows.slots.samples)

    def cells(self, samples: np.ndarray) -> np.ndarray:
        """Returns these samples' values. A list among them is the caller's to change."""
        values: np.ndarray = self._values[samples]
        if values.dtype == object:
            for place, value in enumerate(values.tolist()):  # Two rows of one sample must not share a copy.
                values[place] = copy.deepcopy(value)
        return values

    def of(self, sample: int) -> Any:
        """As a plain Python value."""
        value = self._values[sample]
        return copy.deepcopy(value) if self._values.dtype == object else value.tolist()


def _shared_classes(columns: Sequence[Column]) -> list[str] | None:
    """Sources that name their classes differently get one numbering, or two classes would share a number."""
    if any(column.classes is None for column in columns):
        return None
    named = [list(column.classes or ()) for column in columns]
    return named[0] if all(each == named[0] for each in named) else sorted(set().union(*named))


def _renumbered(column: Column, classes: list[str] | None) -> np.ndarray:
    if classes is None or list(column.classes or ()) == classes:
        return column.values()
    return typed(translated(column.texts(), {name: number for number, name in enumerate(classes)}))


def _spelled(cells: list[Any]) -> bytes:
    """Other objects may show their address, which differs from run to run."""
    plain = (str, int, float, list, dict, datetime.date)
    return ascii(
        [
            each.tobytes() if isinstance(each, np.ndarray) else each if isinstance(each, plain) else None
            for each in cells
        ]
    ).encode()


def _typed(cells: list[Any], where: Callable[[int], str]) -> np.ndarray:
    forms = list(map(_form, cells))
    distinct = set(filter(None, forms))
    shapes = {shape for _, shape in distinct}
    if shapes != {()} and (len(shapes) != 1 or None in forms):
        objects = np.empty(len(cells), object)
        for place, cell in enumerate(cells):
            if isinstance(cell, Content):
                raise DatasetError(f"{where(place)} holds a picture or a large array; name it in images= or latents=")
            objects[place] = cell.tolist() if isinstance(cell, np.ndarray) else cell
        return objects
    first, (first_kind, first_shape) = next((place, form) for place, form in enumerate(forms) if form)
    for place, form in enumerate(forms):
        if form is None or (form[0] == "b") != (first_kind == "b"):
            found = "has no value" if cells[place] is None else f"holds {cells[place]!r:.40}"
            raise DatasetError(f"{where(place)} {found}, but elsewhere it holds such as {cells[first]!r:.40}")
    kinds = {kind for kind, _ in distinct}
    # Single numbers keep their precision for `Captions.function`. Arrays may be many, and are only ever delivered.
    dtype = (np.float32 if first_shape else np.float64) if "f" in kinds else _DTYPES[first_kind]
    with np.errstate(over="ignore"):
        values: np.ndarray = np.array(cells, dtype)
    return values


def _checked(values: np.ndarray, cells: np.ndarray, where: Callable[[int], str]) -> np.ndarray:
    if values.dtype.kind == "f":
        for place in np.flatnonzero(~(np.abs(values.reshape(len(cells), -1)) <= _LARGEST_FLOAT32).all(axis=1)).tolist():
            raise DatasetError(f"{where(place)} holds {cells.item(place)!r:.40}, which is no finite float32")
    return values


def _form(cell: Any) -> tuple[str, tuple[int, ...]] | None:
    """The kind of number and the shape, of a cell that a tensor can hold. Numbers beyond int64 stay in a list."""
    if type(cell) in _SCALAR_FORMS:
        return _SCALAR_FORMS[type(cell)]
    if type(cell) is int:
        return ("i", ()) if -(2**63) <= cell < 2**63 else None
    if isinstance(cell, Mapping):
        return None
    try:
        array = np.asarray(cell)
    except ValueError:  # Its rows differ in length.
        return None
    kind = "i" if array.dtype.kind == "u" and array.max(initial=0) < 2**63 else array.dtype.kind
    return (kind, array.shape) if kind in _DTYPES and array.size else None
