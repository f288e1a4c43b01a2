"""Finds which of an earlier set's samples are which of today's."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np

from loaders.errors import StateError
from loaders.resume.keys import NUMBERED, distinct, key_hashes, keys_of, look_up
from loaders.resume.sets import KnownSet, SetDescription, SourceDescription, pairs_in, rows_of_blocks
from loaders.sources.catalog import Catalog
from loaders.sources.table import SampleTable

_NAME_A_KEY = "a run that names a column with Source(key=) can continue after such a change"


def check_keys_last(descriptions: Sequence[SetDescription]) -> None:
    """Refuses sources whose keys have not meant the same samples in all of these sets."""
    first: dict[int, SourceDescription] = {}  # by id: each source as it was first described
    first_digests: dict[tuple[int, str], str] = {}  # by id and part: the same of its contents
    for source in (source for description in descriptions for source in description.sources):
        old = first.setdefault(source.id, source)
        if old.blocks != source.blocks and old.key != source.key:
            raise StateError("Source.key has changed, so the samples that were seen cannot be told by their keys")
        is_rewritten = False
        for part, digest in pairs_in(source.contents).items():
            first_digest = first_digests.setdefault((source.id, part), digest)
            is_rewritten |= digest != first_digest
        if source.key == NUMBERED and (is_rewritten or old.blocks != source.blocks):
            raise StateError(f"records have changed, and have no keys but their numbers; {_NAME_A_KEY}")
        if is_rewritten:
            raise StateError(
                "a Parquet shard was rewritten under its old name, and its rows have no keys but their numbers. "
                f"Renamed, it would count as new; {_NAME_A_KEY}"
            )


class _TodaysSource(NamedTuple):
    description: SourceDescription
    table: SampleTable
    first_sample: int


class Numbering:
    """Gives each sample of any set one *number*: its index in today's set, or if it is gone, a number past those."""

    def __init__(self, now: SetDescription, catalog: Catalog) -> None:
        self._today = dict(zip(now.ids, map(_TodaysSource, now.sources, catalog.tables, catalog.starts)))
        self._gone: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # by source's id: keys, and their numbers
        self.count = catalog.starts[-1]  # of the numbers that are in use

    def of(self, description: SetDescription, known: KnownSet) -> np.ndarray:
        """Returns the number of each sample of an earlier set.

        Blocks that are still there keep their order, so only the other blocks' keys are compared.
        """
        size = sum(source.size for source in description.sources)
        numbers: np.ndarray = np.full(size, -1, np.int32 if self.count + size < 2**31 else np.int64)
        keys = None  # They are slow to get, and may not be needed.
        start = 0
        for source in description.sources:
            span = slice(start, start + source.size)
            start = span.stop
            other_rows = self._number_same_blocks(source, numbers[span])
            is_changed = numbers[span] < 0
            if is_changed.any():
                if keys is None:
                    keys = known.keys()
                numbers[span][is_changed] = self._by_key(source.id, distinct(keys[span][is_changed]), other_rows)
        return numbers

    def _number_same_blocks(self, source: SourceDescription, numbers: np.ndarray) -> list[range]:
        """Fills in the numbers of a source's blocks that today's set has too. Returns today's other blocks' rows."""
        if source.id not in self._today:
            return []
        today = self._today[source.id]
        blocks_today = rows_of_blocks(today.description.blocks)
        for block, rows in rows_of_blocks(source.blocks).items():
            if rows_today := blocks_today.pop(block, None):
                first = today.first_sample + rows_today.start
                numbers[rows.start : rows.stop] = np.arange(first, first + len(rows_today), dtype=numbers.dtype)
        return list(blocks_today.values())

    def _by_key(self, source_id: int, keys: np.ndarray, rows: Sequence[range]) -> np.ndarray:
        """Returns the numbers of a source's samples with these keys.

        They are looked for among these rows of today's, and among the samples that are gone. The rest join those.
        """
        gone_keys, gone_numbers = self._gone.get(source_id, (keys[:0], np.empty(0, np.int64)))
        if rows:
            numbers = _look_up_in_rows(keys, self._today[source_id], rows, gone_keys, gone_numbers)
        else:
            numbers = look_up(keys, gone_keys, gone_numbers)
        missing = np.flatnonzero(numbers < 0)
        numbers[missing] = np.arange(self.count, self.count + len(missing))
        self.count += len(missing)
        self._gone[source_id] = np.append(gone_keys, keys[missing]), np.append(gone_numbers, numbers[missing])
        return numbers


def _look_up_in_rows(
    keys: np.ndarray, today: _TodaysSource, rows: Sequence[range], gone_keys: np.ndarray, gone_numbers: np.ndarray
) -> np.ndarray:
    """Returns each key's number among these rows of a source, or among its samples that are gone, or else -1."""
    table = today.table
    known_keys = np.append(gone_keys, distinct(key_hashes(keys_of(table, today.description.key), rows)))
    in_rows = (np.arange(block.start, block.stop) + today.first_sample for block in rows)
    numbers = look_up(keys, known_keys, np.concatenate([gone_numbers, *in_rows]))
    if table.layout == "records" and "key" not in table.settings and numbers.max() < 0:
        raise StateError(f"none of the records has the path that it had; {_NAME_A_KEY}")
    return numbers
