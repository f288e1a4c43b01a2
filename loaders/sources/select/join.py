"""Adds another table's columns to the samples, by their identity or by a column that both sides have."""

from __future__ import annotations

import itertools
import os
import posixpath
from typing import Any, Iterable, Iterator

import numpy as np

from loaders.errors import DatasetError
from loaders.sources.account import Caution
from loaders.sources.columns import KEY_COLUMNS, USUAL_FILE_COLUMNS, Column, Columns, typed
from loaders.sources.select.identity import (
    all_picture_paths,
    clash_of_pictures,
    first_clash,
    hashes_of,
    repeated,
    spelled_keys,
)
from loaders.sources.select.lookup import Lookup
from loaders.sources.table import SampleTable
from loaders.sources.tables.read import read_table
from loaders.sources.tables.records import open_records

_NO_ROW = -1
_IDS = ("id", "uid")  # Such a column may only count its own table's rows.
_NAMES_IN_SHARDS = (*KEY_COLUMNS, "image_id", "file_name")  # the columns by which shards name their samples


def read_joined(path_or_records: Any, key: str | None, encoding: str | None) -> Columns:
    """Returns the columns of what the user gave as `join`."""
    if isinstance(path_or_records, (str, os.PathLike)):
        return read_table(path_or_records, _key_names(key), encoding)
    return open_records(path_or_records).columns()


class Join:
    """Matches a table's rows with the samples, and is then a layer of their `Lookup`.

    `key` is the user's. Without one, a column is chosen that the samples have too, or else one that names their files.
    """

    def __init__(self, other: Columns, table: SampleTable, lookup: Lookup, key: str | None) -> None:
        self.other = other
        self.names = other.names
        self.used: dict[str, Column] = {}  # the columns that have been asked for, with a cell for each sample
        self._table = table
        key_names = _key_names(key)
        candidates = [name for name in dict.fromkeys(map(other.name_of, key_names)) if name]
        if not candidates:
            raise DatasetError(
                f"{other.path} needs a column of keys, named {key_names[0]!r}, but has {other.names}; "
                "Source(key=) names a column that both sides have"
            )
        # `rows` has each sample's row in the other table, or -1.
        if key is None:
            self._index, self.rows = _best_match(other, candidates, table, lookup)
        else:
            self._index = _KeyIndex(other[candidates[0]])
            self.rows = self._index.rows_of(lookup.keys)

    def check(self) -> list[str]:
        """Refuses a join that is ambiguous or matches nothing. Returns notes on what it did not match."""
        table = self._table
        keys = self._index.keys
        is_usable = table.is_usable()
        matched = np.flatnonzero(is_usable & (self.rows != _NO_ROW))
        unmatched = np.flatnonzero(is_usable & (self.rows == _NO_ROW))
        notes: list[str] = []
        if len(unmatched):
            example = table.keys[unmatched[0]]
            if not len(matched):
                raise DatasetError(
                    f"no key in {self.other.path}, such as {keys[0]!r}, belongs to a sample, such as "
                    f"{example!r}. A row's number is no key; Source(key=) names the column to join by"
                )
            notes.append(Caution(f"{len(unmatched):,} samples have no row in {self.other.path}, such as {example!r}"))

        uses = np.bincount(self.rows[matched], minlength=len(keys))
        sharing = matched[uses[self.rows[matched]] > 1]
        if clash := clash_of_pictures(table, sharing, self.rows[sharing].tolist()):
            row = self.rows.item(clash[0])
            both = " or ".join(map(table.names.__getitem__, clash))
            raise DatasetError(
                f"{self._index.column.where(row)} holds {keys[row]!r}, which could mean {both}; write it in full"
            )

        spare = np.flatnonzero(uses == 0)
        if len(spare):
            row = spare[0]
            notes.append(
                f"{len(spare):,} joined rows match no sample, such as {self.other.name_row(row)}, {keys[row]!r}"
            )
        return notes

    def find(self, name: str) -> Column | None:
        """Returns a joined column, and notes it as used. For a nested one, the column that holds it is noted."""
        column = self.peek(name)
        if not column:
            return None
        outer_name, is_nested, _ = name.rpartition(".")
        if is_nested and not self.other.name_of(name):
            self.used[outer_name] = self.peek(outer_name) or column
        else:
            self.used[name] = column
        return column

    def peek(self, name: str) -> Column | None:
        """Returns what `find` does, but saved state does not come to depend on the column."""
        column = self.other.find(name)
        return column and column.take(self.rows, self._name_in_message)

    def _name_in_message(self, sample_row: int) -> str:
        joined_row = self.rows.item(sample_row)
        if joined_row == _NO_ROW:
            return f"{self._table.first_path(sample_row)}, which has no joined row"
        return self.other.name_row(joined_row)


