"""One interface over the kinds of records: whole columns to plan with, and single cells to load."""

from __future__ import annotations

import functools
import io
import itertools
import os
import threading
from typing import Any, Mapping, Sequence

import numpy as np
from PIL import Image
from tqdm import tqdm

from loaders.errors import DatasetError
from loaders.memory import widened
from loaders.sources.tables import arrow_cells
from loaders.sources.tables.table import LazyTable, Table

_LARGEST_KEPT = 4096  # numbers in a cell of the table


class Content:
    """Stands for a cell that is too large to keep, such as a picture, and is fetched when it is needed."""

    def __init__(self, length: int = 0, path: str | None = None) -> None:
        self.length, self.path = length, path

    def __repr__(self) -> str:
        return "<a picture or an array>"


class RecordReader:
    """For anything with `len` and indexing. Each record is looked at once at the start."""

    def __init__(self, records: Any, name: str) -> None:
        self.records, self.name = records, name
        self._lock, self._owner = threading.Lock(), os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.records, self.name)

    def table(self) -> Table:
        numbers = tqdm(range(len(self.records)), "reading records", leave=False, disable=None, delay=1)
        return Table(self.name, "record").filled((self._light(number), number) for number in numbers).checked()

    def files(self, table: Table, column: str) -> list[Any]:
        """Each cell as a path, `Content`, None, or a list of these."""
        return [_as_file(cell) for cell in table.columns[column]]

    def numbers(self) -> Sequence[int]:
        """What the records are called if nothing names them."""
        return range(len(self.records))

    def cell(self, row: int, column: str) -> Any:
        """A path, a file's bytes, a PIL image, an array, None, or a list of files."""
        return _content(self._record(row).get(column))

    def start_of(self, row: int, column: str, count: int) -> bytes | None:
        """The first bytes of a file, where they are quicker to get than all of it."""
        return None

    def _record(self, row: int) -> Any:
        if self._owner != os.getpid():  # A fork may have copied the lock while it was held.
            self._lock, self._owner = threading.Lock(), os.getpid()
        with self._lock:  # A class that was written for a DataLoader may share one open file among its records.
            return self.records[row]

    def _light(self, row: int) -> Any:
        try:
            record = self._record(row)
        except Exception as error:
            raise DatasetError(f"{self.name}, record {row}: {type(error).__name__}: {error}") from error
        return {name: _light(cell) for name, cell in record.items()} if isinstance(record, Mapping) else record


def _light(cell: Any) -> Any:
    if cell is None or isinstance(cell, (str, int, float)):
        return cell
    cell = _unpacked(cell)
    if isinstance(cell, (list, tuple)):
        return list(map(_light, cell))
    if isinstance(cell, (bytes, bytearray, memoryview)):
        return Content(len(cell))
    if isinstance(cell, Mapping):
        if "bytes" in cell:
            return Content(len(cell["bytes"]), cell.get("path")) if cell["bytes"] else cell.get("path")
        return {name: _light(inner) for name, inner in cell.items()}
    if isinstance(cell, Image.Image):
        return Content(cell.width * cell.height)
    if hasattr(cell, "shape") and hasattr(cell, "tolist"):
        count = int(np.prod(cell.shape))
        if count > _LARGEST_KEPT:
            return Content(count)
        return widened(np.array(cell.tolist())) if cell.shape else cell.tolist()
    return os.fspath(cell) if isinstance(cell, os.PathLike) else cell


def _unpacked(cell: Any) -> Any:
    """pandas holds a list of texts, of files or of further lists as an array."""
    return cell.tolist() if isinstance(cell, np.ndarray) and cell.dtype.kind in "OU" else cell


def _is_list_of_numbers(cell: Any) -> bool:
    """Or of their rows. Arrays of two or more axes in a list are pictures."""
    first = _unpacked(cell[0])
    if isinstance(first, (list, tuple)):
        return bool(first) and _is_list_of_numbers(first)
    return isinstance(first, (int, float, np.number)) or getattr(first, "ndim", None) in (0, 1)


def _as_file(cell: Any) -> Any:
    if isinstance(cell, list) and not (cell and _is_list_of_numbers(cell)):
        return list(map(_as_file, cell))
    if isinstance(cell, dict) and "path" in cell:
        return cell["path"]
    return Content(len(cell)) if isinstance(cell, (list, np.ndarray)) else cell


