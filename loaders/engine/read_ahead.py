"""Looks down this rank's plan, and asks for shards' samples before the workers need them."""

from __future__ import annotations

from collections import defaultdict, deque
from concurrent.futures import Future
from typing import Callable, Generator, Iterable, Iterator, NamedTuple, Sequence

import numpy as np

from loaders.plan.locality import Locality
from loaders.plan.steps import Slots
from loaders.sources.catalog import Catalog
from loaders.sources.shards.index import ShardIndex

_REQUESTED_SHARE = 4  # of the steps that are known, the first quarter are asked for


class _Step(NamedTuple):
    slots: Slots
    runs: list[tuple[int, int]]  # source and run
    nbytes: int


class ReadAhead:
    """It knows more steps than it asks for, so that one request can cover all that this rank needs of a run."""

    def __init__(self, catalog: Catalog, needed: Callable[[Slots], np.ndarray], samples_ahead: int) -> None:
        self._catalog, self._needed, self._samples_ahead = catalog, needed, samples_ahead
        self._sources = fetched_sources(catalog)
        self._bytes_ahead = min(index.fetcher.capacity for index in self._sources.values()) // 2
        self._waiting: dict[tuple[int, int], list[int]] = defaultdict(list)
        self._futures: deque[Future[None]] = deque()

    def __call__(self, groups: Iterable[Slots]) -> Generator[Slots, None, None]:
        known: deque[_Step] = deque()
        upcoming: Iterator[_Step] = map(self._note, groups)
        samples = nbytes = requested = 0
        try:
            while True:
                while not known or (samples < self._samples_ahead and nbytes < self._bytes_ahead):
                    if (step := next(upcoming, None)) is None:
                        break
                    known.append(step)
                    samples, nbytes = samples + len(step.slots), nbytes + step.nbytes
                if not known:
                    return
                while requested < min(len(known), 4 + len(known) // _REQUESTED_SHARE):
                    self._request(known[requested].runs)
                    requested += 1
                step = known.popleft()
                samples, nbytes, requested = samples - len(step.slots), nbytes - step.nbytes, requested - 1
                yield step.slots
        except GeneratorExit:
            for future in self._futures:
                future.cancel()
            raise

    def _note(self, slots: Slots) -> _Step:
        samples, runs, nbytes = self._needed(slots), [], 0
        for source, index in self._sources.items():
            start, stop = self._catalog.starts[source : source + 2]
            rows = samples[(start <= samples) & (samples < stop)] - start
            nbytes += int(index.reader.places["length"][rows].sum())
            for row, run in zip(rows.tolist(), index.runs[rows].tolist()):
                self._waiting[source, run].append(row)
                runs.append((source, run))
        return _Step(slots, runs, nbytes)

    def _request(self, runs: Sequence[tuple[int, int]]) -> None:
        for key in runs:
            if key in self._waiting:
                self._futures += self._sources[key[0]].fetcher.request(self._waiting.pop(key))
        while self._futures and self._futures[0].done():
            self._futures.popleft()


def fetched_sources(catalog: Catalog) -> dict[int, ShardIndex]:
    return {
        source: index
        for source, index in enumerate(catalog.indexes)
        if isinstance(index, ShardIndex) and index.reads_ahead
    }


def locality_of(catalog: Catalog) -> Locality | None:
    """None without shards. A loose file is a run of its own."""
    windows = [index.window for index in catalog.indexes if isinstance(index, ShardIndex)]
    if not windows:
        return None
    parts = [index.runs if isinstance(index, ShardIndex) else np.arange(len(index)) for index in catalog.indexes]
    runs = (
        parts[0]
        if len(parts) == 1
        else np.concatenate([part + np.int64(at) for part, at in zip(parts, catalog.starts)])
    )
    return Locality(runs, max(windows))
