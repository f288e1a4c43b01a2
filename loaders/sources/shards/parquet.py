"""Parquet with embedded images or latents, as Hugging Face and img2dataset write it."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
from collections import defaultdict
from typing import Any, ContextManager, Iterator, Sequence

import numpy as np
import xxhash

from loaders.errors import DamagedContent, DatasetError, SettingError, StorageError, Unclear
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
from loaders.sources.shards.part import PLACE, Found, Part, empty_part, header_reader, make_part
from loaders.sources.table import MOST_SLOTS, SLOT_MARK, entry_of
from loaders.sources.tables import arrow_cells
from loaders.sources.tables.parquet_file import import_pyarrow, open_parquet
from loaders.storage.files import MAX_IMAGE_BYTES
from loaders.storage.shard_file import ShardFile

_ROWS_AT_ONCE = 256
_TRIES = 3
_TAKES_LISTS = f"image_size=None or Picture(aligned=False) takes {MOST_SLOTS}"


def holds_samples(shard: ShardFile, request: Request) -> bool:
    """Whether a Parquet file is a shard. A manifest may have bytes too, such as a hash, beside its column of paths."""
    with contextlib.suppress(DamagedContent), _opened(shard) as file:
        schema, found = file.schema_arrow, _file_columns(file.schema_arrow, bool(request.arrays))
        if first := next(iter(request.places.values())):
            named = [name for name in schema.names if plain_name(name) == plain_name(first)]
            if named:
                return named[0] in found
        found = _file_columns(schema, False)
        lists_files = any(plain_name(name) in USUAL_FILE_COLUMNS for name in schema.names if name not in found)
        surely = any(
            plain_name(name) in ("image", *USUAL_PICTURE_COLUMNS) or arrow_cells.is_struct(schema.field(name).type)
            for name in found
        )
        return surely or (bool(found) and not lists_files)
    return False


def scan_parquet(shard: ShardFile, request: Request) -> Part:
    if request.patterns:
        raise SettingError(f"{shard.label} holds its pictures in columns, so a pattern finds none; name a column")
    try:
        with _opened(shard, merge_reads=shard.remote is not None) as file:
            return _scan(file, shard.label, request)
    except DamagedContent as damage:
        return empty_part(request, Reason(account.CUT_SHARD, damage))


def _no_files(count: int) -> Found:
    return Found([], np.zeros(count, PLACE), [()] * count)


class RowGroup:
    """Its files by slot. A slot's column is named "refs#2" if it is a place in a list, and "" if the shard has none."""

    def __init__(self, shard: ShardFile, columns: Sequence[str], group: int) -> None:
        self._slots = [(entry_of(column), column[len(entry_of(column)) + 1 :]) for column in columns]
        names = list(dict.fromkeys(name for name, _ in self._slots if name))
        for _ in range(_TRIES):  # A reply can be garbled on its way.
            try:
                with _opened(shard, _footer(shard)) as file:
                    kinds = {name: file.schema_arrow.field(name).type for name in names}
                    leaves = [f"{name}.bytes" if arrow_cells.is_struct(kinds[name]) else name for name in names]
                    # Read as a whole, nested columns of over 2 GiB would overflow Arrow's offsets.
                    self._batches = list(file.iter_batches(_ROWS_AT_ONCE, [group], leaves, use_threads=False))
                return
            except (DamagedContent, LookupError) as damage:
                problem = str(damage)
        raise StorageError(f"{shard.label} has changed since it was indexed: {problem}")

    def file(self, row: int, slot: int) -> bytes:
        name, place = self._slots[slot]
        for batch in self._batches if name else ():
            if row < batch.num_rows:
                with contextlib.suppress(DamagedContent, LookupError):
                    return _files_in(batch.column(name)[row])[int(place or 0)] or b""
                break
            row -= batch.num_rows
        return b""


