"""The shapes that a JSON file of records comes in -> columns."""

from __future__ import annotations

from typing import Any, Sequence

from loaders.sources.columns import Columns, plain_name

_FIELDS_OF_A_RECORD = ("caption", "captions", "text", "prompt", "annotations")


def columns_of_value(path: str, content: Any, expected: Sequence[str]) -> Columns:
    """Reads a JSON file's value. `expected` are the columns that name files."""
    records: list[Any] | None = content if isinstance(content, list) else [content]
    if isinstance(content, dict) and content:
        records = _records_in(content, expected)
    if records is None:
        return _of_map(path, content, expected[0])
    return Columns.of_records(path, "record", enumerate(records, 1))


def _of_map(path: str, content: dict[str, Any], file_column: str) -> Columns:
    """Reads a map from files' names to records, as kohya's, or to bare values, which may be captions."""
    records = [cell if isinstance(cell, dict) else {"caption": cell} for cell in content.values()]
    named = ({**record, file_column: name} for name, record in zip(content, records))
    columns = Columns.of_records(path, "record", enumerate(named, 1))
    columns.has_header = any(isinstance(cell, dict) for cell in content.values())
    return columns


def _records_in(content: dict[str, Any], expected: Sequence[str]) -> list[Any] | None:
    """Returns the records of pandas' columns, of Karpathy's list or of one record, or None for a map from names."""
    wanted = set(map(plain_name, expected))
    names = set(map(plain_name, content))
    values = content.values()
    lists = [cells for cells in values if isinstance(cells, list) and cells and isinstance(cells[0], dict)]
    are_columns = all(isinstance(cells, (list, dict)) for cells in values) and len(set(map(len, values))) == 1
    if names & wanted and not lists and are_columns:
        columns = {
            name: cells if isinstance(cells, dict) else dict(enumerate(cells)) for name, cells in content.items()
        }
        return [{name: cells.get(row) for name, cells in columns.items()} for row in next(iter(columns.values()))]
    if len(lists) == 1 and len(content) < 10 and wanted.intersection(map(plain_name, lists[0][0])):
        return lists[0]
    has_mixed_values = len(set(map(type, values)) - {type(None)}) > 2
    if has_mixed_values or not names.isdisjoint([*wanted, *_FIELDS_OF_A_RECORD]):
        return [content]
    return None
