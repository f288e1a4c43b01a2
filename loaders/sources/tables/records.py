"""One interface over the kinds of records: whole columns to plan with, and single cells to load."""

from __future__ import annotations

import functools
import io
import os
import threading
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np
import xxhash
from PIL import Image
from tqdm import tqdm

from loaders import system
from loaders.errors import DatasetError
from loaders.memory import widened
from loaders.sources.columns import Columns, typed
from loaders.sources.source import describe
from loaders.sources.tables import arrow_cells

_LARGEST_KEPT = 4096  # numbers in a cell of a column
_MOST_READ = 100_000_000  # records that are read one by one


class Content:
    """Stands for a cell that is too large to keep, such as a picture, and is fetched when it is needed."""

    def __init__(self, length: int = 0, path: str | None = None, filename: str = "") -> None:
        self.length = length
        self.path = path  # what its record calls it
        self.filename = filename  # where a PIL image was opened

    def __repr__(self) -> str:
        return "<a picture or an array>"


class Embedded(NamedTuple):
    """A column in which each row holds the bytes of one file."""

    lengths: np.ndarray
    paths: list[Any]  # what the records call the files, or None


class Records:
    """Reads anything with `len` and indexing. Each record is read at the start, and again when it is used."""

    runs_user_code = True

    def __init__(self, records: Any, name: str) -> None:
        self.records = records
        self.name = name
        self.kept: dict[str, np.ndarray] = {}  # the columns that are used, which a record must still hold

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_turn"}

    def columns(self) -> Columns:
        if len(self.records) > _MOST_READ:
            raise DatasetError(
                f"{self.name} is past the limit of {_MOST_READ:,} records, since each is read at the start. For an "
                "endless stream, give the real length and use loader.forever(); for so many samples, use shards"
            )
        rows = tqdm(range(len(self.records)), "reading records", leave=False, disable=None, delay=1)
        columns = Columns.of_records(self.name, "record", ((row, self._first_reading(row)) for row in rows))
        firsts = {
            name: next((cell for cell in read() if cell is not None), None) for name, read in columns.readers.items()
        }
        columns.embedded = [name for name, cell in firsts.items() if isinstance(cell, Content)]
        if hasattr(getattr(self.records, "features", None), "to_dict"):
            columns.classes = arrow_cells.classes_among(self.records.features.to_dict())
        return columns

    def embedded(self, column: str) -> Embedded | None:
        """Returns a column's lengths and paths at once, if it is quick to tell that all its rows hold bytes."""
        return None

    def files(self, columns: Columns, name: str) -> list[Any]:
        """Returns each of a column's cells as a path, `Content`, None, or a list of these."""
        return [_as_file(cell) for cell in typed(columns.readers[name]()).tolist()]

    def numbers(self) -> Sequence[int]:
        """Returns what the records are called if nothing names them."""
        return range(len(self.records))

    def cell(self, row: int, column: str) -> Any:
        """Returns a path, a file's bytes, a PIL image, an array, None, or a list of files."""
        return _content(self._unchanged(row).get(column))

    def check(self, row: int, of_files: Sequence[str]) -> None:
        """Stops early if a record is drawn anew at each reading. Its pictures may vary only if it has just one."""
        one, other = self._unchanged(row), self._unchanged(row)
        for name in of_files:
            cells = [_content(record.get(name)) for record in (one, other)]
            is_path = isinstance(cells[0], str)
            if (is_path or of_files[1:]) and digest_of(cells[0]) != digest_of(cells[1]):
                raise self._changed(row, f"{name!r} differs from one reading to the next")

    def _unchanged(self, row: int) -> Any:
        record = self._record(row)
        for name, cells in self.kept.items():
            now, before = _light(record.get(name)), cells.item(row)
            if repr(now) != repr(before):
                raise self._changed(row, f"{name!r} was {before!r:.60} and is now {now!r:.60}")
        return record

    def _changed(self, row: int, change: str) -> DatasetError:
        return DatasetError(
            f"{self.name}, record {row}: {change}, so a picture could get another's caption. A record must be the same "
            "each time. To vary samples, use Source(repeats=), a list of captions, Captions(function=) or Crop"
        )

    def start_of(self, row: int, column: str, count: int) -> bytes | None:
        """Returns the first bytes of a file, where they are quicker to get than all of it."""
        return None

    def _record(self, row: int) -> Any:
        """One thread reads at a time, since a class that was written for a DataLoader may share one open file."""
        turn = vars(self).setdefault("_turn", {})  # by process, since a fork may copy a lock while it is held
        with turn.setdefault(os.getpid(), threading.Lock()):
            return self.records[row]

    def _first_reading(self, row: int) -> Any:
        try:
            record = self._record(row)
        except Exception as error:
            raise DatasetError(f"{self.name}, record {row}: {type(error).__name__}: {error}") from error
        if not isinstance(record, Mapping):
            return record
        try:
            return {name: _light(cell) for name, cell in record.items()}
        except RecursionError:
            raise DatasetError(f"{self.name}, record {row}: it holds itself, or is nested too deeply") from None