def read_column(shard: ShardFile, name: str) -> list[Any]:
    """Reads a column that the index lacks: a bulky one, or an embedded file's path."""
    try:
        with _opened(shard) as file:
            if name in file.schema_arrow.names:
                batches = file.iter_batches(columns=[name], use_threads=False)
                return [cell for batch in batches for cell in arrow_cells.cells_of(batch.column(name))]
            found = file.read([name], use_threads=False).flatten()
            return found[name].to_pylist() if name in found.column_names else [None] * file.metadata.num_rows
    except DamagedContent as damage:
        raise StorageError(f"{shard.label} has changed since it was indexed: {damage}") from damage


def _files_in(cell: Any) -> list[bytes | None]:
    """An array of numbers becomes the .npy file that would hold it. A path alone is None."""
    content = arrow_cells.content_of(cell)
    if isinstance(content, np.ndarray):
        out = io.BytesIO()
        np.save(out, content)
        return [out.getvalue()]
    files = content if isinstance(content, list) else [content]
    return [each if isinstance(each, bytes) else None for each in files if each is not None]


def _scan(file: Any, label: str, request: Request) -> Part:
    schema = file.schema_arrow
    if not _file_columns(schema, bool(request.arrays)):
        has_urls = any("url" in plain_name(name).split("_") for name in schema.names)
        remedy = "it lists URLs only: download them first, as img2dataset does"
        remedy = remedy if has_urls else "if it lists files, give its own path as a manifest"
        return empty_part(request, Reason(account.OTHER_KIND, f"it holds no images; {remedy}"))
    chosen = _choose_files(schema, label, request)
    plain = [field.name for field in schema if _is_plain(field.type)]
    lists = {entry for entry, name in chosen.items() if _holds_lists(schema, name) and entry in request.unaligned}
    first = chosen[request.first]
    cells: dict[str, list[Any]] = defaultdict(list)
    files: dict[str, Found] = defaultdict(lambda: _no_files(file.metadata.num_rows))
    columns = {}
    faults: dict[int, str] = {}
    rows = slice(0)
    for group, offset, batch in _batches(file, [*dict.fromkeys([*chosen.values(), *plain])]):
        rows = slice(rows.stop, rows.stop + batch.num_rows)
        for name in plain:
            cells[name] += batch.column(name).to_pylist()
        if (paths := arrow_cells.leaf(batch.column(first), "path")) is not None:
            cells[f"{first}.path"] += paths.to_pylist()
        for entry, name in chosen.items():
            may_lack = entry in request.optional or (entry in lists and request.keeps_sizes)
            by_place, own_faults = _contents(batch.column(name), name, may_lack, entry in lists)
            faults.update({rows.start + row: fault for row, fault in own_faults if rows.start + row not in faults})
            for number, contents in enumerate(by_place):
                mark = f"{SLOT_MARK}{number}" if entry in lists else ""
                columns[entry + mark] = name + mark
                files[entry + mark].places[rows] = _places(contents, group, offset)
                files[entry + mark].headers[rows] = map(header_reader(request, entry), contents)
    if not files:
        return empty_part(request, Reason(account.OTHER_KIND, "it has no rows"))
    for slot, found in files.items():
        ending = "" if slot == next(iter(files)) else f".{columns[slot]}"
        found.names.extend(f"{row}{ending}" if header else "" for row, header in enumerate(found.headers))

    statuses = cells.get("status")
    skipped = {
        row: Skipped("", account.FAILED_DOWNLOADS)
        if statuses and has_failed(statuses[row])
        else Skipped(str(row), Reason(account.BROKEN_RECORD, fault))
        for row, fault in faults.items()
    }
    part = make_part(request, files, cells, skipped)
    part.file_columns = columns
    part.classes = arrow_cells.class_names(schema)
    part.unread = [field.name for field in schema if arrow_cells.holds_numbers(field.type)]
    return part


