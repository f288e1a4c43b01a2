"""`Source.where`: which samples to keep."""

from __future__ import annotations

from typing import Any, Iterator, Mapping

import numpy as np

from loaders.errors import DatasetError, LoaderError, SettingError
from loaders.sources.columns.lookup import Column, Columns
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
        mask &= np.array([meets(cell, rule) for cell in cells], bool)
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
    cells = column.texts() if kinds == {True} else column.values()
    if len(kinds) == 1:
        expected, word = (str, "text") if kinds == {True} else ((int, float), "a number")
        for row in usable.tolist():
            if cells[row] is not None and not isinstance(cells[row], expected):
                raise DatasetError(f"{column.where(row)} holds {cells[row]!r:.40}, but where= compares it with {word}")
    return cells


class _Arrays(Mapping[str, np.ndarray]):
    """Numbers come with NaN where one is missing, and anything else as objects."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns

    def __getitem__(self, name: str) -> np.ndarray:
        cells = self._columns[name].values()
        kinds = set(map(type, cells))
        if kinds <= {bool} or kinds <= {int}:
            return np.array(cells)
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
