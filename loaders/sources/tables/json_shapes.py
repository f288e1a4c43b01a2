"""The shapes that a JSON file of records comes in -> columns."""

from __future__ import annotations

from typing import Any, Sequence

from loaders.sources.columns import Columns, plain_name


def columns_of_value(path: str, content: Any, expected: Sequence[str]) -> Columns:
    """Reads a JSON file's value. `expected` are the columns that name files."""
    records = content if isinstance(content, list) else [content]
    if isinstance(content, dict) and content:
        records = _records_in(content, expected)
    return Columns.of_records(path, "record", enumerate(records, 1))


def _records_in(content: dict[str, Any], expected: Sequence[str]) -> list[Any]:
    """Tells an object's shape: pandas' columns, Karpathy's list, a map from names as kohya's, or one record."""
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
    is_record = names & {*wanted, "caption", "captions", "text", "prompt", "annotations"}
    if is_record or len(set(map(type, values)) - {type(None)}) > 2:
        return [content]
    return [
        {**(cell if isinstance(cell, dict) else {"caption": cell}), expected[0]: name} for name, cell in content.items()
    ]
