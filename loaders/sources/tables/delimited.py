"""Reads CSV and TSV, as people and spreadsheets write them. Every cell stays text."""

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
_ENDINGS = "|".join(sorted(IMAGE_EXTENSIONS))
# These match the start of a line that names an image. Flickr8k numbers an image's captions, as in "a.jpg#0".
_NAMED_LINE = re.compile(
    rf'(?i)"?(?P<name>.{{1,4096}}?\.(?:{_ENDINGS}))(?:#[0-9]+)?"?(?P<separator>\s*[\t,;|:]\s*|\s+|$)'
)
# Before a tab, the name may lack its extension.
_ID_LINE = re.compile(r"(?P<name>[^\s.,;|#]{1,255})(?:#[0-9]+)?(?P<separator> *\t\s*)")
_ID = re.compile(r"[^\s.]*[0-9][^\s.]*")
_FILE_NAME = re.compile(r".+\.[A-Za-z]\w*")
_LINES_SEARCHED = 30
_CHARACTERS_SEARCHED = 1 << 16


class _Header(NamedTuple):
    """A table's delimiter and its columns' names, with "" for a column that has none."""

    delimiter: str
    names: list[str]
    line: int  # its number in the file, or 0 if the file has no header and the names are inferred

    def has_any(self, plain_names: set[str]) -> bool:
        return not plain_names.isdisjoint(map(plain_name, self.names))


class _BadQuotes(DatasetError):
    """A file's quotes are not as CSV has them."""


def read_delimited(path: str, expected: Sequence[str], encoding: str | None = None) -> Columns:
    """Returns a text file's columns. Its header is the first line with one of the `expected` columns."""
    expected_names = set(map(plain_name, expected))
    header = _find_header(path, expected_names, encoding)
    is_table = path.lower().endswith((".csv", ".tsv")) or (header.line and header.has_any(expected_names))
    if not is_table:
        columns = Columns.of_records(path, "line", _named_lines(path, encoding))
        return dataclasses.replace(columns, has_header=False)
    try:
        return _read_table(path, encoding, header, csv.QUOTE_MINIMAL)
    except _BadQuotes:
        if header.delimiter != "\t":
            raise
    return _read_table(path, encoding, header, csv.QUOTE_NONE)  # Many TSV files quote nothing, so quotes are text.


def _named_lines(path: str, encoding: str | None) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields the numbered records of a file whose lines each hold an image's name, and then its caption."""
    for number, line in enumerate(map(str.strip, read_lines(path, encoding)), 1):
        is_comment = line.startswith("#") and not _NAMED_LINE.match(line.split(" ")[0])
        if not line or is_comment:
            continue
        start = _ID_LINE.match(line) or _NAMED_LINE.match(line)
        if not start:
            raise DatasetError(f"{path}, line {number}: it has no header, so each line must start with an image's name")
        caption = line[start.end() :]
        is_quoted = len(caption) > 1 and caption[0] == caption[-1] == '"'
        if is_quoted and start["separator"].strip() == ",":
            caption = caption[1:-1].replace('""', '"')
        yield number, {"image": start["name"], "caption": caption}


def _find_header(path: str, expected_names: set[str], encoding: str | None) -> _Header:
    """Returns the header among a file's first lines, or an inferred one if it holds only images and captions."""
    lines = list(itertools.islice(read_lines(path, encoding), _LINES_SEARCHED))
    candidates = [_as_header(line, number) for number, line in enumerate(lines, 1)]
    if not any(map(_width, candidates)):
        raise DatasetError(f"{path} holds no records")
    named = [header for header in candidates if header.has_any(expected_names)]
    named = named or list(filter(_has_file_name_column, candidates))
    header = _first_with_several_names(named or candidates)
    if named:
        return header
    return _inferred_header(lines[header.line - 1]) or header


def _as_header(line: str, number: int) -> _Header:
    """Returns a line as a header, split by the delimiter that gives it the most names."""
    line = line[:_CHARACTERS_SEARCHED]
    return max((_Header(delimiter, _cells(line, delimiter), number) for delimiter in _DELIMITERS), key=_width)


def _has_file_name_column(header: _Header) -> bool:
    return any(plain_name(name).endswith("_file_name") for name in header.names)


def _first_with_several_names(headers: list[_Header]) -> _Header:
    """Returns the first that has several names, or else the first that has one. A title may be just "Image"."""
    return max(headers, key=lambda header: min(_width(header), 2))


