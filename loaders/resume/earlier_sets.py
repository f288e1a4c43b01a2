"""Recovers a set that a run had earlier: from today's, from its record, or by arranging today's samples as it was."""

from __future__ import annotations

import functools
import json

from loaders.errors import LoaderError, StateError
from loaders.plan.arrangement import Arrangement
from loaders.resume.set_records import SetRecords, file_name
from loaders.resume.sets import (
    KnownSet,
    Sketch,
    all_key_hashes,
    blocks_of,
    describe_arrangement,
)
from loaders.sources.catalog import Catalog


class EarlierSets:
    def __init__(self, catalog: Catalog, arrangement: Arrangement, records: SetRecords) -> None:
        self._catalog = catalog
        self._arrangement = arrangement
        self._records = records
        self._origin = arrangement.origin

    @property
    def today(self) -> KnownSet:
        return KnownSet(self._arrangement, functools.partial(all_key_hashes, self._catalog.tables))

    def recover(self, sketch: Sketch, now: Sketch) -> KnownSet:
        if sketch.name == now.name or (not self._arrangement.made_with and sketch.sources == now.sources):
            return self.today  # The order of generated data does not depend on its shape.
        if known := self._records.read(sketch):
            return known
        try:
            return self._rebuilt(sketch, now)
        except LoaderError as error:
            raise StateError(
                f"what was seen cannot be told from the state alone, since {error}, and the earlier set's record, "
                f"{file_name(sketch)}, is not in the user's cache. Where the state was saved, "
                "loader.save_set_records(folder) writes it; give that folder to loader.load_set_records() first"
            ) from error

    def _rebuilt(self, sketch: Sketch, now: Sketch) -> KnownSet:
        if self._origin is None:
            raise StateError("this loader cannot open its sources again")
        if not set(sketch.ids) <= set(now.ids):
            raise StateError("a source is gone")
        places, settings = list(map(now.ids.index, sketch.ids)), json.loads(sketch.made_with)
        tables, rows = self._origin.reopened(settings, places, self._catalog), []
        for source, place, table in zip(sketch.sources, places, tables):
            today = now.sources[place]
            ranges = (
                today if table is self._catalog.tables[place] else today._replace(blocks=blocks_of(table))
            ).ranges()
            if not source.ranges().keys() <= ranges.keys():
                raise StateError(
                    f"{table.root} has {'lost or changed shards' if table.reader.window else 'other files'}"
                )
            rows.append([ranges[block] for block in source.blocks.split()])
        arrangement = self._origin.arranged(settings, places, tables, rows, sketch.window)
        if describe_arrangement(arrangement) != (sketch.arrangement, sketch.window):
            raise StateError("the saved settings now give other samples or buckets, as after editing a filter function")
        return KnownSet(arrangement, functools.partial(all_key_hashes, tables, rows))
