"""Keys from a column, and tables that are joined by key."""

from __future__ import annotations

import os
import posixpath
from typing import Any, Iterator, Sequence

from loaders.errors import DatasetError
from loaders.sources.columns.lookup import Column, Columns
from loaders.sources.index import Index, PathColumn
from loaders.sources.layouts.records import USUAL_FILE_COLUMNS
from loaders.sources.records.opening import records_table
from loaders.sources.request import EVERY_COLUMN
from loaders.sources.tables.read import read_table
from loaders.sources.tables.table import Table

KEY_COLUMNS = ("key", "__key__", "id", "uid")


def key_column(index: Index, column: Column) -> PathColumn:
    keys = _spelled(column)
    rows: dict[str, int] = {}
    for row in index.usable().tolist():
        if not keys[row]:
            raise DatasetError(f"{column.where(row)} has no value, so it cannot be the key")
        if rows.setdefault(keys[row], row) != row:
            raise DatasetError(
                f"{column.where(row)} holds {keys[row]!r}, as does {column.place(rows[keys[row]])}; keys must differ"
            )
    return PathColumn(keys)


def joined_rows(
    join: Any, index: Index, own: Columns, key: str | None, wanted: Sequence[str]
) -> tuple[Table, list[int], list[str]]:
    """The table, its row for each sample or else -1, and notes on what did not match."""
    usual = (*filter(None, [key]), *KEY_COLUMNS, *USUAL_FILE_COLUMNS)
    table = _joined_table(join, usual, wanted, index.encoding)
    name = next(filter(None, map(table.find, usual)), None)
    if name is None:
        raise DatasetError(
            f"{table.path} needs a column of keys, named {usual[0]!r}, but has {list(table.columns)}; "
            "Source(key=) names a column that both sides have"
        )
    column = Column(name, table.columns[name], table.where)
    rows: dict[str, int] = {}
    for row, text in enumerate(_spelled(column)):
        if not text or rows.setdefault(text, row) != row:
            cause = f"holds {text!r}, as does {table.where(rows[text])}" if text else "has no value"
            raise DatasetError(f"{column.where(row)} {cause}; a joined table needs one row for each key")
    keys = _best_form(index, own, name, rows)
    found, usable = [rows.get(text, -1) for text in keys], index.usable().tolist()
    owners: dict[int, int] = {}
    for row in usable:
        owner = owners.setdefault(found[row], row) if found[row] >= 0 else row
        if owner != row and index.keys[owner] != index.keys[row]:
            both = f"{index.keys[owner]} or {index.keys[row]}"
            raise DatasetError(
                f"{column.where(found[row])} holds {keys[row]!r}, which could mean {both}; write it in full"
            )
    if not owners:
        raise DatasetError(
            f"no key in {table.path}, such as {next(iter(rows), '')!r}, belongs to a sample, such as "
            f"{index.names[usable[0]]!r}; Source(key=) names the column to join by"
        )
    notes = []
    if lacking := [row for row in usable if found[row] < 0]:
        notes.append(f"{len(lacking):,} samples have no row in {table.path}, such as {index.names[lacking[0]]!r}")
    if spare := sorted(set(rows.values()).difference(found)):
        example = f"{table.where(spare[0])}, {column.cells[spare[0]]!r}"
        notes.append(f"{len(spare):,} joined rows match no sample, such as {example}")
    return table, found, notes


def _joined_table(join: Any, usual: Sequence[str], wanted: Sequence[str], encoding: str | None) -> Table:
    is_file = isinstance(join, (str, os.PathLike))
    return read_table(join, usual, (*wanted, EVERY_COLUMN), encoding) if is_file else records_table(join)


def _best_form(index: Index, own: Columns, name: str, rows: dict[str, int]) -> list[str]:
    """The spelling of the samples' keys that the table uses."""
    best: tuple[int, list[str]] = (-1, [])
    for keys in _forms(index, own, name):
        count = len(rows.keys() & keys)
        best = max(best, (count, keys), key=lambda each: each[0])
        if count == min(len(rows), len(keys)):
            break
    return best[1]


def _forms(index: Index, own: Columns, name: str) -> Iterator[list[str]]:
    yield (keys := list(index.names))
    if index.ids is not None:
        return
    for other in dict.fromkeys((name, "__key__")):
        if index.records and index.records.find(other) and other not in index.records.embedded:
            yield _spelled(own[other])
    yield [posixpath.splitext(key)[0] for key in keys]
    yield (names := list(map(posixpath.basename, keys)))
    yield [posixpath.splitext(each)[0] for each in names]


def _spelled(column: Column) -> list[str]:
    """A whole number is the same key whether a table holds it as a number or as text."""
    keys = []
    for row, cell in enumerate(column.cells):
        cell = int(cell) if isinstance(cell, float) and cell.is_integer() else cell
        if cell is not None and (isinstance(cell, bool) or not isinstance(cell, (str, int)) or "\0" in str(cell)):
            raise DatasetError(f"{column.where(row)} holds {cell!r:.40}, but a key must be text or a whole number")
        keys.append("" if cell is None else str(cell).strip())
    return keys
