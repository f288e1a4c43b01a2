"""Parquet with embedded images or latents, as Hugging Face and img2dataset write it."""

from __future__ import annotations

import contextlib
import functools
import io
from typing import Any, ContextManager, Iterator, Mapping, Sequence

import numpy as np

from loaders.errors import DamagedContent, DatasetError, SettingError, StorageError
from loaders.sources import reasons
from loaders.sources.caption_choice import caption_cells, caption_variants, text_column
from loaders.sources.index import MOST_SLOTS, SLOT_MARK, Skipped
from loaders.sources.layouts.records import USUAL_FILE_COLUMNS, column_notes
from loaders.sources.listing import IMAGE_EXTENSIONS
from loaders.sources.request import Request
from loaders.sources.shards.part import PartMaker, inspect_file, ordered_slots
from loaders.sources.tables import arrow_cells
from loaders.sources.tables.parquet_file import import_pyarrow, open_parquet
from loaders.sources.tables.table import Table, plain_name
from loaders.storage.shard_file import ShardFile

_ROWS_AT_ONCE = 256
_TRIES = 3
_USUAL_IMAGE_COLUMNS = ("image", "images", *IMAGE_EXTENSIONS)
_ID_COLUMNS = ("key", "__key__", "id", "uid", "image_id", "file_name")


def holds_samples(shard: ShardFile, request: Request) -> bool:
    """A manifest may have bytes too, such as a hash, beside its column of paths."""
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


def scan_parquet(shard: ShardFile, request: Request) -> bytes:
    if request.patterns:
        raise SettingError(f"{shard.label} holds its pictures in columns, so a pattern finds none; name a column")
    maker = PartMaker(request)
    try:
        with _opened(shard, merge_reads=shard.remote is not None) as file:
            _scan(file, shard.label, request, maker)
    except DamagedContent as damage:
        maker.part.skipped.append(Skipped("", f"{reasons.CUT_SHARD}: {damage}"))
    return maker.to_bytes()


class RowGroup:
    """Its files by slot. A slot's column is named "refs#2" if it is a place in a list, and "" if the shard has none."""

    def __init__(self, shard: ShardFile, columns: Sequence[str], group: int) -> None:
        self._slots = [column.rpartition(SLOT_MARK) if _is_slot(column) else (column, "", "") for column in columns]
        names = list(dict.fromkeys(name for name, _, _ in self._slots if name))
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
        name, _, place = self._slots[slot]
        for batch in self._batches if name else ():
            if row < batch.num_rows:
                with contextlib.suppress(DamagedContent, LookupError):
                    return _files_in(batch.column(name)[row])[int(place or 0)] or b""
                break
            row -= batch.num_rows
        return b""


def read_column(shard: ShardFile, name: str) -> list[Any]:
    """One that is too bulky for the index."""
    try:
        with _opened(shard) as file:
            batches = file.iter_batches(columns=[name], use_threads=False)
            return [cell for batch in batches for cell in arrow_cells.cells_of(batch.column(name))]
    except DamagedContent as damage:
        raise StorageError(f"{shard.label} has changed since it was indexed: {damage}") from damage


def _is_slot(column: str) -> bool:
    return SLOT_MARK in column and column.rpartition(SLOT_MARK)[2].isdecimal()


def _files_in(cell: Any) -> list[bytes | None]:
    """An array of numbers becomes the .npy file that would hold it. A path alone is None."""
    content = arrow_cells.content_of(cell)
    if isinstance(content, np.ndarray):
        out = io.BytesIO()
        np.save(out, content)
        return [out.getvalue()]
    files = content if isinstance(content, list) else [content]
    return [each if isinstance(each, bytes) else None for each in files if each is not None]


