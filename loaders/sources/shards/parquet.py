"""Finds the samples in Parquet with embedded images or latents, as Hugging Face and img2dataset write it."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from typing import TYPE_CHECKING, Any, Sequence

import numpy as np
import xxhash

from loaders.errors import DamagedContent, DatasetError, SettingError, Unclear
from loaders.sources import account
from loaders.sources.account import Reason, Skipped
from loaders.sources.columns import (
    USUAL_FILE_COLUMNS,
    USUAL_PICTURE_COLUMNS,
    Columns,
    no_column,
    picture_columns,
    plain_name,
)
from loaders.sources.img2dataset import has_failed
from loaders.sources.request import Request
from loaders.sources.shards.parquet_reading import ROWS_AT_ONCE, files_in, open_shard
from loaders.sources.shards.part import EXTENT, Part, SlotFiles, empty_part, header_reader, make_part
from loaders.sources.table import MOST_SLOTS, SLOT_MARK
from loaders.sources.tables import arrow_cells
from loaders.sources.tables.parquet_file import import_pyarrow
from loaders.storage.files import MAX_IMAGE_BYTES
from loaders.storage.shard_file import ShardFile

if TYPE_CHECKING:
    from pyarrow import Array, DataType, RecordBatch, Schema
    from pyarrow.parquet import ParquetFile

_PLAIN_TYPES = ("bool", "halffloat", "float", "double", "string", "large_string", "string_view")  # and integers
_TAKES_LISTS = f"image_size=None or Picture(aligned=False) takes {MOST_SLOTS}"


def holds_samples(shard: ShardFile, request: Request) -> bool:
    """Whether a Parquet file is a shard. A manifest may have bytes too, such as a hash, beside its column of paths."""
    with contextlib.suppress(DamagedContent), open_shard(shard) as file:
        schema = file.schema_arrow
        if place := request.places[request.first]:
            for name in schema.names:
                if plain_name(name) == plain_name(place):
                    return name in _file_columns(schema, with_arrays=bool(request.arrays))
        with_files = _file_columns(schema)
        for name in with_files:
            has_usual_name = plain_name(name) in ("image", *USUAL_PICTURE_COLUMNS)
            if has_usual_name or arrow_cells.is_struct(schema.field(name).type):
                return True
        lists_paths = any(plain_name(name) in USUAL_FILE_COLUMNS for name in schema.names if name not in with_files)
        return bool(with_files) and not lists_paths
    return False


def scan_parquet(shard: ShardFile, request: Request) -> Part:
    """Reads a Parquet shard, and returns its part. One that is damaged has no samples."""
    if request.patterns:
        raise SettingError(f"{shard.label} holds its pictures in columns, so a pattern finds none; name a column")
    try:
        with open_shard(shard, merge_reads=shard.remote is not None) as file:
            if not _file_columns(file.schema_arrow, with_arrays=bool(request.arrays)):
                return empty_part(request, _why_no_images(file.schema_arrow))
            return _ParquetScan(file, shard.label, request).part()
    except DamagedContent as damage:
        return empty_part(request, Reason(account.CUT_SHARD, damage))


def _why_no_images(schema: Schema) -> Reason:
    if any("url" in plain_name(name).split("_") for name in schema.names):
        remedy = "it lists URLs only: download them first, as img2dataset does"
    else:
        remedy = "if it lists files, give its own path as a manifest"
    return Reason(account.OTHER_KIND, f"it holds no images; {remedy}")


class _ParquetScan:
    """One pass over a Parquet shard, which takes its rows a batch at a time."""

    def __init__(self, file: ParquetFile, label: str, request: Request) -> None:
        self._file = file
        self._label = label
        self._request = request
        self._schema = file.schema_arrow
        self._entry_columns = _entry_columns(self._schema, label, request)
        self._plain_columns = [field.name for field in self._schema if _is_plain(field.type)]

        self._cells: dict[str, list[Any]] = defaultdict(list)  # by column
        self._files: dict[str, SlotFiles] = {}  # by slot
        self._slot_columns: dict[str, str] = {}
        self._faults: dict[int, str] = {}  # each row's first

    def part(self) -> Part:
        """Reads all rows, and returns their part."""
        columns = list(dict.fromkeys([*self._entry_columns.values(), *self._plain_columns]))
        row = 0
        for group in range(self._file.num_row_groups):
            group_start = row
            for batch in self._file.iter_batches(ROWS_AT_ONCE, [group], columns, use_threads=False):
                self._add_cells(batch)
                for entry in self._entry_columns:
                    self._add_files(batch, entry, row, group, offset=row - group_start)
                row += batch.num_rows
        if not self._files:
            return empty_part(self._request, Reason(account.OTHER_KIND, "it has no rows"))
        self._name_files()
        part = make_part(self._request, self._files, self._cells, self._skipped_rows())
        part.file_columns = self._slot_columns
        part.classes = arrow_cells.class_names(self._schema)
        part.unread = [field.name for field in self._schema if arrow_cells.holds_numbers(field.type)]
        return part

    def _add_cells(self, batch: RecordBatch) -> None:
        """Adds a batch's plain columns, and the paths of its first pictures."""
        for name in self._plain_columns:
            self._cells[name] += batch.column(name).to_pylist()
        first_column = self._entry_columns[self._request.first]
        paths = arrow_cells.leaf(batch.column(first_column), "path")
        if paths is not None:
            self._cells[f"{first_column}.path"] += paths.to_pylist()

    def _add_files(self, batch: RecordBatch, entry: str, first_row: int, group: int, offset: int) -> None:
        """Adds an entry's files in a batch, which starts at `first_row` in the shard and at `offset` in its group."""
        request = self._request
        name = self._entry_columns[entry]
        is_list = entry in request.unaligned and _holds_lists(self._schema, name)
        is_optional = entry in request.optional or (is_list and request.keeps_sizes)
        contents_by_item, faults = _contents(batch.column(name), name, is_optional, is_list)
        for row, fault in faults.items():
            self._faults.setdefault(first_row + row, fault)
        rows = slice(first_row, first_row + batch.num_rows)
        for item, contents in enumerate(contents_by_item):
            mark = f"{SLOT_MARK}{item}" if is_list else ""
            slot = entry + mark
            if slot not in self._files:
                count = self._file.metadata.num_rows
                self._files[slot] = SlotFiles([], np.zeros(count, EXTENT), [()] * count)
                self._slot_columns[slot] = name + mark
            self._files[slot].extents[rows] = _extents(contents, group, offset)
            self._files[slot].headers[rows] = map(header_reader(request, entry, self._label), contents)

    def _name_files(self) -> None:
        """Names a sample's first file by its row, and any other by its row and column."""
        for index, (slot, files) in enumerate(self._files.items()):
            ending = f".{self._slot_columns[slot]}" if index > 0 else ""
            files.names.extend(f"{row}{ending}" if header else "" for row, header in enumerate(files.headers))

    def _skipped_rows(self) -> dict[int, Skipped]:
        statuses = self._cells.get("status")
        skipped = {}
        for row, fault in self._faults.items():
            if statuses and has_failed(statuses[row]):
                skipped[row] = Skipped("", account.FAILED_DOWNLOADS)
            else:
                skipped[row] = Skipped(str(row), Reason(account.BROKEN_RECORD, fault))
        return skipped


