"""Leaves out the rows of validation and test splits, whether a column, a path or a list tells them."""

from __future__ import annotations

from typing import Any, Iterator, Mapping

import numpy as np

from loaders.sources.columns import Column, plain_name
from loaders.sources.listing import folder_of
from loaders.sources.select.filters import values_in
from loaders.sources.select.lookup import SPLIT, Lookup
from loaders.sources.splits import held_out_names, is_split_name, is_training, mentions_a_split
from loaders.sources.table import SampleTable

_TRAINING, _HELD_OUT = 1, 2  # A row that nothing tells of has 0.
_OTHER_NAMES = ("data_split", "dataset_split", "split_name", "set", "subset", "partition", "usage", "dataset", "phase")


def asks_for_held_out(conditions: Mapping[str, Any]) -> bool:
    """Whether a `where` dict names a held-out split."""
    values = [value for name, rule in conditions.items() if plain_name(name) == SPLIT for value in values_in(rule)]
    return bool(held_out_names([value for value in values if isinstance(value, str)], are_splits=True))


def held_out_rows(table: SampleTable, lookup: Lookup, filtered: Mapping[str, Any]) -> np.ndarray:
    """Returns whether each row is held out. `filtered` has the columns that the user chooses by, with any condition.

    A `split` column decides for the rows that have a value in it, and a row's place for the others.
    """
    names = set(map(plain_name, filtered))
    sides = np.zeros(len(table), np.int8)
    for column in _split_columns(lookup):
        own = _sides(column)
        if plain_name(column.name) in names:  # The filter decides.
            own = np.minimum(own, _TRAINING)
        elif plain_name(column.name) != SPLIT:  # It is too unsure to override a row's place.
            own[own == _TRAINING] = 0
        sides = np.where(sides, sides, own)
    filters_by_place = SPLIT in names and not lookup.stored(SPLIT)
    if not (sides.all() or filters_by_place) and lookup.held_out_places:
        rows = np.flatnonzero(sides == 0)
        folders = values_in(filtered.get("folder"))
        for row, path in zip(rows.tolist(), table.reader.picture_paths(table, rows)):
            folder = folder_of(path).rpartition("/")[2]
            if path in lookup.held_out_places and not (folder in folders and held_out_names([folder])):
                sides[row] = _HELD_OUT
    is_held_out: np.ndarray = sides == _HELD_OUT
    return is_held_out


def leave_out(table: SampleTable, is_held_out: np.ndarray, lookup: Lookup) -> None:
    """Leaves these rows out, and enters them in the table's account."""
    own = table.account
    own.held_out = np.flatnonzero(is_held_out)
    own.held_out_paths.update(lookup.held_out_places)
    table.keep(~is_held_out)


def _split_columns(lookup: Lookup) -> Iterator[Column]:
    """Yields every column that may tell the splits. A joined one comes first, and counts only where it has a row."""
    if lookup.joined and (column := lookup.joined.peek(SPLIT)):
        yield column
    if lookup.own:
        # Shards may spell the name differently.
        yield from filter(None, map(lookup.own.find, lookup.own.named([SPLIT]) or [SPLIT]))
        others = set(lookup.own.named(_OTHER_NAMES)).difference(lookup.own.embedded)
        yield from filter(_holds_splits, map(lookup.own.__getitem__, sorted(others)))
    if lookup.beside and lookup.beside.may_tell_splits() and (column := lookup.beside.find(SPLIT)):
        yield column


def _holds_splits(column: Column) -> bool:
    """Whether a column of a less certain name holds "train", and other splits. With digits, it tells origins."""
    names = set(_names(column)) - {""}
    are_splits = all(mentions_a_split(name) and name.isalpha() for name in names)
    return are_splits and any(map(is_training, names))


def _names(column: Column) -> list[str]:
    return [cell.strip() if isinstance(cell, str) else "" for cell in column.texts()]


def _sides(column: Column) -> np.ndarray:
    names = _names(column)
    distinct = set(names) - {""}
    if not any(map(is_split_name, distinct)):  # It is about something else.
        return np.zeros(len(names), np.int8)
    sides = {"": 0, **dict.fromkeys(distinct, _TRAINING), **dict.fromkeys(held_out_names(distinct, True), _HELD_OUT)}
    return np.array(list(map(sides.__getitem__, names)), np.int8)
