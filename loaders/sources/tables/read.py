"""Reads a table's file, of any format, as columns."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Iterator, Sequence

from loaders.errors import DamagedContent, DatasetError
from loaders.sources.columns import Columns, lazy_readers
from loaders.sources.tables import arrow_cells
from loaders.sources.tables.delimited import read_delimited
from loaders.sources.tables.json_shapes import columns_of_value
from loaders.sources.tables.json_text import existing_file, parse_json, read_json_or_lines
from loaders.sources.tables.lines import read_lines
from loaders.sources.tables.parquet_file import open_parquet
from loaders.storage.files import read_end, read_start
from loaders.storage.streams import local_stream

_JSON_LINES_ENDINGS = (".jsonl", ".ndjson")
TABLE_ENDINGS = (*_JSON_LINES_ENDINGS, ".json", ".csv", ".tsv", ".txt", ".token", ".parquet")
_GLIMPSE_BYTES = 1 << 16


def read_table(path: str | os.PathLike[str], expected: Sequence[str], encoding: str | None = None) -> Columns:
    """Reads a table by its file's ending. `expected` are columns by which a header can be told from a title."""
    path = existing_file(path)
    if path.lower().endswith(".parquet"):
        return _read_parquet(path)
    if path.lower().endswith(".json"):
        return columns_of_json(path, read_json_or_lines(path, encoding), expected, encoding)
    if path.lower().endswith(_JSON_LINES_ENDINGS):
        return read_json_lines(path, encoding)
    return read_delimited(path, expected, encoding)


def columns_of_json(path: str, content: Any, expected: Sequence[str], encoding: str | None) -> Columns:
    """Returns the columns of a ".json" file, from what `read_json_or_lines` gave for it."""
    if content is None:
        return read_json_lines(path, encoding)
    return columns_of_value(path, content, expected)


def read_json_lines(path: str | os.PathLike[str], encoding: str | None = None) -> Columns:
    """Returns the columns of a JSON Lines file. Blank lines are not records."""
    path = existing_file(path)
    return Columns.of_records(path, "line", _json_lines(path, encoding))


def _json_lines(path: str, encoding: str | None) -> Iterator[tuple[int, Any]]:
    """Yields each record after the number of its line."""
    for number, line in enumerate(read_lines(path, encoding), 1):
        text = line.lstrip()
        if not text:
            continue
        if text[0] == "[":
            raise DatasetError(f"{path}, line {number}: a list; in JSON Lines, each line must be one {{...}} object")
        yield number, parse_json(line, path, number)


def glimpse(path: str) -> bytes:
    """Returns the part of a table that holds its columns' names, unparsed. NULs are dropped, for UTF-16's sake."""
    read = read_end if path.endswith(".parquet") else read_start
    return read(path, _GLIMPSE_BYTES).replace(b"\0", b"")


def _read_parquet(path: str) -> Columns:
    """Returns a Parquet file's columns. It reads only the footer, since a column that nobody needs may be huge."""

    def cells(name: str) -> Any:
        with _open_table(path) as file:
            return arrow_cells.cells_of(file.read([name], use_threads=False).column(name))

    with _open_table(path) as file:
        schema = file.schema_arrow
        count = file.metadata.num_rows
    if not count:
        raise DatasetError(f"{path} holds no records")
    return Columns(
        path,
        count,
        lazy_readers(cells, schema.names),
        lambda row: f"{path}, row {row + 1}",
        classes=arrow_cells.class_names(schema),
        embedded=arrow_cells.bulky_columns(schema),
    )


@contextlib.contextmanager
def _open_table(path: str) -> Iterator[Any]:
    """Opens a Parquet table. Unlike damage to a shard, damage to a table stops the run."""
    try:
        with open_parquet(local_stream(path), path) as file:
            yield file
    except DamagedContent as damage:
        raise DatasetError(f"{path}: {damage}") from damage
