"""Which of an earlier set's samples are which of today's."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from loaders.errors import StateError
from loaders.resume.keys import NUMBERED, distinct, key_hashes, keys_of, look_up
from loaders.resume.sets import KnownSet, Sketch, SourceSketch, pairs_in
from loaders.sources.catalog import Catalog

_NAME_A_KEY = "a run that names a column with Source(key=) can continue after such a change"


def check_keys_last(sketches: Sequence[Sketch]) -> None:
    """Refuses sources whose keys have not meant the same samples in all of these sets."""
    first: dict[int, SourceSketch] = {}
    contents: dict[tuple[int, str], str] = {}
    for source in (source for sketch in sketches for source in sketch.sources):
        old = first.setdefault(source.id, source)
        if old.blocks != source.blocks and old.key != source.key:
            raise StateError("Source.key has changed, so the samples that were seen cannot be told by their keys")
        parts = pairs_in(source.contents).items()
        is_rewritten = any(contents.setdefault((source.id, part), digest) != digest for part, digest in parts)
        if source.key == NUMBERED and (is_rewritten or old.blocks != source.blocks):
            raise StateError(f"records have changed, and have no keys but their numbers; {_NAME_A_KEY}")
        if is_rewritten:
            raise StateError(
                "a Parquet shard was rewritten under its old name, and its rows have no keys but their numbers. "
                f"Renamed, it would count as new; {_NAME_A_KEY}"
            )


class Numbering:
    """One number for each sample of any set: its own if it is in today's, or else one past those."""

    def __init__(self, now: Sketch, catalog: Catalog) -> None:
        self._today = dict(zip(now.ids, zip(now.sources, catalog.tables, catalog.starts)))
        self._gone: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # by source: keys, and their numbers
        self.count = catalog.starts[-1]

    def of(self, sketch: Sketch, known: KnownSet) -> np.ndarray:
        """Returns the number of each sample of an earlier set.

        Blocks that are still there keep their order, so only the other blocks' keys are compared.
        """
        size = sum(source.size for source in sketch.sources)
        numbers: np.ndarray = np.full(size, -1, np.int32 if self.count + size < 2**31 else np.int64)
        keys = None
        start = 0
        for source in sketch.sources:
            span = slice(start, start + source.size)
            start = span.stop
            other_rows = self._number_same_blocks(source, numbers[span])
            is_changed = numbers[span] < 0
            if is_changed.any():
                if keys is None:
                    keys = known.keys()
                numbers[span][is_changed] = self._by_key(source.id, distinct(keys[span][is_changed]), other_rows)
        return numbers

    def _number_same_blocks(self, source: SourceSketch, numbers: np.ndarray) -> list[range]:
        """Fills in the numbers of a source's blocks that today's set has too. Returns today's other blocks' rows."""
        if source.id not in self._today:
            return []
        today, _, first = self._today[source.id]
        blocks = today.ranges()
        for block, rows in source.ranges().items():
            if same := blocks.pop(block, None):
                numbers[rows.start : rows.stop] = np.arange(first + same.start, first + same.stop, dtype=numbers.dtype)
        return list(blocks.values())

    def _by_key(self, source_id: int, keys: np.ndarray, rows: Sequence[range]) -> np.ndarray:
        """Looks for keys among these rows of today's, and among the samples that are gone. The rest join those."""
        gone_keys, gone_numbers = self._gone.get(source_id, (keys[:0], np.empty(0, np.int64)))
        known_keys = gone_keys
        known_numbers = gone_numbers
        if rows:
            today, table, first = self._today[source_id]
            known_keys = np.append(gone_keys, distinct(key_hashes(keys_of(table, today.key), rows)))
            known_numbers = np.concatenate([gone_numbers, *(np.arange(each.start, each.stop) + first for each in rows)])
        numbers = look_up(keys, known_keys, known_numbers)
        del known_keys, known_numbers
        if rows and table.layout == "records" and "key" not in table.settings and numbers.max() < 0:
            raise StateError(f"none of the records has the path that it had; {_NAME_A_KEY}")
        missing = np.flatnonzero(numbers < 0)
        numbers[missing] = np.arange(self.count, self.count + len(missing))
        self.count += len(missing)
        self._gone[source_id] = np.append(gone_keys, keys[missing]), np.append(gone_numbers, numbers[missing])
        return numbers
