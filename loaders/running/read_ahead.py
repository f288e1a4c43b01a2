"""Looks down this rank's plan, and asks for shards' samples before the workers need them."""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from concurrent.futures import Future
from typing import Generator, Iterable, Iterator, NamedTuple, Tuple

from loaders.plan.steps import Slots
from loaders.running.builder import Builder
from loaders.sources.catalog import Catalog
from loaders.sources.shards.fetcher import Fetcher
from loaders.sources.shards.table import ShardReader

_SAMPLES_AHEAD = 1024  # where the order has no stages
# Of the steps that are known, the first few and a quarter more are asked for.
_FEWEST_REQUESTED = 4
_KNOWN_PER_REQUESTED = 4

_Run = Tuple[int, int]  # a source, and one of its runs


def read_ahead(builder: Builder, steps: Iterable[Slots], batch_size: int, ranks: int) -> Generator[Slots, None, None]:
    """Yields the same steps, and has the samples of later ones fetched meanwhile.

    An epoch's samples are first asked for when prefetch reaches it, since the run may end before.
    """
    locality = builder.arrangement.locality
    samples_ahead = locality.stage_samples(batch_size * ranks) // ranks if locality else _SAMPLES_AHEAD
    for _, steps_of_epoch in itertools.groupby(steps, lambda slots: slots.epoch):
        yield from _ReadAhead(builder, samples_ahead).pass_on(steps_of_epoch)


def fetched_bytes(catalog: Catalog, slots: Slots) -> dict[int, dict[tuple[int, int], bytes]]:
    """Returns what has been read ahead of these rows, by source, for a worker process."""
    fetched = {}
    for source, fetcher in fetchers_of(catalog).items():
        rows = [row for its_source, _, row in catalog.find_all(slots.samples) if its_source == source]
        fetched[source] = fetcher.export(rows)
    return fetched


def fetchers_of(catalog: Catalog) -> dict[int, Fetcher]:
    """Returns the fetcher of each source whose shards cannot be read in place."""
    readers = enumerate(table.reader for table in catalog.tables)
    return {source: reader.fetcher for source, reader in readers if isinstance(reader, ShardReader) and reader.fetcher}


class _KnownStep(NamedTuple):
    """A step that has been looked at, and not yet passed on."""

    slots: Slots
    runs: list[_Run]  # that it reads from
    nbytes: int  # that it reads


class _ReadAhead:
    """Reads ahead within one epoch.

    It knows more steps than it asks for, so that one request can cover all that this rank needs of a run.
    """

    def __init__(self, builder: Builder, samples_ahead: int) -> None:
        self._builder = builder
        self._fetchers = fetchers_of(builder.catalog)
        self._known: deque[_KnownStep] = deque()
        # How many more samples and bytes the known steps may have.
        self._room_in_samples = samples_ahead
        self._room_in_bytes = min(fetcher.capacity for fetcher in self._fetchers.values()) // 2
        self._unrequested: dict[_Run, list[int]] = defaultdict(list)  # the rows that known steps need of each run
        self._requests: deque[Future[None]] = deque()

    def pass_on(self, steps: Iterator[Slots]) -> Generator[Slots, None, None]:
        """Yields the steps. If it is closed early, it cancels the requests that have not begun."""
        known = self._known
        requested = 0  # how many of the known steps have been asked for
        try:
            self._look_further(steps)
            while known:
                while requested < min(len(known), _FEWEST_REQUESTED + len(known) // _KNOWN_PER_REQUESTED):
                    self._request(known[requested])
                    requested += 1
                step = known.popleft()
                requested -= 1
                self._room_in_samples += len(step.slots)
                self._room_in_bytes += step.nbytes
                yield step.slots
                self._look_further(steps)
        except GeneratorExit:
            for request in self._requests:
                request.cancel()
            raise

    def _look_further(self, steps: Iterator[Slots]) -> None:
        """Gets to know as many steps as there is room for, and at least one."""
        while not self._known or (self._room_in_samples > 0 and self._room_in_bytes > 0):
            slots = next(steps, None)
            if slots is None:
                return
            step = self._look_at(slots)
            self._known.append(step)
            self._room_in_samples -= len(slots)
            self._room_in_bytes -= step.nbytes

    def _look_at(self, slots: Slots) -> _KnownStep:
        """Notes which rows of which runs a step will read. A cache may spare it some."""
        step = self._builder.rows(slots, {})
        to_read = {row for field in self._builder.fields for row in field.will_read(step)}
        samples = slots.samples[sorted(to_read)]
        runs = []
        nbytes = 0
        for source, fetcher in self._fetchers.items():
            start, stop = self._builder.catalog.starts[source : source + 2]
            rows = samples[(start <= samples) & (samples < stop)] - start
            nbytes += fetcher.nbytes(rows)
            for row, run in zip(rows.tolist(), self._builder.catalog.tables[source].reader.runs[rows].tolist()):
                self._unrequested[source, run].append(row)
                runs.append((source, run))
        return _KnownStep(slots, runs, nbytes)

    def _request(self, step: _KnownStep) -> None:
        """Asks for all that the known steps need of this step's runs."""
        for source, run in step.runs:
            if rows := self._unrequested.pop((source, run), None):
                self._requests += self._fetchers[source].request(rows)
        while self._requests and self._requests[0].done():
            self._requests.popleft()
