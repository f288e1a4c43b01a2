"""Judges a table that was found in a folder, which may be about something else than the pictures' captions."""

from __future__ import annotations

import posixpath
import re
from typing import Protocol

from loaders.errors import DatasetError, NoCaptions, Unclear
from loaders.sources.caption_cells import USUAL_TEXT_COLUMNS, likeliest_names, reads_as_words
from loaders.sources.columns import Column, Columns, plain_name
from loaders.sources.layouts.reading import Reading, Sureness
from loaders.sources.listing import is_stray
from loaders.sources.request import Request
from loaders.sources.table import SampleTable
from loaders.sources.tables.read import glimpse

NAMED_FOR_DATA = re.compile("(?i)caption|prompt|text|token|descri|annot|label|meta|data|train|pair|manifest|tags")
_NAMED_FOR_CAPTIONS = re.compile("(?i)caption|prompt")
_USUAL_HEADER = re.compile(rb"(?i)\A[^\n]{0,500}\b(?:captions?|text|prompt|description)\b")


class FoundTable(Protocol):
    """A table in one or several files. Either step of loading it may raise `DatasetError`."""

    name: str  # by which it is judged, and which messages give
    paths: list[str]  # its files' full paths

    def read_columns(self) -> Columns: ...

    def make_table(self, columns: Columns) -> SampleTable: ...


def weigh(found: FoundTable, request: Request, choice: dict[str, str]) -> Reading:
    """Returns a table's reading. Whatever is wrong with the table becomes that reading's refusal."""
    try:
        columns = found.read_columns()
    except DatasetError as error:
        # If it was meant to give the captions, the user must hear that it is broken.
        sureness = Sureness.RARE_COLUMN if _seems_meant_for_captions(found) else Sureness.NONE
        return Reading(None, sureness, choice, _refusal(error, found.name, choice))

    not_applicable = Reading(None, Sureness.NONE, choice)
    if set(columns.embedded).intersection(columns.named(["image"])):  # It is a shard.
        return not_applicable
    sureness = Sureness.NONE
    try:
        sureness = _sureness(columns, found.name, request.text)
        if sureness == Sureness.NONE and not columns.has_header:
            if not _holds_words(columns["caption"]):
                return not_applicable
            raise NoCaptions(f"{found.name} has no header, and nothing says that its texts are captions", {})
        return Reading(found.make_table(columns), sureness, choice)
    except DatasetError as error:
        return Reading(None, sureness, choice, _refusal(error, found.name, choice))


def _refusal(error: DatasetError, name: str, choice: dict[str, str]) -> DatasetError:
    """Returns an error about one table as a refusal of its folder, whose message or choices name the table."""
    if isinstance(error, Unclear):
        error.choices = tuple({**choice, **setting} for setting in error.choices)
        return error
    return DatasetError(f"{name} mentions the images, but cannot be used: {error}")


def _is_named_as_stray(name: str) -> bool:
    return is_stray(posixpath.splitext(name)[0])


def _seems_meant_for_captions(found: FoundTable) -> bool:
    """Whether the name or the first line of a table that cannot be read speaks of captions."""
    if _is_named_as_stray(found.name):
        return False
    if _NAMED_FOR_CAPTIONS.search(found.name):
        return True
    return bool(found.paths and _USUAL_HEADER.search(glimpse(found.paths[0])))


def _holds_words(column: Column) -> bool:
    """Whether a column holds phrases, or at least one word."""
    return reads_as_words(column) or any(isinstance(cell, str) and cell.isalpha() for cell in column.cells)


def _sureness(columns: Columns, name: str, text: str | None) -> Sureness:
    """Judges a table's captions by the names of its columns and its own. `text` is the column that the user names."""
    if not columns.has_header:
        is_text = reads_as_words(columns["caption"]) or _NAMED_FOR_CAPTIONS.search(name)
        is_sure = is_text and NAMED_FOR_DATA.search(name) and not _is_named_as_stray(name)
        return Sureness.RARE_COLUMN if is_sure else Sureness.NONE
    if text and columns.name_of(text):
        return Sureness.USUAL
    candidates = likeliest_names(columns)
    if not candidates:
        return Sureness.NONE
    column = candidates[0]
    if _is_named_as_stray(name) and not _NAMED_FOR_CAPTIONS.search(f"{name} {column}"):
        return Sureness.STRAY_TABLE
    if plain_name(column) in USUAL_TEXT_COLUMNS:
        return Sureness.USUAL
    return Sureness.RARE_COLUMN if NAMED_FOR_DATA.search(name) else Sureness.STRAY_COLUMN
