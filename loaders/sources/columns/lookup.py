"""Finds a column by name: in a joined table, in the layout's own records, or in the files beside the samples."""

from __future__ import annotations

import json
import posixpath
import re
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np

from loaders.checks import suggestion
from loaders.errors import DatasetError, MissingColumn
from loaders.sources.columns.beside import FilesBeside
from loaders.sources.index import Index
from loaders.sources.splits import is_split_folder
from loaders.sources.tables.arrow_cells import IN_LISTS
from loaders.sources.tables.table import Table

LABEL = "label"
CLASS_NAME = "{label_name}"
_CLASS_COLUMNS = ("cls", "class", "cls2")
_MEANT_AS_VALUE = re.compile(r"(?i)[-+]?[.,]?\d[\d.,\s]*(e[-+]?\d+)?|true|false|\[.*\]")
_MAYBE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")


class Column(NamedTuple):
    """A cell for each row of an index, which is None where a sample has none."""

    name: str
    cells: Sequence[Any]
    place: Callable[[int], str]  # of a row, for messages
    is_spelled: bool = False  # as in a CSV file, where a number is text too
    classes: Sequence[str] | None = None  # the names of its numbers
    has_lines: bool = False  # Each line of a cell is a caption of its own.

    def where(self, row: int) -> str:
        return f"{self.place(row)}: the column {self.name!r}"

    def values(self) -> Sequence[Any]:
        return _parsed(self) if self.is_spelled else self.cells

    def texts(self) -> Sequence[Any]:
        """With classes by name, and arrays as lists."""
        if self.classes is None:
            return as_lists(self.cells)
        return translated(self.cells, dict(enumerate(self.classes)))


def as_lists(cells: Sequence[Any]) -> Sequence[Any]:
    if np.ndarray not in set(map(type, cells)):
        return cells
    return [cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in cells]


def translated(cells: Sequence[Any], table: Mapping[Any, Any]) -> list[Any]:
    """A cell is one class, or a list of them."""
    return [list(map(table.get, cell)) if isinstance(cell, list) else table.get(cell) for cell in as_lists(cells)]


