"""Typed columns. Every file format, records and shards all give their values as these."""

from __future__ import annotations

import ast
import bisect
import contextlib
import dataclasses
import functools
import itertools
import json
import re
from dataclasses import dataclass, field
from typing import Any, Callable, Collection, Iterable, Mapping, Sequence

import numpy as np

from loaders.checks import suggestion
from loaders.errors import DatasetError, MissingColumn
from loaders.sources.listing import IMAGE_EXTENSIONS

MAX_COLUMNS = 1000
IN_LISTS = "[]"  # ends the name under which the classes of a column of lists are kept

# The names by which a column is recognised, the likeliest first.
KEY_COLUMNS = ("key", "__key__", "id", "uid")
FIRST_FILE_COLUMNS = (
    "image",
    "file_name",
    "image_file",
    "image_path",
    "path",
    "file",
    "filename",
    "filepath",
    "file_path",
)
RARER_FILE_COLUMNS = ("image_name", "image_filename", "img", "img_path", "img_name")
USUAL_FILE_COLUMNS = (*FIRST_FILE_COLUMNS, *RARER_FILE_COLUMNS)
USUAL_PICTURE_COLUMNS = ("images", "img", "picture", "photo", *sorted(IMAGE_EXTENSIONS))  # after "image"

_BLOCK_RECORDS = 256
_DTYPES = {bool: np.bool_, int: np.int64, float: np.float64}
_SPELLED_VALUE = re.compile(r"(?i)[-+]?[.,]?\d[\d.,\s]*(e[-+]?\d+)?|true|false|\[.*\]")
_SPELLED_LIST = re.compile(r"""(?s)\[\s*(?:["'].{0,65536}["']\s*)?\]""")
_LEADING_ZERO = re.compile(r"0\d")
_MAYBE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")


