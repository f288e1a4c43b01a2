"""The shapes that a JSON file of records comes in -> a table."""

from __future__ import annotations

import itertools
from typing import Any, Sequence

from loaders.sources.tables.table import Table, plain_name


def table_of_value(path: str, content: Any, expected: Sequence[str]) -> Table:
    """`expected` are the columns that name files. An object that has none of them is no record itself."""
    table, records = Table(path, "record"), content if isinstance(content, list) else [content]
    if isinstance(content, dict) and content:
        wanted = set(map(plain_name, expected))
        files = [cells for name, cells in content.items() if plain_name(name) in wanted]
        lists = [
            name for name, cells in content.items() if isinstance(cells, list) and cells and isinstance(cells[0], dict)
        ]
        if (
            files
            and not lists
            and all(isinstance(cells, (list, dict)) for cells in content.values())
            and len(set(map(len, content.values()))) == 1
        ):
            records = _of_columns(content)
        elif len(lists) == 1 and len(content) < 10 and any(plain_name(name) in wanted for name in content[lists[0]][0]):
            records = content[lists[0]]
            table.notes.append(f"the records are the list {lists[0]!r}")
        elif not files and len(set(map(type, content.values())) - {type(None)}) <= 2 and not _is_record(content):
            records = [
                {**(cell if isinstance(cell, dict) else {"caption": cell}), expected[0]: name}
                for name, cell in content.items()
            ]
            table.notes.append("each of its keys is taken to name a file")
    return table.filled(zip(records, itertools.count(1))).checked()


def _of_columns(content: dict[str, Any]) -> list[dict[str, Any]]:
    """pandas writes a table as column -> row's label -> value."""
    columns = {name: cells if isinstance(cells, dict) else dict(enumerate(cells)) for name, cells in content.items()}
    return [{name: cells.get(row) for name, cells in columns.items()} for row in next(iter(columns.values()))]


def _is_record(content: dict[str, Any]) -> bool:
    return not {"caption", "captions", "text", "prompt", "annotations"}.isdisjoint(map(plain_name, content))
