"""Reads a sample's captions, from its file or from the sample table."""

from __future__ import annotations

import contextlib
import itertools
from typing import Iterator

import numpy as np

from loaders.errors import DamagedContent, StorageError
from loaders.parallel.spread import with_progress_bar
from loaders.sources.account import Caution
from loaders.sources.caption_cells import MAX_CAPTION_BYTES
from loaders.sources.captions import KOHYAS_KEEP_SEPARATOR, Captions
from loaders.sources.table import BETWEEN_CAPTIONS, BETWEEN_COLUMNS, SampleTable
from loaders.storage.files import decode_text, read_file, try_reading

_FILES_JUDGED = 32


def read_text(path: str, encoding: str | None) -> str:
    return decode_text(read_file(path, MAX_CAPTION_BYTES), encoding)


def caption_groups(table: SampleTable, row: int, rules: Captions) -> list[list[str]]:
    """Returns a row's captions, in a list for each caption column. It has none only if the rules allow that."""
    try:
        if table.caption_files[row]:
            file = read_file(table.caption_path(row), MAX_CAPTION_BYTES)
            groups = rules.variants([file], table)
            if not any(groups):
                decode_text(file, table.encoding)  # If the file is no text, this says why.
        else:
            groups = _captions_in(table.texts[row].split(BETWEEN_COLUMNS))
        if not any(groups) and rules.missing == "skip":
            raise DamagedContent("the caption is empty")
    except DamagedContent as damage:
        raise DamagedContent(damage.cause, table.caption_path(row)) from damage
    return groups


def try_captions(table: SampleTable, rows: np.ndarray, rules: Captions) -> list[list[str]]:
    """Returns many rows' captions in one quick try. Where it gives none, `caption_groups` has the answer."""
    if table.chances:
        return [[]] * len(rows)
    paths = table.loose_files(rows, None)
    found: list[list[str]] = [[]] * len(rows)
    if any(paths):
        found = rules.variants(try_reading(paths, MAX_CAPTION_BYTES), table)
    if all(paths):
        return found
    in_table = _captions_in(table.texts.take(rows))
    return [own if path else listed for path, own, listed in zip(paths, found, in_table)]


def _captions_in(cells: list[str]) -> list[list[str]]:
    return [cell.split(BETWEEN_CAPTIONS) if cell else [] for cell in cells]


def captions_of(table: SampleTable, row: int, rules: Captions = Captions()) -> list[str]:
    """Returns all of a row's captions."""
    return list(itertools.chain.from_iterable(caption_groups(table, row, rules)))


def every_caption(table: SampleTable) -> Iterator[tuple[str, list[str] | DamagedContent]]:
    """Yields each usable sample's caption file, with its captions or what is wrong with them."""

    def read(row: int) -> tuple[str, list[str] | DamagedContent]:
        try:
            return table.caption_path(row), captions_of(table, row)
        except DamagedContent as damage:
            return table.caption_path(row), damage

    return with_progress_bar(read, table.usable().tolist(), 1, "reading captions", per_task=256)


def note_separators(table: SampleTable, rules: Captions) -> None:
    """Looks at some caption files for kohya's separator, which only some rules take out."""
    rows = np.arange(0, len(table), 1 + len(table) // _FILES_JUDGED)
    paths = () if rules.varies or rules.keep_separator else filter(None, table.loose_files(rows, None))
    with contextlib.suppress(DamagedContent, StorageError):  # The run reports those, if it comes to the file.
        if path := next((path for path in paths if KOHYAS_KEEP_SEPARATOR in read_text(path, table.encoding)), None):
            advice = 'which stays in the caption; Captions(keep_separator="|||") takes it out'
            table.account.notes.append(Caution(f'{path} holds "|||", {advice}'))
