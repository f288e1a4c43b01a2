"""The manifest layout: one table of file names and captions, in the table's order."""

from __future__ import annotations

import os
import posixpath
import re
from typing import Callable, Iterable, Iterator, Sequence

from loaders.errors import DatasetError, NoCaptions, Unclear
from loaders.sources.caption_cells import USUAL_TEXT_COLUMNS, caption_names, reads_as_words
from loaders.sources.columns import USUAL_FILE_COLUMNS, Columns, plain_name
from loaders.sources.layouts.listed import add_captions, chosen_columns, listed_paths, table_of_files
from loaders.sources.layouts.reading import Reading, Sureness
from loaders.sources.listing import Listing, extension_of, stem_of, without
from loaders.sources.pairing import one_form
from loaders.sources.request import Request
from loaders.sources.splits import held_out_files
from loaders.sources.table import SampleTable
from loaders.sources.tables.read import TABLE_ENDINGS, glimpse, read_table

_MOST_TRIED = 100
_NAMED_FOR_CAPTIONS = re.compile("(?i)caption|prompt")
_NAMED_FOR_DATA = re.compile("(?i)caption|prompt|text|token|descri|annot|label|meta|data|train|pair|manifest")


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
    table.account.notes.append(f"records come from {os.path.basename(columns.path)}")
    add_captions(table, request, listing)
    return table


def read_manifests(listing: Listing, request: Request, used: Iterable[str]) -> Iterator[Reading]:
    """Yields a reading for each table near the top that mentions the pictures. `used` files are no such tables."""
    paths = without(listing.others(*map(extension_of, TABLE_ENDINGS)), [used])
    stems = set(map(stem_of, listing.pictures)) if paths else set()
    near = [path for path in paths if path.count("/") < 2 and stem_of(path) not in stems]
    names = set(map(one_form, map(posixpath.basename, stems if near else ())))
    tried = sorted(near, key=_likeliest_first)[:_MOST_TRIED]
    tables = [path for path in tried if names and _mentions(f"{listing.root}/{path}", names)]
    held_out = set() if request.held_out else held_out_files(tables)
    for path in tables:
        full_path = f"{listing.root}/{path}"

        def read(path: str = full_path) -> Columns:
            return read_table(path, expected_columns(request), request.encoding)

        reading = weigh(
            path, read, lambda columns: manifest_table(columns, request, listing), request, {"path": full_path}
        )
        if path in held_out and not held_out.issuperset(tables):
            listing.held_out.update([path, *(reading.table.names if reading.table and reading.sureness else ())])
        else:
            yield reading._replace(is_declared=bool(held_out) and reading.sureness > Sureness.NAMES)


def _likeliest_first(path: str) -> tuple[bool, bool, str]:
    return not _NAMED_FOR_DATA.search(path), path.lower().endswith(".txt"), path


def _mentions(path: str, stems: set[str]) -> bool:
    """Whether a table's start names one of the pictures."""
    words = re.split(r'["\'/\\\t\r\n,;|#]+', one_form(glimpse(path).decode("utf-8", "replace")))
    forms = (form for word in words for form in (word.strip(), word.strip().split(" ")[0].rstrip(":")))
    return path.endswith(".parquet") or any(form in stems or stem_of(form) in stems for form in forms)


def weigh(
    name: str,
    read: Callable[[], Columns],
    make: Callable[[Columns], SampleTable],
    request: Request,
    choice: dict[str, str],
) -> Reading:
    """Returns the reading of a table that was found in a folder, and that may be about something else."""
    sureness = Sureness.RARE_COLUMN if _NAMED_FOR_CAPTIONS.search(name) else Sureness.NONE
    try:
        columns = read()
        sureness = _sureness(columns, name)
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


def _sureness(columns: Columns, name: str) -> Sureness:
    is_named = _NAMED_FOR_DATA.search(name)
    if not columns.has_header:
        is_text = reads_as_words(columns["caption"]) or _NAMED_FOR_CAPTIONS.search(name)
        return Sureness.RARE_COLUMN if is_named and is_text else Sureness.NONE
    names = next(filter(None, caption_names(columns)), None)
    if not names:
        return Sureness.NONE
    if plain_name(names[0]) in USUAL_TEXT_COLUMNS:
        return Sureness.USUAL
    return Sureness.RARE_COLUMN if is_named else Sureness.STRAY_COLUMN
