"""Captions that are made from columns: by a template, or drawn among several columns."""

from __future__ import annotations

import re
from typing import Any, Iterable, Mapping

from loaders.errors import DatasetError
from loaders.sources.caption_cells import Texts, texts_of
from loaders.sources.columns import Column, typed
from loaders.sources.select.lookup import Lookup
from loaders.sources.table import BETWEEN_COLUMNS, SampleTable

# Doubled braces are literal, and braces with a bar in them are left to `Captions.wildcards`.
_FIELD = re.compile(r"\{\{|\}\}|\{([\w][\w. -]*)\}")


def named_columns(template: str) -> list[str]:
    return [name for name in _FIELD.findall(template) if name]


def from_template(template: str, table: SampleTable, lookup: Lookup, wildcards: bool) -> Texts:
    """Fills in a template for each usable row. One that lacks any of its columns has no caption."""
    rows = table.usable().tolist()
    words = {name: _words(lookup[name], rows) for name in named_columns(template)}
    captions = [""] * len(table)

    def filled(field: re.Match[str]) -> str:
        if field[1]:
            return words[field[1]][row]
        return field[0] if wildcards else field[0][0]

    for row in rows:
        if all(column[row] for column in words.values()):
            captions[row] = _FIELD.sub(filled, template)
    return texts_of(Column("caption", typed(captions), table.first_path))


def _words(column: Column, rows: Iterable[int]) -> dict[int, str]:
    """Returns what these rows' cells say in a caption. A list is joined with commas, and a file's lines with spaces."""

    def spelled(cell: Any, row: int) -> str:
        if isinstance(cell, list):
            return ", ".join(filter(None, (spelled(item, row) for item in cell)))
        if cell is not None and not isinstance(cell, (str, int, float)):
            raise DatasetError(f"{column.where(row)} holds {cell!r:.40}, which cannot be part of a caption")
        text = "" if cell is None or cell != cell else str(cell)  # NaN alone differs from itself.
        return " ".join(filter(None, map(str.strip, text.split("\n")))) if column.has_lines else text.strip()

    cells = column.texts()
    return {row: spelled(cells[row], row) for row in rows}


def from_columns(names: Mapping[str, float], table: SampleTable, lookup: Lookup) -> Texts:
    """Returns each row's captions in all of these columns."""
    found = [texts_of(lookup[name], table.joins_prose) for name in names]
    rows = zip(*(each.texts for each in found))
    texts = [BETWEEN_COLUMNS.join(own) if any(own) else "" for own in rows]
    return Texts(texts, {row: fault for each in found for row, fault in each.faults.items()})
