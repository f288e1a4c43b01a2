"""Hugging Face's imagefolder: metadata files whose `file_name` starts from their own folder."""

from __future__ import annotations

import dataclasses
import posixpath
import re

import numpy as np

from loaders.errors import DatasetError, Unclear
from loaders.sources.columns import USUAL_FILE_COLUMNS, Column, Columns, plain_name, stacked
from loaders.sources.layouts.listed import (
    add_captions,
    first_slot,
    image_column,
    listed_paths,
    rows_of_slots,
    table_of_files,
)
from loaders.sources.layouts.reading import Reading
from loaders.sources.layouts.weighing import weigh
from loaders.sources.listing import Listing, folder_of
from loaders.sources.request import Request
from loaders.sources.splits import held_out_folders
from loaders.sources.table import SampleTable
from loaders.sources.tables.read import glimpse, read_table

_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_SUFFIX = "_file_name"
_FILE_NAME = re.compile(rb"(?i)file[ _-]name")


def metadata_files(listing: Listing) -> list[str]:
    """Returns the files that are named as Hugging Face's metadata, in any folder."""
    return sorted(path for path in listing.others("jsonl", "csv", "parquet") if posixpath.basename(path) in _METADATA)


def read_imagefolder(listing: Listing, request: Request) -> Reading:
    """Reads all of a folder's metadata files as one table. With none, each picture's caption is its folder's name."""
    metadata = _Metadata(listing, request)
    reading = weigh(metadata, request, {"layout": "imagefolder"})
    if reading.table:
        reading.table.account.metadata.update(set(metadata.files) - listing.held_out)
        reading.table.account.tables = metadata.paths
    has_file_names = any(_FILE_NAME.search(glimpse(path)) for path in metadata.paths)
    return reading._replace(is_declared=has_file_names)


class _Metadata:
    """A folder's metadata files, as `weigh` takes them."""

    def __init__(self, listing: Listing, request: Request) -> None:
        self.name = "metadata"
        self.files = metadata_files(listing)
        self.paths = list(map(listing.locate, self.files))
        self._listing = listing
        self._request = request
        self._starts: list[str] = []  # the folder that each record's paths start from, once the columns are read

    def read_columns(self) -> Columns:
        listing = self._listing
        if not self.files:
            names = sorted(listing.pictures)
            self._starts = [""] * len(names)
            records = ({"file_name": name, "text": posixpath.basename(folder_of(name))} for name in names)
            return Columns.of_records(listing.root, "image", enumerate(records, 1))

        folders = list(map(folder_of, self.files))
        if twins := [path for path in self.files if folders.count(folder_of(path)) > 1]:
            choices = ({"path": listing.locate(path), "layout": "manifest"} for path in twins)
            raise Unclear(f"{listing.root} has {' and '.join(twins[:2])} in one folder", *choices)
        parts = [read_table(path, USUAL_FILE_COLUMNS, self._request.encoding) for path in self.paths]
        for folder, part in zip(folders, parts):
            self._starts += [folder] * part.count
        if len(parts) == 1:
            return parts[0]
        return dataclasses.replace(stacked(parts), path=listing.root)

    def make_table(self, columns: Columns) -> SampleTable:
        listing = self._listing
        request = self._request
        listed = listed_paths(_file_columns(columns, request), request)
        present = set(listing.pictures)
        slots = {slot: _from_the_root(names, self._starts, present) for slot, names in listed.items()}

        # The records in other splits' folders get no rows, unless a column tells the splits.
        if not request.held_out and not columns.name_of("split"):
            folders = [folder_of(path) if path else start for start, path in zip(self._starts, first_slot(slots))]
            held_out = held_out_folders({*folders, *self._starts})
            rows = [row for row, folder in enumerate(folders) if folder not in held_out]
            if 0 < len(rows) < columns.count:
                every_file = listing.pictures + listing.others()
                listing.held_out.update(path for path in every_file if folder_of(path) in held_out)
                columns = columns.take(np.array(rows))
                slots = rows_of_slots(slots, rows)
        table = table_of_files(columns, slots, listing.root, request)
        table.layout = "imagefolder"
        add_captions(table, request, listing)
        return table


def _from_the_root(names: list[str], starts: list[str], present: set[str]) -> list[str]:
    """Returns the listed names as paths from the root. Each starts from its metadata file's folder, in `starts`.

    If that finds none of a folder's files, its names may start from the root already.
    """
    paths = [posixpath.join(start, name) if name else "" for start, name in zip(starts, names)]
    fitting_starts = {start for start, path in zip(starts, paths) if path in present}
    for row, (start, name) in enumerate(zip(starts, names)):
        if start not in fitting_starts and name in present and name.startswith(start):
            paths[row] = name
    return paths


def _file_columns(columns: Columns, request: Request) -> dict[str, Column]:
    """Returns each entry's column. Unless the images are named, each `x_file_name` column is a further entry."""
    by_plain_name = {plain_name(name): name for name in columns.names}
    single_files = _columns_of_single_files(by_plain_name)
    named = {}
    for entry, place in request.places.items():
        if place:
            named[entry] = single_files.get(place) or columns.name_of(f"{place}{_SUFFIX}s") or place
    inferred = {}
    if request.places.get("image") == "" and "image" not in request.file_types:
        images = single_files or {"image": _other_image_column(columns, by_plain_name, request)}
        inferred = {entry: name for entry, name in images.items() if name not in named.values()}
    elif not request.places[request.first]:  # It is a `FileType`.
        inferred = {request.first: single_files.get("image") or image_column(columns)}
    return {entry: columns[name] for entry, name in {**inferred, **named}.items()}


def _columns_of_single_files(by_plain_name: dict[str, str]) -> dict[str, str]:
    """Returns the column `file_name` as the entry "image", and each `x_file_name` as "x" if that name is free."""
    entries = {}
    if "file_name" in by_plain_name:
        entries["image"] = by_plain_name["file_name"]
    for plain, name in by_plain_name.items():
        if plain.endswith(_SUFFIX):
            entry = plain[: -len(_SUFFIX)]
            if not entry or entry in entries:
                entry = plain
            entries[entry] = name
    return entries


def _other_image_column(columns: Columns, by_plain_name: dict[str, str], request: Request) -> str:
    """Returns the column of images where none is named `file_name`: one of lists, or one with another usual name."""
    of_lists = [name for plain, name in by_plain_name.items() if plain.endswith("file_names")]
    if not of_lists:
        return image_column(columns)
    if len(of_lists) > 1 or not request.keeps_sizes:
        raise DatasetError(
            f"{columns.name_row(0)}: {of_lists[0]!r} lists several images, and a batch needs a name for each; "
            "use columns such as source_file_name and target_file_name, or image_size=None"
        )
    return of_lists[0]
