"""Keeps each sample's tokenized captions in memory, since making them takes longer than fetching a cached picture."""

from __future__ import annotations

import marshal
import multiprocessing
from array import array
from functools import cached_property
from time import perf_counter
from typing import Any

import numpy as np

from loaders.fields.field import MARKS, Rows
from loaders.fields.stats import COUNTS
from loaders.fields.text import Text, write_tokens
from loaders.sources.catalog import Pick
from loaders.storage.files import Status, settled_before, statuses


class RememberedText(Text):
    """A caption takes about 200 bytes, a thousandth of a cached picture. Its file's status is checked at every use."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_known"}

    @cached_property
    def _known(self) -> dict[int, tuple[Any, ...]]:
        """Sample -> a hash of its file's status, whether it has no caption, and each caption that it can get."""
        return {}

    @cached_property
    def _dropped(self) -> bytes:
        return self._packed("")

    def fill(self, rows: Rows) -> None:
        start = perf_counter()
        # It is no help beside decoding, and each of many worker processes would hold a copy.
        is_worth_it = (
            rows.arrays[MARKS][:, COUNTS.index("cached")].all() and not multiprocessing.current_process().daemon
        )
        known = self._recall(rows) if is_worth_it else None
        if known is None:
            return super().fill(rows)
        chosen = [each[2 + int(draw * (len(each) - 2))] for each, draw in zip(known, self.draws(rows))]
        for row in self.drop(rows):
            chosen[row] = self._dropped
        rows.arrays["caption"][:], were_cut, *columns = zip(*map(marshal.loads, chosen))
        for (name, encoder), ids in zip(self.encoders.items(), columns):
            lengths = [len(each) // 4 for each in ids]
            write_tokens(rows.arrays, name, encoder, np.frombuffer(b"".join(ids), np.int32), lengths)
        rows.count("truncated", [row for row, was_cut in enumerate(were_cut) if was_cut])
        rows.count("uncaptioned", [row for row, each in enumerate(known) if each[1]])
        rows.stats.cache += perf_counter() - start

    def _recall(self, rows: Rows) -> list[Any] | None:
        """None unless all the rows can be remembered."""
        samples = rows.slots.samples.tolist()
        # The status comes before the reading, so that an edit in between shows.
        settled, found = settled_before(), statuses(rows.catalog.loose_files(rows.slots.samples, None))
        known: list[Any] = list(map(self._known.get, samples))
        for row, (each, status) in enumerate(zip(known, found)):
            if each is None or each[0] != hash(status):
                known[row] = self._learn(rows.picks[row], status, settled)
                if known[row] is None:
                    return None
                self._known[samples[row]] = known[row]
        return known

    def _learn(self, pick: Pick, status: Status | None, settled: int) -> tuple[Any, ...] | None:
        source, table, place = pick
        if table.caption_files[place] and not (status and status[0] <= settled):
            return None
        try:
            variants = self.variants(pick)
            rules = self.rules[source].for_row(table, place)
            packed = [self._packed(rules.compose(choice, 0)) for choice in rules.choices(variants)]
        except Exception:  # The usual way meets it too, and reports it.
            return None
        is_refused = not self.rules[source].truncate and any(marshal.loads(each)[1] for each in packed)
        return None if is_refused else (hash(status), not variants, *packed)

    def _packed(self, caption: str) -> bytes:
        """The caption, whether it is too long, and each tokenizer's ids, in one object."""
        found = [(encoder, encoder.all_ids(caption)) for encoder in self.encoders.values()]
        is_long = any(len(ids) > encoder.length for encoder, ids in found)
        return marshal.dumps((caption, is_long, *[array("i", encoder.cut(ids)).tobytes() for encoder, ids in found]))
