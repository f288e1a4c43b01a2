"""CSV and TSV, as people and spreadsheets write them. Every cell stays text."""

from __future__ import annotations

import csv
import itertools
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

from loaders.errors import DatasetError
from loaders.sources.listing import IMAGE_EXTENSIONS
from loaders.sources.tables.lines import read_lines
from loaders.sources.tables.table import MAX_COLUMNS, Table, plain_name

_DELIMITERS = "\t,;|"
_LINES_SEARCHED = 30
_CHARACTERS_SEARCHED = 1 << 16


class _Header(NamedTuple):
    delimiter: str
    names: list[str]
    lines: int  # up to and including it


class _BadQuotes(DatasetError):
    pass


def read_delimited(path: str, expected: Sequence[str]) -> Table:
    """The header is the first line with one of the `expected` columns."""
    header = _find_header(path, {plain_name(name) for name in expected})
    try:
        return _read_rows(path, header, csv.QUOTE_MINIMAL)
    except _BadQuotes:
        if header.delimiter != "\t":
            raise
    return _read_rows(path, header, csv.QUOTE_NONE)  # many TSV files quote nothing, so their quotes are text


def _find_header(path: str, expected: set[str]) -> _Header:
    start = itertools.islice(read_lines(path, warn=False), _LINES_SEARCHED)
    candidates = [
        max((_Header(each, _cells(line[:_CHARACTERS_SEARCHED], each), number) for each in _DELIMITERS), key=_width)
        for number, line in enumerate(start, 1)
    ]
    if not any(map(_width, candidates)):
        raise DatasetError(f"{path} holds no records")
    named = [header for header in candidates if expected & set(map(plain_name, header.names))]
    named = named or [
        each for each in candidates if any(plain_name(name).endswith("_file_name") for name in each.names)
    ]
    if named:
        return max(named, key=lambda header: min(_width(header), 2))  # a title may be just "Image"
    first = next((header for header in candidates if _width(header) > 1), max(candidates, key=_width))
    line = next(itertools.islice(read_lines(path, warn=False), first.lines - 1, None))
    for delimiter in _DELIMITERS:
        are_files = list(map(_names_an_image, _cells(line, delimiter)))
        if sorted(are_files) == [False, True]:
            return _Header(delimiter, ["image" if is_file else "caption" for is_file in are_files], 0)
    return first


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error:
        return []


def _names_an_image(cell: str) -> bool:
    return "." in cell and cell.rpartition(".")[2].lower() in IMAGE_EXTENSIONS


def _width(header: _Header) -> int:
    return sum(map(bool, header.names))


def _read_rows(path: str, header: _Header, quoting: int) -> Table:
    names = [name for name in header.names if name]
    if len(set(names)) < len(names) or len(header.names) > MAX_COLUMNS:
        raise DatasetError(f"{path}, line {header.lines}: columns must have different names, but are {names!r:.300}")
    table = Table(path)
    table.holds_only_text = True
    if not header.lines:
        table.notes.append(f"there is no header line, so the columns are taken to be {names}")
    return table.filled(_records(path, header, quoting, names))


def _records(path: str, header: _Header, quoting: int, names: list[str]) -> Iterator[tuple[dict[str, Any], int]]:
    width = max(place for place, name in enumerate(header.names, 1) if name)
    for number, cells in _rows(path, header, quoting):
        if any(cells[width:]):
            raise DatasetError(
                f"{path}, line {number}: {len(cells)} cells, but the columns are {names}; "
                f"a cell that holds {header.delimiter!r} needs double quotes around it"
            )
        if any(cells) and cells != header.names:  # joined files repeat their header
            yield {name: cell for name, cell in itertools.zip_longest(header.names, cells) if name}, number


def _rows(path: str, header: _Header, quoting: int) -> Iterable[tuple[int, list[str]]]:
    lines = itertools.islice(read_lines(path), header.lines, None)
    trimmed = _trimmed(lines)
    rows = csv.reader(trimmed, delimiter=header.delimiter, quoting=quoting, skipinitialspace=True, strict=True)  # type: ignore[arg-type]
    number = header.lines + 1
    try:
        for cells in rows:
            if rows.line_num + header.lines > number and any(_swallows_rows(cell, header.delimiter) for cell in cells):
                raise csv.Error("a quoted cell runs on over later records")
            yield number, [cell.strip() for cell in cells]
            number = header.lines + rows.line_num + 1
    except csv.Error as error:
        raise _BadQuotes(f"{path}, line {number}: {error}; check its quotes. The columns are {header.names}") from error


def _trimmed(lines: Iterable[str]) -> Iterator[str]:
    """Without spaces after a line's last, closing quote, which strict parsing would refuse."""
    quotes = 0
    for line in lines:
        quotes, bare = quotes + line.count('"'), line.rstrip(" \n")
        yield f"{bare}\n" if bare.endswith('"') and quotes % 2 == 0 else line


def _swallows_rows(cell: str, delimiter: str) -> bool:
    """Two stray quotes make one valid cell of all the lines between them."""
    later_cells = (part.strip() for line in cell.split("\n")[1:] if delimiter in line for part in line.split(delimiter))
    return any(map(_names_an_image, later_cells))
