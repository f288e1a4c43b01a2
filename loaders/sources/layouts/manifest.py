"""The manifest layout: one table of file names and captions, in the table's order."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import posixpath
import re

from loaders.errors import DatasetError
from loaders.sources.caption_choice import text_column
from loaders.sources.index import Index
from loaders.sources.layouts.records import (
    USUAL_FILE_COLUMNS,
    column_notes,
    file_column,
    index_table,
    spread_lists,
    with_rest_of_folder,
)
from loaders.sources.listing import Listing
from loaders.sources.pairing import without_extension
from loaders.sources.request import Request
from loaders.sources.splits import held_out_shards
from loaders.sources.tables.read import TABLE_ENDINGS, glimpse, read_table
from loaders.sources.tables.table import Table

_ENDINGS = (".jsonl", ".ndjson", ".csv", ".tsv")
_MOST_TRIED = 20


def has_manifest(listing: Listing, request: Request) -> bool:
    """Whether a table names images, most of which have no caption file."""
    if 2 * len(listing.captions) >= len(listing.samples) and (
        request.rules == 1 or len(listing.captions) > _MOST_TRIED
    ):
        return False
    stems = set(map(without_extension, listing.samples))
    paired = sum(without_extension(path) in stems for path in listing.captions) if request.rules > 1 else 0
    return 2 * paired < len(listing.samples) and bool(_manifests(listing, request))


def open_folder_manifest(listing: Listing, request: Request) -> Index:
    found = _manifests(listing, request)
    held_out, notes = held_out_shards(found, request) if request.rules > 1 and found[1:] else ((), [])
    found = [path for path in found if path not in held_out]
    if len(found) != 1:
        raise DatasetError(f"{listing.root} has {len(found)} manifests {found}; give the path of the one to use")
    index = open_manifest(read_manifest(f"{listing.root}/{found[0]}", request), request, listing.root)
    notes = [f"records come from {found[0]}", *(note.replace("a glob", "its path") for note in notes), *index.notes]
    return with_rest_of_folder(dataclasses.replace(index, notes=tuple(notes), metadata=tuple(found)), listing)


def _manifests(listing: Listing, request: Request) -> list[str]:
    """CSV and JSON Lines at the top need only mention images. Any other table must prove to hold captions."""
    tables = sorted(path for path in listing.others if "/" not in path and path.lower().endswith(_ENDINGS))
    endings = {f".{path.rpartition('.')[2]}".encode() for path in listing.samples}
    found = [path for path in tables if any(ending in glimpse(f"{listing.root}/{path}") for ending in endings)]
    if found or request.rules == 1:
        return found
    return [path for path in _naming_images(listing) if _holds_captions(f"{listing.root}/{path}", request)]


def _naming_images(listing: Listing) -> list[str]:
    """The tables near the top whose start mentions one of the images."""
    stems = set(map(without_extension, listing.samples))
    others = [
        path
        for path in (*listing.others, *listing.captions)
        if path.count("/") < 2 and path.lower().endswith(TABLE_ENDINGS) and without_extension(path) not in stems
    ]
    names = set(map(posixpath.basename, stems)) if 0 < len(others) <= _MOST_TRIED else set()
    return [path for path in sorted(others) if names and _mentions(f"{listing.root}/{path}", names)]


def _mentions(path: str, stems: set[str]) -> bool:
    words = re.split(r'["\'/\\\t\r\n,;|#]+', glimpse(path).decode("utf-8", "replace"))
    forms = (form for word in words for form in (word.strip(), word.strip().split(" ")[0]))
    return path.endswith(".parquet") or not stems.isdisjoint(
        each for form in forms for each in (form, without_extension(form))
    )


def _holds_captions(path: str, request: Request) -> bool:
    with contextlib.suppress(DatasetError):
        table = read_manifest(path, request)
        strict = dataclasses.replace(request, keep_uncaptioned=False, reads_text=True)
        return bool(file_column(table) and text_column(table, strict))
    return False


def unreadable_table(listing: Listing, request: Request) -> str | None:
    """What is wrong with a table that mentions the images, and so may have been meant to caption them."""
    for path in _naming_images(listing):
        try:
            read_manifest(f"{listing.root}/{path}", request)
        except DatasetError as error:
            return f"{path} mentions the images, but cannot be read: {error}"
    return None


def read_manifest(path: str, request: Request) -> Table:
    expected = [*filter(None, request.places.values())] or USUAL_FILE_COLUMNS
    return read_table(path, expected, request.columns, request.encoding)


def open_manifest(table: Table, request: Request, top: str | None = None) -> Index:
    """Infers the columns that the request leaves open. `top` is the dataset's folder, if the table lies deeper."""
    columns = {
        name: table.name(place) if place else file_column(table) or _no_images(table)
        for name, place in request.places.items()
    }
    slots = spread_lists(table, columns, request)
    index, text = index_table(table, slots, request.root or top or os.path.dirname(table.path), request)
    inferred = {name: column for name, column in columns.items() if not request.places[name]}
    notes = (*table.notes, *column_notes(inferred, text, request), *index.notes)
    return dataclasses.replace(index, notes=notes, metadata=(table.path,))


def _no_images(table: Table) -> str:
    has_urls = table.usual_column(("url",), "") or table.usual_column(("image_url",), "")
    remedy = "it lists URLs: download them first, as img2dataset does" if has_urls else "choose one with images="
    raise DatasetError(
        f"{table.where(0)}: none of the columns {list(table.columns)} has a usual name for images; {remedy}"
    )
