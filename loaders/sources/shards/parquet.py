"""Parquet with embedded images, as Hugging Face and img2dataset write it."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, ContextManager, Sequence

from loaders.errors import DamagedContent, DatasetError, StorageError
from loaders.sources import reasons
from loaders.sources.index import Skipped
from loaders.sources.layouts.records import USUAL_FILE_COLUMNS, caption_variants, column_notes, text_column
from loaders.sources.layouts.request import Request
from loaders.sources.listing import IMAGE_EXTENSIONS
from loaders.sources.shards.part import Part, inspect_picture
from loaders.sources.tables.parquet_file import import_pyarrow, open_parquet
from loaders.sources.tables.table import Table, plain_name
from loaders.storage.shard_file import ShardFile

_ROWS_AT_ONCE = 256
_TRIES = 3
_USUAL_IMAGE_COLUMNS = ("image", *IMAGE_EXTENSIONS)
_ID_COLUMNS = ("key", "__key__", "id", "uid", "image_id", "file_name")


def holds_images(shard: ShardFile) -> bool:
    """A manifest may have bytes too, such as a hash, beside its column of paths."""
    with contextlib.suppress(DamagedContent), _opened(shard) as file:
        schema, found = file.schema_arrow, _image_columns(file.schema_arrow)
        lists_files = any(plain_name(name) in USUAL_FILE_COLUMNS for name in schema.names if name not in found)
        surely = any(plain_name(name) in _USUAL_IMAGE_COLUMNS or _is_struct(schema.field(name).type) for name in found)
        return surely or (bool(found) and not lists_files)
    return False


def scan_parquet(shard: ShardFile, request: Request) -> Part:
    part = Part(entries=list(request.places))
    try:
        with _opened(shard, merge_reads=shard.remote is not None) as file:
            _scan(file, shard.label, request, part)
    except DamagedContent as damage:
        part.skipped.append(Skipped("", f"{reasons.CUT_SHARD}: {damage}"))
    return part


def read_row_group(shard: ShardFile, columns: Sequence[str], group: int) -> list[Any]:
    """Each column's bytes, as an Arrow array."""
    for _ in range(_TRIES):  # a reply can be garbled on its way
        try:
            with _opened(shard, _footer(shard)) as file:
                schema = file.schema_arrow
                leaves = [f"{name}.bytes" if _is_struct(schema.field(name).type) else name for name in columns]
                table = file.read_row_group(group, list(dict.fromkeys(leaves)), use_threads=False)
            return [table[name].flatten()[0] if _is_struct(table[name].type) else table[name] for name in columns]
        except (DamagedContent, LookupError) as damage:
            problem = str(damage)
    raise StorageError(f"{shard.label} has changed since it was indexed: {problem}")


def _scan(file: Any, label: str, request: Request, part: Part) -> None:
    schema, table = file.schema_arrow, Table(label, "row")
    table.filled([(dict.fromkeys(schema.names), 1)])
    images = _choose_images(table, _image_columns(schema), request)
    plain = [field.name for field in schema if _is_plain(field.type)]
    table.columns = {name: table.columns[name] for name in plain}
    text = text_column(table, request, [name for name in plain if "string" in str(schema.field(name).type)])
    ids = next((name for name in _ID_COLUMNS if name in plain), None)
    part.columns = images
    part.notes += column_notes(
        {name: each for name, each in zip(request.places, images) if not request.places[name]}, text, request
    )
    row = 0
    for group in range(file.num_row_groups):
        first = row
        for batch in file.iter_batches(_ROWS_AT_ONCE, [group], [*dict.fromkeys(images), *plain], use_threads=False):
            cells = [batch.column(name).to_pylist() for name in images]
            for record, *files in zip(_records(batch, plain), *cells):
                own_id = record[ids] if ids else files[0].get("path") if isinstance(files[0], dict) else None
                files = [each.get("bytes") if isinstance(each, dict) else each for each in files]
                _add(part, request, row, group, row - first, own_id, files, record, text)
                row += 1


def _add(
    part: Part,
    request: Request,
    row: int,
    group: int,
    offset: int,
    own_id: Any,
    files: list[Any],
    record: dict[str, Any],
    text: str | None,
) -> None:
    if None in files:
        failed = record.get("status") not in (None, "success")
        lacking = f"{reasons.BROKEN_RECORD}: it has no image bytes, and a path alone is not followed"
        part.skipped.append(Skipped("", reasons.FAILED_DOWNLOADS) if failed else Skipped(str(row), lacking))
        return
    try:
        captions = caption_variants(record.pop(text, None) if text else None)
    except DamagedContent as damage:
        part.skipped.append(Skipped(str(row), f"{reasons.BROKEN_RECORD}: {damage}"))
        return
    names = [str(row), *(f"{row}.{column}" for column in part.columns[1:])]
    pictures = [inspect_picture(request, name, group, offset, data) for name, data in zip(names, files)]
    part.add(str(row if own_id is None else own_id), pictures, captions, record)


def _records(batch: Any, names: list[str]) -> list[dict[str, Any]]:
    if not names:
        return [{} for _ in range(batch.num_rows)]
    return [dict(zip(names, cells)) for cells in zip(*[batch.column(name).to_pylist() for name in names])]


def _choose_images(table: Table, found: list[str], request: Request) -> list[str]:
    if not found:
        has_urls = any("url" in plain_name(name).split("_") for name in table.columns)
        remedy = "it lists URLs only: download them first, as img2dataset does"
        remedy = remedy if has_urls else "if it lists files, give its own path as a manifest"
        raise DatasetError(f"{table.path} holds no images; {remedy}")
    named = {place: table.name(place) for place in request.places.values() if place}
    for column in set(named.values()).difference(found):
        raise DatasetError(f"{table.path}: {column!r} holds no images; those that do are {found}")
    spare = [name for name in found if name not in named.values()]
    usual = [name for name in spare if plain_name(name) in _USUAL_IMAGE_COLUMNS] or spare
    if "" in request.places.values() and len(usual) != 1:
        raise DatasetError(f"{table.path}: any of the columns {found} could be the image; choose with images=")
    return [named[place] if place else usual[0] for place in request.places.values()]


def _image_columns(schema: Any) -> list[str]:
    def holds_bytes(kind: Any) -> bool:
        if _is_struct(kind) and kind.get_field_index("bytes") >= 0:
            kind = kind[kind.get_field_index("bytes")].type
        return str(kind) in ("binary", "large_binary", "binary_view")

    return [field.name for field in schema if holds_bytes(field.type)]


def _is_plain(kind: Any) -> bool:
    """A number, a truth value, a string or a list of strings."""
    types = import_pyarrow("Parquet").types
    if types.is_list(kind) or types.is_large_list(kind) or types.is_dictionary(kind):
        return "string" in str(kind.value_type) and _is_plain(kind.value_type)
    numbers = types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)
    return bool(numbers or str(kind) in ("string", "large_string", "string_view"))


def _is_struct(kind: Any) -> bool:
    return str(kind).startswith("struct<")


@functools.lru_cache(maxsize=1024)
def _footer(shard: ShardFile) -> Any:
    with _opened(shard) as file:
        return file.metadata


def _opened(shard: ShardFile, footer: Any = None, merge_reads: bool = False) -> ContextManager[Any]:
    return open_parquet(shard.open(), shard.label, footer, merge_reads)
