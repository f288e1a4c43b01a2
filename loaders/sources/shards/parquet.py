"""Parquet with embedded images or latents, as Hugging Face and img2dataset write it."""

from __future__ import annotations

import contextlib
import functools
import io
from collections import defaultdict
from typing import Any, ContextManager, Iterator, Sequence

import numpy as np

from loaders.errors import DamagedContent, DatasetError, SettingError, StorageError, Unclear
from loaders.sources import account
from loaders.sources.account import Skipped
from loaders.sources.columns import USUAL_FILE_COLUMNS, Columns, no_column, plain_name
from loaders.sources.img2dataset import has_failed
from loaders.sources.listing import IMAGE_EXTENSIONS
from loaders.sources.request import Request
from loaders.sources.shards.part import NO_FILE, File, Part, inspect_file, make_part
from loaders.sources.table import MOST_SLOTS, SLOT_MARK, entry_of
from loaders.sources.tables import arrow_cells
from loaders.sources.tables.parquet_file import import_pyarrow, open_parquet
from loaders.storage.shard_file import ShardFile

_ROWS_AT_ONCE = 256
_TRIES = 3
_USUAL_IMAGE_COLUMNS = ("image", "images", *IMAGE_EXTENSIONS)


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
            plain_name(name) in _USUAL_IMAGE_COLUMNS or arrow_cells.is_struct(schema.field(name).type) for name in found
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
        return _empty(request, f"{account.CUT_SHARD}: {damage}")


def _empty(request: Request, reason: str) -> Part:
    return make_part(request, {}, {}, {-1: Skipped("", reason)})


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
        return _empty(request, f"{account.OTHER_KIND}: it holds no images; {remedy}")
    chosen = _choose_files(schema, label, request)
    plain = [field.name for field in schema if _is_plain(field.type)]
    lists = {entry for entry, name in chosen.items() if _holds_lists(schema, name) and entry in request.unaligned}
    first = chosen[request.first]
    cells: dict[str, list[Any]] = defaultdict(list)
    found: dict[str, list[list[File]]] = {entry: [] for entry in chosen}  # each row's files
    faults: dict[int, str] = {}
    for group, offset, batch in _batches(file, [*dict.fromkeys([*chosen.values(), *plain])]):
        for name in plain:
            cells[name] += batch.column(name).to_pylist()
        if (paths := arrow_cells.leaf(batch.column(first), "path")) is not None:
            cells[f"{first}.path"] += paths.to_pylist()
        for entry, name in chosen.items():
            rows = found[entry]
            for place, contents in enumerate(_contents(batch.column(name)), offset):
                row = len(rows)
                if fault := _fault(contents, name, entry in request.optional, entry in lists):
                    faults.setdefault(row, fault)
                    contents = []
                label = str(row) if entry == request.first else f"{row}.{name}"
                rows.append([inspect_file(request, entry, label, group, place, data) for data in contents])

    files, columns = {}, {}
    for entry, rows in found.items():
        for number in range(max(map(len, rows), default=0) or 1):
            mark = f"{SLOT_MARK}{number}" * (entry in lists)
            own = [each[number] if number < len(each) else NO_FILE for each in rows]
            files[entry + mark] = [each._replace(name=each.name and each.name + mark) for each in own] if mark else own
            columns[entry + mark] = chosen[entry] + mark
    statuses = cells.get("status")
    skipped = {
        row: Skipped("", account.FAILED_DOWNLOADS)
        if statuses and has_failed(statuses[row])
        else Skipped(str(row), f"{account.BROKEN_RECORD}: {fault}")
        for row, fault in faults.items()
    }
    part = make_part(request, files, {name: dict(enumerate(values)) for name, values in cells.items()}, skipped)
    part.file_columns = columns
    part.classes = arrow_cells.class_names(schema)
    part.unread = [field.name for field in schema if arrow_cells.holds_numbers(field.type)]
    return part


def _contents(column: Any) -> Iterator[Any]:
    """Yields each row's files, with None for one that is only a path, or else what is wrong with its array."""
    if arrow_cells.holds_bytes(column.type) and all(contents := arrow_cells.leaf(column, "bytes").to_pylist()):
        yield from zip(contents)
        return
    for cell in column:
        try:
            yield _files_in(cell)
        except DamagedContent as damage:
            yield str(damage)


def _fault(contents: Any, column: str, is_optional: bool, is_list: bool) -> str | None:
    if isinstance(contents, str):
        return contents
    if None in contents or not (contents or is_optional):
        return "it has no image bytes, and a path alone is not followed"
    if len(contents) > (MOST_SLOTS if is_list else 1):
        return f"{column!r} lists {len(contents)} pictures; Picture(aligned=False) takes up to {MOST_SLOTS}"
    return None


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
    usual = [name for name in spare if plain_name(name) in _USUAL_IMAGE_COLUMNS] or spare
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