def _scan(file: Any, label: str, request: Request, maker: PartMaker) -> None:
    schema, part = file.schema_arrow, maker.part
    table = Table(label, "row").filled([(dict.fromkeys(schema.names), 1)])
    chosen = _choose_files(table, schema, request)
    plain = [field.name for field in schema if _is_plain(field.type)]
    part.classes = table.classes = arrow_cells.class_names(schema)
    part.unread = [field.name for field in schema if arrow_cells.holds_numbers(field.type)]
    lists = {entry for entry, name in chosen.items() if _holds_lists(schema, name) and entry in request.unaligned}
    maker.slots.update(f"{entry}{SLOT_MARK}0" for entry in lists)
    text, row = None, 0
    for group, first, batch in _batches(file, [*dict.fromkeys([*chosen.values(), *plain])]):
        table.columns = {name: batch.column(name).to_pylist() for name in plain}
        if not row:
            strings = [name for name in plain if str(schema.field(name).type).endswith(("string", "string>"))]
            text = text_column(table, request, strings)
            part.notes += column_notes({n: c for n, c in chosen.items() if not request.places[n]}, text, request)
        captions = caption_cells(table, text) if text else [None] * batch.num_rows
        ids = next((table.columns[name] for name in _ID_COLUMNS if name in plain), None)
        for place, caption in enumerate(captions):
            record, cell = (
                {name: cells[place] for name, cells in table.columns.items()},
                batch.column(next(iter(chosen.values())))[place],
            )
            has_path = cell.is_valid and arrow_cells.is_struct(cell.type) and cell.type.get_field_index("path") >= 0
            own_id = ids[place] if ids else cell["path"].as_py() if has_path else None
            own_id = str(row if own_id is None else own_id)
            try:
                found = _files(batch, place, chosen, lists, request)
                names = {slot: f"{row}.{_column_of(slot, chosen)}" if n else str(row) for n, slot in enumerate(found)}
                files = {
                    slot: inspect_file(request, slot, names[slot], group, row - first, found[slot]) for slot in found
                }
                maker.add(own_id, files, caption_variants(caption), {"__key__": own_id, **record})
            except DamagedContent as damage:
                failed = record.get("status") not in (None, "success")
                broken = Skipped(str(row), f"{reasons.BROKEN_RECORD}: {damage}")
                part.skipped.append(Skipped("", reasons.FAILED_DOWNLOADS) if failed else broken)
            row += 1
        part.columns = [_column_of(slot, chosen) for slot in ordered_slots(request, maker.slots)]


def _batches(file: Any, columns: list[str]) -> Iterator[tuple[int, int, Any]]:
    """Each with its row group's number and first row."""
    first = 0
    for group in range(file.num_row_groups):
        for batch in file.iter_batches(_ROWS_AT_ONCE, [group], columns, use_threads=False):
            yield group, first, batch
        first += file.metadata.row_group(group).num_rows


def _files(batch: Any, row: int, chosen: Mapping[str, str], lists: set[str], request: Request) -> dict[str, bytes]:
    found: dict[str, Any] = {}
    for entry, name in chosen.items():
        files = _files_in(batch.column(name)[row])
        if None in files or not (files or entry in request.optional):
            raise DamagedContent("it has no image bytes, and a path alone is not followed")
        if len(files) > (MOST_SLOTS if entry in lists else 1):
            raise DamagedContent(
                f"{name!r} lists {len(files)} pictures; Picture(aligned=False) takes up to {MOST_SLOTS}"
            )
        slots = [f"{entry}{SLOT_MARK}{number}" for number in range(len(files))] if entry in lists else [entry]
        found.update(zip(slots, files))
    return found


def _column_of(slot: str, chosen: Mapping[str, str]) -> str:
    entry, mark, number = (slot, "", "") if slot in chosen else slot.rpartition(SLOT_MARK)
    return f"{chosen[entry]}{mark}{number}"


def _choose_files(table: Table, schema: Any, request: Request) -> dict[str, str]:
    """Entry -> column."""
    found = _file_columns(schema, False)
    named = {entry: table.name(place) for entry, place in request.places.items() if place and (found or request.arrays)}
    if not found and not named:
        has_urls = any("url" in plain_name(name).split("_") for name in table.columns)
        remedy = "it lists URLs only: download them first, as img2dataset does"
        remedy = remedy if has_urls else "if it lists files, give its own path as a manifest"
        raise DatasetError(f"{table.path} holds no images; {remedy}")
    for entry, column in named.items():
        kind, able = ("latents", _file_columns(schema, True)) if entry in request.arrays else ("images", found)
        if column not in able:
            raise DatasetError(f"{table.path}: {column!r} holds no {kind}; those that do are {able}")
    spare = [name for name in found if name not in named.values()]
    usual = [name for name in spare if plain_name(name) in _USUAL_IMAGE_COLUMNS] or spare
    usual = [name for name in usual if not _holds_lists(schema, name)] or usual
    if "" in request.places.values() and len(usual) != 1:
        raise DatasetError(f"{table.path}: any of the columns {found} could be the image; choose with images=")
    return {entry: named.get(entry) or usual[0] for entry in request.places}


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
