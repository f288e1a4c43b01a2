"""Captions that are made from columns: by a template, or drawn among several columns."""

from __future__ import annotations

import json
import re
from typing import Any, Iterable, Mapping

from loaders.errors import DamagedContent, DatasetError
from loaders.sources.caption_choice import caption_variants
from loaders.sources.columns.lookup import Column, Columns

# Doubled braces are literal, and braces with a bar in them are left to `Captions.wildcards`.
_FIELD = re.compile(r"\{\{|\}\}|\{([\w][\w. -]*)\}")


def named_columns(template: str) -> list[str]:
    return [name for name in _FIELD.findall(template) if name]


def from_template(template: str, columns: Columns, rows: Iterable[int], count: int, wildcards: bool) -> list[str]:
    """Each sample's captions as JSON. One that lacks a column of the template has none."""
    named = {name: columns[name] for name in named_columns(template)}
    cells = {name: column.texts() for name, column in named.items()}
    texts = ["[]"] * count

    def filled(found: re.Match[str], row: int) -> str:
        if not found[1]:
            return found[0] if wildcards else found[0][0]
        cell = cells[found[1]][row]
        if isinstance(cell, Mapping) or not isinstance(cell, (str, int, float, list)):
            raise DatasetError(f"{named[found[1]].where(row)} holds {cell!r:.40}, which cannot be part of a caption")
        if named[found[1]].has_lines:
            return " ".join(caption_variants(str(cell).split("\n")))
        return ", ".join(map(str, cell)) if isinstance(cell, list) else str(cell).strip()

    for row in rows:
        if all(column[row] not in (None, "") for column in cells.values()):
            texts[row] = json.dumps(caption_variants(_FIELD.sub(lambda found: filled(found, row), template)))  # noqa: B023
    return texts


def from_columns(names: Iterable[str], columns: Columns, rows: Iterable[int], count: int) -> list[str]:
    """Each sample's captions as JSON. With several columns, they are a list for each."""
    found = [(column, column.texts()) for column in map(columns.__getitem__, names)]
    texts = ["[]"] * count
    for row in rows:
        groups = [_variants(column, cells[row], row) for column, cells in found]
        if any(groups):
            texts[row] = json.dumps(groups if len(groups) > 1 else groups[0])
    return texts


def _variants(column: Column, cell: Any, row: int) -> list[str]:
    try:
        return caption_variants(cell.split("\n") if cell and column.has_lines else cell)
    except DamagedContent as damage:
        raise DatasetError(f"{column.where(row)}: {damage}") from None