class Columns:
    """`index` is as its layout gave it."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._joined: tuple[Table, Sequence[int]] | None = None
        self.beside = FilesBeside(index)
        self.used_of_joined: dict[str, Sequence[Any]] = {}
        self._found: dict[str, Column | None] = {}

    def __getitem__(self, name: str) -> Column:
        column = self.find(name)
        if column is None:
            names, table = self.names(), self._index.records
            raise MissingColumn(
                f"{table.where(0) if table else self._index.root}: no column {name!r} here or below; "
                f"the columns are {names}{suggestion(name, names)}"
            )
        if all(cell is None for cell in column.cells):
            raise MissingColumn(f"{column.place(0)}: no record has a value for {name!r}, here or below")
        return column

    def join(self, table: Table, rows: Sequence[int]) -> None:
        """`rows` has the table's row for each of the index's, or else -1. Its columns come before the layout's own."""
        self._joined, self._found = (table, rows), {}

    def names(self) -> list[str]:
        tables = [*(self._joined or ())[:1], self._index.records or self.beside.records()]
        return list(dict.fromkeys([*(name for table in tables for name in table.columns), "key", "stem", "folder"]))

    def find(self, name: str) -> Column | None:
        """Dots step into nested records, unless a column has that very name."""
        if name not in self._found:
            outer, dot, inner = name.rpartition(".")
            column = self._plain(name) or (self._label() if name == LABEL else None)
            if column is None and name == CLASS_NAME[1:-1] and (label := self.find(LABEL)) and label.classes:
                column = Column(name, label.texts(), label.place)
            if column is None and dot and (whole := self.find(outer)):
                cells = [cell.get(inner) if isinstance(cell, Mapping) else None for cell in whole.cells]
                column = Column(name, cells, whole.place)
                if self._index.records:
                    column = _with_classes(column, self._index.records)
            self._found[name] = column
        return self._found[name]

    def _plain(self, name: str) -> Column | None:
        index = self._index
        if self._joined and (column := _of_table(self._joined[0], name)):
            rows, place = self._joined[1], column.place
            cells = self.used_of_joined[name] = [column.cells[row] if row >= 0 else None for row in rows]
            return column._replace(
                cells=cells,
                place=lambda row: (
                    place(rows[row]) if rows[row] >= 0 else f"{index.key_path(row)}, which has no joined row"
                ),
            )
        if index.records and (column := _of_table(index.records, name)):
            return column
        if index.is_loose and (found := self.beside.texts(name)):
            return Column(name, found[0], found[1].__getitem__, is_spelled=True, has_lines=True)
        if index.is_loose and (column := _of_table(self.beside.records(), name)):
            return column
        derived = _FROM_KEYS.get(name)
        return derived and Column(name, list(map(derived, index.keys)), index.key_path)

    def _label(self) -> Column | None:
        """A lone ClassLabel, a `.cls` file, or else the class folders as torchvision numbers them."""
        table = self._index.records
        labelled = [name for name in table.classes if name in table.columns] if table else []
        for name in labelled if len(labelled) == 1 else _CLASS_COLUMNS:
            if column := self._plain(name):
                return column
        paths, depth = [key.split("/")[:-1] for key in self._index.keys], 0
        # A level of splits holds no classes, and nor does a lone folder such as images/.
        while any(path[depth + 1 :] for path in paths):
            names = {path[depth] if path[depth:] else "" for path in paths}
            if len(names) > 1 and not all(map(is_split_folder, names)):
                break
            depth += 1
        folders = [path[depth : depth + 1] for path in paths]
        classes = sorted({folder for found in folders for folder in found})
        numbers = {name: number for number, name in enumerate(classes)}
        cells = [numbers[found[0]] if found else None for found in folders]
        return Column(LABEL, cells, self._index.key_path, classes=classes) if classes and self._index.is_loose else None


_FROM_KEYS: dict[str, Callable[[str], str]] = {
    "key": str,
    "stem": lambda key: posixpath.splitext(posixpath.basename(key))[0],
    "folder": lambda key: posixpath.basename(posixpath.dirname(key)),
}


def _of_table(table: Table, wanted: str) -> Column | None:
    name = table.find(wanted) or table.find(f"{wanted}.txt")
    if name is None:
        return None
    column = Column(name, table.columns[name], table.where, table.holds_only_text or name in table.spelled)
    return _with_classes(column, table)


def _with_classes(column: Column, table: Table) -> Column:
    if classes := table.classes.get(column.name):  # -1 marks a sample with no label.
        return column._replace(cells=[None if cell == -1 else cell for cell in column.cells], classes=classes)
    return column._replace(classes=table.classes.get(column.name + IN_LISTS))


def _parsed(column: Column) -> Sequence[Any]:
    """Text holds values if most of it spells them, unless an id such as 007 must keep its zeros."""
    texts = list(filter(None, column.cells))
    if 2 * sum(map(bool, map(_MEANT_AS_VALUE.fullmatch, texts))) <= len(texts) or any(
        map(re.compile(r"0\d").match, texts)
    ):
        return column.cells
    pointed = [text for text in texts if "." in text]
    doubtful = set(pointed) if len(pointed) < len(texts) and all(map(_MAYBE_THOUSANDS.fullmatch, pointed)) else ()
    values = []
    for row, cell in enumerate(column.cells):
        spelled = (cell or "null").lower() if not cell or cell.isalpha() else cell  # Spreadsheets write TRUE.
        try:
            values.append(json.loads("unclear" if cell in doubtful else spelled))
        except (ValueError, RecursionError):
            raise DatasetError(
                f"{column.where(row)} holds {cell!r:.40}, which is no plain number. Write "
                "numbers as 1000 or 1.5, with no mark between thousands"
            ) from None
    return values
