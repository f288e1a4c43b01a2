"""Applies `where`, as a dict of conditions or as a function, to a table's columns."""

from __future__ import annotations

from typing import Any, Callable, Iterator, Mapping

import numpy as np

from loaders.errors import DatasetError, LoaderError, SettingError
from loaders.sources.columns import Column, are_of, typed
from loaders.sources.select.lookup import Lookup
from loaders.sources.shard_settings import values_in

_NUMBERS = (int, float)
_NOTHING = type(None)
_EXACT_IN_FLOAT64 = 2**53


def rows_meeting(conditions: Mapping[str, Any], lookup: Lookup, usable: np.ndarray, name: str) -> np.ndarray:
    """Returns whether each row meets all the conditions. At least one of the `usable` rows must.

    `name` is the source's, for the message.
    """
    passes = np.ones(len(usable), bool)
    for column, rule in conditions.items():
        remaining = usable & passes
        cells = comparable(lookup[column], rule, usable)
        passes &= meets(cells, rule)
        if not (usable & passes).any():
            raise DatasetError(
                f"where={{{column!r}: {rule!r:.200}}} leaves none of the {remaining.sum():,} samples of {name}; "
                f"their values {_described(cells[remaining], rule)}"
            )
    return passes


def _described(cells: np.ndarray, rule: Any) -> str:
    """Returns the end of a message, on the values that have all failed a condition."""
    values = cells[~are_of(cells, _NOTHING)].tolist()
    if values and isinstance(rule, tuple):
        return f"run from {min(values)} to {max(values)}"
    return f"are such as {values[:3]}"


def meets(cells: np.ndarray, rule: Any) -> np.ndarray:
    """Returns whether each cell meets a condition. A cell of a type that cannot be compared does not."""
    values = _as_precise_as(cells, values_in(rule))
    if not isinstance(rule, tuple):
        passes = are_of(cells, (*_NUMBERS, str, _NOTHING))
        passes[passes] = list(map(set(values).__contains__, cells[passes].tolist()))
        return passes
    low, high = values
    low = -np.inf if low is None else low
    high = np.inf if high is None else high
    passes = are_of(cells, _NUMBERS)
    numbers = cells[passes]
    with np.errstate(invalid="ignore"):
        passes[passes] = (numbers >= low) & (numbers <= high)
    return passes


def comparable(column: Column, rule: Any, usable: np.ndarray) -> np.ndarray:
    """Returns the cells as text or as values, whichever the rule holds. A blank cell of a CSV file has none.

    If the rule holds only text or only numbers, a `usable` row with anything else is refused.
    """
    are_texts = {isinstance(value, str) for value in values_in(rule) if value is not None}
    is_all_text = are_texts == {True}
    is_all_numbers = are_texts == {False}
    cells = typed(column.texts()) if is_all_text else column.values()
    if column.is_spelled and cells.dtype == object:
        cells = typed([None if cell == "" else cell for cell in cells])
    if is_all_text:
        _refuse_other_types(column, cells, usable, str, "text")
    elif is_all_numbers:
        _refuse_other_types(column, cells, usable, _NUMBERS, "a number")
    return cells


def _refuse_other_types(column: Column, cells: np.ndarray, usable: np.ndarray, kinds: Any, described: str) -> None:
    for row in np.flatnonzero(usable & ~are_of(cells, (kinds, _NOTHING))).tolist():
        cell = cells.item(row)
        if cell == cell:  # pandas writes a missing text as NaN, which differs from itself.
            raise DatasetError(f"{column.where(row)} holds {cell!r:.40}, but where= compares it with {described}")


def _as_precise_as(cells: np.ndarray, values: list[Any]) -> list[Any]:
    """Returns a rule's values, with its floats rounded if the column's are float32, which holds 0.3 as 0.30000001."""
    floats = cells[are_of(cells, float)].astype(np.float64)
    with np.errstate(over="ignore"):
        if len(floats) and np.array_equal(floats.astype(np.float32), floats, equal_nan=True):
            return [float(np.float32(value)) if isinstance(value, float) else value for value in values]
    return values


class Arrays(Mapping[str, np.ndarray]):
    """The columns as a `where` function gets them: numbers with NaN where one is missing, and all else as objects."""

    def __init__(self, lookup: Lookup) -> None:
        self._lookup = lookup
        self._is_listed = False  # whether the function has looped over all names
        self.asked: set[str] = set()  # the columns that it took by name, and not in such a loop

    def __getitem__(self, name: str) -> np.ndarray:
        cells = self._lookup[name].values().copy()
        if not self._is_listed:
            self.asked.add(name)
        are_numbers_as_objects = cells.dtype == object and set(map(type, cells)) <= {*_NUMBERS, _NOTHING}
        if not are_numbers_as_objects:
            return cells
        cells[are_of(cells, _NOTHING)] = np.nan
        is_exact = (abs(cells[are_of(cells, int)]) <= _EXACT_IN_FLOAT64).all()
        return cells.astype(np.float64) if is_exact else cells

    def __contains__(self, name: Any) -> bool:
        return self._lookup.find(name) is not None

    def __iter__(self) -> Iterator[str]:
        self._is_listed = True
        return iter(self._lookup.names)

    def __len__(self) -> int:
        return len(self._lookup.names)


def called(function: Callable[[Arrays], Any], arrays: Arrays, count: int) -> np.ndarray:
    """Returns the truth values that a `where` function gives for `count` rows."""
    advice = 'it gets whole columns, as in lambda columns: (columns["score"] > 5) & (columns["width"] > 512)'
    try:
        passes = np.array(function(arrays))
    except LoaderError:
        raise
    except Exception as error:
        raise SettingError(f"the function in where= failed with {type(error).__name__}: {error}; {advice}") from error
    if passes.shape != (count,) or passes.dtype != bool:
        raise SettingError(
            f"the function in where= must return {count:,} truth values, not {passes.dtype} {passes.shape}; {advice}"
        )
    return passes
