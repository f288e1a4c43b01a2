"""The manifest layout: one table of file names and captions, in the table's order."""

from __future__ import annotations

import os
import posixpath
import re
from typing import Callable, Iterable, Iterator, Sequence

from loaders.errors import DatasetError, NoCaptions, Unclear
from loaders.sources.caption_cells import USUAL_TEXT_COLUMNS, caption_names, reads_as_words
from loaders.sources.columns import USUAL_FILE_COLUMNS, Columns, plain_name, stacked
from loaders.sources.layouts.listed import add_captions, chosen_columns, listed_paths, table_of_files
from loaders.sources.layouts.reading import Reading, Sureness
from loaders.sources.listing import IMAGE_EXTENSIONS, Listing, bare_name, extension_of, is_stray, stem_of, without
from loaders.sources.pairing import one_form, stems_of
from loaders.sources.request import Request
from loaders.sources.splits import held_out_tables, is_training
from loaders.sources.table import SampleTable
from loaders.sources.tables.read import TABLE_ENDINGS, glimpse, read_table

_MOST_TRIED = 100
_NAMED_FOR_CAPTIONS = re.compile("(?i)caption|prompt")
_NAMED_FOR_DATA = re.compile("(?i)caption|prompt|text|token|descri|annot|label|meta|data|train|pair|manifest|tags")
_USUAL_HEADER = re.compile(rb"(?i)\A[^\n]{0,500}\b(?:captions?|text|prompt|description)\b")


def expected_columns(request: Request) -> Sequence[str]:
    """Returns the columns by which a table's header is known."""
    return [*filter(None, request.places.values())] or USUAL_FILE_COLUMNS


def manifest_table(columns: Columns, request: Request, listing: Listing | None = None) -> SampleTable:
    """Returns a manifest's samples. Their paths start from the `listing`'s folder, or else from the manifest's."""
    chosen = chosen_columns(columns, request)
    if embedded := [column.name for column in chosen.values() if column.name in columns.embedded]:
        raise DatasetError(f"{columns.path} holds its images inside it, in {embedded[0]!r}, so it is no manifest")
    root = request.root or (listing.root if listing else os.path.dirname(columns.path))
    table = table_of_files(columns, listed_paths(chosen, request), root, request)
    table.layout = "manifest"
    table.account.metadata.add(columns.path)
    table.account.tables.append(columns.path)
    table.account.notes.append(f"records come from {os.path.basename(columns.path)}")
    add_captions(table, request, listing)
    return table


def read_manifests(listing: Listing, request: Request, used: Iterable[str]) -> Iterator[Reading]:
    """Yields a reading for each table near the top that mentions the pictures. `used` files are no such tables."""
    tables = _tables_in(listing, used)
    held_out = held_out_tables(listing.root, tables)
    training = [path for path in tables if is_training(path)]
    if request.held_out and held_out and len(training) == 1:
        splits = [*training, *held_out]
        reading = _read(splits, listing, request)
        yield reading._replace(is_declared=reading.sureness > Sureness.NAMES)
        tables = [path for path in tables if path not in splits]
    for path in tables:
        if path in held_out and not request.held_out and not held_out.keys() >= {*tables}:
            listing.held_out.add(path)
        else:
            reading = _read([path], listing, request)
            is_declared = bool(held_out) and path not in held_out and reading.sureness > Sureness.NAMES
            yield reading._replace(is_declared=is_declared, is_held_out=path in held_out)


def _tables_in(listing: Listing, used: Iterable[str]) -> list[str]:
    paths = without(listing.others(*map(extension_of, TABLE_ENDINGS)), [used])
    own = set(map(stem_of, listing.pictures)) if paths else set()
    near = [path for path in paths if path.count("/") < 2 and stem_of(path) not in own]
    near = [path for path in near if not any(extension_of(stem) in IMAGE_EXTENSIONS for stem in stems_of(path))]
    names = {one_form(bare_name(path)) for path in listing.pictures} if near else set()
    tried = sorted(near, key=_likeliest_first)[:_MOST_TRIED]
    return [path for path in tried if names and _mentions(f"{listing.root}/{path}", names)]


