"""The manifest layout: one table of file names and captions, in the table's order."""

from __future__ import annotations

import os
import re
from typing import Iterable, Iterator, Sequence

from loaders.errors import DatasetError
from loaders.sources.columns import USUAL_FILE_COLUMNS, Columns, stacked
from loaders.sources.layouts.listed import add_captions, image_column, listed_paths, table_of_files
from loaders.sources.layouts.reading import Reading, Sureness
from loaders.sources.layouts.weighing import NAMED_FOR_DATA, weigh
from loaders.sources.listing import IMAGE_EXTENSIONS, Listing, bare_name, extension_of, stem_of, without
from loaders.sources.pairing import one_form, stems_of
from loaders.sources.request import Request
from loaders.sources.splits import held_out_tables, is_training
from loaders.sources.table import SampleTable
from loaders.sources.tables.read import TABLE_ENDINGS, glimpse, read_table

_MOST_TABLES_TRIED = 100
_BETWEEN_FIELDS = re.compile(r'["\'/\\\t\r\n,;|#]+')


def expected_columns(request: Request) -> Sequence[str]:
    """Returns the columns by which a table's header is known."""
    return list(filter(None, request.places.values())) or USUAL_FILE_COLUMNS


def manifest_table(columns: Columns, request: Request, listing: Listing | None = None) -> SampleTable:
    """Returns a manifest's samples. Their paths start from the `listing`'s folder, or else from the manifest's."""
    chosen = {entry: columns[place or image_column(columns)] for entry, place in request.places.items()}
    for column in chosen.values():
        if column.name in columns.embedded:
            raise DatasetError(f"{columns.path} holds its images inside it, in {column.name!r}, so it is no manifest")
    folder = listing.root if listing else os.path.dirname(columns.path)
    table = table_of_files(columns, listed_paths(chosen, request), request.root or folder, request)
    table.layout = "manifest"
    table.account.metadata.add(columns.path)
    table.account.tables.append(columns.path)
    table.account.notes.append(f"records come from {os.path.basename(columns.path)}")
    add_captions(table, request, listing)
    return table


def read_manifests(listing: Listing, request: Request, used: Iterable[Iterable[str]]) -> Iterator[Reading]:
    """Yields a reading for each table near the top that mentions the pictures.

    `used` has groups of files that other layouts have read, which are no such tables.
    """
    tables = _tables_in(listing, used)
    held_out = held_out_tables(listing.root, tables)
    training = list(filter(is_training, tables))
    if request.held_out and held_out and len(training) == 1:  # All the splits make one dataset.
        splits = [*training, *held_out]
        reading = _Manifest(splits, listing, request).reading()
        yield reading._replace(is_declared=reading.sureness > Sureness.NAMES)
        tables = [path for path in tables if path not in splits]

    skips_held_out = not request.held_out and any(path not in held_out for path in tables)
    for path in tables:
        is_held_out = path in held_out
        if is_held_out and skips_held_out:
            listing.held_out.add(path)
            continue
        reading = _Manifest([path], listing, request).reading()
        is_training_split = bool(held_out) and not is_held_out
        is_declared = is_training_split and reading.sureness > Sureness.NAMES
        yield reading._replace(is_declared=is_declared, is_held_out=is_held_out)


class _Manifest:
    """One table in a folder, or several splits' tables together, as `weigh` takes them."""

    def __init__(self, names: list[str], listing: Listing, request: Request) -> None:
        self.name = names[0]
        self.paths = list(map(listing.locate, names))
        self._listing = listing
        self._request = request

    def reading(self) -> Reading:
        return weigh(self, self._request, {"path": self.paths[0]})

    def read_columns(self) -> Columns:
        expected = expected_columns(self._request)
        return stacked([read_table(path, expected, self._request.encoding) for path in self.paths])

    def make_table(self, columns: Columns) -> SampleTable:
        table = manifest_table(columns, self._request, self._listing)
        table.account.metadata.update(self.paths)
        table.account.tables = self.paths
        return table


def _tables_in(listing: Listing, used: Iterable[Iterable[str]]) -> list[str]:
    """Returns the tables near the top that mention the pictures, and belong to no single one, the likeliest first."""
    unused = without(listing.others(*map(extension_of, TABLE_ENDINGS)), used)
    near_top = {path for path in unused if path.count("/") < 2}
    near_top -= listing.sidecars_among(near_top)
    candidates = [path for path in near_top if not _is_named_after_a_picture(path)]
    if not candidates or not listing.pictures:
        return []
    names = {one_form(bare_name(path)) for path in listing.pictures}
    candidates.sort(key=_likeliest_first)
    return [path for path in candidates[:_MOST_TABLES_TRIED] if _mentions(listing.locate(path), names)]


def _is_named_after_a_picture(path: str) -> bool:
    """Whether a file's name holds a picture's extension, as a.jpg.json does."""
    return any(extension_of(stem) in IMAGE_EXTENSIONS for stem in stems_of(path))


def _likeliest_first(path: str) -> tuple[bool, bool, str]:
    return not NAMED_FOR_DATA.search(path), path.lower().endswith(".txt"), path


def _mentions(path: str, names: set[str]) -> bool:
    """Whether a table's start holds one of the pictures' bare names. Any Parquet file is taken to."""
    if path.endswith(".parquet"):
        return True
    text = one_form(glimpse(path).decode("utf-8", "replace"))
    for field in map(str.strip, _BETWEEN_FIELDS.split(text)):
        first_word = field.split(" ")[0].rstrip(":")
        if not names.isdisjoint((field, stem_of(field), first_word, stem_of(first_word))):
            return True
    return False
