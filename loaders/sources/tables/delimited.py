"""CSV and TSV, as people and spreadsheets write them. Every cell stays text."""

from __future__ import annotations

import csv
import dataclasses
import itertools
import re
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

from loaders.errors import DatasetError
from loaders.sources.columns import MAX_COLUMNS, Columns, plain_name
from loaders.sources.listing import IMAGE_EXTENSIONS, extension_of
from loaders.sources.tables.lines import read_lines

_DELIMITERS = "\t,;|"
# Flickr8k numbers an image's captions, as in "a.jpg#0".
_NAMED_LINE = re.compile(
    rf'(?i)"?(.{{1,4096}}?\.(?:{"|".join(sorted(IMAGE_EXTENSIONS))}))(?:#[0-9]+)?"?(\s*[\t,;|:]\s*|\s+|$)'
)
_ID_LINE = re.compile(r"([^\s.,;|#]{1,255})(?:#[0-9]+)?( *\t\s*)")  # The name may lack its extension before a tab.
_ID = re.compile(r"[^\s.]*[0-9][^\s.]*")
_LINES_SEARCHED = 30
_CHARACTERS_SEARCHED = 1 << 16


class _Header(NamedTuple):
    delimiter: str
    names: list[str]
    lines: int  # up to and including it
    encoding: str | None = None


class _BadQuotes(DatasetError):
    pass


def read_delimited(path: str, expected: Sequence[str], encoding: str | None = None) -> Columns:
    """The header is the first line with one of the `expected` columns."""
    header = _find_header(path, {plain_name(name) for name in expected}, encoding)._replace(encoding=encoding)
    if not path.lower().endswith((".csv", ".tsv")) and not _is_named(header, expected):
        return _read_named_lines(path, encoding)
    try:
        return _read_rows(path, header, csv.QUOTE_MINIMAL)
    except _BadQuotes:
        if header.delimiter != "\t":
            raise
    return _read_rows(path, header, csv.QUOTE_NONE)  # many TSV files quote nothing, so their quotes are text


def _is_named(header: _Header, expected: Sequence[str]) -> bool:
    return bool(header.lines) and not set(map(plain_name, expected)).isdisjoint(map(plain_name, header.names))


def _read_named_lines(path: str, encoding: str | None) -> Columns:
    """A text file whose lines each start with an image's name. All that follows it is the caption."""

    def records() -> Iterator[tuple[int, dict[str, str]]]:
        for number, line in enumerate(map(str.strip, read_lines(path, encoding)), 1):
            if not line or (line.startswith("#") and not _NAMED_LINE.match(line.split(" ")[0])):
                continue
            if not (found := _ID_LINE.match(line) or _NAMED_LINE.match(line)):
                raise DatasetError(
                    f"{path}, line {number}: it has no header, so each line must start with an image's name"
                )
            text = line[found.end() :]
            is_quoted = found[2].strip() == "," and len(text) > 1 and text[0] == text[-1] == '"'
            yield number, {"image": found[1], "caption": text[1:-1].replace('""', '"') if is_quoted else text}

    return dataclasses.replace(Columns.of_records(path, "line", records()), has_header=False)


def _find_header(path: str, expected: set[str], encoding: str | None) -> _Header:
    start = itertools.islice(read_lines(path, encoding), _LINES_SEARCHED)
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
    line = next(itertools.islice(read_lines(path, encoding), first.lines - 1, None))
    for delimiter in _DELIMITERS:
        cells = _cells(line, delimiter)
        are_files = list(map(_names_an_image, cells))
        if are_files == [False, False] and _ID.fullmatch(cells[0]) and " " in cells[1]:
            are_files[0] = True
        if sorted(are_files) == [False, True]:
            return _Header(delimiter, ["image" if is_file else "caption" for is_file in are_files], 0)
    return first


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error:
        return []


def _names_an_image(cell: str) -> bool:
    return "." in cell and extension_of(cell) in IMAGE_EXTENSIONS


def _width(header: _Header) -> int:
    return sum(map(bool, header.names))


def _read_rows(path: str, header: _Header, quoting: int) -> Columns:
    names = [name for name in header.names if name]
    if len(set(names)) < len(names) or len(header.names) > MAX_COLUMNS:
        raise DatasetError(f"{path}, line {header.lines}: columns must have different names, but are {names!r:.300}")
    columns = Columns.of_records(path, "line", _records(path, header, quoting, names))
    return dataclasses.replace(columns, spelled=columns.names, has_header=bool(header.lines))


def _records(path: str, header: _Header, quoting: int, names: list[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    columns, known = header.names, {plain_name(name): name for name in names}
    lowered, width = {name.lower() for name in names}, _last_named(columns)
    for number, cells in _rows(path, header, quoting):
        # Files that were joined repeat their header, perhaps with the columns in another order.
        is_header = cells == columns or len(lowered.intersection(map(str.lower, cells))) > 1
        if header.lines and is_header and not any(map(_names_an_image, cells)):
            columns = [known.get(plain_name(cell), cell) for cell in cells]
            width = _last_named(columns)
            continue
        if any(cells[width:]):
            raise DatasetError(
                f"{path}, line {number}: {len(cells)} cells, but the columns are {names}; "
                f"a cell that holds {header.delimiter!r} needs double quotes around it"
            )
        if any(cells):
            yield number, {name: cell for name, cell in itertools.zip_longest(columns, cells) if name}


def _last_named(columns: list[str]) -> int:
    return max(place for place, name in enumerate(columns, 1) if name)


def _rows(path: str, header: _Header, quoting: int) -> Iterable[tuple[int, list[str]]]:
    lines = itertools.islice(read_lines(path, header.encoding), header.lines, None)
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
