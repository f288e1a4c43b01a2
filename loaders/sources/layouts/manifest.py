"""The manifest layout: one table of file names and captions, in the table's order."""

from __future__ import annotations

import dataclasses
import os

from loaders.errors import DatasetError
from loaders.sources.caption_choice import text_column
from loaders.sources.index import Index
from loaders.sources.layouts.records import (
    USUAL_FILE_COLUMNS,
    column_notes,
    index_records,
    spread_lists,
    with_rest_of_folder,
)
from loaders.sources.listing import Listing
from loaders.sources.request import Request
from loaders.sources.tables.read import glimpse, read_table
from loaders.sources.tables.table import Table

_ENDINGS = (".jsonl", ".ndjson", ".csv", ".tsv")


def has_manifest(listing: Listing, request: Request) -> bool:
    """Whether a table at the top names images, most of which have no caption file."""
    return 2 * len(listing.captions) < len(listing.samples) and bool(_manifests(listing))


def open_folder_manifest(listing: Listing, request: Request) -> Index:
    found = _manifests(listing)
    if len(found) != 1:
        raise DatasetError(f"{listing.root} has {len(found)} manifests {found}; give the path of the one to use")
    index = open_manifest(read_manifest(f"{listing.root}/{found[0]}", request), request)
    notes = (f"records come from {found[0]}", *index.notes)
    return with_rest_of_folder(dataclasses.replace(index, notes=notes, metadata=tuple(found)), listing)


def _manifests(listing: Listing) -> list[str]:
    tables = sorted(path for path in listing.others if "/" not in path and path.lower().endswith(_ENDINGS))
    endings = {f".{path.rpartition('.')[2]}".encode() for path in listing.samples} if tables else set()
    glimpses = (glimpse(f"{listing.root}/{path}") for path in tables)
    return [path for path, start in zip(tables, glimpses) if any(ending in start for ending in endings)]


def read_manifest(path: str, request: Request) -> Table:
    return read_table(path, [*filter(None, request.places.values())] or USUAL_FILE_COLUMNS, request.columns)


def open_manifest(table: Table, request: Request) -> Index:
    """Infers the columns that the request leaves open."""
    columns = {
        name: table.name(place) if place else table.usual_column(USUAL_FILE_COLUMNS, "images=") or _no_images(table)
        for name, place in request.places.items()
    }
    text = text_column(table, request)
    root = request.root or os.path.dirname(table.path)
    index = index_records(table, spread_lists(table, columns, request), text, root, request)
    inferred = {name: column for name, column in columns.items() if not request.places[name]}
    return dataclasses.replace(
        index, notes=(*table.notes, *column_notes(inferred, text, request)), metadata=(table.path,)
    )


def _no_images(table: Table) -> str:
    has_urls = table.usual_column(("url",), "") or table.usual_column(("image_url",), "")
    remedy = "it lists URLs: download them first, as img2dataset does" if has_urls else "choose one with images="
    raise DatasetError(
        f"{table.where(0)}: none of the columns {list(table.columns)} has a usual name for images; {remedy}"
    )
