"""Obtains the keys and the arrangement of a set that a run had earlier."""

from __future__ import annotations

import functools
from typing import Sequence

import numpy as np

from loaders.errors import LoaderError, StateError
from loaders.plan.arrangement import Arrangement
from loaders.resume.keys import key_hashes, keys_of
from loaders.resume.set_records import SetRecords, file_name
from loaders.resume.sets import (
    KnownSet,
    SetDescription,
    SourceDescription,
    blocks_of,
    describe_arrangement,
    rows_of_blocks,
)
from loaders.sources.catalog import Catalog
from loaders.sources.table import SampleTable


def obtain(
    description: SetDescription, now: SetDescription, catalog: Catalog, arrangement: Arrangement, records: SetRecords
) -> KnownSet:
    """Returns the set that `description` describes. `now` describes today's `catalog` and `arrangement`.

    An earlier set is read from its record. Without one, today's samples are arranged by the saved settings.
    """
    is_generated = not arrangement.made_with  # Its order does not depend on its shape.
    if description.name == now.name or (is_generated and description.sources == now.sources):
        all_rows = [[range(len(table))] for table in catalog.tables]
        return KnownSet(arrangement, functools.partial(_hashes, now, catalog.tables, all_rows))
    try:
        return records.read(description) or _rebuilt(description, now, catalog, arrangement)
    except LoaderError as error:
        raise StateError(
            f"what was seen cannot be told from the state alone, since {error}, and the earlier set's record, "
            f"{file_name(description)}, is damaged or not in the user's cache. Where the state was saved, "
            "loader.save_set_records(folder) writes it; give that folder to loader.load_set_records() first"
        ) from error


def _rebuilt(description: SetDescription, now: SetDescription, catalog: Catalog, today: Arrangement) -> KnownSet:
    """Returns an earlier set by arranging today's samples by its settings. Raises StateError if that gives another."""
    if today.origin is None:
        raise StateError("this loader cannot open its sources again")
    if not set(description.ids) <= set(now.ids):
        raise StateError("a source is gone")
    indices = [now.ids.index(source_id) for source_id in description.ids]
    tables = today.origin.reopened(description.made_with, indices, catalog)
    rows = [_earlier_rows(source, table) for source, table in zip(description.sources, tables)]
    arrangement = today.origin.arranged(description.made_with, indices, tables, rows, description.window)
    if describe_arrangement(arrangement) != (description.arrangement, description.window):
        raise StateError("the saved settings now give other samples or buckets, as after editing a filter function")
    return KnownSet(arrangement, functools.partial(_hashes, description, tables, rows))


def _earlier_rows(source: SourceDescription, table: SampleTable) -> list[range]:
    """Returns where each block of an earlier source lies in today's table. Raises StateError if one is not there."""
    rows_today = rows_of_blocks(blocks_of(table, source.key))
    blocks = source.blocks.split()
    if not set(blocks) <= rows_today.keys():
        fault = "lost or changed shards" if table.reader.window else "other files"
        raise StateError(f"{table.root} has {fault}")
    return [rows_today[block] for block in blocks]


def _hashes(description: SetDescription, tables: Sequence[SampleTable], rows: Sequence[Sequence[range]]) -> np.ndarray:
    """Returns a hash of each key of a set whose sources are these rows of these tables."""
    parts = [
        key_hashes(keys_of(table, source.key), ranges)
        for source, table, ranges in zip(description.sources, tables, rows)
    ]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
