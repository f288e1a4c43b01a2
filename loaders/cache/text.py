"""Keeps each sample's tokenized captions in memory, since making them takes longer than fetching a cached picture."""

from __future__ import annotations

import marshal
import multiprocessing
from array import array
from time import perf_counter
from typing import Any

import numpy as np

from loaders.fields.field import Entry, Field
from loaders.fields.rows import Name, Rows
from loaders.fields.text import Text, write_tokens
from loaders.plan.randomness import Purpose
from loaders.sources.catalog import Pick
from loaders.storage.files import Status, settled_before, statuses


class RememberedText(Field):
    """Has the entries of a `Text` that only chooses among each sample's captions.

    A caption takes about 200 bytes, a thousandth of a cached picture. Its file's status is checked at every use.
    """

    def __init__(self, text: Text) -> None:
        self._text = text
        # By sample: a hash of its file's status, whether it has no caption, and then each caption that it can get.
        self._known: dict[int, tuple[Any, ...]] = {}

    def __reduce__(self) -> tuple[type, tuple[Text]]:
        return RememberedText, (self._text,)

    def entries(self, shape: Any) -> dict[Name, Entry]:
        return self._text.entries(shape)

    def fill(self, rows: Rows) -> None:
        start = perf_counter()
        # It is no help beside decoding, and each of many worker processes would hold a copy.
        is_worth_it = rows.marked("cached").all() and not multiprocessing.current_process().daemon
        known = self._recall(rows) if is_worth_it else None
        if known is None:
            return self._text.fill(rows)
        draws = rows.draws(Purpose.CAPTION).tolist()
        chosen = [each[2 + int(draw * (len(each) - 2))] for each, draw in zip(known, draws)]
        for row in self._text.drop(rows):
            chosen[row] = self._packed("")
        rows.arrays["caption"][:], were_cut, *columns = zip(*map(marshal.loads, chosen))
        for (name, encoder), ids in zip(self._text.encoders.items(), columns):
            lengths = [len(each) // 4 for each in ids]
            write_tokens(rows.arrays, name, encoder, np.frombuffer(b"".join(ids), np.int32), lengths)
        rows.marked("truncated")[:] = were_cut
        rows.marked("uncaptioned")[:] = [each[1] for each in known]
        rows.stats.cache += perf_counter() - start

    def _recall(self, rows: Rows) -> list[Any] | None:
        """Returns what is known of each row, or None unless all can be remembered."""
        samples = rows.slots.samples.tolist()
        settled = settled_before()
        found = statuses(rows.catalog.loose_files(rows.slots.samples, None))  # before reading, so that an edit shows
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
        rules = self._text.rules[source].for_row(table, place)
        try:
            variants = self._text.variants(pick)
            packed = [self._packed(rules.compose(choice, 0)) for choice in rules.choices(variants)]
        except Exception:  # The text meets it too, and reports it.
            return None
        if not rules.truncate and any(marshal.loads(each)[1] for each in packed):
            return None
        return (hash(status), not variants, *packed)

    def _packed(self, caption: str) -> bytes:
        """Returns the caption, whether it is too long, and each tokenizer's ids, in one object."""
        found = [(encoder, encoder.all_ids(caption)) for encoder in self._text.encoders.values()]
        is_long = any(len(ids) > encoder.length for encoder, ids in found)
        return marshal.dumps((caption, is_long, *[array("i", encoder.cut(ids)).tobytes() for encoder, ids in found]))
