"""What identifies a sample: the user's key, or else its picture's path, or else its picture's content.

A sample that has no picture is known by its text.
"""

from __future__ import annotations

import json
from typing import Any, Callable, Iterable, Mapping

import numpy as np
import xxhash

from loaders.errors import DatasetError
from loaders.sources.columns import Column, Columns
from loaders.sources.strings import Strings, can_hold
from loaders.sources.table import SampleTable

# They identify a row that has no picture, so changing them would move rows across users' splits.
_TEXT_COLUMNS = (
    *("messages", "conversations", "prompt", "completion", "chosen", "rejected"),
    *("question", "answer", "instruction", "input", "output", "caption", "text"),
)


def spelled_keys(column: Column) -> list[str]:
    """Returns each cell as a key, or "". A whole number is the same key whether a table holds it as such or as text."""
    cells = column.cells.tolist()
    kinds = set(map(type, cells))
    if kinds == {int}:
        return list(map(str, cells))
    if kinds == {str} and "".join(cells).isprintable():
        return list(map(str.strip, cells))
    keys = []
    for row, cell in enumerate(cells):
        if isinstance(cell, float):  # pandas writes whole numbers so if any is missing, and that one as NaN.
            if cell.is_integer():
                cell = int(cell)
            elif cell != cell:
                cell = None
        if cell is None:
            keys.append("")
        elif isinstance(cell, (str, int)) and not isinstance(cell, bool) and can_hold(str(cell)):
            keys.append(str(cell).strip())
        else:
            raise DatasetError(f"{column.where(row)} holds {cell!r:.40}, but a key must be text or a whole number")
    return keys


def check_keys(table: SampleTable, column: Column, keys: list[str]) -> None:
    """Makes sure that each usable row has a key, and that only rows of one picture share it."""
    rows = table.usable()
    usable_keys = keys
    if len(rows) < len(keys):
        usable_keys = list(map(keys.__getitem__, rows.tolist()))
    if not all(usable_keys):
        row = rows.item(usable_keys.index(""))
        raise DatasetError(f"{column.where(row)} has no value, so it cannot be the key")
    if clash := clash_of_pictures(table, rows, usable_keys):
        first, second = clash
        raise DatasetError(
            f"{column.where(second)} holds {keys[second]!r}, as does {column.name_row(first)}; "
            "the keys of different pictures must differ"
        )


def name_rows_without_pictures(table: SampleTable, columns: Columns) -> None:
    """Gives each row that has no picture a key, if any such row is usable.

    The key is a hash of its questions and answers, or else of all its cells that hold neither files nor arrays.
    """
    lack_pictures = table.names.are_blank()
    if not (lack_pictures & table.is_usable()).any():
        return
    names = columns.named(_TEXT_COLUMNS) or [name for name in columns.names if name not in columns.embedded]
    text_columns = [columns[name] for name in names]
    keys = list(table.keys)
    for row in np.flatnonzero(lack_pictures).tolist():
        cells = [_without_gaps(column.cells.item(row)) for column in text_columns]
        text = json.dumps(cells, sort_keys=True, default=str)
        keys[row] = f"text {xxhash.xxh3_64_hexdigest(text.encode())}"  # Changing this would move rows across splits.
    table.ids = Strings(keys)
    table.settings["rows without pictures"] = table.ids.digest().hex()[:12]


def _without_gaps(cell: Any) -> Any:
    """Returns a cell without the fields that are None. Arrow gives each record the fields of all the others so."""
    if isinstance(cell, dict):
        return {name: _without_gaps(inner) for name, inner in cell.items() if inner is not None}
    if isinstance(cell, list):
        return list(map(_without_gaps, cell))
    return cell


def digest_of_columns(columns: Mapping[str, Column]) -> str:
    """Returns a short hash of some columns' names and cells. Saved state holds it."""
    digest = xxhash.xxh3_64()
    for name, column in sorted(columns.items()):
        cells = column.cells.tolist()
        if column.cells.dtype == object:
            cells = [cell.tobytes() if isinstance(cell, np.ndarray) else cell for cell in cells]
        digest.update(ascii((name, cells)).encode())
    return digest.hexdigest()[:8]


