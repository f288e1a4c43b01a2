"""One interface over the kinds of records: whole columns to plan with, and single cells to load."""

from __future__ import annotations

import os
import threading
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np
from tqdm import tqdm

from loaders.errors import DatasetError
from loaders.sources.columns import Columns, lazy_readers, typed
from loaders.sources.source import describe
from loaders.sources.tables import arrow_cells
from loaders.sources.tables.parquet_file import import_pyarrow
from loaders.sources.tables.record_cells import Content, as_file, content_of, digest_of, summary_of

_MOST_READ = 100_000_000  # records that are read one by one


class Embedded(NamedTuple):
    """A column in which each row holds the bytes of one file."""

    lengths: np.ndarray
    paths: list[Any]  # what the records call the files, or None


def open_records(records: Any, name: str | None = None) -> Records:
    """Returns the reader that suits a user's records. `name` is what messages call them."""
    name = name or describe(records)
    if not len(records):
        raise DatasetError(f"{name} holds no records")
    if hasattr(records, "iloc"):
        records = _records_of_frame(records)
    if type(records) in (list, tuple):
        return CopiedRecords(records, name)
    is_arrow = hasattr(records, "_indices") and hasattr(records, "features")
    if is_arrow and records.format["type"] != "custom":  # Only the dataset itself can apply its transform.
        return ArrowRecords(records, name)
    return Records(records, name)


def _records_of_frame(frame: Any) -> list[dict[str, Any]]:
    """Returns the rows of a pandas frame, with None for missing values. A named index, often the key, is a column."""
    levels = [level for level in frame.index.names if level is not None and level not in frame.columns]
    if levels:
        frame = frame.reset_index(levels)
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


class Records:
    """Reads anything with `len` and indexing. Each record is read at the start, and again when it is used."""

    runs_user_code = True

    def __init__(self, records: Any, name: str) -> None:
        self.records = records
        self.name = name
        self.kept: dict[str, np.ndarray] = {}  # the columns that are used, which a record must still hold
        self._locks: dict[int, threading.Lock] = {}  # by process, since a fork may copy a lock while it is held

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_locks": {}}

    def columns(self) -> Columns:
        """Reads every record, and returns the columns of their cells' summaries."""
        if len(self.records) > _MOST_READ:
            raise DatasetError(
                f"{self.name} is past the limit of {_MOST_READ:,} records, since each is read at the start. For an "
                "endless stream, give the real length and use loader.forever(); for so many samples, use shards"
            )
        rows = tqdm(range(len(self.records)), "reading records", leave=False, disable=None, delay=1)
        columns = Columns.of_records(self.name, "record", ((row, self._summary(row)) for row in rows))
        columns.embedded = [name for name, read in columns.readers.items() if _starts_with_content(read())]
        features: Any = getattr(self.records, "features", None)
        if hasattr(features, "to_dict"):
            columns.classes = arrow_cells.classes_among(features.to_dict())
        return columns

    def embedded(self, column: str) -> Embedded | None:
        """Returns a column's lengths and paths at once, if it is quick to tell that all its rows hold bytes."""
        return None

    def files(self, columns: Columns, name: str) -> list[Any]:
        """Returns each of a column's cells as a path, `Content`, None, or a list of these."""
        summaries = typed(columns.readers[name]())  # Reading it by name would put it among the `kept` columns.
        return list(map(as_file, summaries.tolist()))

    def numbers(self) -> Sequence[int]:
        """Returns what the records are called if nothing names them."""
        return range(len(self.records))

    def cell(self, row: int, column: str) -> Any:
        """Returns a path, a file's bytes, a PIL image, an array, None, or a list of files."""
        return content_of(self._checked_record(row).get(column))

    def start_of(self, row: int, column: str, count: int) -> bytes | None:
        """Returns the first bytes of a file, where they are quicker to get than all of it."""
        return None

    def check(self, row: int, file_columns: Sequence[str]) -> None:
        """Stops early if a record is drawn anew at each reading. Its pictures may vary only if it has just one."""
        if not self.runs_user_code:
            return
        first_reading = self._checked_record(row)
        second_reading = self._checked_record(row)
        for name in file_columns:
            first = content_of(first_reading.get(name))
            second = content_of(second_reading.get(name))
            must_stay = isinstance(first, str) or len(file_columns) > 1
            if must_stay and digest_of(first) != digest_of(second):
                raise self._changed(row, f"{name!r} differs from one reading to the next")

    def _checked_record(self, row: int) -> Any:
        """Returns a record, after making sure that the columns in use hold what they did at the start."""
        record = self._record(row)
        for name, cells in self.kept.items():
            now = summary_of(record.get(name))
            before = cells.item(row)
            if repr(now) != repr(before):
                raise self._changed(row, f"{name!r} was {before!r:.60} and is now {now!r:.60}")
        return record

    def _changed(self, row: int, change: str) -> DatasetError:
        return DatasetError(
            f"{self.name}, record {row}: {change}, so a picture could get another's caption. A record must be the same "
            "each time. To vary samples, use Source(repeats=), a list of captions, Captions(function=) or Crop"
        )

    def _record(self, row: int) -> Any:
        """Returns a record. One thread reads at a time, since a class written for a DataLoader may share a file."""
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            return self.records[row]

    def _summary(self, row: int) -> Any:
        """Returns a record with each cell summed up."""
        try:
            record = self._record(row)
        except Exception as error:
            raise DatasetError(f"{self.name}, record {row}: {type(error).__name__}: {error}") from error
        if not isinstance(record, Mapping):
            return record  # `Columns.of_records` refuses it.
        try:
            return {name: summary_of(cell) for name, cell in record.items()}
        except RecursionError:
            raise DatasetError(f"{self.name}, record {row}: it holds itself, or is nested too deeply") from None