def _contents(column: Any, name: str, is_optional: bool, is_list: bool) -> tuple[list[Any], list[tuple[int, str]]]:
    """Returns the rows' files for each place in their lists, with None where one has none. Then come the faults."""
    if arrow_cells.holds_bytes(column.type) and all(contents := arrow_cells.leaf(column, "bytes").to_pylist()):
        return [contents], []
    rows, faults = [], []
    for row, cell in enumerate(column):
        try:
            files = _files_in(cell)
            if None in files or not (files or is_optional):
                raise DamagedContent("it has no image bytes, and a path alone is not followed")
            if len(files) > (MOST_SLOTS if is_list else 1):
                raise DamagedContent(f"{name!r} lists {len(files)} pictures; {_TAKES_LISTS}")
        except DamagedContent as damage:
            files = []
            faults.append((row, str(damage)))
        rows.append(files or [None])
    return list(itertools.zip_longest(*rows)), faults


def _places(contents: Sequence[bytes | None], group: int, offset: int) -> np.ndarray:
    rows = [row for row, data in enumerate(contents) if data is not None]
    files: Any = list(map(contents.__getitem__, rows))
    places = np.zeros(len(contents), PLACE)
    places["group"][rows] = group
    places["offset"][rows] = offset + np.array(rows)
    places["length"][rows] = np.minimum(list(map(len, files)), MAX_IMAGE_BYTES)
    places["checksum"][rows] = np.fromiter(map(xxhash.xxh3_64_intdigest, files), np.uint64)
    return places


def _batches(file: Any, columns: list[str]) -> Iterator[tuple[int, int, Any]]:
    """Yields the rows in batches, each after its row group's number and its first row there."""
    for group in range(file.num_row_groups):
        offset = 0
        for batch in file.iter_batches(_ROWS_AT_ONCE, [group], columns, use_threads=False):
            yield group, offset, batch
            offset += batch.num_rows


def _choose_files(schema: Any, label: str, request: Request) -> dict[str, str]:
    """Returns each entry's column."""
    columns = Columns(label, 0, dict.fromkeys(schema.names, list), str)
    pictures = _file_columns(schema, False)
    named = {}
    for entry, place in request.places.items():
        kind, able = ("latents", _file_columns(schema, True)) if entry in request.arrays else ("images", pictures)
        if place and columns.name_of(place) is None:
            raise no_column(label, place, schema.names)
        if place and columns.name_of(place) not in able:
            raise DatasetError(f"{label}: {place!r} holds no {kind}; those that do are {able}")
        named[entry] = place and str(columns.name_of(place))
    spare = [name for name in pictures if name not in named.values()]
    usual = picture_columns(spare)
    usual = [name for name in usual if not _holds_lists(schema, name)] or usual
    if not all(named.values()) and len(usual) != 1:
        raise Unclear(
            f"{label}: any of the columns {pictures} could be the image", *({"images": name} for name in usual)
        )
    return {entry: name or usual[0] for entry, name in named.items()}


def _holds_lists(schema: Any, name: str) -> bool:
    return arrow_cells.is_list(schema.field(name).type) and arrow_cells.holds_files(schema.field(name).type)


def _file_columns(schema: Any, with_arrays: bool) -> list[str]:
    return [
        field.name
        for field in schema
        if arrow_cells.holds_files(field.type) or (with_arrays and arrow_cells.holds_numbers(field.type))
    ]


def _is_plain(kind: Any, is_inner: bool = False) -> bool:
    """A number, a truth value or a string, or lists and records of these. A list of numbers may be vast."""
    types = import_pyarrow("Parquet").types
    if arrow_cells.is_struct(kind):
        return all(_is_plain(field.type, is_inner=True) for field in kind)
    if types.is_list(kind) or types.is_large_list(kind) or types.is_dictionary(kind):
        return (is_inner or not arrow_cells.holds_numbers(kind)) and _is_plain(kind.value_type, is_inner)
    numbers = types.is_integer(kind) or types.is_float32(kind) or types.is_float64(kind) or types.is_boolean(kind)
    return bool(
        numbers
        or str(kind) in ("string", "large_string", "string_view", "halffloat")
        or (is_inner and types.is_null(kind))
    )


@functools.lru_cache(maxsize=1024)
def _footer(shard: ShardFile) -> Any:
    with _opened(shard) as file:
        return file.metadata


def _opened(shard: ShardFile, footer: Any = None, merge_reads: bool = False) -> ContextManager[Any]:
    return open_parquet(shard.open(), shard.label, footer, merge_reads)