@functools.lru_cache(maxsize=4 * MAX_COLUMNS)
def plain_name(name: str) -> str:
    """Returns a column's name without what does not tell columns apart: letter case, spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def typed(cells: Sequence[Any] | np.ndarray) -> np.ndarray:
    """Returns the cells as bool, int64 or float64 if all are of that one type, and otherwise as objects."""
    if isinstance(cells, np.ndarray):
        return cells
    kinds = set(map(type, cells))
    if len(kinds) == 1 and (dtype := _DTYPES.get(kinds.pop())):
        with contextlib.suppress(OverflowError):  # A whole number may be too large for int64.
            return np.array(cells, dtype)
    objects = np.empty(len(cells), object)
    objects[:] = cells
    return objects


def are_of(cells: np.ndarray, kinds: type | tuple[Any, ...]) -> np.ndarray:
    """Returns whether each cell is an instance of `kinds`."""
    if cells.dtype != object:
        python_zero = cells.dtype.type().item()
        return np.full(len(cells), isinstance(python_zero, kinds))
    return np.fromiter(map(isinstance, cells, itertools.repeat(kinds)), bool, len(cells))


@dataclass(frozen=True)
class Column:
    """One value for each row, or None where a row has none."""

    name: str
    cells: np.ndarray  # as `typed` gives them
    name_row: Callable[[int], str]  # names a row in a message
    is_spelled: bool = False  # All is text, as in a CSV file, though it may spell numbers or lists.
    classes: Sequence[str] | None = None  # the names of its numbers
    has_lines: bool = False  # Each cell is a whole file, whose lines are captions of their own.

    def where(self, row: int) -> str:
        """Returns the start of a message about one cell."""
        return f"{self.name_row(row)}: the column {self.name!r}"

    def values(self) -> np.ndarray:
        """Returns the cells, with spelled numbers and lists parsed."""
        return _parsed(self) if self.is_spelled else self.cells

    def texts(self) -> list[Any]:
        """Returns the cells as they read in a caption: classes by name, arrays as lists, and numbers as spelled."""
        cells: list[Any] = self.cells.tolist()
        if self.is_spelled:
            return list(map(_spelled_list, cells))
        if np.ndarray in set(map(type, cells)):
            cells = [cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in cells]
        if self.classes:
            return translated(cells, dict(enumerate(self.classes)))
        return cells

    def take(self, rows: np.ndarray, name_row: Callable[[int], str]) -> Column:
        """Returns these rows, with None wherever the row is -1."""
        cells = self.cells[rows]
        if (rows < 0).any():
            cells = cells.astype(object)
            cells[rows < 0] = None
        return dataclasses.replace(self, cells=cells, name_row=name_row)


def translated(cells: Sequence[Any], mapping: Mapping[Any, Any]) -> list[Any]:
    """Returns the cells, each one class or a list of them, with every class replaced by what `mapping` has for it."""
    return [list(map(mapping.get, cell)) if isinstance(cell, list) else mapping.get(cell) for cell in cells]


@dataclass
class Columns:
    """Named columns of one length. Each is read when it is first asked for."""

    path: str  # where they come from
    count: int
    readers: dict[str, Callable[[], Any]]  # name -> what gives its cells
    name_row: Callable[[int], str]  # names a row in a message
    spelled: Collection[str] = ()  # those whose cells are all text; see `Column.is_spelled`
    classes: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by column, with dots for nested ones
    embedded: Sequence[str] = ()  # those that hold files' bytes or arrays
    has_header: bool = True  # If not, the names are only what the cells look like.
    loaded: dict[str, np.ndarray] = field(default_factory=dict)  # the cells of those that have been read
    first_row: Callable[[str], int] | None = None  # tells where a column's values begin, without making its cells

    @classmethod
    def of_cells(cls, path: str, cells: Mapping[str, Any], name_row: Callable[[int], str]) -> Columns:
        """Returns columns whose cells are in memory already."""
        if not cells:
            raise DatasetError(f"{path} holds no records")
        count = len(next(iter(cells.values())))
        return cls(path, count, lazy_readers(cells.get, cells), name_row)

    @classmethod
    def of_records(cls, path: str, unit: str, numbered: Iterable[tuple[int, Any]]) -> Columns:
        """Returns the columns of records, each given after its number in the file.

        `unit` is what those numbers count, such as "line". The records are taken in blocks, so that they need not all
        be in memory, and each column grows by a whole block at once.
        """
        cells: dict[str, list[Any]] = {}
        numbers: list[int] = []
        remaining = iter(numbered)
        while block := list(itertools.islice(remaining, _BLOCK_RECORDS)):
            for number, record in block:
                # Naming `dict` first spares the slow test for an abstract class.
                if isinstance(record, (dict, Mapping)) and record.keys() <= cells.keys():
                    continue
                _check_record(record, cells, f"{path}, {unit} {number}")
                cells.update({name: [None] * len(numbers) for name in record if name not in cells})
            numbers += [number for number, _ in block]
            for name, column in cells.items():
                column += [record.get(name) for _, record in block]
        return cls.of_cells(path, cells, lambda row: f"{path}, {unit} {numbers[row]}")

    @property
    def names(self) -> list[str]:
        return list(self.readers)

    def named(self, plain_names: Iterable[str]) -> list[str]:
        """Returns the columns that have one of these names, however they spell it."""
        return [name for plain in plain_names for name in self.readers if plain_name(name) == plain]

    def name_of(self, name: str) -> str | None:
        """Returns a column's name as the file spells it, or None unless just one fits. It reads no cells."""
        if name in self.readers:
            return name
        fitting = self.named([plain_name(name)])
        return fitting[0] if len(fitting) == 1 else None

    def find(self, name: str) -> Column | None:
        """Returns a column by its name. Dots step into nested records, unless a column has that very name."""
        outer_name, _, inner_name = name.rpartition(".")
        if full_name := self.name_of(name) or self.name_of(f"{name}.txt"):
            if full_name not in self.loaded:
                self.loaded[full_name] = typed(self.readers[full_name]())
            cells = self.loaded[full_name]
        elif outer_name and (outer := self.find(outer_name)):
            full_name = f"{outer.name}.{inner_name}"
            cells = typed([cell.get(inner_name) if isinstance(cell, Mapping) else None for cell in outer.cells])
        else:
            return None
        if full_name in self.classes:  # -1 marks a sample with no label.
            cells = typed([None if cell == -1 else cell for cell in cells.tolist()])
        classes = self.classes.get(full_name) or self.classes.get(full_name + IN_LISTS)
        return Column(full_name, cells, self.name_row, full_name in self.spelled, classes)

    def __getitem__(self, name: str) -> Column:
        if column := self.find(name):
            return column
        raise no_column(self.name_row(0), name, self.names)

    def head(self, name: str, count: int) -> Sequence[Any] | np.ndarray:
        """Returns a column's first cells, or none if they are known to be empty."""
        if self.first_row and self.first_row(name) >= count:
            return ()
        return self[name].cells[:count]

    def put(self, name: str, cells: Sequence[Any]) -> None:
        """Adds or replaces a column."""
        self.readers[name] = lambda: cells
        self.loaded.pop(name, None)

    def take(self, rows: np.ndarray) -> Columns:
        """Returns these rows. Their columns too are read only when they are asked for."""
        readers = lazy_readers(lambda name: self[name].cells[rows], self.readers)
        return self.with_rows(len(rows), readers, lambda row: self.name_row(rows.item(row)))

    def with_rows(self, count: int, readers: dict[str, Callable[[], Any]], name_row: Callable[[int], str]) -> Columns:
        """Returns columns that are described as these are, but have other rows."""
        return dataclasses.replace(self, count=count, readers=readers, name_row=name_row, loaded={}, first_row=None)


