"""Captions that are made from columns: by a template, or drawn among several columns."""

from __future__ import annotations

import functools
import re
from typing import Any, Iterable, Mapping

from loaders.errors import DatasetError
from loaders.sources.caption_cells import Texts, give_captions, texts_of
from loaders.sources.captions import Captions
from loaders.sources.columns import Column, typed
from loaders.sources.select.identity import digest_of_columns
from loaders.sources.select.lookup import LABEL_NAME, Lookup
from loaders.sources.source import Source
from loaders.sources.strings import Blanks
from loaders.sources.table import BETWEEN_COLUMNS, SampleTable

CLASS_NAME = f"{{{LABEL_NAME}}}"  # the template that gives each sample its class's name
# Doubled braces are literal, and braces with a bar in them are left to `Captions.wildcards`.
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{(?P<column>[\w][\w. -]*)\}")


def named_columns(template: str) -> list[str]:
    """Returns the columns that a template fills in."""
    return list(filter(None, _PLACEHOLDER.findall(template)))


def make_captions(table: SampleTable, source: Source, lookup: Lookup, rules: Captions) -> None:
    """Gives a table the captions of the source's template, or of columns that its layout has not read itself."""
    if source.caption is not None:
        table.settings["text"] = source.caption
        names = named_columns(source.caption)
        texts = _from_template(source.caption, table, lookup, rules.wildcards)
        if source.caption == CLASS_NAME:
            table.account.notes.append("each caption is the name of its sample's class")
    elif source.text is not None and not table.has_captions:
        chances = {source.text: 1} if isinstance(source.text, str) else dict(source.text)
        table.settings["text"] = chances
        table.chances = tuple(map(float, chances.values())) if len(chances) > 1 else ()
        names = list(chances)
        texts = _from_columns(names, table, lookup)
        if source.shards.captions and isinstance(source.text, str):  # The table holds only the replacements so far.
            texts.texts[:] = [replacement or text for replacement, text in zip(table.texts, texts.texts)]
    else:
        if source.text:
            table.settings["caption column"] = source.text
        return

    if lookup.dataset and table.is_numbered and "contents" in table.settings:
        # Saved state tells numbered records apart by those of their own columns that captions are made from.
        for name in names:
            if column := lookup.dataset.find(name):
                table.settings["contents"][f"column {name}"] = digest_of_columns({name: column})
    table.caption_files = Blanks(len(table))
    give_captions(table, texts, keep_uncaptioned=rules.missing == "empty" or source.caption == "")


def _from_columns(names: Iterable[str], table: SampleTable, lookup: Lookup) -> Texts:
    """Returns each row's captions in all of these columns."""
    columns = [texts_of(lookup[name], table.joins_prose) for name in names]
    rows = zip(*[column.texts for column in columns])
    texts = [BETWEEN_COLUMNS.join(row) if any(row) else "" for row in rows]
    faults = {row: fault for column in columns for row, fault in column.faults.items()}
    return Texts(texts, faults)


def _from_template(template: str, table: SampleTable, lookup: Lookup, wildcards: bool) -> Texts:
    """Returns a template as it is filled in for each usable row. One that lacks any of its columns has no caption."""
    rows = table.usable().tolist()
    words = {name: _words(lookup[name], rows) for name in named_columns(template)}
    captions = [""] * len(table)

    def fill(row: int, placeholder: re.Match[str]) -> str:
        if name := placeholder["column"]:
            return words[name][row]
        doubled_brace = placeholder[0]
        return doubled_brace if wildcards else doubled_brace[0]  # Drawing the wildcards makes it single.

    for row in rows:
        if all(column[row] for column in words.values()):
            captions[row] = _PLACEHOLDER.sub(functools.partial(fill, row), template)
    return texts_of(Column("caption", typed(captions), table.first_path))


def _words(column: Column, rows: Iterable[int]) -> Mapping[int, str]:
    """Returns what these rows' cells say in a caption. A list is joined with commas, and a file's lines with spaces."""

    def spelled(cell: Any, row: int) -> str:
        if isinstance(cell, list):
            items = [spelled(item, row) for item in cell]
            return ", ".join(filter(None, items))
        if cell is not None and not isinstance(cell, (str, int, float)):
            raise DatasetError(f"{column.where(row)} holds {cell!r:.40}, which cannot be part of a caption")
        if cell is None or cell != cell:  # NaN alone differs from itself.
            return ""
        if column.has_lines:
            lines = map(str.strip, str(cell).split("\n"))
            return " ".join(filter(None, lines))
        return str(cell).strip()

    cells = column.texts()
    return {row: spelled(cells[row], row) for row in rows}
