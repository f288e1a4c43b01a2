"""Obtains the keys and the arrangement of a set that a run had earlier."""

from __future__ import annotations

import functools
from typing import Sequence

import numpy as np

from loaders.errors import LoaderError, StateError
from loaders.plan.arrangement import Arrangement
from loaders.resume.keys import key_hashes, keys_of
from loaders.resume.set_records import SetRecords, file_name
from loaders.resume.sets import KnownSet, Sketch, blocks_of, describe_arrangement
from loaders.sources.catalog import Catalog
from loaders.sources.table import SampleTable


def obtain(sketch: Sketch, now: Sketch, catalog: Catalog, arrangement: Arrangement, records: SetRecords) -> KnownSet:
    """Returns the set that `sketch` describes. `now` describes today's `catalog` and `arrangement`.

    An earlier set is read from its record. Without one, today's samples are arranged by the saved settings.
    """
    is_generated = not arrangement.made_with  # Its order does not depend on its shape.
    if sketch.name == now.name or (is_generated and sketch.sources == now.sources):
        rows = [[range(len(table))] for table in catalog.tables]
        return KnownSet(arrangement, functools.partial(_hashes, now, catalog.tables, rows))
    try:
        return records.read(sketch) or _rebuilt(sketch, now, catalog, arrangement)
    except LoaderError as error:
        raise StateError(
            f"what was seen cannot be told from the state alone, since {error}, and the earlier set's record, "
            f"{file_name(sketch)}, is damaged or not in the user's cache. Where the state was saved, "
            "loader.save_set_records(folder) writes it; give that folder to loader.load_set_records() first"
        ) from error


def _rebuilt(sketch: Sketch, now: Sketch, catalog: Catalog, today: Arrangement) -> KnownSet:
    if today.origin is None:
        raise StateError("this loader cannot open its sources again")
    if not set(sketch.ids) <= set(now.ids):
        raise StateError("a source is gone")
    places = list(map(now.ids.index, sketch.ids))
    tables = today.origin.reopened(sketch.made_with, places, catalog)
    rows = []
    for source, table in zip(sketch.sources, tables):
        blocks = source._replace(blocks=blocks_of(table, source.key)).ranges()
        if not source.ranges().keys() <= blocks.keys():
            raise StateError(f"{table.root} has {'lost or changed shards' if table.reader.window else 'other files'}")
        rows.append([blocks[block] for block in source.blocks.split()])
    arrangement = today.origin.arranged(sketch.made_with, places, tables, rows, sketch.window)
    if describe_arrangement(arrangement) != (sketch.arrangement, sketch.window):
        raise StateError("the saved settings now give other samples or buckets, as after editing a filter function")
    return KnownSet(arrangement, functools.partial(_hashes, sketch, tables, rows))


def _hashes(sketch: Sketch, tables: Sequence[SampleTable], rows: Sequence[Sequence[range]]) -> np.ndarray:
    """Returns a hash of each key of a set whose sources are these rows of these tables."""
    parts = [key_hashes(keys_of(table, source.key), own) for source, table, own in zip(sketch.sources, tables, rows)]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