class CopiedRecords(Records):
    """Reads a list of dicts. It has its own copy, so the user may shuffle or edit theirs."""

    runs_user_code = False

    def __init__(self, records: Sequence[Any], name: str) -> None:
        super().__init__([dict(each) if isinstance(each, Mapping) else each for each in records], name)

    def cell(self, row: int, column: str) -> Any:
        return _content(self.records[row].get(column))

    def check(self, row: int, of_files: Sequence[str]) -> None:
        """A copy cannot change."""


def digest_of(content: Any) -> int:
    """Hashes what `Records.cell` gives."""
    if hasattr(content, "detach"):
        content = content.detach().cpu().double().numpy()
    if content is None or isinstance(content, (str, list)):
        content = ascii(list(map(digest_of, content)) if isinstance(content, list) else content).encode()
    return xxhash.xxh3_64_intdigest(content if isinstance(content, bytes) else np.asarray(content).tobytes())


def _light(cell: Any) -> Any:
    """Returns a cell as plain Python values and small arrays, with `Content` for whatever is large."""
    if cell is None or type(cell) in (str, int, float, bool):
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
        return Content(cell.width * cell.height, filename=system.slashed(os.fsdecode(getattr(cell, "filename", ""))))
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
    """Whether it holds numbers or rows of them. Arrays of two or more axes in a list are pictures."""
    first = _unpacked(cell[0]) if cell else None
    if isinstance(first, (list, tuple)):
        return _is_list_of_numbers(first)
    return isinstance(first, (int, float, np.number)) or getattr(first, "ndim", None) in (0, 1)


def _as_file(cell: Any) -> Any:
    if isinstance(cell, list) and not _is_list_of_numbers(cell):
        return list(map(_as_file, cell))
    if isinstance(cell, dict) and "path" in cell:
        return cell["path"]
    return Content(len(cell)) if isinstance(cell, (list, np.ndarray)) else cell


def _content(cell: Any) -> Any:
    cell = _unpacked(cell)
    if isinstance(cell, Mapping):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, (list, tuple)):
        return np.array(_nested_lists(cell)) if _is_list_of_numbers(cell) else list(map(_content, cell))
    # A picture that is opened but not yet decoded is still its file, which our decoder takes on many threads.
    if isinstance(cell, Image.Image) and getattr(cell, "fp", None) and getattr(cell, "tile", None) and not cell.tell():
        file: Any = cell
        if isinstance(file.fp, io.BytesIO):
            return file.fp.getvalue()
        return os.path.abspath(file.filename) if file.filename and isinstance(file.filename, str) else cell
    if isinstance(cell, (bytearray, memoryview)):
        return bytes(cell)
    return os.fspath(cell) if isinstance(cell, os.PathLike) else cell


def _nested_lists(cell: Any) -> Any:
    cell = _unpacked(cell)
    has_rows = isinstance(cell, (list, tuple)) and cell and isinstance(cell[0], np.ndarray)
    return list(map(_nested_lists, cell)) if has_rows else cell


