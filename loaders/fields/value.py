"""The field of one column of a source's records, such as a label or a score."""

from __future__ import annotations

import copy
import json
import re
from typing import Any, Callable, Mapping, Sequence

import numpy as np
import torch

from loaders.errors import DatasetError, SettingError
from loaders.fields.field import Entry, Field, Name, Rows
from loaders.sources.index import Catalog, Index
from loaders.sources.tables.table import Table

_DTYPES = {"b": np.bool_, "i": np.int64, "f": np.float32}  # by NumPy's letter for a kind of number
_MEANT_AS_VALUE = re.compile(r"(?i)[-+]?[.,]?\d[\d.,\s]*(e[-+]?\d+)?|true|false|\[.*\]")
_MAYBE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")


class Value(Field):
    """Whole numbers arrive as int64, other numbers as float32, truth values as bool, and arrays of one shape stacked.

    Anything else arrives as a list. `columns` names the column in each of the catalog's sources.
    """

    def __init__(self, name: str, columns: Sequence[str], catalog: Catalog) -> None:
        self._name, self._columns = name, list(columns)
        cells: list[Any] = []
        samples: list[int] = []
        for start, index, column in zip(catalog.starts, catalog.indexes, columns):
            own, usable = _cells(index, column), index.usable()
            cells += map(own.__getitem__, usable.tolist())
            samples += (start + usable).tolist()

        def where(cell: int) -> str:
            source, index, row = catalog.find(samples[cell])
            return f"{index.records.where(row)}: the column {columns[source]!r}"

        values = _typed(cells, where)
        self._values = np.zeros((catalog.starts[-1], *values.shape[1:]), values.dtype)
        self._values[samples] = values

    def entries(self, shape: Any) -> dict[Name, Entry]:
        if self._values.dtype == object:
            return {self._name: Entry()}
        return {self._name: Entry(self._values.shape[1:], torch.from_numpy(self._values).dtype)}

    def fingerprint(self) -> dict[str, Any]:
        return {f"column {self._name}": self._columns}

    def fill(self, rows: Rows) -> None:
        # A list in a batch is the caller's to change.
        rows.arrays[self._name][:] = copy.deepcopy(self._values[rows.slots.samples])


def _cells(index: Index, column: str) -> list[Any]:
    """Dots step into nested records, unless a column has that very name."""
    table: Table | None = index.records
    if table is None:
        raise SettingError(f"{index.root} is in the {index.layout} layout, which has no table to take {column!r} from")
    outer, *inner = [column] if column in table.columns else column.split(".")
    cells = table.column(outer)
    if table.holds_only_text:
        cells = _parsed(cells, table, outer)
    for name in inner:
        cells = [cell.get(name) if isinstance(cell, Mapping) else None for cell in cells]
    if all(cell is None for cell in cells):
        raise DatasetError(f"{table.where(0)}: no record has a value for {column!r}, here or below")
    return cells


def _parsed(cells: list[Any], table: Table, column: str) -> list[Any]:
    """A CSV file's column holds values if most of it spells them, unless an id such as 007 must keep its zeros."""
    texts = list(filter(None, cells))
    if 2 * sum(map(bool, map(_MEANT_AS_VALUE.fullmatch, texts))) <= len(texts) or any(
        map(re.compile(r"0\d").match, texts)
    ):
        return cells
    pointed = [text for text in texts if "." in text]
    doubtful = set(pointed) if len(pointed) < len(texts) and all(map(_MAYBE_THOUSANDS.fullmatch, pointed)) else ()
    values = []
    for row, cell in enumerate(cells):
        spelled = (cell or "null").lower() if not cell or cell.isalpha() else cell  # Spreadsheets write TRUE.
        try:
            values.append(json.loads("unclear" if cell in doubtful else spelled))
        except (ValueError, RecursionError):
            raise DatasetError(
                f"{table.where(row)}: the column {column!r} holds {cell!r:.40}, which is no plain number. Write "
                "numbers as 1000 or 1.5, with no mark between thousands"
            ) from None
    return values


def _typed(cells: list[Any], where: Callable[[int], str]) -> np.ndarray:
    forms = list(map(_form, cells))
    distinct = set(filter(None, forms))
    shapes = {shape for _, shape in distinct}
    if shapes != {()} and (len(shapes) != 1 or None in forms):
        objects = np.empty(len(cells), object)
        for place, cell in enumerate(cells):
            objects[place] = cell
        return objects
    first, (first_kind, _) = next((place, form) for place, form in enumerate(forms) if form)
    for place, form in enumerate(forms):
        if form is None or (form[0] == "b") != (first_kind == "b"):
            found = "has no value" if cells[place] is None else f"holds {cells[place]!r:.40}"
            raise DatasetError(f"{where(place)} {found}, but elsewhere it holds such as {cells[first]!r:.40}")
    kinds = {kind for kind, _ in distinct}
    with np.errstate(over="ignore"):
        values: np.ndarray = np.array(cells, _DTYPES["f" if "f" in kinds else first_kind])
    for place in np.flatnonzero(~np.isfinite(values.reshape(len(cells), -1)).all(axis=1)).tolist():
        raise DatasetError(f"{where(place)} holds {cells[place]!r:.40}, which is no finite float32")
    return values


def _form(cell: Any) -> tuple[str, tuple[int, ...]] | None:
    """The kind of number and the shape, of a cell that a tensor can hold. Numbers beyond int64 stay in a list."""
    if cell is None or isinstance(cell, (str, Mapping)):
        return None
    try:
        array = np.asarray(cell)
    except ValueError:  # Its rows differ in length.
        return None
    kind = "i" if array.dtype.kind == "u" and array.max(initial=0) < 2**63 else array.dtype.kind
    return (kind, array.shape) if kind in _DTYPES and array.size else None
