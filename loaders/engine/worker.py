"""One worker process, and the messages that pass between it and the loader.

Rows travel through a socket straight into the batch, so nothing is ever put in shared memory.
"""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import pickle
import select
import signal
import socket
import struct
import threading
import traceback
import weakref
from typing import Callable, Sequence

import torch

from loaders.engine.batch import Batch, RecyclingAllocator
from loaders.engine.producer import Producer
from loaders.engine.stats import Stats
from loaders.errors import LoaderError, SampleError
from loaders.images.transform import claim_global_generators
from loaders.plan.steps import Slots
from loaders.tensors import byte_rows

LANES = 2  # so that a worker has its next task while the loader's threads wait for the GIL
_LENGTH = struct.Struct("<Q")
_DYING_SECONDS = 10.0  # its sockets close first, and freeing its memory can take long
_ONE_SECOND = struct.pack("ll", 1, 0)

_loader_ends: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class WorkerGone(Exception):
    """Its process ended during a task."""


class Worker:
    """Started as torch's DataLoader starts its own: by multiprocessing's current method."""

    def __init__(self, producer: Producer) -> None:
        ours, theirs = zip(*[socket.socketpair() for _ in range(LANES)])
        for lane in (*ours, *theirs):
            lane.setblocking(True)
        for lane in ours:
            lane.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _ONE_SECOND)
        _loader_ends.update(ours)
        self.free_lanes: list[socket.socket] = list(ours)
        self._producer, self._broken = producer, False
        self._reaping = threading.Lock()  # of two threads that ask for its status at once, one is told None
        self._process = multiprocessing.Process(target=_work, args=(producer, theirs), name="loaders", daemon=True)
        try:
            self._process.start()
        finally:
            for lane in theirs:
                lane.close()
        weakref.finalize(self, _stop, self._process, ours, os.getpid())

    def fill(self, lane: socket.socket, slots: Slots, batch: Batch, rows: range) -> Stats:
        own = slots[rows.start : rows.stop]
        request = pickle.dumps((own, self._producer.fetched(own)))
        try:
            lane.sendall(_LENGTH.pack(len(request)) + request, getattr(socket, "MSG_NOSIGNAL", 0))
            reply = _receive(lane, _buffers(batch, rows), self._is_alive)
        except (OSError, EOFError) as error:
            self._broken = True
            raise WorkerGone(self._fate(), slots.samples.item(rows.start)) from error
        part, failure, cause = pickle.loads(reply)
        if failure is not None:
            raise failure from cause
        batch.absorb(part, rows)
        stats: Stats = part.stats
        return stats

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


def _buffers(batch: Batch, rows: range) -> list[memoryview]:
    return [byte_rows(tensor)[rows.start : rows.stop].data.cast("B") for tensor in batch.tensors.values()]


def _receive(lane: socket.socket, buffers: list[memoryview], is_alive: Callable[[], bool] = lambda: True) -> bytearray:
    """Fills `buffers`, and returns the message that follows them."""
    length = bytearray(_LENGTH.size)
    _read_into(lane, [*buffers, memoryview(length)], is_alive)
    message = bytearray(*_LENGTH.unpack(length))
    _read_into(lane, [memoryview(message)], is_alive)
    return message


def _read_into(lane: socket.socket, buffers: list[memoryview], is_alive: Callable[[], bool]) -> None:
    while buffers:
        try:
            count = lane.recvmsg_into(buffers, 0, socket.MSG_WAITALL)[0]
        except BlockingIOError:
            if is_alive():
                continue
            count = 0  # a child of the dead worker holds its end open
        if not count:
            raise EOFError
        while buffers and count >= len(buffers[0]):
            count -= len(buffers.pop(0))
        buffers[:1] = [buffer[count:] for buffer in buffers[:1]]


def _work(producer: Producer, lanes: Sequence[socket.socket]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the loader's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # not a trainer's inherited handler, which would save a checkpoint
    gc.freeze()  # inherited objects, such as CUDA tensors, are not ours to free
    torch.set_num_threads(1)
    claim_global_generators()
    producer.share_out()
    # A new thread, like a worker thread, has none of the forking thread's modes, such as autocast.
    thread = threading.Thread(target=_serve, args=(producer, lanes), daemon=True)
    thread.start()
    thread.join()


def _serve(producer: Producer, lanes: Sequence[socket.socket]) -> None:
    allocate, ready = RecyclingAllocator(), select.poll()
    by_number = {lane.fileno(): lane for lane in lanes}
    for lane in lanes:
        ready.register(lane, select.POLLIN)
    with contextlib.suppress(EOFError, ConnectionError):  # the loader is gone
        while True:
            for number, _ in ready.poll():
                lane = by_number[number]
                slots, fetched = pickle.loads(_receive(lane, []))
                producer.take_fetched(fetched)
                batch, rows = producer.empty_batch(slots, allocate), range(len(slots))
                try:
                    batch.stats = producer.filler(slots, batch)(rows)
                    reply = pickle.dumps((batch.without_tensors(), None, None))
                except BaseException as error:
                    reply = pickle.dumps((None, *_portable(error)))
                for buffer in [*_buffers(batch, rows), memoryview(_LENGTH.pack(len(reply)) + reply)]:
                    lane.sendall(buffer)


def _portable(error: BaseException) -> tuple[BaseException, BaseException]:
    """The error, and a cause that carries the worker's traceback."""
    trace = RuntimeError(
        "in a worker process:\n" + "".join(traceback.format_exception(None, error, error.__traceback__))
    )
    if not isinstance(error, LoaderError):
        error = SampleError(f"{type(error).__name__}: {error}")
    return error, trace


def _close_loader_ends() -> None:
    """A worker learns that its loader was killed when the sockets close, so no child may hold them."""
    for lane in list(_loader_ends):
        lane.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_loader_ends)