class ArrowRecords(Records):
    """Reads a `datasets.Dataset`. Cells come straight from its memory map, so nothing is decoded or copied first."""

    runs_user_code = False

    def __init__(self, records: Any, name: str) -> None:
        super().__init__(records, name)
        # `filter`, `shuffle` and `select` only renumber the rows of a table that stays as it is.
        indices = records._indices
        self._rows = np.arange(len(records)) if indices is None else indices.column(0).to_numpy().astype(np.int64)
        self._chunks: dict[str, tuple[list[Any], np.ndarray]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrowRecords, (self.records, self.name)

    def columns(self) -> Columns:
        return Columns(
            self.name,
            len(self._rows),
            {name: functools.partial(self._column, name) for name in self.records.data.column_names},
            lambda row: f"{self.name}, record {row}",
            classes=arrow_cells.classes_among(self.records.features.to_dict()),
            embedded=arrow_cells.bulky_columns(self.records.data.schema),
        )

    def embedded(self, column: str) -> Embedded | None:
        cells = self.records.data.column(column)
        if not arrow_cells.holds_bytes(cells.type):
            return None
        lengths, paths = (each[self._rows] for each in arrow_cells.lengths_and_paths(cells))
        return Embedded(lengths, paths.tolist()) if lengths.all() else None

    def files(self, columns: Columns, name: str) -> list[Any]:
        cells = self.records.data.column(name)
        if arrow_cells.holds_numbers(cells.type):
            return [Content() if is_valid else None for is_valid in np.asarray(cells.is_valid())[self._rows]]
        return super().files(columns, name)

    def numbers(self) -> Sequence[int]:
        return list(self._rows.tolist())

    def cell(self, row: int, column: str) -> Any:
        return arrow_cells.content_of(self._scalar(row, column))

    def check(self, row: int, of_files: Sequence[str]) -> None:
        """An Arrow table cannot change."""

    def start_of(self, row: int, column: str, count: int) -> bytes | None:
        cell = self._scalar(row, column)
        cell = cell["bytes"] if cell.is_valid and arrow_cells.is_struct(cell.type) else cell
        return bytes(memoryview(cell.as_buffer())[:count]) if cell.is_valid and hasattr(cell, "as_buffer") else None

    def _chunked(self, column: str) -> tuple[list[Any], np.ndarray]:
        """Returns a column's chunks, and the row at which each starts."""
        if column not in self._chunks:
            chunks = self.records.data.column(column).chunks
            self._chunks[column] = chunks, np.cumsum([0, *map(len, chunks)])
        return self._chunks[column]

    def _scalar(self, row: int, column: str) -> Any:
        chunks, starts = self._chunked(column)
        place = self._rows.item(row)
        number = starts.searchsorted(place, "right") - 1
        return chunks[number][place - starts.item(number)]

    def _column(self, name: str) -> Any:
        whole = self.records.data.column(name)
        if arrow_cells.holds_files(whole.type):
            return typed([cell for chunk in whole.chunks for cell in _light_files(chunk)])[self._rows]
        if self.records._indices is None:
            return arrow_cells.cells_of(whole)
        # Arrow's own `take` joins the chunks first, which overflows past 2 GiB of text.
        chunks, starts = self._chunked(name)
        rising, order = np.unique(self._rows, return_inverse=True)
        parts = np.split(rising, rising.searchsorted(starts[1:-1]))
        taken = [chunk.take(rows - start) for chunk, rows, start in zip(chunks, parts, starts)]
        return typed(arrow_cells.cells_of(arrow_cells.import_pyarrow(self.name).chunked_array(taken)))[order]


def _light_files(chunk: Any) -> list[Any]:
    """Looks at the files' lengths and paths, and never at their bytes."""
    if arrow_cells.is_list(chunk.type):
        return [_light_files(cell.values) if cell.is_valid else None for cell in chunk]
    lengths, paths = arrow_cells.lengths_and_paths(chunk)
    return [Content(length, path) if length else path for length, path in zip(lengths.tolist(), paths)]


def open_records(records: Any, name: str | None = None) -> Records:
    name = name or describe(records)
    if not len(records):
        raise DatasetError(f"{name} holds no records")
    if hasattr(records, "iloc"):
        named = [level for level in records.index.names if level is not None and level not in records.columns]
        frame = records.reset_index(named) if named else records  # Keys often serve as a frame's index.
        records = frame.astype(object).where(frame.notna(), None).to_dict("records")
    if type(records) in (list, tuple):
        return CopiedRecords(records, name)
    is_arrow = hasattr(records, "_indices") and hasattr(records, "features")
    # Only the dataset itself can apply a transform that was set on it.
    return (ArrowRecords if is_arrow and records.format["type"] != "custom" else Records)(records, name)
