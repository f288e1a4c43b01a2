"""Tells which of the samples that have no row the user has asked for.

Folders and shards give no row to a sample that is lost or has no caption. It must still cost nothing if a filter or a
split leaves it out, and count in full if it is among those that are kept.
"""

from __future__ import annotations

import contextlib
from typing import Any, Mapping

import numpy as np

from loaders.errors import DatasetError
from loaders.sources.account import FILTERED, OTHER_SPLIT, Skipped, Stage
from loaders.sources.columns import are_of
from loaders.sources.select.filters import comparable, meets
from loaders.sources.select.held_out import held_out_rows
from loaders.sources.select.identity import spelled_keys
from loaders.sources.select.join import Join
from loaders.sources.select.lookup import Lookup
from loaders.sources.table import SampleTable


class Unnumbered:
    """The samples that have no row, judged as `select` judges the rows.

    One whose columns cannot be read stays undecided.
    """

    def __init__(self, table: SampleTable, lost: SampleTable, lookup: Lookup, key: str | None) -> None:
        self._table = table
        self._lost = lost
        self._lost.encoding = table.encoding
        self._lookup = Lookup(self._lost, lookup)
        self.is_held_out = np.zeros(len(self._lost), bool)
        if lookup.joined:
            with contextlib.suppress(DatasetError):
                self._lookup.keys = spelled_keys(self._lookup[key]) if key else []
                self._lookup.joined = Join(lookup.joined.other, self._lost, self._lookup, key)

    def find_held_out(self, filtered: Mapping[str, Any]) -> None:
        """Sets `is_held_out`. `filtered` is as for `held_out_rows`."""
        with contextlib.suppress(DatasetError):
            self.is_held_out = held_out_rows(self._lost, self._lookup, filtered)

    def settle(self, conditions: Mapping[str, Any]) -> None:
        """Enters them in the table's account, once the filter has been applied to its rows."""
        fails = np.zeros(len(self._lost), bool)
        passes = np.full(len(self._lost), bool(conditions))
        for name, rule in conditions.items():
            has_value, meets_it = self._judged(name, rule)
            fails |= has_value & ~meets_it
            passes &= has_value & meets_it
        reasons = dict.fromkeys(self._names(fails), FILTERED)
        reasons.update(dict.fromkeys(self._names(self.is_held_out), OTHER_SPLIT))
        asked_for = set(self._names(passes & ~self.is_held_out))

        account = self._table.account
        account.skipped = [Skipped(path, reasons.get(path, reason)) for path, reason in account.skipped]
        counted = [file for file in account.skipped if file.path in asked_for]
        account.stages.append(Stage(counted, self._table.count))

    def _judged(self, name: str, rule: Any) -> tuple[np.ndarray, np.ndarray]:
        """Returns whether each has a value in a column, and whether that meets a condition."""
        all_false = np.zeros(len(self._lost), bool)
        with contextlib.suppress(DatasetError):
            cells = comparable(self._lookup[name], rule, usable=all_false)
            return ~are_of(cells, type(None)), meets(cells, rule)
        return all_false, all_false

    def _names(self, chosen: np.ndarray) -> list[str]:
        """Returns the first files of those whose truth value is true."""
        return self._lost.names.take(np.flatnonzero(chosen))
