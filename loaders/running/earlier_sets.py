"""Recovers a set that a run had earlier: from today's, from its record, or by arranging today's samples as it was."""

from __future__ import annotations

import functools
import hashlib
import json
from typing import Any, Iterator, Mapping, Sequence

import xxhash

from loaders.errors import LoaderError, StateError
from loaders.plan.arrangement import Arrangement
from loaders.running.builder import Builder
from loaders.running.set_records import SetRecords, file_name
from loaders.running.sets import (
    KnownSet,
    Sketch,
    all_key_hashes,
    blocks_of,
    describe_arrangement,
    packed,
    shard_edges,
    sketch_of,
)
from loaders.sources.index import Catalog, Index


class EarlierSets:
    def __init__(self, builder: Builder, records: SetRecords) -> None:
        self._catalog, self._arrangement, self._records = builder.catalog, builder.arrangement, records
        self._origin = builder.arrangement.origin
        self._released: dict[str, KnownSet] = {}

    @property
    def today(self) -> KnownSet:
        return KnownSet(self._arrangement, functools.partial(all_key_hashes, self._catalog.indexes))

    def recover(self, sketch: Sketch, now: Sketch) -> KnownSet:
        if sketch.name == now.name or (not self._arrangement.made_with and sketch.sources == now.sources):
            return self.today  # The order of generated data does not depend on its shape.
        if known := self._released.pop(sketch.name, None) or self._records.read(sketch):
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
        indexes, rows = self._origin.reopened(settings, places, self._catalog), []
        for source, place, index in zip(sketch.sources, places, indexes):
            today = now.sources[place]
            ranges = (
                today if index is self._catalog.indexes[place] else today._replace(blocks=blocks_of(index))
            ).ranges()
            if not source.ranges().keys() <= ranges.keys():
                raise StateError(f"{index.root} has {'lost or changed shards' if index.window else 'other files'}")
            rows.append([ranges[block] for block in source.blocks.split()])
        arrangement = self._origin.arranged(settings, places, indexes, rows, sketch.window)
        if describe_arrangement(arrangement) != (sketch.arrangement, sketch.window):
            raise StateError("the saved settings now give other samples or buckets, as after editing a filter function")
        return KnownSet(arrangement, functools.partial(all_key_hashes, indexes, rows))

    def released(self, fingerprint: Mapping[str, Any], now: Sketch) -> Sketch:
        """For state of version 1. It has only digests and briefs, so a guess counts if it gives those digests."""
        if not self._arrangement.made_with and fingerprint.get("dataset") == self._catalog.fingerprint:
            return now
        is_found, window = False, _leading_number(fingerprint.get("window"))
        for settings, indexes, rows in self._released_samples(fingerprint):
            is_found, places = True, range(len(indexes))
            try:
                arrangement: Arrangement = self._origin.arranged(settings, places, indexes, rows, window)
            except LoaderError:
                continue
            if all(fingerprint.get(name) == value for name, value in arrangement.fingerprint().items()):
                sketch = sketch_of(Catalog(indexes), arrangement)
                sources = (
                    source._replace(
                        blocks=" ".join(block for block, own in source.ranges().items() if own.start in kept)
                    )
                    for source, (kept,) in zip(sketch.sources, rows)
                )
                sketch = sketch._replace(sources=tuple(sources))
                keys = functools.partial(all_key_hashes, indexes, rows)
                self._released[sketch.name] = KnownSet(arrangement, keys)
                return sketch
        lacking = "how its samples were arranged" if is_found else "which samples it had"
        raise StateError(
            f"the state has version 1, which holds too little to tell {lacking}. Load it into a loader with the old "
            "data and settings, and continue from that loader's state_dict()"
        )

    def _released_samples(self, fingerprint: Mapping[str, Any]) -> Iterator[tuple[Any, list[Index], list[list[range]]]]:
        """Sources may have been added at the end, and one source's shards before or after the old ones."""
        dataset = str(fingerprint.get("dataset"))
        if self._origin is None:
            return
        for settings in self._origin.released_settings(fingerprint):
            try:
                indexes = self._origin.reopened(settings, range(len(settings["sources"])), self._catalog)
            except LoaderError:
                continue
            for rows in _stretches(indexes, _leading_number(dataset)):
                if _released_fingerprint(indexes, rows) == dataset:
                    yield settings, indexes, [[own] for own in rows]


def _leading_number(brief: Any) -> int:
    word = str(brief).partition(" ")[0]
    return int(word) if word.isdecimal() else 0


def _stretches(indexes: Sequence[Index], count: int) -> Iterator[list[range]]:
    whole = [range(len(index)) for index in indexes]
    added = sum(map(len, whole)) - count
    if not added:
        yield whole
    for place, index in enumerate(indexes if added > 0 else ()):
        edges, length = set(shard_edges(index)), len(index) - added
        for start in sorted(edges):
            if length > 0 and start + length in edges:
                yield [*whole[:place], range(start, start + length), *whole[place + 1 :]]


def _released_fingerprint(indexes: Sequence[Index], rows: Sequence[range]) -> str:
    """What `Catalog.fingerprint` was when the shards held only these rows."""
    digests = []
    for index, own in zip(indexes, rows):
        for column in index.files.values():
            is_whole = len(own) == len(index)
            digests.append(column.digest() if is_whole else xxhash.xxh3_128_digest(packed(column, own.start, own.stop)))
        digests.append(index.captions.digest())
    return f"{sum(map(len, rows))} samples, names {hashlib.sha256(b''.join(digests)).hexdigest()[:16]}"
