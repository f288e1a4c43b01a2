"""Fetches the samples that this rank is about to need, a run at a time, into its disk cache."""

from __future__ import annotations

import contextlib
import functools
import os
from concurrent.futures import CancelledError, Future
from typing import Any, Iterable, Sequence

import numpy as np

from loaders.parallel.threads import Pool
from loaders.sources.shards.locate import REQUESTS_AT_ONCE
from loaders.sources.shards.reader import ShardBytes
from loaders.storage.spool import Spool

_LOCAL_THREADS = 2


class Fetcher:
    """Whatever it has not fetched, or has lost again, is read on the spot. So it changes only the speed."""

    def __init__(self, reader: ShardBytes, folder: str | None, capacity: int) -> None:
        self.reader, self._folder, self.capacity = reader, folder, capacity
        self._owner: int | None = None
        self.handed: dict[tuple[int, int], bytes] = {}  # in a worker process, by the loader's

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Fetcher, (self.reader, self._folder, self.capacity)

    def request(self, rows: Iterable[int]) -> list[Future[None]]:
        """For rows of one run. Cancel the results to give up on them."""
        if self._owner != os.getpid():
            self._start()
        # What is here already must outlast all that may be fetched before its turn.
        margin = 0 if self.reader.stored.facts["bytes"] < 0.9 * self.capacity else self.capacity // 2
        wanted = [row for row in sorted(set(rows)) if row not in self._coming and not self._has(row, margin)]
        futures: list[Future[None]] = []
        for part in self.reader.requests(wanted) if wanted and not self._spool.is_broken else ():
            future = self._pool.submit(_fetch, self.reader, part, self._spool, self._positions)
            self._coming.update(dict.fromkeys(part, future))
            future.add_done_callback(functools.partial(_forget, self._coming, part))
            futures.append(future)
        return futures

    def read(self, row: int, entry: int) -> bytes:
        return self.handed.get((row, entry)) or self._fetched(row, entry) or self.reader.read(row, entry)

    def try_reading(self, rows: np.ndarray, entry: int) -> list[bytes | None]:
        """Returns many rows in one quick try, with None for those that have not been fetched yet."""
        if self._owner != os.getpid():
            return [self.handed.get((row, entry)) for row in rows.tolist()]
        positions = self._positions[rows]
        lengths = self.reader.places["length"][rows].astype(np.int64)
        starts = positions - 1 + lengths[:, :entry].sum(axis=1)
        return self.reader.checked(rows, entry, self._spool.try_reading(starts, lengths[:, entry] * (positions > 0)))

    def export(self, rows: Iterable[int]) -> dict[tuple[int, int], bytes]:
        """What it has of these rows, for another process."""
        pictures = ((row, entry) for row in rows for entry in range(self.reader.places.shape[1]))
        return {picture: data for picture in pictures if (data := self._fetched(*picture))}

    def _fetched(self, row: int, entry: int) -> bytes | None:
        if self._owner == os.getpid():
            future = self._coming.get(row)
            if future is not None:
                with contextlib.suppress(CancelledError):
                    self._pool.result(future)
            if self._has(row):
                lengths = self.reader.places["length"][row].tolist()
                data = self._spool.read(self._positions.item(row) - 1 + sum(lengths[:entry]), lengths[entry])
                if self.reader.matches(row, entry, data):
                    return data
        return None

    def _start(self) -> None:
        self._spool = Spool(self._folder, self.capacity)
        self._positions = np.zeros(len(self.reader.shard_of), np.int64)  # in the spool, plus 1
        self._coming: dict[int, Future[None]] = {}
        self._pool = Pool(REQUESTS_AT_ONCE if self.reader.shards[0].remote else _LOCAL_THREADS, "fetching")
        self._owner = os.getpid()

    def _has(self, row: int, margin: int = 0) -> bool:
        position = self._positions.item(row)
        return bool(position and self._spool.holds(position - 1, margin))


def _fetch(reader: ShardBytes, rows: Sequence[int], spool: Spool, positions: np.ndarray) -> None:
    for row, data in zip(rows, reader.fetch(rows)):
        position = spool.write(data)
        positions[row] = 0 if position is None else position + 1


def _forget(coming: dict[int, Future[None]], rows: Sequence[int], future: Future[None]) -> None:
    for row in rows:
        if coming.get(row) is future:
            coming.pop(row, None)