def _content(cell: Any) -> Any:
    cell = _unpacked(cell)
    if isinstance(cell, Mapping):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, (list, tuple)):
        return np.array(_nested_lists(cell)) if cell and _is_list_of_numbers(cell) else list(map(_content, cell))
    stream = getattr(cell, "fp", None) if isinstance(cell, Image.Image) else None
    # A picture that is opened but not yet decoded is still its file, which our decoder takes on many threads.
    if stream is not None and getattr(cell, "tile", None) and not cell.tell():
        return stream.getvalue() if isinstance(stream, io.BytesIO) else _own_file(cell)
    if isinstance(cell, (bytearray, memoryview)):
        return bytes(cell)
    return os.fspath(cell) if isinstance(cell, os.PathLike) else cell


def _nested_lists(cell: Any) -> Any:
    cell = _unpacked(cell)
    has_rows = isinstance(cell, (list, tuple)) and cell and isinstance(cell[0], np.ndarray)
    return list(map(_nested_lists, cell)) if has_rows else cell


def _own_file(image: Any) -> Any:
    return os.path.abspath(image.filename) if image.filename and isinstance(image.filename, str) else image


class ArrowReader(RecordReader):
    """For a `datasets.Dataset`. Cells come straight from its memory map, so that nothing is decoded or copied first."""

    def __init__(self, records: Any, name: str) -> None:
        super().__init__(records, name)
        # `filter`, `shuffle` and `select` only renumber the rows of a table that stays as it is.
        indices = records._indices
        self._data = records.data
        self._rows = np.arange(len(records)) if indices is None else indices.column(0).to_numpy().astype(np.int64)
        self._chunks: dict[str, tuple[list[Any], np.ndarray]] = {}

    def table(self) -> Table:
        readers = {name: functools.partial(self._column, name) for name in self._data.column_names}
        table = LazyTable(self.name, len(self._rows), readers, lambda row: f"{self.name}, record {row}")
        table.classes = arrow_cells.classes_among(self.records.features.to_dict())
        table.embedded = [field.name for field in self._data.schema if arrow_cells.holds_files(field.type)]
        return table

    def files(self, table: Table, column: str) -> list[Any]:
        kind = self._data.schema.field(column).type
        if arrow_cells.holds_numbers(kind):
            valid = self._data.column(column).is_valid().to_numpy()
            return [Content() if each else None for each in valid[self._rows].tolist()]
        return super().files(table, column)

    def numbers(self) -> Sequence[int]:
        return list(self._rows.tolist())

    def cell(self, row: int, column: str) -> Any:
        return arrow_cells.content_of(self._scalar(row, column))

    def start_of(self, row: int, column: str, count: int) -> bytes | None:
        cell = self._scalar(row, column)
        cell = cell["bytes"] if cell.is_valid and arrow_cells.is_struct(cell.type) else cell
        return bytes(memoryview(cell.as_buffer())[:count]) if cell.is_valid and hasattr(cell, "as_buffer") else None

    def _scalar(self, row: int, column: str) -> Any:
        if column not in self._chunks:
            chunks = self._data.column(column).chunks
            self._chunks[column] = chunks, np.cumsum([0, *map(len, chunks)])
        (chunks, starts), place = self._chunks[column], self._rows.item(row)
        number = starts.searchsorted(place, "right") - 1
        return chunks[number][place - starts.item(number)]

    def _column(self, name: str) -> list[Any]:
        column = self._data.column(name)
        if not arrow_cells.holds_files(column.type):
            return arrow_cells.cells_of(column if self.records._indices is None else column.take(self._rows))
        cells = list(itertools.chain.from_iterable(map(_light_files, column.chunks)))
        return list(map(cells.__getitem__, self._rows.tolist()))


def _light_files(chunk: Any) -> list[Any]:
    """Looks at the files' lengths and paths, and never at their bytes."""
    if arrow_cells.is_list(chunk.type):
        return [_light_files(cell.values) if cell.is_valid else None for cell in chunk]
    import pyarrow.compute

    parts = (
        dict(zip([field.name for field in chunk.type], chunk.flatten())) if arrow_cells.is_struct(chunk.type) else {}
    )
    lengths = pyarrow.compute.binary_length(parts.get("bytes", chunk)).to_pylist()
    paths = parts["path"].to_pylist() if "path" in parts else [None] * len(chunk)
    return [Content(length, path) if length else path for length, path in zip(lengths, paths)]


def reader_of(records: Any, name: str) -> RecordReader:
    if hasattr(records, "iloc"):
        named = [level for level in records.index.names if level is not None and level not in records.columns]
        records = records.reset_index(named) if named else records  # Keys often serve as a table's index.
        return RecordReader(records.astype(object).where(records.notna(), None).to_dict("records"), name)
    is_arrow = hasattr(records, "_indices") and hasattr(records, "features")
    # Only the dataset itself can apply a transform that was set on it.
    return (ArrowReader if is_arrow and records.format["type"] != "custom" else RecordReader)(records, name)
