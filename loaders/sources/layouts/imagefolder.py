"""Hugging Face's imagefolder: metadata files whose `file_name` starts from their own folder."""

from __future__ import annotations

import dataclasses
import posixpath
import re

import numpy as np

from loaders.errors import DatasetError, Unclear
from loaders.sources.columns import USUAL_FILE_COLUMNS, Column, Columns, plain_name, stacked
from loaders.sources.layouts.listed import add_captions, image_column, listed_paths, table_of_files
from loaders.sources.layouts.manifest import weigh
from loaders.sources.layouts.reading import Reading
from loaders.sources.listing import Listing, folder_of
from loaders.sources.request import Request
from loaders.sources.splits import held_out_folders
from loaders.sources.table import SampleTable
from loaders.sources.tables.read import glimpse, read_table

_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_SUFFIX = "_file_name"
_FILE_NAME = re.compile(rb"(?i)file[ _-]name")


def metadata_files(listing: Listing) -> list[str]:
    return sorted(path for path in listing.others("jsonl", "csv", "parquet") if posixpath.basename(path) in _METADATA)


def read_imagefolder(listing: Listing, request: Request) -> Reading:
    """With no metadata file, each picture's caption is its folder's name."""
    paths = metadata_files(listing)
    folders = list(map(folder_of, paths))
    starts: list[str] = []  # each record's folder

    def read() -> Columns:
        if not paths:
            names = sorted(listing.pictures)
            starts.extend([""] * len(names))
            records = ({"file_name": name, "text": posixpath.basename(folder_of(name))} for name in names)
            return Columns.of_records(listing.root, "image", enumerate(records, 1))
        if twins := [path for path in paths if folders.count(folder_of(path)) > 1]:
            choices = ({"path": f"{listing.root}/{path}", "layout": "manifest"} for path in twins)
            raise Unclear(f"{listing.root} has {' and '.join(twins[:2])} in one folder", *choices)
        parts = [read_table(f"{listing.root}/{path}", USUAL_FILE_COLUMNS, request.encoding) for path in paths]
        starts.extend(folder for folder, part in zip(folders, parts) for _ in range(part.count))
        return dataclasses.replace(stacked(parts), path=listing.root) if parts[1:] else parts[0]

    def make(columns: Columns) -> SampleTable:
        return _table(columns, starts, listing, request)

    first = f"{listing.root}/{paths[0]}" if paths else ""
    reading = weigh("metadata", first, read, make, request, {"layout": "imagefolder"})
    if reading.table:
        reading.table.account.metadata.update(set(paths).difference(listing.held_out))
        reading.table.account.tables = [f"{listing.root}/{path}" for path in paths]
    return reading._replace(is_declared=any(_FILE_NAME.search(glimpse(f"{listing.root}/{path}")) for path in paths))


def _table(columns: Columns, starts: list[str], listing: Listing, request: Request) -> SampleTable:
    slots = listed_paths(_chosen(columns, request), request)
    present = set(listing.pictures)
    for slot, names in slots.items():
        joined = [name and posixpath.join(start, name) for start, name in zip(starts, names)]
        # Where only that fits, a folder's names start from the dataset's top.
        fitting = {start for start, path in zip(starts, joined) if path in present}
        slots[slot] = [
            name if name in present and start not in fitting and name.startswith(start) else path
            for start, name, path in zip(starts, names, joined)
        ]

    # The rows of other splits' folders have no numbers, unless a column tells the splits.
    folders = [folder_of(name) if name else start for start, name in zip(starts, next(iter(slots.values())))]
    held_out = {} if request.held_out or columns.name_of("split") else held_out_folders({*folders, *starts})
    rows = np.flatnonzero([folder not in held_out for folder in folders])
    if 0 < len(rows) < columns.count:
        listing.held_out.update(path for path in (*listing.pictures, *listing.others()) if folder_of(path) in held_out)
        columns = columns.take(rows)
        slots = {slot: [names[row] for row in rows] for slot, names in slots.items()}
    table = table_of_files(columns, slots, listing.root, request)
    table.layout = "imagefolder"
    add_captions(table, request, listing)
    return table


def _chosen(columns: Columns, request: Request) -> dict[str, Column]:
    """Returns each entry's column. Unless the images are named, each `x_file_name` column is a further one."""
    names = {plain_name(name): name for name in columns.names}
    single = {"image": names["file_name"]} if "file_name" in names else {}
    for plain, name in names.items():
        if plain.endswith(_SUFFIX):
            entry = plain[: -len(_SUFFIX)]
            single[entry if entry and entry not in single else plain] = name
    named = {
        entry: single.get(place) or columns.name_of(f"{place}{_SUFFIX}s") or place
        for entry, place in request.places.items()
        if place
    }
    inferred = {}
    if request.places.get("image") == "":
        lists = [] if single else [name for plain, name in names.items() if plain.endswith("file_names")]
        if len(lists) == 1 and request.keeps_sizes:
            single = {"image": lists[0]}
        elif lists:
            raise DatasetError(
                f"{columns.place(0)}: {lists[0]!r} lists several images, and a batch needs a name for each; "
                "use columns such as source_file_name and target_file_name, or image_size=None"
            )
        single = single or {"image": image_column(columns)}
        inferred = {entry: name for entry, name in single.items() if name not in named.values()}
    return {entry: columns[name] for entry, name in {**inferred, **named}.items()}
