"""Applies a source's key, join, captions, filter and limit to the index that its layout gave."""

from __future__ import annotations

import dataclasses
from typing import Any, Mapping

import numpy as np
import xxhash

from loaders.errors import DatasetError
from loaders.sources import reasons
from loaders.sources.captions import Captions
from loaders.sources.columns.filters import passing
from loaders.sources.columns.keys import joined_rows, key_column
from loaders.sources.columns.lookup import CLASS_NAME, Columns
from loaders.sources.columns.texts import from_columns, from_template, named_columns
from loaders.sources.index import Index, PathColumn, Skipped
from loaders.sources.request import EVERY_COLUMN
from loaders.sources.source import Source


def text_columns(source: Source) -> Mapping[str, float]:
    """Those that are looked up here, and not by the layout."""
    if isinstance(source.text, str):
        return {source.text: 1} if source.join is not None else {}
    return source.text or {}


def wanted_columns(source: Source) -> tuple[str, ...]:
    where = [EVERY_COLUMN] if callable(source.where) else source.where or ()
    text = [source.text] if isinstance(source.text, str) else source.text or ()
    named = (*source.columns_by_name.values(), *where, *text, *named_columns(source.caption or ""))
    return (*named, *filter(None, [source.key]))


def refined(index: Index, source: Source, rules: Captions) -> Index:
    """Its `records` then are `Columns`, from which the fields take theirs."""
    columns, settings = Columns(index), dict(index.settings)
    notes: list[str] = []
    if source.key is not None:
        ids = key_column(index, columns[source.key])
        index, settings["key"] = dataclasses.replace(index, ids=ids), f"{source.key} {ids.digest().hex()[:12]}"
    if source.join is not None:
        table, rows, notes = joined_rows(source.join, index, columns, source.key, wanted_columns(source))
        columns.join(table, rows)
    before = index.usable()
    if source.where is not None:
        index = index.keeping(passing(source.where, columns, before, len(index), source.name))
    left_out = len(before) - index.count
    if source.caption is not None or text_columns(source):
        index = _with_captions(index, source, columns, rules)
        settings["text"] = source.caption if source.caption is not None else dict(text_columns(source))
    if source.caption == CLASS_NAME:
        notes.append("each caption is the name of its sample's class; choose another with text= or caption=")
    if source.limit is not None and source.limit < index.count:
        left_out += index.count - source.limit
        index = index.keeping(np.arange(len(index)) <= index.usable()[source.limit - 1])
    for column in source.columns_by_name.values():
        columns[column]  # This is the last chance to note which files and joined columns are in use.
    if left_out:
        assert index.kept is not None
        settings["filter"] = f"keeps {index.count} samples, {xxhash.xxh3_64_hexdigest(index.kept.tobytes())[:8]}"
    if columns.used_of_joined:
        settings["join"] = _digest(columns.used_of_joined)
    used = columns.beside.used
    skipped = [file for file in index.skipped if file.path not in used]
    skipped += [Skipped(".", f"{reasons.FILTERED}: {left_out:,}")] * bool(left_out)
    metadata = (*index.metadata, *sorted(used))
    changes: dict[str, Any] = {"notes": (*index.notes, *notes), "skipped": tuple(skipped), "metadata": metadata}
    return dataclasses.replace(index, records=columns, settings=settings, **changes)


def _with_captions(index: Index, source: Source, columns: Columns, rules: Captions) -> Index:
    rows, chances = index.usable().tolist(), text_columns(source)
    if source.caption is not None:
        texts = from_template(source.caption, columns, rows, len(index), rules.wildcards)
    else:
        texts = from_columns(chances, columns, rows, len(index))
    is_lacking = rules.missing == "skip" and source.caption != ""
    lacking = {row: Skipped(index.keys[row], reasons.NO_CAPTION) for row in rows if is_lacking and texts[row] == "[]"}
    if len(lacking) == len(rows):
        raise DatasetError(f"no sample of {source.name} has a caption in {source.caption or list(chances)!r}")
    return dataclasses.replace(
        index,
        captions=PathColumn.blank(len(index)),
        texts=PathColumn(texts),
        chances=tuple(map(float, chances.values())) if len(chances) > 1 else (),
        unusable={**index.unusable, **lacking},
        skipped=(*index.skipped, *lacking.values()),
    )


def _digest(columns: Mapping[str, Any]) -> str:
    digest = xxhash.xxh3_64()
    for name in sorted(columns):
        cells = [cell.tobytes() if isinstance(cell, np.ndarray) else cell for cell in columns[name]]
        digest.update(ascii((name, cells)).encode())
    return f"{', '.join(sorted(columns))} {digest.hexdigest()[:8]}"
