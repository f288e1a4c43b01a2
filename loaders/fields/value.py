"""The field of one column of a source's records, such as a label or a score."""

from __future__ import annotations

import copy
import datetime
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np
import torch
import xxhash

from loaders.errors import DatasetError
from loaders.fields.field import Entry, Field
from loaders.fields.rows import Name, Rows
from loaders.sources.catalog import Catalog
from loaders.sources.columns import Column, translated, typed
from loaders.sources.tables.record_cells import Content

_DTYPES = {"b": np.bool_, "i": np.int64, "f": np.float64}  # by NumPy's letter for a kind of number
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


Where = Callable[[int], str]  # gives the file and row of a cell, for a message


class _Form(NamedTuple):
    """What a cell that a tensor can hold is made of."""

    kind: str  # NumPy's letter for its kind of number
    shape: tuple[int, ...] = ()


_SCALAR_FORMS = {bool: _Form("b"), float: _Form("f"), str: None, type(None): None}
_WHOLE_NUMBER = _Form("i")


class Value(Field):
    """Delivers one column, which `columns` names in each of the catalog's sources.

    Whole numbers arrive as int64, other numbers as float32, truth values as bool, and arrays of one shape stacked.
    Anything else arrives as a list.
    """

    def __init__(self, name: str, columns: Sequence[str], catalog: Catalog) -> None:
        self.name = name
        self._column_names = list(columns)
        by_source: list[Column] = [table.column(column) for table, column in zip(catalog.tables, columns)]
        self.classes = _shared_classes(by_source)

        usable = [table.usable() for table in catalog.tables]
        samples = np.concatenate([start + rows for start, rows in zip(catalog.starts, usable)])
        cells = _joined([_renumbered(column, self.classes)[rows] for column, rows in zip(by_source, usable)])

        def where(index: int) -> str:
            source, _, row = catalog.find(samples.item(index))
            return by_source[source].where(row)

        values = _typed(cells.tolist(), where) if cells.dtype == object else cells
        _check_finite(values, cells, where)
        self._values = np.zeros((catalog.starts[-1], *values.shape[1:]), values.dtype)
        self._values[samples] = values
        content = _stable_bytes(cells.tolist()) if values.dtype == object else values.tobytes()
        self._digest = xxhash.xxh3_64_hexdigest(content)[:8]

    def entries(self, shape: Any) -> dict[Name, Entry]:
        if self._values.dtype == object:
            return {self.name: Entry()}
        dtype = torch.float32 if self._values.dtype.kind == "f" else torch.from_numpy(self._values).dtype
        return {self.name: Entry(self._values.shape[1:], dtype)}

    def fingerprint(self) -> dict[str, Any]:
        return {f"column {self.name}": self._column_names, f"values of {self.name}": self._digest}

    def fill(self, rows: Rows) -> None:
        rows.arrays[self.name][:] = self.cells(rows.slots.samples)

    def cells(self, samples: np.ndarray) -> np.ndarray:
        """Returns these samples' values. A list among them is the caller's to change."""
        values: np.ndarray = self._values[samples]
        if values.dtype == object:
            for row, value in enumerate(values.tolist()):  # Two rows of one sample must not share a copy.
                values[row] = copy.deepcopy(value)
        return values

    def of(self, sample: int) -> Any:
        """Returns one sample's value, as a plain Python one."""
        value = self._values[sample]
        return copy.deepcopy(value) if self._values.dtype == object else value.tolist()


def _shared_classes(columns: Sequence[Column]) -> list[str] | None:
    """Returns the classes' names, if all sources have some.

    Sources that list them differently get one sorted list, or two classes would share a number.
    """
    if any(column.classes is None for column in columns):
        return None
    first, *others = (list(column.classes or ()) for column in columns)
    if all(other == first for other in others):
        return first
    return sorted(set(first).union(*others))


def _renumbered(column: Column, classes: list[str] | None) -> np.ndarray:
    """Returns a column's values, with any class numbers changed to indexes in `classes`."""
    if classes is None or list(column.classes or ()) == classes:
        return column.values()
    return typed(translated(column.texts(), {name: number for number, name in enumerate(classes)}))


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    """Joins the sources' cells. Those of different types become objects, since NumPy would convert them silently."""
    if len({part.dtype for part in parts}) > 1:
        parts = [part.astype(object) for part in parts]
    return np.concatenate(parts)


def _stable_bytes(cells: list[Any]) -> bytes:
    """Returns bytes that stand for the cells in every run. Unknown objects are left out, as they show their address."""

    def stable(cell: Any) -> Any:
        if isinstance(cell, np.ndarray):
            return cell.tobytes()
        return cell if isinstance(cell, (str, int, float, list, dict, datetime.date)) else None

    return ascii(list(map(stable, cells))).encode()


def _typed(cells: list[Any], where: Where) -> np.ndarray:
    """Returns cells as one array of numbers if they are single numbers or arrays of one shape, and else as objects."""
    forms = list(map(_form, cells))
    distinct = set(filter(None, forms))
    shapes = {form.shape for form in distinct}
    are_numbers = shapes == {()}
    are_like_arrays = len(shapes) == 1 and None not in forms
    if not (are_numbers or are_like_arrays):
        return _as_objects(cells, where)

    example, first = next((cell, form) for cell, form in zip(cells, forms) if form)
    for index, form in enumerate(forms):
        if form is None or (form.kind == "b") != (first.kind == "b"):
            problem = "has no value" if cells[index] is None else f"holds {cells[index]!r:.40}"
            raise DatasetError(f"{where(index)} {problem}, but elsewhere it holds such as {example!r:.40}")
    dtype = _DTYPES[first.kind]
    if any(form.kind == "f" for form in distinct):
        # Single numbers keep their precision for `Captions.function`. Arrays may be many, and are only ever delivered.
        dtype = np.float64 if are_numbers else np.float32
    with np.errstate(over="ignore"):  # `_check_finite` names the cell.
        values: np.ndarray = np.array(cells, dtype)
    return values


def _as_objects(cells: list[Any], where: Where) -> np.ndarray:
    objects = np.empty(len(cells), object)
    for index, cell in enumerate(cells):
        if isinstance(cell, Content):
            raise DatasetError(f"{where(index)} holds a picture or a large array; name it in images= or latents=")
        objects[index] = cell.tolist() if isinstance(cell, np.ndarray) else cell
    return objects


def _check_finite(values: np.ndarray, cells: np.ndarray, where: Where) -> None:
    """Refuses floats that float32 cannot hold. `cells` are the values as the dataset has them."""
    if values.dtype.kind != "f":
        return
    fits = (np.abs(values.reshape(len(cells), -1)) <= _LARGEST_FLOAT32).all(axis=1)
    if not fits.all():
        index = int(fits.argmin())
        raise DatasetError(f"{where(index)} holds {cells.item(index)!r:.40}, which is no finite float32")


def _form(cell: Any) -> _Form | None:
    """Returns a cell's form, or None if no tensor can hold it. Numbers beyond int64 stay in a list."""
    if type(cell) in _SCALAR_FORMS:
        return _SCALAR_FORMS[type(cell)]
    if type(cell) is int:
        return _WHOLE_NUMBER if -(2**63) <= cell < 2**63 else None
    if isinstance(cell, Mapping):
        return None
    try:
        array = np.asarray(cell)
    except ValueError:  # Its rows differ in length.
        return None
    kind = array.dtype.kind
    if kind == "u" and array.max(initial=0) < 2**63:
        kind = "i"
    return _Form(kind, array.shape) if kind in _DTYPES and array.size else None
