"""Fetches the samples that this rank is about to need, a run at a time, into its disk cache."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from concurrent.futures import CancelledError, Future
from typing import Any, Iterable

import numpy as np

from loaders.parallel.threads import Pool
from loaders.sources.shards.locate import REQUESTS_AT_ONCE
from loaders.sources.shards.reader import ShardBytes
from loaders.storage.spool import Spool

_LOCAL_THREADS = 2


class Fetcher:
    """Reads as `ShardBytes` does, but from a spool of `capacity` bytes for the rows that were requested ahead.

    Whatever it has not fetched, or has lost again, is read on the spot. So it changes only the speed.
    """

    def __init__(self, reader: ShardBytes, folder: str | None, capacity: int) -> None:
        self.capacity = capacity
        self.handed: dict[tuple[int, int], bytes] = {}  # in a worker process: what the loader's fetcher has exported
        self._reader = reader
        self._folder = folder
        self._pid: int | None = None  # of the process that has called `_start`

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Fetcher, (self._reader, self._folder, self.capacity)

    def request(self, rows: Iterable[int]) -> list[Future[None]]:
        """Starts to fetch some rows of one run, and returns the tasks. Cancel those to give up on the rows."""
        if self._pid != os.getpid():
            self._start()
        # What is here already must outlast all that may be fetched before its turn.
        dataset_fits = self._reader.stored.summary["bytes"] < 0.9 * self.capacity
        margin = 0 if dataset_fits else self.capacity // 2
        missing = [row for row in sorted(set(rows)) if row not in self._pending and not self._has(row, margin)]
        if not missing or self._spool.is_broken:
            return []
        futures = []
        for request in self._reader.split_into_requests(missing):
            future = self._pool.submit(_fetch, self._reader, request, self._spool, self._positions)
            self._pending.update(dict.fromkeys(request, future))
            future.add_done_callback(functools.partial(_forget, self._pending, request))
            futures.append(future)
        return futures

    def nbytes(self, rows: np.ndarray) -> int:
        """Returns the size of all these rows' files."""
        return int(self._reader.extents["length"][rows].sum())

    def read(self, row: int, slot: int) -> bytes:
        return self.handed.get((row, slot)) or self._fetched(row, slot) or self._reader.read(row, slot)

    def try_reading(self, rows: np.ndarray, slot: int) -> list[bytes | None]:
        """Returns many rows in one quick try, with None for those that have not been fetched yet."""
        if self._pid != os.getpid():
            return [self.handed.get((row, slot)) for row in rows.tolist()]
        positions = self._positions[rows] - 1
        lengths = self._reader.extents["length"][rows].astype(np.int64)
        starts = positions + lengths[:, :slot].sum(axis=1)
        fetched_lengths = np.where(positions >= 0, lengths[:, slot], 0)
        return self._reader.checked(rows, slot, self._spool.try_reading(starts, fetched_lengths))

    def export(self, rows: Iterable[int]) -> dict[tuple[int, int], bytes]:
        """Returns the files that it has of these rows, by row and slot, for another process."""
        slots = range(self._reader.extents.shape[1])
        return {(row, slot): data for row, slot in itertools.product(rows, slots) if (data := self._fetched(row, slot))}

    def _start(self) -> None:
        """Gives this process a spool and threads of its own."""
        self._spool = Spool(self._folder, self.capacity)
        # Where each row's files lie in the spool, one after another. It is the position plus 1, so that the zeros of
        # rows that were never fetched take no memory.
        self._positions = np.zeros(len(self._reader.shard_of), np.int64)
        self._pending: dict[int, Future[None]] = {}  # by row
        is_remote = self._reader.shards[0].remote is not None
        self._pool = Pool(REQUESTS_AT_ONCE if is_remote else _LOCAL_THREADS, "fetching")
        self._pid = os.getpid()

    def _fetched(self, row: int, slot: int) -> bytes | None:
        """Returns a file from the spool, once any request for it is done, or None if it is not there."""
        if self._pid != os.getpid():
            return None
        if future := self._pending.get(row):
            with contextlib.suppress(CancelledError):
                self._pool.result(future)
        if not self._has(row):
            return None
        lengths = self._reader.extents["length"][row].tolist()
        position = self._positions.item(row) - 1
        data = self._spool.read(position + sum(lengths[:slot]), lengths[slot])
        return data if self._reader.matches(row, slot, data) else None

    def _has(self, row: int, margin: int = 0) -> bool:
        """Whether a row is in the spool, and will be after `margin` more bytes."""
        position = self._positions.item(row) - 1
        return position >= 0 and self._spool.holds(position, margin)


# These are no methods, since a task that held the fetcher would keep its threads alive.


def _fetch(reader: ShardBytes, rows: list[int], spool: Spool, positions: np.ndarray) -> None:
    for row, files in zip(rows, reader.fetch(rows)):
        position = spool.write(b"".join(files))
        positions[row] = 0 if position is None else position + 1


def _forget(pending: dict[int, Future[None]], rows: list[int], future: Future[None]) -> None:
    for row in rows:
        if pending.get(row) is future:
            pending.pop(row, None)
