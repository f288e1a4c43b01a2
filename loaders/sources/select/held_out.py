"""Tells which rows are in validation and test splits, whether a column, a path or a list says so."""

from __future__ import annotations

from typing import Any, Iterator, Mapping

import numpy as np

from loaders.sources.columns import Column, plain_name
from loaders.sources.listing import folder_of
from loaders.sources.select.lookup import SPLIT, Lookup
from loaders.sources.shard_settings import values_in
from loaders.sources.splits import held_out_names, is_split_name, is_training, mentions_a_split
from loaders.sources.table import SampleTable

# A row's side.
_UNKNOWN = 0
_TRAINING = 1
_HELD_OUT = 2

# A column of one of these names tells the splits only if its values look like theirs.
_OTHER_NAMES = ("data_split", "dataset_split", "split_name", "set", "subset", "partition", "usage", "dataset", "phase")


def asks_for_held_out(conditions: Mapping[str, Any]) -> bool:
    """Whether a `where` dict names a held-out split."""
    rules = [rule for name, rule in conditions.items() if plain_name(name) == SPLIT]
    splits = [value for rule in rules for value in values_in(rule) if isinstance(value, str)]
    return bool(held_out_names(splits, are_splits=True))


def held_out_rows(table: SampleTable, lookup: Lookup, filtered: Mapping[str, Any]) -> np.ndarray:
    """Returns whether each row is held out. `filtered` has the columns that the user chooses by, with any condition.

    A `split` column decides for the rows that have a value in it, and a row's path for the others.
    """
    filtered_names = set(map(plain_name, filtered))
    sides = np.full(len(table), _UNKNOWN, np.int8)
    for column in _split_columns(lookup):
        column_sides = _sides(column)
        if plain_name(column.name) in filtered_names:  # The filter decides.
            column_sides[column_sides == _HELD_OUT] = _TRAINING
        elif plain_name(column.name) != SPLIT:  # It is too unsure to override a row's path.
            column_sides[column_sides == _TRAINING] = _UNKNOWN
        sides = np.where(sides == _UNKNOWN, column_sides, sides)

    undecided = np.flatnonzero(sides == _UNKNOWN)
    filters_by_path = SPLIT in filtered_names and not lookup.stored(SPLIT)
    if len(undecided) and not filters_by_path and lookup.held_out_paths:
        chosen_folders = values_in(filtered.get("folder"))
        for row, path in zip(undecided.tolist(), table.reader.picture_paths(table, undecided)):
            folder = folder_of(path).rpartition("/")[2]
            is_asked_for = folder in chosen_folders and held_out_names([folder])
            if path in lookup.held_out_paths and not is_asked_for:
                sides[row] = _HELD_OUT
    return sides == _HELD_OUT


def _split_columns(lookup: Lookup) -> Iterator[Column]:
    """Yields every column that may tell the splits. A joined one comes first, and counts only where it has a row."""
    if lookup.joined and (column := lookup.joined.peek(SPLIT)):
        yield column
    if columns := lookup.dataset:
        spellings = columns.named([SPLIT]) or [SPLIT]  # Shards may spell the name differently.
        yield from filter(None, map(columns.find, spellings))
        other_names = set(columns.named(_OTHER_NAMES)).difference(columns.embedded)
        other_columns = (columns[name] for name in sorted(other_names))
        yield from filter(_holds_splits, other_columns)
    if lookup.beside and lookup.beside.may_tell_splits() and (column := lookup.beside.find(SPLIT)):
        yield column


def _holds_splits(column: Column) -> bool:
    """Whether a column of a less certain name holds "train", and other splits. With digits, it tells origins."""
    names = set(_split_names(column)) - {""}
    are_splits = all(mentions_a_split(name) and name.isalpha() for name in names)
    return are_splits and any(map(is_training, names))


def _split_names(column: Column) -> list[str]:
    """Returns each cell as text, or "" if it is none."""
    return [cell.strip() if isinstance(cell, str) else "" for cell in column.texts()]


def _sides(column: Column) -> np.ndarray:
    """Returns the side that a column gives each row."""
    names = _split_names(column)
    distinct = set(names) - {""}
    if not any(map(is_split_name, distinct)):  # It is about something else.
        return np.full(len(names), _UNKNOWN, np.int8)
    held_out = held_out_names(distinct, are_splits=True)
    side_of = {name: _HELD_OUT if name in held_out else _TRAINING for name in distinct}
    side_of[""] = _UNKNOWN
    return np.array(list(map(side_of.__getitem__, names)), np.int8)