def _contents(
    column: Array, name: str, is_optional: bool, is_list: bool
) -> tuple[Sequence[Sequence[bytes | None]], dict[int, str]]:
    """Returns a column's files, and what is wrong with each faulty row.

    The files come as every row's first, then every row's second, and so on, with None where a row has no such file.
    """
    if arrow_cells.holds_bytes(column.type):  # Most columns have one file in every row.
        contents = arrow_cells.leaf(column, "bytes").to_pylist()
        if all(contents):
            return [contents], {}
    files_by_row = []
    faults = {}
    for row, cell in enumerate(column):
        try:
            files = files_in(cell)
            if None in files or not (files or is_optional):
                raise DamagedContent("it has no image bytes, and a path alone is not followed")
            if len(files) > (MOST_SLOTS if is_list else 1):
                raise DamagedContent(f"{name!r} lists {len(files)} pictures; {_TAKES_LISTS}")
        except DamagedContent as damage:
            files = []
            faults[row] = str(damage)
        files_by_row.append(files or [None])
    return list(itertools.zip_longest(*files_by_row)), faults


def _extents(contents: Sequence[bytes | None], group: int, offset: int) -> np.ndarray:
    """Returns the extents of the files in a batch, which starts at `offset` in its row group."""
    rows = [row for row, data in enumerate(contents) if data is not None]
    files: list[Any] = list(map(contents.__getitem__, rows))
    extents = np.zeros(len(contents), EXTENT)
    extents["group"][rows] = group
    extents["offset"][rows] = offset + np.array(rows)
    extents["length"][rows] = np.minimum(list(map(len, files)), MAX_IMAGE_BYTES)
    extents["checksum"][rows] = np.fromiter(map(xxhash.xxh3_64_intdigest, files), np.uint64)
    return extents


