"""Hugging Face's imagefolder: metadata files whose `file_name` starts from their own folder."""

from __future__ import annotations

import dataclasses
import itertools
import posixpath
import re
from typing import Any

from loaders.errors import DatasetError
from loaders.sources.index import Index
from loaders.sources.layouts.records import (
    USUAL_FILE_COLUMNS,
    column_notes,
    file_column,
    index_table,
    path_column,
    spread_lists,
    with_rest_of_folder,
)
from loaders.sources.listing import Listing
from loaders.sources.reasons import OTHER_SPLIT
from loaders.sources.request import Request
from loaders.sources.splits import held_out_folders
from loaders.sources.tables.read import glimpse, read_table
from loaders.sources.tables.table import Table, plain_name

_METADATA_ENDINGS = ("/metadata.jsonl", "/metadata.csv", "/metadata.parquet")
_SUFFIX = "_file_name"
_FILE_NAME = re.compile(rb"(?i)file[ _-]name")


def is_imagefolder(listing: Listing, request: Request) -> bool:
    """Beside caption files, a metadata file counts only if it looks like Hugging Face's."""
    paths = [f"{listing.root}/{path}" for path in _metadata_files(listing)]
    return any(not listing.captions or _FILE_NAME.search(glimpse(path)) for path in paths)


def open_imagefolder(listing: Listing, request: Request) -> Index:
    found = _metadata_files(listing)
    table = _joined(listing, found, request) if found else _from_folder_names(listing)
    file_columns = _file_columns(table)
    if not file_columns and not request.places.get("image") and (usual := file_column(table)):
        file_columns = {"image": usual}
    if not file_columns and not request.places.get("image"):
        raise DatasetError(
            f"{table.where(0)}: there is no column 'file_name', only {list(table.columns)}. Choose one with images=, "
            'or pass over this file with layout="sidecar"'
        )
    columns = {
        name: file_columns.get(place) or table.find(f"{place}{_SUFFIX}s") or table.name(place)
        for name, place in request.places.items()
        if place
    }
    inferred = {}
    if request.places.get("image") == "":
        inferred = {name: column for name, column in file_columns.items() if column not in columns.values()}
    columns = spread_lists(table, {**inferred, **columns}, request)
    for column in set(columns.values()):
        starts = (posixpath.dirname(part) for part in table.parts_by_record(listing.root))
        paths = path_column(table, column)
        table.columns[column] = [path and posixpath.join(folder, path) for folder, path in zip(starts, paths)]

    paths_held = {*file_columns.values(), *columns.values()}
    spare = [name for name, cells in table.columns.items() if name not in paths_held and _holds_text(cells)]
    folders = list(map(posixpath.dirname, table.columns[next(iter(columns.values()))]))
    every_folder = [*folders, *listing.samples_per_folder, *map(posixpath.dirname, [*found, *listing.captions])]
    has_splits = request.rules > 1 and table.find("split")
    held_out, remarks = ((), []) if has_splits else held_out_folders(every_folder, request)
    held_out = held_out if any(folder in held_out for folder in folders) else ()
    table = table.without({record for record, folder in enumerate(folders) if folder in held_out})
    index, text = index_table(table, columns, listing.root, request, last_resort=spare)
    notes = [*table.notes, *(column_notes(inferred, text, request) if found else ()), *index.notes]
    used = [path for path in found if posixpath.dirname(path) not in held_out]
    index = dataclasses.replace(index, notes=(*notes, *(remarks if held_out else ())), metadata=tuple(used))
    return with_rest_of_folder(
        index, listing, lambda path: OTHER_SPLIT if posixpath.dirname(path) in held_out else None
    )


def _metadata_files(listing: Listing) -> list[str]:
    return sorted(path for path in listing.others if f"/{path}".endswith(_METADATA_ENDINGS))


def _joined(listing: Listing, paths: list[str], request: Request) -> Table:
    folders = [posixpath.dirname(path) for path in paths]
    if len(set(folders)) < len(folders):
        twins = [path for path in paths if folders.count(posixpath.dirname(path)) > 1]
        raise DatasetError(
            f"{listing.root} has {' and '.join(twins[:2])} in one folder; give the path of the right one"
        )
    return Table.joined(
        [
            read_table(f"{listing.root}/{path}", ("file_name", *USUAL_FILE_COLUMNS), request.columns, request.encoding)
            for path in paths
        ]
    )


def _from_folder_names(listing: Listing) -> Table:
    records = (
        {"file_name": path, "text": posixpath.basename(posixpath.dirname(path))} for path in sorted(listing.samples)
    )
    table = Table(f"{listing.root}/.", "image").filled(zip(records, itertools.count(1)))
    table.notes.append("there is no metadata file, so each image's caption is its folder's name")
    return table.checked()


def _file_columns(table: Table) -> dict[str, str]:
    """Batch entry -> column, with `file_name` first."""
    names = {plain_name(column): column for column in table.columns}
    lists = [column for name, column in names.items() if name.endswith("file_names")]
    single = {"image": names["file_name"]} if "file_name" in names else {}
    for name, column in names.items():
        if name.endswith(_SUFFIX):
            entry = name[: -len(_SUFFIX)]
            single[entry if entry and entry not in single else name] = column
    if lists and not single:
        raise DatasetError(
            f"{table.where(0)}: {lists[0]!r} lists several images, and a batch needs a name for each; "
            "use columns such as source_file_name and target_file_name"
        )
    return single


def _holds_text(cells: list[Any]) -> bool:
    return any(isinstance(cell, (str, list)) and any(map(str.isalpha, str(cell))) for cell in cells[:100])
