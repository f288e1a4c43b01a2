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
from loaders.storage.files import read_file, try_reading
from loaders.storage.text import decode_text

_FILES_JUDGED = 32


def read_text(path: str, encoding: str | None) -> str:
    """Returns the text of a file that is no larger than a caption may be."""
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
    if not any(paths):
        return _captions_in(table.texts.take(rows))
    in_files = rules.variants(try_reading(paths, MAX_CAPTION_BYTES), table)
    if all(paths):
        return in_files
    in_table = _captions_in(table.texts.take(rows))
    return [in_files[index] if path else in_table[index] for index, path in enumerate(paths)]


def _captions_in(texts: list[str]) -> list[list[str]]:
    """Returns the captions in each of some texts, which are packed as in `SampleTable.texts`."""
    return [text.split(BETWEEN_CAPTIONS) if text else [] for text in texts]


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
    """Adds a caution if some caption files hold kohya's separator, and the rules would leave it in the caption."""
    if rules.varies or rules.keep_separator:
        return
    rows = np.arange(0, len(table), 1 + len(table) // _FILES_JUDGED)
    with contextlib.suppress(DamagedContent, StorageError):  # The run reports those, if it comes to the file.
        for path in filter(None, table.loose_files(rows, None)):
            if KOHYAS_KEEP_SEPARATOR in read_text(path, table.encoding):
                advice = 'which stays in the caption; Captions(keep_separator="|||") takes it out'
                table.account.notes.append(Caution(f'{path} holds "|||", {advice}'))
                return