class _KeyIndex:
    """Finds a joined table's rows by one of its columns. It refuses a column with a missing or a repeated key."""

    def __init__(self, column: Column) -> None:
        keys = spelled_keys(column)
        if not all(keys):
            raise DatasetError(f"{column.where(keys.index(''))} has no value; a joined table needs a key in each row")
        self.column = column
        self.keys = keys
        self._hashes = hashes_of(keys)
        rows = repeated(self._hashes).tolist()
        if clash := first_clash(map(keys.__getitem__, rows), rows):
            first, second = (rows[position] for position in clash)
            raise DatasetError(
                f"{column.where(second)} holds {keys[second]!r}, as does {column.name_row(first)}; "
                "a joined table needs one row for each key"
            )

    def rows_of(self, keys: Iterable[str]) -> np.ndarray:
        """Returns the row that has each of these keys, or -1."""
        queries = typed(list(keys))
        query_hashes = hashes_of(queries)
        # The search is quickest with both sides sorted.
        query_order = np.argsort(query_hashes)
        row_order = np.argsort(self._hashes)
        nearest = self._hashes[row_order].searchsorted(query_hashes[query_order]).clip(max=len(row_order) - 1)
        rows = np.empty(len(queries), np.int64)
        rows[query_order] = row_order[nearest]
        rows[self._hashes[rows] != query_hashes] = _NO_ROW

        shares_only_its_hash = (rows != _NO_ROW) & (typed(self.keys)[rows] != queries)
        for position in np.flatnonzero(shares_only_its_hash):
            key = queries[position]
            rows[position] = self.keys.index(key) if key in self.keys else _NO_ROW
        return rows


def _key_names(key: str | None) -> tuple[str, ...]:
    """Returns the names that a joined table's column of keys may have, the likeliest first."""
    usual = (*KEY_COLUMNS, *USUAL_FILE_COLUMNS)
    return (key, *usual) if key else usual


def _best_match(
    other: Columns, candidates: list[str], table: SampleTable, lookup: Lookup
) -> tuple[_KeyIndex, np.ndarray]:
    """Returns the column of keys to join by, and the row that it gives each sample.

    That is the first column that matches any sample, or a later one that agrees with it and matches more. Those that
    the samples have too come first. A bare id comes last.
    """
    candidates.sort(key=lambda name: (name.lower() in _IDS, not lookup.stored(name)))
    best_index = None
    best_rows = np.full(len(table), _NO_ROW)
    for name in candidates:
        try:
            index = _KeyIndex(other[name])
        except DatasetError:  # It cannot serve as a key.
            continue
        rows = _match(index, table, lookup)
        agrees = ((best_rows == _NO_ROW) | (best_rows == rows)).all()
        if agrees and _count(rows) > _count(best_rows):
            best_index = index
            best_rows = rows
        if _is_complete(best_rows, index):
            break
    return best_index or _KeyIndex(other[candidates[0]]), best_rows


def _match(index: _KeyIndex, table: SampleTable, lookup: Lookup) -> np.ndarray:
    """Returns each sample's row, by whichever way of naming the samples matches the most of one column of keys."""
    by_full_key = np.full(len(table), _NO_ROW) if table.is_numbered else index.rows_of(table.keys)

    def with_full_keys(rows: np.ndarray) -> np.ndarray:
        """A sample's full key always counts, and its row then serves no other."""
        rows = np.where(np.isin(rows, by_full_key), _NO_ROW, rows)
        return np.where(by_full_key == _NO_ROW, rows, by_full_key)

    best = by_full_key
    name = index.column.name
    holds_files = lookup.dataset and lookup.dataset.name_of(name) in lookup.dataset.embedded
    if not holds_files and (same_column := lookup.stored(name)):
        by_column = index.rows_of(spelled_keys(same_column))
        if name.lower() in _IDS and _count(by_column):
            return by_column
        best = with_full_keys(by_column)
        if name.lower() in KEY_COLUMNS and _count(by_column):
            return best
    for spellings in _spellings(name, table, lookup):
        if _is_complete(best, index):
            break
        best = max(best, with_full_keys(index.rows_of(spellings)), key=_count)
    return best


def _spellings(key_name: str, table: SampleTable, lookup: Lookup) -> Iterator[Iterable[str]]:
    """Yields the ways in which a table's column of this name may name the samples. A row's number is none of them."""
    paths = all_picture_paths(table)
    from_root = table.names if table.reader.is_loose else paths
    file_names = list(map(posixpath.basename, paths))
    for spellings in (paths, from_root, file_names):
        yield spellings
        yield (posixpath.splitext(spelling)[0] for spelling in spellings)
    if table.reader.window and lookup.dataset:  # Shards also name their samples in columns.
        names = ["__key__"] if key_name.lower() in _IDS else _NAMES_IN_SHARDS
        columns = filter(None, map(lookup.dataset.find, names))
        yield from map(spelled_keys, itertools.islice(columns, 2))


def _count(rows: np.ndarray) -> int:
    """Returns how many samples have a row."""
    return int(np.count_nonzero(rows != _NO_ROW))


def _is_complete(rows: np.ndarray, index: _KeyIndex) -> bool:
    """Whether as many samples have a row as the shorter of the two tables is long."""
    return _count(rows) >= min(len(index.keys), len(rows))
