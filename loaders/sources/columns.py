"""Typed columns. Every file format, records and shards all give their values as these."""

from __future__ import annotations

import ast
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
        with contextlib.suppress(OverflowError):
            return np.array(cells, dtype)
    objects = np.empty(len(cells), object)
    objects[:] = cells
    return objects


def are_of(cells: np.ndarray, kinds: Any) -> np.ndarray:
    """Returns whether each cell is an instance of `kinds`."""
    if cells.dtype != object:
        return np.full(len(cells), isinstance(cells.dtype.type().item(), kinds))
    return np.fromiter(map(isinstance, cells, itertools.repeat(kinds)), bool, len(cells))


@dataclass(frozen=True)
class Column:
    """One value for each row, or None where a row has none."""

    name: str
    cells: np.ndarray  # as `typed` gives them
    place: Callable[[int], str]  # names a row in a message
    is_spelled: bool = False  # All is text, as in a CSV file, though it may spell numbers or lists.
    classes: Sequence[str] | None = None  # the names of its numbers
    has_lines: bool = False  # Each cell is a whole file, whose lines are captions of their own.

    def where(self, row: int) -> str:
        return f"{self.place(row)}: the column {self.name!r}"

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
        return translated(cells, dict(enumerate(self.classes))) if self.classes else cells

    def take(self, rows: np.ndarray, place: Callable[[int], str]) -> Column:
        """Returns these rows, with None wherever the row is -1."""
        cells = self.cells[rows]
        if (rows < 0).any():
            cells = cells.astype(object)
            cells[rows < 0] = None
        return dataclasses.replace(self, cells=cells, place=place)


def translated(cells: Sequence[Any], mapping: Mapping[Any, Any]) -> list[Any]:
    """Maps each cell, which is one class or a list of them."""
    return [list(map(mapping.get, cell)) if isinstance(cell, list) else mapping.get(cell) for cell in cells]


@dataclass
class Columns:
    """Named columns of one length. Each is read when it is first asked for."""

    path: str  # where they come from
    count: int
    readers: dict[str, Callable[[], Any]]  # name -> what gives its cells
    place: Callable[[int], str]  # names a row in a message
    spelled: Collection[str] = ()
    classes: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by column, with dots for nested ones
    embedded: Sequence[str] = ()  # those that hold files' bytes or arrays
    has_header: bool = True  # If not, the names are only what the cells look like.
    loaded: dict[str, np.ndarray] = field(default_factory=dict)
    first_row: Callable[[str], int] | None = None  # tells where a column's values begin, without making its cells

    @classmethod
    def of_cells(cls, path: str, cells: Mapping[str, Any], place: Callable[[int], str]) -> Columns:
        if not cells:
            raise DatasetError(f"{path} holds no records")
        readers: Any = {name: functools.partial(cells.get, name) for name in cells}
        return cls(path, len(next(iter(cells.values()))), readers, place)

    @classmethod
    def of_records(cls, path: str, unit: str, numbered: Iterable[tuple[int, Any]]) -> Columns:
        """Takes mappings, each after its number in the file. `unit` is what those count, such as "line"."""
        cells: dict[str, list[Any]] = {}
        numbers: list[int] = []
        rest = iter(numbered)
        while block := list(itertools.islice(rest, _BLOCK_RECORDS)):
            for number, record in block:
                if not isinstance(record, (dict, Mapping)):
                    raise DatasetError(
                        f"{path}, {unit} {number}: each record must be one {{...}} object, not {record!r:.80}"
                    )
                if not record.keys() <= cells.keys():
                    if len(record.keys() | cells.keys()) > MAX_COLUMNS or set(map(type, record)) != {str}:
                        raise DatasetError(
                            f"{path}, {unit} {number}: columns must be named by strings, at most {MAX_COLUMNS}"
                        )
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
        return [name for wanted in plain_names for name in self.readers if plain_name(name) == wanted]

    def name_of(self, wanted: str) -> str | None:
        """Returns a column's name as the file spells it, without reading the column."""
        names = [wanted] if wanted in self.readers else self.named([plain_name(wanted)])
        return names[0] if len(names) == 1 else None

    def find(self, wanted: str) -> Column | None:
        """Returns a column by its name. Dots step into nested records, unless a column has that very name."""
        outer, _, inner = wanted.rpartition(".")
        if name := self.name_of(wanted) or self.name_of(f"{wanted}.txt"):
            if name not in self.loaded:
                self.loaded[name] = typed(self.readers[name]())
            cells = self.loaded[name]
        elif outer and (whole := self.find(outer)):
            name = f"{whole.name}.{inner}"
            cells = typed([cell.get(inner) if isinstance(cell, Mapping) else None for cell in whole.cells])
        else:
            return None
        if name in self.classes:  # -1 marks a sample with no label.
            cells = typed([None if cell == -1 else cell for cell in cells.tolist()])
        classes = self.classes.get(name) or self.classes.get(name + IN_LISTS)
        return Column(name, cells, self.place, name in self.spelled, classes)

    def __getitem__(self, wanted: str) -> Column:
        if column := self.find(wanted):
            return column
        raise no_column(self.place(0), wanted, self.names)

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
        readers: Any = {name: lambda name=name: self[name].cells[rows] for name in self.readers}
        return dataclasses.replace(
            self,
            count=len(rows),
            readers=readers,
            place=lambda row: self.place(rows.item(row)),
            loaded={},
            first_row=None,
        )


def stacked(parts: Sequence[Columns]) -> Columns:
    """Returns the rows of several tables, one after another."""
    if len(parts) == 1:
        return parts[0]
    starts = np.cumsum([0, *(part.count for part in parts)])

    def read(name: str) -> list[Any]:
        cells: list[Any] = []
        for part in parts:
            cells += part[name].cells.tolist() if name in part.readers else [None] * part.count
        return cells

    def place(row: int) -> str:
        number = int(starts.searchsorted(row, "right")) - 1
        return parts[number].place(row - starts.item(number))

    readers: Any = {name: functools.partial(read, name) for part in parts for name in part.readers}
    return dataclasses.replace(parts[0], count=starts.item(-1), readers=readers, place=place, loaded={}, first_row=None)


def picture_columns(names: Sequence[str]) -> list[str]:
    """Returns those that are likeliest to be the samples' pictures, of some columns that hold files."""
    for usual in (["image"], USUAL_PICTURE_COLUMNS):
        if found := [name for name in names if plain_name(name) in usual]:
            return found
    return list(names)


def no_column(place: str, wanted: str, names: list[str]) -> MissingColumn:
    return MissingColumn(
        f"{place}: no column {wanted!r} here or below; the columns are {names}{suggestion(wanted, names)}"
    )


def _spelled_list(cell: Any) -> Any:
    """Parses a list of texts, which pandas writes into a CSV cell as Python spells it."""
    if isinstance(cell, str) and _SPELLED_LIST.fullmatch(cell):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
                if all(isinstance(each, str) for each in parse(cell)):
                    return parse(cell)
    return cell


def _parsed(column: Column) -> np.ndarray:
    """Parses text if most of it spells values, unless an id such as 007 must keep its zeros."""
    texts = [cell for cell in column.cells if cell and isinstance(cell, str)]  # A tar's JSON may add other values.
    if 2 * sum(map(bool, map(_SPELLED_VALUE.fullmatch, texts))) <= len(texts) or any(map(_LEADING_ZERO.match, texts)):
        return column.cells
    pointed = [text for text in texts if "." in text]
    may_be_thousands = len(pointed) < len(texts) and all(map(_MAYBE_THOUSANDS.fullmatch, pointed))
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
