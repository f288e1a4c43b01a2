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
from loaders.sources.select.identity import clash_of_pictures, first_clash, hashes_of, repeated, spelled_keys
from loaders.sources.select.lookup import Lookup
from loaders.sources.table import SampleTable
from loaders.sources.tables.read import read_table
from loaders.sources.tables.records import open_records

_IDS = ("id", "uid")
_OWN_NAMES = (*KEY_COLUMNS, "image_id", "file_name")  # what shards call their samples


def read_joined(given: Any, key: str | None, encoding: str | None) -> Columns:
    if isinstance(given, (str, os.PathLike)):
        return read_table(given, _usual(key), encoding)
    return open_records(given).columns()


def _usual(key: str | None) -> tuple[str, ...]:
    return (*filter(None, [key]), *KEY_COLUMNS, *USUAL_FILE_COLUMNS)


class Join:
    """Matches a table's rows with the samples, and is then a layer of their `Lookup`.

    `key` is the user's. Without one, a column is chosen that the samples have too, or else one that names their files.
    """

    def __init__(self, other: Columns, table: SampleTable, lookup: Lookup, key: str | None) -> None:
        self.other = other
        self._table = table
        self.names = other.names
        self.used: dict[str, Column] = {}
        candidates = list(dict.fromkeys(filter(None, map(other.name_of, _usual(key)))))
        if not candidates:
            raise DatasetError(
                f"{other.path} needs a column of keys, named {_usual(key)[0]!r}, but has {other.names}; "
                "Source(key=) names a column that both sides have"
            )
        if key is None:
            self.rows = self._best_match(candidates, lookup)  # for each sample, or -1
        else:
            self._go_by(candidates[0])
            self.rows = self._rows_of(lookup.keys)

    def _go_by(self, name: str) -> None:
        """Takes one of the table's columns for its keys."""
        self._column = self.other[name]
        self._keys = spelled_keys(self._column)
        self._hashes = hashes_of(self._keys)
        self._check_keys()

    def _best_match(self, candidates: list[str], lookup: Lookup) -> np.ndarray:
        """Goes by the first column that matches any sample, or by a later one that agrees with it and matches more.

        A bare id may only count the table's own rows, so it comes last.
        """
        candidates.sort(key=lambda name: (name.lower() in _IDS, not lookup.stored(name)))
        best = np.full(len(self._table), -1)
        chosen = None
        for name in candidates:
            try:
                self._go_by(name)
            except DatasetError:  # It cannot serve as a key.
                continue
            rows = self._matched(lookup)
            if _count(rows) > _count(best) and ((best < 0) | (best == rows)).all():
                best = rows
                chosen = name
            if _count(best) >= min(self.other.count, len(self._table)):
                break
        if name != chosen:
            self._go_by(chosen or candidates[0])
        return best

    def _check_keys(self) -> None:
        keys = self._keys
        if not all(keys):
            where = self._column.where(keys.index(""))
            raise DatasetError(f"{where} has no value; a joined table needs a key in each row")
        rows = repeated(self._hashes).tolist()
        if clash := first_clash(map(keys.__getitem__, rows), rows):
            first, row = (rows[place] for place in clash)
            raise DatasetError(
                f"{self._column.where(row)} holds {keys[row]!r}, as does {self.other.place(first)}; "
                "a joined table needs one row for each key"
            )

    def _rows_of(self, spellings: Iterable[str]) -> np.ndarray:
        """Returns the row that has each of these keys, or -1."""
        wanted = typed(list(spellings))
        hashes = hashes_of(wanted)
        ours, theirs = np.argsort(hashes), np.argsort(self._hashes)
        rows = np.empty(len(wanted), np.int64)
        rows[ours] = theirs[self._hashes[theirs].searchsorted(hashes[ours]).clip(max=len(theirs) - 1)]
        rows[self._hashes[rows] != hashes] = -1
        for place in np.flatnonzero((rows >= 0) & (typed(self._keys)[rows] != wanted)):  # Two keys share a hash.
            rows[place] = self._keys.index(wanted[place]) if wanted[place] in self._keys else -1
        return rows

    def _matched(self, lookup: Lookup) -> np.ndarray:
        table = self._table
        by_key = np.full(len(table), -1) if table.is_numbered else self._rows_of(table.keys)

        def with_keys(found: np.ndarray) -> np.ndarray:
            """A sample's full key always counts, and its row then serves no other."""
            return np.where(by_key >= 0, by_key, np.where(np.isin(found, by_key), -1, found))

        name = self._column.name
        is_content = lookup.own and lookup.own.name_of(name) in lookup.own.embedded
        best = by_key
        if not is_content and (own := lookup.stored(name)):
            best = self._rows_of(spelled_keys(own))
            if name.lower() in KEY_COLUMNS and _count(best):
                return best if name.lower() in _IDS else with_keys(best)
            best = with_keys(best)
        for spellings in self._spellings(lookup):
            if _count(best) >= min(len(self._keys), len(table)):
                break
            best = max(best, with_keys(self._rows_of(spellings)), key=_count)
        return best

    def _spellings(self, lookup: Lookup) -> Iterator[Iterable[str]]:
        """Yields the ways in which a table may name the samples. A row's number is none of them."""
        table = self._table
        paths = table.reader.picture_paths(table, np.arange(len(table)))
        for spellings in (paths, table.names if table.reader.is_loose else paths, list(map(posixpath.basename, paths))):
            yield spellings
            yield (posixpath.splitext(each)[0] for each in spellings)
        if table.reader.window:
            names = _OWN_NAMES if self._column.name.lower() not in _IDS else ["__key__"]
            yield from map(spelled_keys, itertools.islice(filter(None, map(lookup.own.find, names)), 2))

    def check(self) -> list[str]:
        """Refuses a join that is ambiguous or matches nothing. Returns notes on what it did not match."""
        table, other, column = self._table, self.other, self._column
        is_usable = table.is_usable()
        matched = np.flatnonzero(is_usable & (self.rows >= 0))
        lacking = np.flatnonzero(is_usable & (self.rows < 0))
        uses = np.bincount(self.rows[matched], minlength=other.count)
        if len(lacking) and not len(matched):
            raise DatasetError(
                f"no key in {other.path}, such as {self._keys[0]!r}, belongs to a sample, such as "
                f"{table.keys[lacking[0]]!r}. A row's number is no key; Source(key=) names the column to join by"
            )
        shared = matched[uses[self.rows[matched]] > 1]
        if clash := clash_of_pictures(table, shared, self.rows[shared].tolist()):
            row = self.rows.item(clash[0])
            both = " or ".join(map(table.names.__getitem__, clash))
            raise DatasetError(
                f"{column.where(row)} holds {self._keys[row]!r}, which could mean {both}; write it in full"
            )
        notes: list[str] = []
        if len(lacking):
            notes.append(
                Caution(f"{len(lacking):,} samples have no row in {other.path}, such as {table.keys[lacking[0]]!r}")
            )
        if len(spare := np.flatnonzero(uses == 0)):
            example = f"{other.place(spare[0])}, {self._keys[spare[0]]!r}"
            notes.append(f"{len(spare):,} joined rows match no sample, such as {example}")
        return notes

    def find(self, name: str) -> Column | None:
        if column := self.peek(name):
            outer = name if self.other.name_of(name) or "." not in name else name.rpartition(".")[0]
            self.used[outer] = column if outer == name else self.peek(outer) or column
        return column

    def peek(self, name: str) -> Column | None:
        """Like `find`, but saved state does not come to depend on the column."""
        column = self.other.find(name)
        return column and column.take(self.rows, self._place)

    def _place(self, row: int) -> str:
        if self.rows[row] < 0:
            return f"{self._table.first_path(row)}, which has no joined row"
        return self.other.place(self.rows.item(row))


def _count(rows: np.ndarray) -> int:
    return int(np.count_nonzero(rows >= 0))