def _inferred_header(line: str) -> _Header | None:
    """Returns names for the columns if a line holds just an image and its caption, in either order."""
    for delimiter in _DELIMITERS:
        cells = _cells(line, delimiter)
        if len(cells) != 2:
            continue
        left, right = cells
        if _names_an_image(right):
            if not _names_an_image(left):
                return _Header(delimiter, ["caption", "image"], 0)
        elif _names_an_image(left) or (_ID.fullmatch(left) and " " in right):
            return _Header(delimiter, ["image", "caption"], 0)
    return None


def _cells(line: str, delimiter: str) -> list[str]:
    """Returns the cells of one line, or none if it cannot be parsed."""
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
    return list(map(str.strip, cells))


def _names_an_image(cell: str) -> bool:
    return "." in cell and extension_of(cell) in IMAGE_EXTENSIONS


def _width(header: _Header) -> int:
    """Returns how many of a header's columns have a name."""
    return len(header.names) - header.names.count("")


def _read_table(path: str, encoding: str | None, header: _Header, quoting: int) -> Columns:
    """Returns the columns below a header."""
    names = list(filter(None, header.names))
    if len(set(names)) < len(names) or len(header.names) > MAX_COLUMNS:
        raise DatasetError(f"{path}, line {header.line}: columns must have different names, but are {names!r:.300}")
    rows = _rows(path, encoding, header, quoting)
    columns = Columns.of_records(path, "line", _records(path, header, names, rows))
    return dataclasses.replace(columns, spelled=columns.names, has_header=bool(header.line))


def _records(
    path: str, header: _Header, names: list[str], rows: Iterable[tuple[int, list[str]]]
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each numbered row as a record, unless it is empty or repeats the header."""
    first_spelling = {plain_name(name): name for name in names}
    lowered_names = set(map(str.lower, names))
    columns = header.names
    width = _last_named(columns)
    for number, cells in rows:
        # Files that were joined repeat their header, perhaps with the columns in another order.
        is_header = cells == columns or len(lowered_names.intersection(map(str.lower, cells))) > 1
        if header.line and is_header and not any(map(_names_an_image, cells)):
            columns = [first_spelling.get(plain_name(cell), cell) for cell in cells]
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
    """Returns how many columns there are up to the last one that has a name."""
    return max(count for count, name in enumerate(columns, 1) if name)


def _rows(path: str, encoding: str | None, header: _Header, quoting: Any) -> Iterator[tuple[int, list[str]]]:
    """Yields the cells of each row below the header, after the number of the line on which it starts."""
    lines = _trimmed(itertools.islice(read_lines(path, encoding), header.line, None))
    reader = csv.reader(lines, delimiter=header.delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    first_line = header.line + 1
    try:
        for cells in reader:
            last_line = header.line + reader.line_num
            if last_line > first_line and _swallows_rows(cells, header.delimiter):
                raise csv.Error("a quoted cell runs on over later records")
            yield first_line, [cell.strip() for cell in cells]
            first_line = last_line + 1
    except csv.Error as error:
        raise _BadQuotes(
            f"{path}, line {first_line}: {error}; check its quotes. The columns are {header.names}"
        ) from error


def _trimmed(lines: Iterable[str]) -> Iterator[str]:
    """Yields the lines without spaces after a last, closing quote, which strict parsing would refuse."""
    quotes = 0
    for line in lines:
        quotes += line.count('"')
        bare = line.rstrip(" \n")
        ends_with_closing_quote = bare.endswith('"') and quotes % 2 == 0
        yield f"{bare}\n" if ends_with_closing_quote else line


def _swallows_rows(cells: list[str], delimiter: str) -> bool:
    """Whether a cell's later lines look like rows. Two stray quotes make one valid cell of all that is between them.

    Such a line names an image, or if this row has none, a file of a kind that it has.
    """
    extensions = IMAGE_EXTENSIONS
    if not any(map(_names_an_image, cells)):
        extensions = extensions.union(map(extension_of, filter(_FILE_NAME.fullmatch, cells)))
    later_lines = [line for cell in cells for line in cell.split("\n")[1:] if delimiter in line]
    parts = [part.strip() for line in later_lines for part in line.split(delimiter)]
    return any("." in part and extension_of(part) in extensions for part in parts)