def in_part(table: SampleTable, rows: np.ndarray, holds: Callable[[Iterable[str]], np.ndarray]) -> np.ndarray:
    """Returns whether each row is in one part of a split, which `holds` tells from a sample's identity."""
    if "key" not in table.settings:
        return holds(_identities(table, rows))
    are_in_part = holds(table.keys.take(rows))
    pictures = _told_apart(table, rows)
    if len(set(pictures)) < len(pictures) and (clash := first_clash(pictures, are_in_part.tolist())):
        one, other = table.keys.take(rows[clash])
        raise DatasetError(
            f"the keys {one!r} and {other!r} would put one picture, {table.first_path(rows.item(clash[0]))}, on both "
            "sides of the split. Give key= a column that names the picture, or leave it out"
        )
    return are_in_part


def clash_of_pictures(table: SampleTable, rows: np.ndarray, groups: list[Any]) -> list[int]:
    """Returns two of the rows that are in one group but have different pictures, or no rows."""
    positions = repeated(hashes_of(groups)).tolist()
    if not positions:
        return []
    sharing_rows = rows[positions]
    clash = first_clash(map(groups.__getitem__, positions), _told_apart(table, sharing_rows))
    return sharing_rows[clash].tolist()


def first_clash(groups: Iterable[Any], values: Iterable[Any]) -> list[int]:
    """Returns the first two positions that are in one group but differ in their value, or no positions."""
    firsts: dict[Any, tuple[int, Any]] = {}
    for position, (group, value) in enumerate(zip(groups, values)):
        first_position, first_value = firsts.setdefault(group, (position, value))
        if value != first_value:
            return [first_position, position]
    return []


def hashes_of(keys: Iterable[Any]) -> np.ndarray:
    """Returns numbers that are equal for equal keys. Sorting them is several times as fast as filling a dict."""
    return np.fromiter(map(hash, keys), np.int64)


def repeated(hashes: np.ndarray) -> np.ndarray:
    """Returns the positions of the hashes that come more than once."""
    ordered = np.sort(hashes)
    duplicates = ordered[1:][ordered[1:] == ordered[:-1]]
    return np.flatnonzero(np.isin(hashes, duplicates))


def all_picture_paths(table: SampleTable) -> list[str]:
    """Returns the path that the dataset gives to each row's first picture, with "" where it gives none."""
    return table.reader.picture_paths(table, np.arange(len(table)))


def _identities(table: SampleTable, rows: np.ndarray) -> list[str]:
    """Returns what a split goes by if the user gives no key: each picture's path, or else a hash of its content."""
    identities = _paths_or_keys(table, rows)
    if not all(identities):
        unnamed = [position for position, path in enumerate(identities) if not path]
        for position, digest in zip(unnamed, table.reader.content_digests(table, rows[unnamed])):
            identities[position] = f"content {digest:016x}"  # Changing this would move pictures across users' splits.
    return identities


def _told_apart(table: SampleTable, rows: np.ndarray) -> list[str]:
    """Returns a text for each row, which is the same only for rows of one picture.

    Unlike `_identities`, it looks into embedded pictures that share a path, which may be no more than "0.jpg".
    """
    paths = _paths_or_keys(table, rows)
    if table.reader.is_loose:
        return paths
    is_unclear = np.array([not path for path in paths], bool)
    is_unclear[repeated(hashes_of(paths))] = True
    has_picture = ~table.names.are_blank()[rows]
    positions = np.flatnonzero(is_unclear & has_picture)
    for position, digest in zip(positions.tolist(), table.reader.content_digests(table, rows[positions])):
        paths[position] += f" {digest:016x}"
    return paths


def _paths_or_keys(table: SampleTable, rows: np.ndarray) -> list[str]:
    """Returns the path of each row's picture, or "" if that has none, or the row's key if it has no picture."""
    paths = table.reader.picture_paths(table, rows)
    without_picture = np.flatnonzero(table.names.are_blank()[rows])
    for position, key in zip(without_picture.tolist(), table.keys.take(rows[without_picture])):
        paths[position] = key
    return paths