# What a schema's columns hold


def _entry_columns(schema: Schema, label: str, request: Request) -> dict[str, str]:
    """Returns each entry's column: the one that the user has named, or else the one that is likeliest to be images."""
    named = {
        entry: _named_column(schema, label, place, entry in request.arrays)
        for entry, place in request.places.items()
        if place
    }
    pictures = _file_columns(schema)
    likeliest = picture_columns([name for name in pictures if name not in named.values()])
    likeliest = [name for name in likeliest if not _holds_lists(schema, name)] or likeliest
    if len(named) < len(request.places) and len(likeliest) != 1:
        choices = [{"images": name} for name in likeliest]
        raise Unclear(f"{label}: any of the columns {pictures} could be the image", *choices)
    return {entry: named.get(entry) or likeliest[0] for entry in request.places}


def _named_column(schema: Schema, label: str, place: str, is_array: bool) -> str:
    """Returns the column that the user has named, as the shard spells it. Raises unless it holds what it should."""
    name = Columns(label, 0, dict.fromkeys(schema.names, list), str).name_of(place)
    if name is None:
        raise no_column(label, place, schema.names)
    suitable = _file_columns(schema, with_arrays=is_array)
    if name not in suitable:
        kind = "latents" if is_array else "images"
        raise DatasetError(f"{label}: {place!r} holds no {kind}; those that do are {suitable}")
    return name


def _file_columns(schema: Schema, with_arrays: bool = False) -> list[str]:
    """Returns the columns that hold files, and with `with_arrays` also those that hold arrays of numbers."""
    return [
        field.name
        for field in schema
        if arrow_cells.holds_files(field.type) or (with_arrays and arrow_cells.holds_numbers(field.type))
    ]


def _holds_lists(schema: Schema, name: str) -> bool:
    """Whether each cell of a column is a list of files."""
    column_type = schema.field(name).type
    return arrow_cells.is_list(column_type) and arrow_cells.holds_files(column_type)


def _is_plain(data_type: DataType, is_in_struct: bool = False) -> bool:
    """Whether a part keeps a column of this type: a number, a truth value, a string, or lists and structs of these.

    A column of lists of numbers may be vast, so it is not plain.
    """
    types = import_pyarrow("Parquet").types
    if arrow_cells.is_struct(data_type):
        return all(_is_plain(field.type, is_in_struct=True) for field in data_type)
    if types.is_list(data_type) or types.is_large_list(data_type) or types.is_dictionary(data_type):
        is_bulky = arrow_cells.holds_numbers(data_type) and not is_in_struct
        return not is_bulky and _is_plain(data_type.value_type, is_in_struct)
    if types.is_null(data_type):
        return is_in_struct
    return types.is_integer(data_type) or str(data_type) in _PLAIN_TYPES
