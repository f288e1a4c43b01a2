"""`Source.where`: which samples to keep."""

from __future__ import annotations

from typing import Any, Iterator, Mapping

import numpy as np

from loaders.errors import DatasetError, LoaderError, SettingError
from loaders.memory import widened
from loaders.sources.columns.lookup import Column, Columns, as_lists
from loaders.sources.conditions import CHOICES, meets


def passing(where: Any, columns: Columns, usable: np.ndarray, count: int, name: str) -> np.ndarray:
    """A truth value for each of `count` rows. At least one of the `usable` rows passes."""
    if callable(where):
        mask = _called(where, columns, count)
        if not mask[usable].any():
            raise DatasetError(f"where= leaves none of the {len(usable):,} samples of {name}")
        return mask
    mask = np.ones(count, bool)
    for wanted, rule in where.items():
        column, before = columns[wanted], usable[mask[usable]]
        cells = _comparable(column, rule, usable)
        applied = _as_precise_as(cells, rule)
        applied = set(applied) if isinstance(applied, list) else applied  # A list of keys may be as long as the set.
        mask &= np.array([meets(cell, applied) for cell in cells], bool)
        if not mask[usable].any():
            seen = [cells[row] for row in before.tolist() if cells[row] is not None]
            held = (
                f"run from {min(seen)} to {max(seen)}"
                if seen and isinstance(rule, tuple)
                else f"are such as {seen[:3]}"
            )
            raise DatasetError(
                f"where={{{wanted!r}: {rule!r}}} leaves none of the {len(before):,} samples of {name}; "
                f"their values {held}"
            )
    return mask


def _comparable(column: Column, rule: Any, usable: np.ndarray) -> Any:
    allowed = [each for each in (rule if isinstance(rule, (*CHOICES, tuple)) else [rule]) if each is not None]
    kinds = {isinstance(each, str) for each in allowed}
    cells = column.texts() if kinds == {True} else as_lists(column.values())
    if len(kinds) == 1:
        expected, word = (str, "text") if kinds == {True} else ((int, float), "a number")
        for row in usable.tolist():
            if cells[row] is not None and not isinstance(cells[row], expected):
                raise DatasetError(f"{column.where(row)} holds {cells[row]!r:.40}, but where= compares it with {word}")
    return cells


def _as_precise_as(cells: Any, rule: Any) -> Any:
    """A column of float32 holds 0.3 as 0.30000001, which must still count as 0.3."""
    floats = np.array([cell for cell in cells if type(cell) is float])

    def rounded(value: Any) -> Any:
        return float(np.float32(value)) if isinstance(value, float) else value

    with np.errstate(over="ignore"):
        if not len(floats) or not np.array_equal(floats.astype(np.float32), floats, equal_nan=True):
            return rule
        return type(rule)(map(rounded, rule)) if isinstance(rule, (*CHOICES, tuple)) else rounded(rule)


class _Arrays(Mapping[str, np.ndarray]):
    """Numbers come with NaN where one is missing, and anything else as objects."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns

    def __getitem__(self, name: str) -> np.ndarray:
        cells = self._columns[name].values()
        kinds = set(map(type, cells))
        if kinds <= {bool} or kinds <= {int}:
            return widened(np.array(cells))
        if kinds <= {int, float, type(None)}:
            return np.array(cells, np.float64)
        objects = np.empty(len(cells), object)
        for row, cell in enumerate(cells):
            objects[row] = cell
        return objects

    def __contains__(self, name: Any) -> bool:
        return self._columns.find(name) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns.names())

    def __len__(self) -> int:
        return len(self._columns.names())


def _called(where: Any, columns: Columns, count: int) -> np.ndarray:
    advice = 'it gets whole columns, as in lambda columns: (columns["score"] > 5) & (columns["width"] > 512)'
    try:
        mask = np.asarray(where(_Arrays(columns)))
    except LoaderError:
        raise
    except Exception as error:
        raise SettingError(f"the function in where= failed with {type(error).__name__}: {error}; {advice}") from error
    if mask.shape != (count,) or mask.dtype != bool:
        raise SettingError(
            f"the function in where= must return {count:,} truth values, not {mask.dtype} {mask.shape}; {advice}"
        )
    return mask