def lazy_readers(read: Callable[[str], Any], names: Iterable[str]) -> dict[str, Callable[[], Any]]:
    """Returns `Columns.readers`, from a function that gives the cells of a column by its name."""
    return {name: functools.partial(read, name) for name in names}


def stacked(parts: Sequence[Columns]) -> Columns:
    """Returns the rows of several tables, one after another."""
    if len(parts) == 1:
        return parts[0]
    starts = [0, *itertools.accumulate(part.count for part in parts)]

    def read(name: str) -> list[Any]:
        cells: list[Any] = []
        for part in parts:
            if name in part.readers:
                cells += part[name].cells.tolist()
            else:
                cells += [None] * part.count
        return cells

    def name_row(row: int) -> str:
        index = bisect.bisect_right(starts, row) - 1
        return parts[index].name_row(row - starts[index])

    names = [name for part in parts for name in part.readers]
    return parts[0].with_rows(starts[-1], lazy_readers(read, names), name_row)


def picture_columns(names: Sequence[str]) -> list[str]:
    """Returns those that are likeliest to be the samples' pictures, of some columns that hold files."""
    for usual in (["image"], USUAL_PICTURE_COLUMNS):
        if likeliest := [name for name in names if plain_name(name) in usual]:
            return likeliest
    return list(names)


def no_column(first_row: str, name: str, names: list[str]) -> MissingColumn:
    """Returns the error for a column that is not among `names`. `first_row` names the table's first row."""
    return MissingColumn(
        f"{first_row}: no column {name!r} here or below; the columns are {names}{suggestion(name, names)}"
    )


def _check_record(record: Any, known: Mapping[str, Any], where: str) -> None:
    """Refuses a record whose names cannot be added to the known columns."""
    if not isinstance(record, Mapping):
        raise DatasetError(f"{where}: each record must be one {{...}} object, not {record!r:.80}")
    if len(record.keys() | known.keys()) > MAX_COLUMNS or set(map(type, record)) != {str}:
        raise DatasetError(f"{where}: columns must be named by strings, at most {MAX_COLUMNS}")


def _spelled_list(cell: Any) -> Any:
    """Returns the list of texts that a cell spells, or else the cell. pandas writes one to CSV as Python spells it."""
    if isinstance(cell, str) and _SPELLED_LIST.fullmatch(cell):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
                items = parse(cell)
                if all(isinstance(item, str) for item in items):
                    return items
    return cell


def _parsed(column: Column) -> np.ndarray:
    """Returns the values that a column's text spells.

    It stays text unless most of it spells values, or if an id such as 007 must keep its zeros.
    """
    texts = [cell for cell in column.cells if cell and isinstance(cell, str)]  # A tar's JSON may add other values.
    spelled_values = sum(map(bool, map(_SPELLED_VALUE.fullmatch, texts)))
    if 2 * spelled_values <= len(texts) or any(map(_LEADING_ZERO.match, texts)):
        return column.cells
    # Among whole numbers, 1.000 may mean a thousand.
    with_point = [text for text in texts if "." in text]
    may_be_thousands = len(with_point) < len(texts) and all(map(_MAYBE_THOUSANDS.fullmatch, with_point))
    values: list[Any] = []
    for row, cell in enumerate(column.cells):
        try:
            if may_be_thousands and isinstance(cell, str) and "." in cell:
                raise ValueError
            value = None if cell == "" else _spelled_list(cell)
            if isinstance(value, str):
                value = json.loads(value.lower() if value.isalpha() else value)  # Spreadsheets write TRUE.
            values.append(value)
        except (ValueError, RecursionError):
            raise DatasetError(
                f"{column.where(row)} holds {cell!r:.40}, which is no plain number. Write "
                "numbers as 1000 or 1.5, with no mark between thousands"
            ) from None
    return typed(values)
