"""One worker process, as the loader sees it."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
import socket
import threading
import weakref
from time import perf_counter
from typing import Sequence

from loaders import system
from loaders.fields.rows import Arrays
from loaders.fields.stats import Stats
from loaders.plan.steps import Slots
from loaders.running.collating import Maker
from loaders.running.failures import unpack_error
from loaders.running.messages import Reply, send
from loaders.running.read_ahead import fetched_bytes
from loaders.running.worker_main import Parcel, serve_loader

LANES = 2  # so that a worker has its next task while the loader's threads wait for the GIL
_DYING_SECONDS = 10.0  # its sockets close first, and freeing its memory can take long
_SILENT_SECONDS = 1  # After so long without an answer, the loader looks whether the worker is alive.

_loader_ends: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class WorkerGone(Exception):
    """Its process ended during a task."""


class Worker:
    """Started as torch's DataLoader starts its own: by multiprocessing's current method."""

    def __init__(self, builder: Maker) -> None:
        ours, theirs = zip(*[system.socket_pair(_SILENT_SECONDS) for _ in range(LANES)])
        _loader_ends.update(ours)
        self.free_lanes: list[socket.socket] = list(ours)
        self._builder, self._broken = builder, False
        self._parcel, self._first_lane, self._delivering = Parcel(builder), ours[0], threading.Lock()
        self._reaping = threading.Lock()  # of two threads that ask for its status at once, one is told None
        self._process = multiprocessing.Process(
            target=serve_loader, args=(self._parcel, theirs), name="loaders", daemon=True
        )
        try:
            self._process.start()
        finally:
            for lane in theirs:
                lane.close()
        weakref.finalize(self, _stop, self._process, ours, os.getpid())

    def fill(self, lane: socket.socket, slots: Slots, arrays: Arrays) -> Stats:
        start, fetched = perf_counter(), fetched_bytes(self._builder.catalog, slots)
        fetching, request = perf_counter() - start, pickle.dumps((slots, fetched))
        try:
            self._deliver_parcel()
            send(lane, request, self._is_alive)
            reply = Reply.receive(lane, arrays, self._is_alive)
        except (OSError, EOFError) as error:
            self._broken = True
            raise WorkerGone(self._fate(), slots.samples.item(0)) from error
        stats: Stats
        stats, lists, failure = reply
        if failure is not None:
            raise unpack_error(failure)
        for name, values in lists.items():
            arrays[name][:] = values
        stats.read, stats.busy = stats.read + fetching, stats.busy + fetching
        return stats

    def _deliver_parcel(self) -> None:
        with self._delivering:
            if packed := self._parcel.packed:
                self._parcel.packed = b""
                send(self._first_lane, packed, self._is_alive)

    def is_usable(self) -> bool:
        return not self._broken and self._is_alive()

    def _is_alive(self) -> bool:
        with self._reaping:
            return self._process.is_alive()

    def _fate(self) -> str:
        with self._reaping:
            self._process.join(_DYING_SECONDS)
            code = self._process.exitcode
        if code is not None and code < 0:
            return f"was killed by signal {-code} ({signal.strsignal(-code)})"
        return f"exited with status {code}"


def _stop(process: multiprocessing.Process, lanes: Sequence[socket.socket], owner: int) -> None:
    if os.getpid() == owner:
        process.kill()
        process.join()
        for lane in lanes:
            lane.close()


def _close_loader_ends() -> None:
    """A worker learns that its loader was killed when the sockets close, so no child may hold them."""
    for lane in list(_loader_ends):
        lane.close()


system.after_fork(_close_loader_ends)
