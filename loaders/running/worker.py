"""`Worker`: one worker process, as the loader sees it."""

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
from loaders.running.worker_main import Handover, TaskResult, serve_loader

CHANNELS = 2  # sockets to each worker, so that it has its next task while the loader's threads wait for the GIL
_DYING_SECONDS = 10.0  # Its sockets close first, and freeing its memory can take long.
_SILENT_SECONDS = 1  # After so long without an answer, the loader looks whether the worker is alive.

_loader_ends: weakref.WeakSet[socket.socket] = weakref.WeakSet()  # of all channels of all workers


class WorkerGone(Exception):
    """A worker's process ended during a task."""

    def __init__(self, fate: str, sample: int) -> None:
        super().__init__(fate, sample)
        self.fate = fate  # how it ended, such as "exited with status 1"
        self.sample = sample  # the task's first


class Worker:
    """A process that does tasks until this object is dropped.

    It is started as torch's DataLoader starts its own: by multiprocessing's current method.
    """

    def __init__(self, maker: Maker) -> None:
        pairs = [system.socket_pair(_SILENT_SECONDS) for _ in range(CHANNELS)]
        loader_ends, worker_ends = zip(*pairs)
        _loader_ends.update(loader_ends)
        self.free_channels: list[socket.socket] = list(loader_ends)
        self._first_channel = loader_ends[0]
        self._catalog = maker.catalog
        self._is_broken = False
        self._handover = Handover(maker)
        self._handover_lock = threading.Lock()
        self._status_lock = threading.Lock()  # Of two threads that ask for its status at once, one is told None.
        self._process = multiprocessing.Process(
            target=serve_loader, args=(self._handover, worker_ends), name="loaders", daemon=True
        )
        try:
            self._process.start()
        finally:
            for channel in worker_ends:
                channel.close()
        weakref.finalize(self, _stop, self._process, loader_ends, os.getpid())

    def fill(self, channel: socket.socket, slots: Slots, arrays: Arrays) -> Stats:
        """Has the process fill these rows, and waits for them. Raises the task's error, or WorkerGone."""
        start = perf_counter()
        fetched = fetched_bytes(self._catalog, slots)
        fetching_seconds = perf_counter() - start
        request = pickle.dumps((slots, fetched))
        try:
            self._send_maker_once()
            send(channel, request, self._is_alive)
            result: TaskResult = Reply.receive(channel, arrays, self._is_alive)
        except (OSError, EOFError) as error:
            self._is_broken = True
            raise WorkerGone(self._fate(), slots.samples.item(0)) from error
        if result.error:
            raise unpack_error(result.error)
        for name, values in result.lists.items():
            arrays[name][:] = values
        result.stats.read += fetching_seconds
        result.stats.busy += fetching_seconds
        return result.stats

    def is_usable(self) -> bool:
        return not self._is_broken and self._is_alive()

    def _send_maker_once(self) -> None:
        """Sends the maker before the first task, unless the process was forked and has it."""
        with self._handover_lock:
            if pickled := self._handover.pickled:
                self._handover.pickled = b""
                send(self._first_channel, pickled, self._is_alive)

    def _is_alive(self) -> bool:
        with self._status_lock:
            return self._process.is_alive()

    def _fate(self) -> str:
        """Waits for the process to end, and returns in words how it did."""
        with self._status_lock:
            self._process.join(_DYING_SECONDS)
            code = self._process.exitcode
        if code is not None and code < 0:
            return f"was killed by signal {-code} ({signal.strsignal(-code)})"
        return f"exited with status {code}"


def _stop(process: multiprocessing.Process, channels: Sequence[socket.socket], owner_pid: int) -> None:
    """Ends a worker. In a fork of the process that started it, this does nothing."""
    if os.getpid() == owner_pid:
        process.kill()
        process.join()
        for channel in channels:
            channel.close()


def _close_loader_ends() -> None:
    """Closes a forked child's copies of the loader's sockets.

    A worker learns that its loader was killed when those close, so no child may hold them.
    """
    for channel in list(_loader_ends):
        channel.close()


system.after_fork(_close_loader_ends)
