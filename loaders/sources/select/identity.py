"""What identifies a sample: the user's key, or else its picture's path, or else its picture's content.

A sample that has no picture is known by its text.
"""

from __future__ import annotations

import json
from typing import Any, Callable, Iterable, Sequence

import numpy as np
import xxhash

from loaders.errors import DatasetError
from loaders.sources.columns import Column
from loaders.sources.strings import Strings, can_hold
from loaders.sources.table import SampleTable


def spelled_keys(column: Column) -> list[str]:
    """Returns each cell as a key, or "". A whole number is the same key whether a table holds it as such or as text."""
    cells = column.cells.tolist()
    kinds = set(map(type, cells))
    if kinds == {int} or (kinds == {str} and "".join(cells).isprintable()):
        return list(map(str.strip if kinds == {str} else str, cells))
    keys = []
    for row, cell in enumerate(cells):
        if isinstance(cell, float) and (cell.is_integer() or cell != cell):  # pandas writes ids with a gap so.
            cell = int(cell) if cell == cell else None
        if cell is not None and (isinstance(cell, bool) or not isinstance(cell, (str, int)) or not can_hold(str(cell))):
            raise DatasetError(f"{column.where(row)} holds {cell!r:.40}, but a key must be text or a whole number")
        keys.append("" if cell is None else str(cell).strip())
    return keys


def name_rows_without_pictures(table: SampleTable, columns: Sequence[Column]) -> None:
    """Gives each such row a key, from its cells in these columns."""
    keys = list(table.keys)
    for row in np.flatnonzero(table.names.are_blank()).tolist():
        cells = json.dumps([_without_gaps(column.cells.item(row)) for column in columns], sort_keys=True, default=str)
        keys[row] = f"text {xxhash.xxh3_64_hexdigest(cells.encode())}"  # Changing this would move rows across splits.
    table.ids = Strings(keys)
    table.settings["rows without pictures"] = table.ids.digest().hex()[:12]


def _without_gaps(cell: Any) -> Any:
    """Arrow gives each record the fields of all the others, as None."""
    if isinstance(cell, dict):
        return {name: _without_gaps(inner) for name, inner in cell.items() if inner is not None}
    return list(map(_without_gaps, cell)) if isinstance(cell, list) else cell


def _paths_of(table: SampleTable, rows: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Returns each row's picture's path or "", or its key if it has no picture. Then come the places of the latter."""
    paths = table.reader.picture_paths(table, rows)
    without = np.flatnonzero(table.names.are_blank()[rows])
    for place, key in zip(without.tolist(), table.keys.take(rows[without])):
        paths[place] = key
    return paths, without


def pictures_of(table: SampleTable, rows: np.ndarray) -> list[str]:
    """Returns what tells these rows' pictures apart: each one's path, or else a hash of its content."""
    pictures, _ = _paths_of(table, rows)
    if not all(pictures):
        unnamed = [place for place, path in enumerate(pictures) if not path]
        for place, digest in zip(unnamed, table.reader.content_digests(table, rows[unnamed])):
            pictures[place] = f"content {digest:016x}"  # Changing this would move pictures across users' splits.
    return pictures


def _told_apart(table: SampleTable, rows: np.ndarray) -> list[str]:
    """Like `pictures_of`, but looks into embedded pictures that share a path, which may be no more than "0.jpg"."""
    paths, without = _paths_of(table, rows)
    if table.reader.is_loose:
        return paths
    places = np.union1d(repeated(hashes_of(paths)), np.flatnonzero([not path for path in paths]))
    places = np.setdiff1d(places, without)
    for place, digest in zip(places.tolist(), table.reader.content_digests(table, rows[places])):
        paths[place] += f" {digest:016x}"
    return paths


def first_clash(groups: Iterable[Any], values: Iterable[Any]) -> tuple[int, int] | None:
    """Returns the first two places that are in one group but differ in their value."""
    firsts: dict[Any, tuple[int, Any]] = {}
    for place, (group, value) in enumerate(zip(groups, values)):
        first, own = firsts.setdefault(group, (place, value))
        if own != value:
            return first, place
    return None


def hashes_of(keys: Iterable[Any]) -> np.ndarray:
    """Returns numbers that are equal for equal keys. Sorting them is several times as fast as filling a dict."""
    return np.fromiter(map(hash, keys), np.int64)


def repeated(hashes: np.ndarray) -> np.ndarray:
    """Returns the places of those that come more than once."""
    rising = np.sort(hashes)
    return np.flatnonzero(np.isin(hashes, rising[1:][rising[1:] == rising[:-1]]))


def clash_of_pictures(table: SampleTable, rows: np.ndarray, groups: list[Any]) -> list[int]:
    """Returns two of the rows that are in one group but have different pictures, or no rows."""
    shared = repeated(hashes_of(groups)).tolist()
    if not shared:
        return []
    clash = first_clash(map(groups.__getitem__, shared), _told_apart(table, rows[shared]))
    return [rows.item(shared[place]) for place in clash or ()]


def check_keys(table: SampleTable, column: Column, keys: list[str]) -> None:
    """Makes sure that each usable row has a key, and that only rows of one picture share it."""
    rows = table.usable()
    own = keys if len(rows) == len(keys) else list(map(keys.__getitem__, rows.tolist()))
    if not all(own):
        raise DatasetError(f"{column.where(rows.item(own.index('')))} has no value, so it cannot be the key")
    if clash := clash_of_pictures(table, rows, own):
        raise DatasetError(
            f"{column.where(clash[1])} holds {keys[clash[1]]!r}, as does {column.place(clash[0])}; "
            "the keys of different pictures must differ"
        )


def in_part(table: SampleTable, rows: np.ndarray, holds: Callable[[Iterable[str]], np.ndarray]) -> np.ndarray:
    """Returns whether each row is in one part of a split, which `holds` tells from a sample's identity."""
    if "key" not in table.settings:
        return holds(pictures_of(table, rows))
    sides = holds(table.keys.take(rows))
    pictures = _told_apart(table, rows)
    if len(set(pictures)) < len(pictures) and (clash := first_clash(pictures, sides.tolist())):
        one, other = table.keys.take(rows[list(clash)])
        raise DatasetError(
            f"the keys {one!r} and {other!r} would put one picture, {table.first_path(rows.item(clash[0]))}, on both "
            "sides of the split. Give key= a column that names the picture, or leave it out"
        )
    return sides
