"""`where`: which samples to keep."""

from __future__ import annotations

from typing import Any, Iterator, Mapping

import numpy as np

from loaders.errors import DatasetError, LoaderError, SettingError
from loaders.sources.columns import Column, are_of, typed
from loaders.sources.select.lookup import Lookup
from loaders.sources.shard_settings import CHOICES

_NUMBERS = (int, float)
_NOTHING = type(None)
_EXACT_IN_FLOAT64 = 2**53


def meeting(conditions: Mapping[str, Any], lookup: Lookup, usable: np.ndarray, name: str) -> np.ndarray:
    """Returns whether each row meets all the conditions. At least one of the `usable` rows must."""
    passes = np.ones(len(usable), bool)
    for wanted, rule in conditions.items():
        before = usable & passes
        cells = comparable(lookup[wanted], rule, usable)
        passes &= meets(cells, rule)
        if not (usable & passes).any():
            seen = cells[before & ~are_of(cells, _NOTHING)].tolist()
            is_range = seen and isinstance(rule, tuple)
            held = f"run from {min(seen)} to {max(seen)}" if is_range else f"are such as {seen[:3]}"
            raise DatasetError(
                f"where={{{wanted!r}: {rule!r:.200}}} leaves none of the {before.sum():,} samples of {name}; "
                f"their values {held}"
            )
    return passes


def meets(cells: np.ndarray, rule: Any) -> np.ndarray:
    """Returns whether each cell meets a condition."""
    values = _as_precise_as(cells, values_in(rule))
    is_range = isinstance(rule, tuple)
    passes = are_of(cells, _NUMBERS if is_range else (*_NUMBERS, str, _NOTHING))
    values_held = cells[passes]
    if is_range:
        low, high = values
        low = -np.inf if low is None else low
        high = np.inf if high is None else high
        with np.errstate(invalid="ignore"):
            passes[passes] = (values_held >= low) & (values_held <= high)
    else:
        passes[passes] = list(map(set(values).__contains__, values_held.tolist()))
    return passes


def values_in(rule: Any) -> list[Any]:
    return list(rule) if isinstance(rule, (*CHOICES, tuple)) else [rule]


def comparable(column: Column, rule: Any, usable: np.ndarray) -> np.ndarray:
    """Returns the cells as text or as values, whichever the rule holds. A blank cell of a CSV file has none."""
    are_texts = {isinstance(value, str) for value in values_in(rule) if value is not None}
    cells = typed(column.texts()) if are_texts == {True} else column.values()
    if column.is_spelled and cells.dtype == object:
        cells = typed([None if cell == "" else cell for cell in cells])
    if len(are_texts) == 1:
        kinds, word = (str, "text") if True in are_texts else (_NUMBERS, "a number")
        for row in np.flatnonzero(usable & ~are_of(cells, (kinds, _NOTHING))).tolist():
            if (cell := cells.item(row)) == cell:  # pandas writes a missing text as NaN, which differs from itself.
                raise DatasetError(f"{column.where(row)} holds {cell!r:.40}, but where= compares it with {word}")
    return cells


def _as_precise_as(cells: np.ndarray, values: list[Any]) -> list[Any]:
    """Rounds a rule's floats if the column's are float32, which holds 0.3 as 0.30000001."""
    floats = cells[are_of(cells, float)].astype(np.float64)
    with np.errstate(over="ignore"):
        if len(floats) and np.array_equal(floats.astype(np.float32), floats, equal_nan=True):
            return [float(np.float32(value)) if isinstance(value, float) else value for value in values]
    return values


class Arrays(Mapping[str, np.ndarray]):
    """The columns as a `where` function gets them: numbers with NaN where one is missing, and all else as objects."""

    def __init__(self, lookup: Lookup) -> None:
        self._lookup = lookup
        self._is_listed = False
        self.asked: set[str] = set()  # by name, and not in a loop over all

    def __getitem__(self, name: str) -> np.ndarray:
        cells = self._lookup[name].values().copy()
        if not self._is_listed:
            self.asked.add(name)
        if cells.dtype != object or not set(map(type, cells)) <= {*_NUMBERS, _NOTHING}:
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


def called(function: Any, arrays: Arrays, count: int) -> np.ndarray:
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