def _read(names: list[str], listing: Listing, request: Request) -> Reading:
    """Returns the reading of one table, or of several splits' tables together."""
    paths = [f"{listing.root}/{name}" for name in names]

    def read() -> Columns:
        parts = [read_table(path, expected_columns(request), request.encoding) for path in paths]
        return stacked(parts)

    def make(columns: Columns) -> SampleTable:
        table = manifest_table(columns, request, listing)
        table.account.metadata.update(paths)
        table.account.tables = paths
        return table

    return weigh(names[0], paths[0], read, make, request, {"path": paths[0]})


def _likeliest_first(path: str) -> tuple[bool, bool, str]:
    return not _NAMED_FOR_DATA.search(path), path.lower().endswith(".txt"), path


def _mentions(path: str, stems: set[str]) -> bool:
    """Whether a table's start names one of the pictures."""
    words = re.split(r'["\'/\\\t\r\n,;|#]+', one_form(glimpse(path).decode("utf-8", "replace")))
    forms = (form for word in words for form in (word.strip(), word.strip().split(" ")[0].rstrip(":")))
    return path.endswith(".parquet") or any(form in stems or stem_of(form) in stems for form in forms)


def weigh(
    name: str,
    path: str,
    read: Callable[[], Columns],
    make: Callable[[Columns], SampleTable],
    request: Request,
    choice: dict[str, str],
) -> Reading:
    """Returns the reading of a table that was found in a folder, and that may be about something else."""
    sureness = Sureness.NONE
    try:
        try:
            columns = read()
        except DatasetError:  # If it was meant to give the captions, the user must hear that it is broken.
            if not is_stray(posixpath.splitext(name)[0]) and (
                _NAMED_FOR_CAPTIONS.search(name) or path and _USUAL_HEADER.search(glimpse(path))
            ):
                sureness = Sureness.RARE_COLUMN
            raise
        if set(columns.embedded).intersection(columns.named(["image"])):  # It is a shard.
            return Reading(None, Sureness.NONE, choice)
        sureness = _sureness(columns, name, request.text)
        if not (sureness or columns.has_header):
            texts = columns["caption"]
            if not (reads_as_words(texts) or any(isinstance(cell, str) and cell.isalpha() for cell in texts.cells)):
                return Reading(None, Sureness.NONE, choice)
            raise NoCaptions(f"{name} has no header, and nothing says that its texts are captions", {})
        return Reading(make(columns), sureness, choice)
    except Unclear as error:
        error.choices = tuple({**choice, **each} for each in error.choices)
        return Reading(None, sureness, choice, error)
    except DatasetError as error:
        return Reading(None, sureness, choice, DatasetError(f"{name} mentions the images, but cannot be used: {error}"))


def _sureness(columns: Columns, name: str, text: str | None) -> Sureness:
    """Judges a table's captions by the names of its columns and its own. `text` is the column that the user names."""
    if not columns.has_header:
        is_text = reads_as_words(columns["caption"]) or _NAMED_FOR_CAPTIONS.search(name)
        is_sure = is_text and _NAMED_FOR_DATA.search(name) and not is_stray(posixpath.splitext(name)[0])
        return Sureness.RARE_COLUMN if is_sure else Sureness.NONE
    if text and columns.name_of(text):
        return Sureness.USUAL
    names = next(filter(None, caption_names(columns)), None)
    if not names:
        return Sureness.NONE
    if is_stray(posixpath.splitext(name)[0]) and not _NAMED_FOR_CAPTIONS.search(f"{name} {names[0]}"):
        return Sureness.STRAY_TABLE
    if plain_name(names[0]) in USUAL_TEXT_COLUMNS:
        return Sureness.USUAL
    return Sureness.RARE_COLUMN if _NAMED_FOR_DATA.search(name) else Sureness.STRAY_COLUMN
