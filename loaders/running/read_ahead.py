"""Looks down this rank's plan, and asks for shards' samples before the workers need them."""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from concurrent.futures import Future
from typing import Any, Generator, Iterable, Iterator, NamedTuple, Sequence

from loaders.plan.steps import Slots
from loaders.running.builder import Builder
from loaders.sources.catalog import Catalog

_REQUESTED_SHARE = 4  # of the steps that are known, the first quarter are asked for


def read_ahead(builder: Builder, steps: Iterable[Slots], batch_size: int, ranks: int) -> Generator[Slots, None, None]:
    """The same steps. An epoch's samples are first asked for when prefetch reaches it, since the run may end before."""
    locality = builder.arrangement.locality
    samples_ahead = locality.stage_samples(batch_size * ranks) // ranks if locality else 1024
    for _, epoch in itertools.groupby(steps, lambda slots: slots.epoch):
        yield from _ReadAhead(builder, samples_ahead)(epoch)


def fetched_bytes(catalog: Catalog, slots: Slots) -> dict[int, Any]:
    """What has been read ahead of these, by source, for a worker process."""
    return {
        number: table.reader.fetcher.export(
            [row for source, _, row in catalog.find_all(slots.samples) if source == number]
        )
        for number, table in _fetched_sources(catalog).items()
    }


def _fetched_sources(catalog: Catalog) -> dict[int, Any]:
    return {source: table for source, table in enumerate(catalog.tables) if table.reader.fetcher}


class _Step(NamedTuple):
    slots: Slots
    runs: list[tuple[int, int]]  # source and run
    nbytes: int


class _ReadAhead:
    """It knows more steps than it asks for, so that one request can cover all that this rank needs of a run."""

    def __init__(self, builder: Builder, samples_ahead: int) -> None:
        self._builder, self._catalog, self._samples_ahead = builder, builder.catalog, samples_ahead
        self._sources = _fetched_sources(builder.catalog)
        self._bytes_ahead = min(table.reader.fetcher.capacity for table in self._sources.values()) // 2
        self._waiting: dict[tuple[int, int], list[int]] = defaultdict(list)
        self._futures: deque[Future[None]] = deque()

    def __call__(self, steps: Iterable[Slots]) -> Generator[Slots, None, None]:
        known: deque[_Step] = deque()
        upcoming: Iterator[_Step] = map(self._note, steps)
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
        step = self._builder.rows(slots, {})
        samples = slots.samples[sorted({row for field in self._builder.fields for row in field.will_read(step)})]
        runs, nbytes = [], 0
        for source, table in self._sources.items():
            start, stop = self._catalog.starts[source : source + 2]
            rows = samples[(start <= samples) & (samples < stop)] - start
            nbytes += int(table.reader.bytes.places["length"][rows].sum())
            for row, run in zip(rows.tolist(), table.reader.runs[rows].tolist()):
                self._waiting[source, run].append(row)
                runs.append((source, run))
        return _Step(slots, runs, nbytes)

    def _request(self, runs: Sequence[tuple[int, int]]) -> None:
        for key in runs:
            if key in self._waiting:
                self._futures += self._sources[key[0]].reader.fetcher.request(self._waiting.pop(key))
        while self._futures and self._futures[0].done():
            self._futures.popleft()
