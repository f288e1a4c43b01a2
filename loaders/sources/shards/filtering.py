"""Makes the index of the samples that `Shards` chooses from the whole index, with the filter and join of any source.

The other samples have no row there, so runs are as long as ever, and a later opening has nothing to compute.
"""

from __future__ import annotations

import os
from typing import Iterator, Sequence

import numpy as np

from loaders.errors import DatasetError
from loaders.sources import account
from loaders.sources.account import Skipped
from loaders.sources.caption_cells import first_texts, usual_names
from loaders.sources.columns import KEY_COLUMNS, Columns
from loaders.sources.select.identity import spelled_keys
from loaders.sources.select.join import Join, read_joined
from loaders.sources.select.lookup import Lookup
from loaders.sources.shard_settings import Shards
from loaders.sources.shards.part import cells_at
from loaders.sources.shards.pieces import skipped_in_dataset
from loaders.sources.shards.stored import Piece, StoredIndex, StoredStrings, Summary
from loaders.sources.table import BETWEEN_CAPTIONS, SampleTable

_COPIED_NUMBERS = ("places", "row", "turn", "original", "header")  # "shard" and "run" are made anew.


def sizes_that_fit(whole: StoredIndex, settings: Shards, are_arrays: bool) -> np.ndarray:
    """Returns whether each sample's first file meets `min_side` and `max_aspect`. An array counts as one pixel."""
    fits = [_fits((1, 1) if are_arrays else size, settings) for size in whole.summary["headers"]]
    return np.array(fits)[whole.array("header0")]


def _fits(size: Sequence[int], settings: Shards) -> bool:
    if not any(size):  # The sample has no picture.
        return True
    if min(size) < settings.min_side:
        return False
    return settings.max_aspect is None or max(size) <= settings.max_aspect * min(size)


def read_replacements(path: str | os.PathLike[str], encoding: str | None) -> Columns:
    """Returns a table of replacement captions with one row for each key. A key that comes again has several."""
    columns = read_joined(path, None, encoding)
    caption_columns = list(usual_names(columns)) or [columns["caption"].name]  # The second raises if it is absent.
    texts, faults = first_texts(columns, caption_columns)
    if faults:
        where, damage = faults[min(faults)]
        raise DatasetError(f"{where}: {damage}")
    key_columns = columns.named(KEY_COLUMNS) or ["key"]
    captions: dict[str, list[str]] = {}
    for key, text in zip(spelled_keys(columns[key_columns[0]]), texts):
        captions.setdefault(key, [])
        if text:
            captions[key].append(text)
    cells = {"key": list(captions), "caption": list(map(BETWEEN_CAPTIONS.join, captions.values()))}
    return Columns.of_cells(columns.path, cells, lambda _: columns.path)


def replaced_texts(table: SampleTable, lookup: Lookup, replacements: Columns, notes: list[str]) -> list[str]:
    """Returns each sample's replacement captions, or else its own, and adds a note on how many were replaced."""
    join = Join(replacements, table, lookup, None)
    join.check()
    rows = join.rows.tolist()  # each sample's row among the replacements, or -1
    used = len(set(rows) - {-1})
    notes.append(f"{used:,} captions were replaced, and {replacements.count - used:,} keys matched nothing")
    captions = replacements["caption"].cells
    return [text if row < 0 else captions[row] for row, text in zip(rows, table.texts)]


def filtered_pieces(
    whole: StoredIndex,
    shard_names: Sequence[str],
    passes: np.ndarray,
    texts: Sequence[str] | None,
    needs_text: bool,
    summary: Summary,
) -> Iterator[Piece]:
    """Yields each shard's rows that pass, with other `texts` if there are any, and adds the rest to the summary."""
    strings = {name: StoredStrings(whole, name) for name in whole.files if f"{name}.starts" in whole.files}
    lost: Piece = {name: list(strings.pop(name)) for name in ("lost_names", "lost_records")}
    numbers = {
        name: whole.array(name).reshape(len(passes), -1)
        for name in whole.files
        if name.rstrip("0123456789") in _COPIED_NUMBERS
    }
    for shard_name, (start, stop) in zip(shard_names, whole.shard_rows()):
        rows = start + np.flatnonzero(passes[start:stop])
        dropped = stop - start - len(rows)
        skipped = [Skipped("", account.FILTERED)] * dropped

        shard_texts = strings["texts"].take(rows) if texts is None else [texts[row] for row in rows.tolist()]
        if needs_text:
            has_text = np.array(list(map(bool, shard_texts)), bool)
            for name in strings["names0"].take(rows[~has_text]):
                skipped.append(Skipped(name[len(shard_name) + 1 :], account.NO_CAPTION))
            rows = rows[has_text]
            shard_texts = cells_at(shard_texts, np.flatnonzero(has_text))
        summary["dropped"] += dropped
        summary["skipped"] += skipped_in_dataset(shard_name, skipped)

        piece: Piece = {name: column.take(rows) for name, column in strings.items()}
        piece.update({name: column[rows] for name, column in numbers.items()})
        yield {**piece, **lost, "texts": shard_texts}
        lost = {}  # They all go with the first piece.
