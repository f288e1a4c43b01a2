"""A manifest of any format -> a table."""

from __future__ import annotations

import itertools
import os
from typing import Any, Iterator, Sequence

from loaders.errors import DamagedContent, DatasetError
from loaders.sources.tables.arrow_cells import class_names, is_list
from loaders.sources.tables.delimited import read_delimited
from loaders.sources.tables.json_shapes import table_of_value
from loaders.sources.tables.json_text import existing_file, parse_json, read_json_or_lines
from loaders.sources.tables.lines import read_lines
from loaders.sources.tables.parquet_file import open_parquet
from loaders.sources.tables.table import Table, plain_name
from loaders.storage.files import read_end, read_start
from loaders.storage.streams import local_stream

_JSON_LINES_ENDINGS = (".jsonl", ".ndjson", ".json")
TABLE_ENDINGS = (*_JSON_LINES_ENDINGS, ".csv", ".tsv", ".txt", ".token", ".parquet")
_GLIMPSE_BYTES = 1 << 16


def read_table(
    path: str | os.PathLike[str], expected: Sequence[str], wanted: Sequence[str] = (), encoding: str | None = None
) -> Table:
    """`expected` are columns by which a CSV file's header can be told from a title.

    Of a Parquet file, only the columns of text and those that are `wanted` are read. With "*", single numbers are too.
    """
    path = existing_file(path)
    if path.lower().endswith(".parquet"):
        return _read_parquet(path, wanted).checked()
    if path.lower().endswith(".json"):
        return table_of_json(path, read_json_or_lines(path, encoding), expected, encoding)
    if path.lower().endswith(_JSON_LINES_ENDINGS):
        return read_json_lines(path, encoding)
    return read_delimited(path, expected, encoding).checked()


def read_json_lines(path: str | os.PathLike[str], encoding: str | None = None) -> Table:
    """Blank lines are not records."""
    path = existing_file(path)
    return Table(path).filled(_json_lines(path, encoding)).checked()


def _json_lines(path: str, encoding: str | None) -> Iterator[tuple[Any, int]]:
    for number, line in enumerate(read_lines(path, encoding), 1):
        if text := line.lstrip():
            if text[0] == "[":
                raise DatasetError(
                    f"{path}, line {number}: a list; in JSON Lines, each line must be one {{...}} object"
                )
            yield parse_json(line, path, number), number


def glimpse(path: str) -> bytes:
    """The part of a table that holds its columns' names, unparsed. Without NULs, so that UTF-16 can be searched."""
    read = read_end if path.endswith(".parquet") else read_start
    return read(path, _GLIMPSE_BYTES).replace(b"\0", b"")


def table_of_json(path: str, content: Any, expected: Sequence[str], encoding: str | None = None) -> Table:
    """`content` is what `read_json_or_lines` gave."""
    return read_json_lines(path, encoding) if content is None else table_of_value(path, content, expected)


def _read_parquet(path: str, wanted: Sequence[str]) -> Table:
    table = Table(path, "row")
    try:
        with open_parquet(local_stream(path), path) as file:
            # Embedded images and vectors would fill the memory, and are no paths or captions.
            kept = [
                field.name
                for field in file.schema_arrow
                if "string" in str(field.type) and "binary" not in str(field.type)
            ]
            if not wanted and len(kept) < 2 and any("binary" in str(field.type) for field in file.schema_arrow):
                raise DatasetError(f"{path} holds its images inside it, so it is a shard and not a manifest")
            names = {plain_name(name) for column in wanted for name in (column, column.partition(".")[0])}
            kept += [
                field.name
                for field in file.schema_arrow
                if field.name not in kept
                and (plain_name(field.name) in names or ("*" in names and not _is_bulky(field.type)))
            ]
            table.classes = class_names(file.schema_arrow)
            for batch in file.iter_batches(columns=kept):
                table.filled(zip(batch.to_pylist(), itertools.count(len(table) + 1)))
    except DamagedContent as damage:
        raise DatasetError(f"{path}: {damage}") from damage
    return table


def _is_bulky(kind: Any) -> bool:
    return is_list(kind) or "binary" in str(kind)
