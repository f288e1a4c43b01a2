"""Leaves out the rows of validation and test splits, whether a column or a folder tells them."""

from __future__ import annotations

from typing import Any, Collection, Iterator, Mapping

import numpy as np

from loaders.sources import account
from loaders.sources.columns import Column, plain_name
from loaders.sources.listing import folder_of
from loaders.sources.select.filters import values_in
from loaders.sources.select.lookup import Lookup
from loaders.sources.splits import declared_held_out, held_out_folders, held_out_names, is_split_name, local_file
from loaders.sources.table import SampleTable

SPLIT = "split"
_TRAINING, _HELD_OUT = 1, 2  # A row that nothing tells of has 0.
_OF_SAMPLES = (*account.UNCAPTIONED, account.BROKEN_RECORD, account.NO_PARTNER)


def leave_out_held_out(table: SampleTable, lookup: Lookup, filtered: Mapping[str, Any]) -> None:
    """Applies the rule to a table. `filtered` has the columns that the user chooses by, with any condition on them.

    A `split` column decides for the rows that have a value in it, and a row's path for the others.
    """
    sides = np.zeros(len(table), np.int8)
    for column in _split_columns(lookup):
        sides = np.where(sides, sides, _sides(column))
    if SPLIT in map(plain_name, filtered):
        sides = np.minimum(sides, _TRAINING)
    lost = [path for path, reason in table.account.skipped if account.kind_of(reason) in _OF_SAMPLES]
    held_paths: Collection[str] = ()
    asks_for_folder = any(isinstance(name, str) and is_split_name(name) for name in values_in(filtered.get("folder")))
    if not sides.all() and not asks_for_folder and table.reader.may_name_splits:
        rows = np.flatnonzero(sides == 0)
        paths = table.reader.picture_paths(table, rows)
        held_paths = _held_out_paths(table, [*paths, *lost])
        if held_paths:
            sides[rows[[path in held_paths for path in paths]]] = _HELD_OUT
    is_held_out = sides == _HELD_OUT
    if not (is_held_out.any() or held_paths) or (is_held_out.all() and set(lost) <= set(held_paths)):
        return  # If all is held out, that is what the user asked for.
    example = table.names[int(is_held_out.argmax())] if is_held_out.any() else min(held_paths)
    table.account.notes.append(
        f"only the training split is used, and not such as {example!r}. To load another, give its path or "
        "where={'split': ...}; Source(held_out=True) keeps all"
    )
    table.account.held_out = np.flatnonzero(is_held_out)
    table.account.held_out_folders.update(map(folder_of, held_paths))
    table.keep(~is_held_out)


def _split_columns(lookup: Lookup) -> Iterator[Column]:
    """Yields every column named `split`. A joined one comes first, and counts only where it has a row."""
    found = [lookup.joined and lookup.joined.peek(SPLIT), lookup.own and lookup.own.find(SPLIT)]
    if lookup.beside and lookup.beside.may_tell_splits():
        found.append(lookup.beside.find(SPLIT))
    return filter(None, found)


def _sides(column: Column) -> np.ndarray:
    names = [cell.strip() if isinstance(cell, str) else "" for cell in column.texts()]
    distinct = set(names) - {""}
    if not any(map(is_split_name, distinct)):  # It is about something else.
        return np.zeros(len(names), np.int8)
    sides = {"": 0, **dict.fromkeys(distinct, _TRAINING), **dict.fromkeys(held_out_names(distinct, True), _HELD_OUT)}
    return np.array(list(map(sides.__getitem__, names)), np.int8)


def _held_out_paths(table: SampleTable, paths: list[str]) -> set[str]:
    folders = held_out_folders(set(map(folder_of, filter(None, paths))))
    declared = declared_held_out(local_file(table.root)) if table.reader.is_loose else None
    if not folders and not declared:
        return set()
    return {path for path in paths if folder_of(path) in folders or (declared and declared(path))}
