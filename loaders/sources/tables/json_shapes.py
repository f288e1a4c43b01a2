"""Turns a JSON file into columns, in whichever shape it holds its records."""

from __future__ import annotations

from typing import Any, Sequence

from loaders.sources.columns import Columns, plain_name

_FIELDS_OF_A_RECORD = {"caption", "captions", "text", "prompt", "annotations"}
_MOST_FIELDS_AROUND_A_LIST = 9  # With more, the object is a map from names.


def columns_of_value(path: str, content: Any, expected: Sequence[str]) -> Columns:
    """Returns the columns of a JSON file's value. `expected` are the columns that name files."""
    if isinstance(content, list):
        records = content
    elif isinstance(content, dict) and content:
        records_inside = _records_in(content, set(map(plain_name, expected)))
        if records_inside is None:
            return _of_map(path, content, expected[0])
        records = records_inside
    else:
        records = [content]
    return Columns.of_records(path, "record", enumerate(records, 1))


def _of_map(path: str, content: dict[str, Any], file_column: str) -> Columns:
    """Returns the columns of a map from files' names to records, as kohya's, or to values that may be captions."""
    records = [cell if isinstance(cell, dict) else {"caption": cell} for cell in content.values()]
    named = ({**record, file_column: name} for name, record in zip(content, records))
    columns = Columns.of_records(path, "record", enumerate(named, 1))
    columns.has_header = any(isinstance(cell, dict) for cell in content.values())
    return columns


def _records_in(content: dict[str, Any], file_columns: set[str]) -> list[Any] | None:
    """Returns the records of pandas' columns, of Karpathy's list or of one record, or None for a map from names."""
    names = set(map(plain_name, content))
    values = content.values()
    record_lists = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]

    are_columns = all(isinstance(value, (list, dict)) for value in values) and len(set(map(len, values))) == 1
    if are_columns and names & file_columns and not record_lists:
        return _records_of_columns(content)

    if len(record_lists) == 1 and len(content) <= _MOST_FIELDS_AROUND_A_LIST:
        (records,) = record_lists
        if file_columns.intersection(map(plain_name, records[0])):
            return records

    has_mixed_values = len(set(map(type, values)) - {type(None)}) > 2
    if has_mixed_values or names & (file_columns | _FIELDS_OF_A_RECORD):
        return [content]
    return None


def _records_of_columns(content: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns a record for each row of columns, which are each a list or a map from a row's label to its cell."""
    columns = {name: cells if isinstance(cells, dict) else dict(enumerate(cells)) for name, cells in content.items()}
    row_labels = next(iter(columns.values()))
    return [{name: cells.get(label) for name, cells in columns.items()} for label in row_labels]
