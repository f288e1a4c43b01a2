"""Filters and replacement captions, applied to one shard after another."""

from __future__ import annotations

import os
from collections import Counter
from typing import Any, Sequence

import numpy as np

from loaders.checks import suggestion
from loaders.errors import DamagedContent, DatasetError
from loaders.sources import reasons
from loaders.sources.caption_choice import USUAL_TEXT_COLUMNS, caption_variants
from loaders.sources.conditions import meets
from loaders.sources.index import Skipped
from loaders.sources.shards.part import Part
from loaders.sources.shards.settings import Shards
from loaders.sources.tables.json_text import existing_file
from loaders.sources.tables.read import read_table
from loaders.sources.tables.table import Table
from loaders.storage.streams import file_digest

_KEY_COLUMNS = ("key", "__key__", "id", "uid")


def describe_selection(settings: Shards, keep_uncaptioned: bool) -> list[Any]:
    """All that decides which samples are kept, and with what captions."""
    rules = {
        name: sorted(map(repr, rule)) if isinstance(rule, (list, set, frozenset)) else repr(rule)
        for name, rule in settings.where.items()
    }
    captions = None if settings.captions is None else file_digest(existing_file(settings.captions))
    return [settings.min_side, settings.max_aspect, sorted(rules.items()), captions, keep_uncaptioned]


class Selection:
    def __init__(self, settings: Shards, keep_uncaptioned: bool) -> None:
        self._settings, self._keep_uncaptioned = settings, keep_uncaptioned
        self._captions = {} if settings.captions is None else _read_captions(os.fspath(settings.captions))
        self._matched: dict[str, str] = {}
        self._columns: set[str] = set()

    def apply(self, shard: str, part: Part) -> tuple[list[int], list[Skipped]]:
        """Replaces captions in `part`. Returns the rows to keep, and the shard's whole list of what is not used."""
        if self._captions:
            self._replace_captions(shard, part)
        passes, skipped = self._passes(part), list(map(Skipped._make, part.skipped))
        skipped += [Skipped("", reasons.FILTERED)] * int((~passes).sum())
        rows = np.flatnonzero(passes).tolist()
        if not self._keep_uncaptioned:
            skipped += [Skipped(part.names[row][0], reasons.NO_CAPTION) for row in rows if not part.texts[row]]
            rows = [row for row in rows if part.texts[row]]
        # Millions of samples can be left out on purpose, so those are only counted.
        counts = Counter(reason for name, reason in skipped if not name)
        counted = [
            Skipped(shard, reason if ": " in reason else f"{reason}: {count:,}") for reason, count in counts.items()
        ]
        return rows, counted + [Skipped(f"{shard}/{name}", reason) for name, reason in skipped if name]

    def finish(self, where: str) -> list[str]:
        """Notes on the whole dataset."""
        for column in self._settings.where.keys() - self._columns:
            known = sorted(self._columns)
            raise DatasetError(
                f"no sample of {where} has a value for {column!r}; there are {known}{suggestion(column, known)}"
            )
        if self._captions and not self._matched:
            raise DatasetError(
                f"no key in {self._settings.captions}, such as {next(iter(self._captions))!r}, is in {where}"
            )
        unmatched = len(self._captions) - len(self._matched)
        return [f"{len(self._matched):,} captions were replaced, and {unmatched:,} keys matched nothing"] * bool(
            self._captions
        )

    def _passes(self, part: Part) -> np.ndarray:
        sides, settings = np.sort(part.facts[:, :2], axis=1), self._settings
        passes: np.ndarray = sides[:, 0] >= settings.min_side
        if settings.max_aspect is not None:
            passes &= sides[:, 1] <= settings.max_aspect * sides[:, 0]
        self._columns.update(part.metadata)
        for column, rule in settings.where.items():
            passes &= np.array([meets(cell, rule) for cell in part.cells(column)], bool)
        return passes

    def _replace_captions(self, shard: str, part: Part) -> None:
        for row, (own_id, (name, *_)) in enumerate(zip(part.ids, part.names)):
            keys = (f"{shard}/{name}", f"{shard}/{own_id}", own_id)
            key = next((key for key in keys if key in self._captions), None)
            if key is not None:
                if self._matched.setdefault(key, keys[0]) != keys[0]:
                    raise DatasetError(
                        f"{self._settings.captions}: the key {key!r} could mean {self._matched[key]} or {keys[0]}; "
                        "write the one that is meant in full"
                    )
                part.texts[row] = self._captions[key]


def _read_captions(path: str) -> dict[str, list[str]]:
    """A key that comes several times has several captions."""
    table = read_table(path, _KEY_COLUMNS)
    keys, cells = (table.column(_column(table, usual)) for usual in (_KEY_COLUMNS, USUAL_TEXT_COLUMNS))
    captions: dict[str, list[str]] = {}
    for record, (key, cell) in enumerate(zip(keys, cells)):
        try:
            if not isinstance(key, (str, int)) or key == "":
                raise DamagedContent(f"the key must be text, not {key!r:.80}")
            captions.setdefault(str(key).strip(), []).extend(caption_variants(cell))
        except DamagedContent as damage:
            raise DatasetError(f"{table.where(record)}: {damage}") from damage
    return captions


def _column(table: Table, usual: Sequence[str]) -> str:
    """The first usual name beats the others."""
    rename = f"the name {usual[0]!r}"
    return table.usual_column(usual[:1], rename) or table.usual_column(usual, rename) or usual[0]
