"""Which of an earlier set's sources and samples are which of today's."""

from __future__ import annotations

import itertools
import logging
from collections import defaultdict
from typing import Any, Callable, Sequence

import numpy as np

from loaders.errors import StateError
from loaders.plan.randomness import mix
from loaders.plan.rest import occurrences
from loaders.resume.sets import NUMBERED, KnownSet, Sketch, SourceSketch, key_hashes
from loaders.sources.catalog import Catalog

log = logging.getLogger("loaders")

_SIGNS: tuple[Callable[[SourceSketch], Any], ...] = (
    lambda source: (source.path, source.blocks),
    lambda source: source.path,
    lambda source: (source.name, source.blocks),
    lambda source: source.name,
)


def source_ids(now: Sketch, earlier: Sequence[Sketch], catalog: Catalog) -> list[int]:
    """A source is known by its path, or else by the path's last part. A run's only source is always the same one."""
    unmatched = {source.id: source for sketch in earlier for source in sketch.sources}
    if len(unmatched) == len(now.sources) == 1:
        return list(unmatched)
    ids: dict[int, int] = {}
    unused = itertools.count(max(unmatched) + 1)
    for number, sign in enumerate(_SIGNS):
        groups: dict[Any, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for source in unmatched.values():
            groups[sign(source)][0].append(source.id)
        for place, source in enumerate(now.sources):
            groups[sign(source)][1].extend([place] * (place not in ids))
        for old, new in groups.values():
            if old and new and len(old) != len(new) and number % 2:
                raise StateError(
                    f"several sources are named like {catalog.tables[new[0]].root}, and it is unclear which of them "
                    "is which; change the list of sources and their samples in separate steps"
                )
            for own, place in zip(old, new):
                ids[place] = own
                if unmatched.pop(own).path != now.sources[place].path:
                    log.warning("%s is taken for an earlier source of that name", catalog.tables[place].root)
    for place, table in enumerate(catalog.tables):
        if place not in ids:
            ids[place] = next(unused)
            log.warning("%s is a new source, so none of its samples counts as seen", table.root)
    return [ids[place] for place in range(len(now.sources))]


def check_keys_last(sketches: Sequence[Sketch]) -> None:
    """Refuses sources whose keys may now mean other samples."""
    first: dict[int, SourceSketch] = {}
    for source in (source for sketch in sketches for source in sketch.sources):
        old = first.setdefault(source.id, source)
        if old.blocks != source.blocks and old.key != source.key:
            raise StateError("Source.key has changed, so the samples that were seen cannot be told by their keys")
        if old.blocks != source.blocks and source.key == NUMBERED:
            raise StateError(
                f"a source had {old.size:,} records and now has {source.size:,}, with no keys but their numbers; "
                "a run that names a column with Source(key=) can continue after such a change"
            )


class Numbering:
    """One number for each sample of any set: its own if it is in today's, or else one past those."""

    def __init__(self, now: Sketch, catalog: Catalog) -> None:
        self._today = dict(zip(now.ids, zip(now.sources, catalog.tables, catalog.starts)))
        self._gone: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # by source: keys, and their numbers
        self.count = catalog.starts[-1]

    def of(self, sketch: Sketch, known: KnownSet) -> np.ndarray:
        """Blocks that are still there keep their order, so only the other blocks' keys are compared."""
        size = sum(source.size for source in sketch.sources)
        numbers = np.empty(size, np.int32 if self.count + size < 2**31 else np.int64)
        keys, start = None, 0
        for source in sketch.sources:
            today, _, first = self._today.get(source.id, (None, None, 0))
            ranges, changed = today.ranges() if today else {}, []
            for block, rows in source.ranges().items():
                part = slice(start + rows.start, start + rows.stop)
                if same := ranges.pop(block, None):
                    numbers[part] = np.arange(first + same.start, first + same.stop, dtype=numbers.dtype)
                else:
                    changed.append(part)
            if changed:
                keys = known.keys() if keys is None else keys
                found = self._by_key(source.id, np.concatenate([keys[part] for part in changed]), [*ranges.values()])
                for part in changed:
                    numbers[part], found = found[: part.stop - part.start], found[part.stop - part.start :]
            start += source.size
        return numbers

    def _by_key(self, source: int, keys: np.ndarray, candidates: Sequence[range]) -> np.ndarray:
        keys, numbers = _distinct(keys), np.full(len(keys), -1)
        gone_keys, gone_numbers = self._gone.get(source, (keys[:0], numbers[:0]))
        order = np.argsort(keys)
        keys = keys[order]
        _look_up(keys, gone_keys, gone_numbers, numbers)
        if candidates:
            _, table, first = self._today[source]
            own = np.concatenate([np.arange(first + rows.start, first + rows.stop) for rows in candidates])
            _look_up(keys, _distinct(key_hashes(table, candidates)), own, numbers)
            if table.layout == "records" and "key" not in table.settings and numbers.max() < 0:
                raise StateError(
                    "none of the records has the path that it had, so those that were seen cannot be told; a run that "
                    "names a column with Source(key=) can continue after its files have moved"
                )
        missing = np.flatnonzero(numbers < 0)
        numbers[missing] = np.arange(self.count, self.count + len(missing))
        self.count += len(missing)
        self._gone[source] = (
            np.concatenate((gone_keys, keys[missing])),
            np.concatenate((gone_numbers, numbers[missing])),
        )
        found = np.empty_like(numbers)
        found[order] = numbers
        return found


def _look_up(rising: np.ndarray, keys: np.ndarray, numbers: np.ndarray, out: np.ndarray) -> None:
    """Sorted on both sides, the search stays in the CPU's cache."""
    order = np.argsort(keys)
    for part in np.array_split(order, 1 + len(order) // 2**18):
        places = rising.searchsorted(keys[part]).clip(max=len(rising) - 1)
        is_found = rising[places] == keys[part]
        out[places[is_found]] = numbers[part[is_found]]


def _distinct(keys: np.ndarray) -> np.ndarray:
    """A table may list a file several times. Those rows are told apart by their order."""
    rising = np.sort(keys)
    if (rising[1:] != rising[:-1]).all():
        return keys
    before = occurrences(keys)
    return np.where(before > 0, mix(keys, before), keys)