def _starts_with_content(cells: list[Any]) -> bool:
    """Whether the first cell that has a value is `Content`."""
    values = (cell for cell in cells if cell is not None)
    return isinstance(next(values, None), Content)


class CopiedRecords(Records):
    """Reads a list of dicts. It has its own copy, so the user may shuffle or edit theirs."""

    runs_user_code = False

    def __init__(self, records: Sequence[Any], name: str) -> None:
        super().__init__([dict(record) if isinstance(record, Mapping) else record for record in records], name)

    def cell(self, row: int, column: str) -> Any:
        return content_of(self.records[row].get(column))


class ArrowRecords(Records):
    """Reads a `datasets.Dataset`. Cells come straight from its memory map, so nothing is decoded or copied first."""

    runs_user_code = False

    def __init__(self, records: Any, name: str) -> None:
        super().__init__(records, name)
        # Each record's row in the Arrow table. `filter`, `shuffle` and `select` leave that table as it is.
        if records._indices is None:
            self._stored_rows = np.arange(len(records))
        else:
            self._stored_rows = records._indices.column(0).to_numpy().astype(np.int64)
        self._chunks: dict[str, tuple[list[Any], np.ndarray]] = {}  # what `_chunked` has returned

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrowRecords, (self.records, self.name)

    def columns(self) -> Columns:
        return Columns(
            self.name,
            len(self._stored_rows),
            lazy_readers(self._cells, self.records.data.column_names),
            lambda row: f"{self.name}, record {row}",
            classes=arrow_cells.classes_among(self.records.features.to_dict()),
            embedded=arrow_cells.bulky_columns(self.records.data.schema),
        )

    def embedded(self, column: str) -> Embedded | None:
        stored = self.records.data.column(column)
        if not arrow_cells.holds_bytes(stored.type):
            return None
        lengths, paths = arrow_cells.lengths_and_paths(stored)
        lengths = lengths[self._stored_rows]
        if not lengths.all():
            return None
        return Embedded(lengths, paths[self._stored_rows].tolist())

    def files(self, columns: Columns, name: str) -> list[Any]:
        stored = self.records.data.column(name)
        if not arrow_cells.holds_numbers(stored.type):
            return super().files(columns, name)
        have_arrays = np.asarray(stored.is_valid())[self._stored_rows]
        return [Content() if has_array else None for has_array in have_arrays]

    def numbers(self) -> Sequence[int]:
        return self._stored_rows.tolist()

    def cell(self, row: int, column: str) -> Any:
        return arrow_cells.content_of(self._scalar(row, column))

    def start_of(self, row: int, column: str, count: int) -> bytes | None:
        cell = self._scalar(row, column)
        if cell.is_valid and arrow_cells.is_struct(cell.type):
            cell = cell["bytes"]
        if cell.is_valid and hasattr(cell, "as_buffer"):
            return bytes(memoryview(cell.as_buffer())[:count])
        return None

    def _chunked(self, column: str) -> tuple[list[Any], np.ndarray]:
        """Returns a column's chunks, and the row at which each starts."""
        if column not in self._chunks:
            chunks = self.records.data.column(column).chunks
            self._chunks[column] = chunks, np.cumsum([0, *map(len, chunks)])
        return self._chunks[column]

    def _scalar(self, row: int, column: str) -> Any:
        """Returns one record's cell as an Arrow scalar."""
        chunks, starts = self._chunked(column)
        stored_row = self._stored_rows.item(row)
        index = starts.searchsorted(stored_row, "right") - 1
        return chunks[index][stored_row - starts.item(index)]

    def _cells(self, name: str) -> Any:
        """Returns a column's cell for each record, with `Content` for a file."""
        stored = self.records.data.column(name)
        if arrow_cells.holds_files(stored.type):
            summaries = [summary for chunk in stored.chunks for summary in _summaries_of_files(chunk)]
            return typed(summaries)[self._stored_rows]
        if self.records._indices is None:
            return arrow_cells.cells_of(stored)
        # Arrow's own `take` joins the chunks first, which overflows past 2 GiB of text. So each is taken from alone.
        chunks, starts = self._chunked(name)
        sorted_rows, order = np.unique(self._stored_rows, return_inverse=True)
        rows_by_chunk = np.split(sorted_rows, sorted_rows.searchsorted(starts[1:-1]))
        taken = [chunk.take(rows - start) for chunk, rows, start in zip(chunks, rows_by_chunk, starts)]
        sorted_cells = arrow_cells.cells_of(import_pyarrow(self.name).chunked_array(taken))
        return typed(sorted_cells)[order]


def _summaries_of_files(chunk: Any) -> list[Any]:
    """Returns each cell of an Arrow array of files as `summary_of` would, without looking at their bytes."""
    if arrow_cells.is_list(chunk.type):
        return [_summaries_of_files(cell.values) if cell.is_valid else None for cell in chunk]
    lengths, paths = arrow_cells.lengths_and_paths(chunk)
    return [Content(length, path) if length else path for length, path in zip(lengths.tolist(), paths)]
