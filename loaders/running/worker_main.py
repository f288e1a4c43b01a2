"""What runs inside a worker process, and the messages between it and its loader.

Rows travel through a socket straight into the batch, so nothing is ever put in shared memory.
"""

from __future__ import annotations

import contextlib
import gc
import pickle
import selectors
import signal
import socket
import struct
from multiprocessing.reduction import ForkingPickler
from typing import Callable, Sequence

import numpy as np
import torch

from loaders import system
from loaders.fields.rows import Arrays
from loaders.memory import RecyclingAllocator
from loaders.parallel.threads import on_watched_thread
from loaders.running.builder import Builder
from loaders.running.failures import pack_error

_LENGTH = struct.Struct("<Q")
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)


class Parcel:
    """Takes the builder to a worker. A forked one inherits it, and any other is sent `packed` on its first lane.

    Among a process's arguments, it would hold up the start until that worker had imported torch, and for ever if it
    died first. It is still pickled during the start, which is when multiprocessing lets locks and shared values go.
    """

    def __init__(self, builder: Builder | None) -> None:
        self.builder, self.packed = builder, b""

    def __reduce__(self) -> tuple[type, tuple[None]]:
        self.packed = bytes(ForkingPickler.dumps(self.builder))
        return Parcel, (None,)


def serve_loader(parcel: Parcel, lanes: Sequence[socket.socket]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the loader's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # not a trainer's inherited handler, which would save a checkpoint
    try:
        builder = parcel.builder or pickle.loads(receive(lanes[0], []))
    except (EOFError, ConnectionError):  # The loader ended before it had a task for this worker.
        return
    gc.freeze()  # inherited objects, such as CUDA tensors, are not ours to free
    torch.set_num_threads(1)
    # A new thread, like a worker thread, has none of the forking thread's modes, such as autocast.
    on_watched_thread(_serve, builder, lanes)


def _serve(builder: Builder, lanes: Sequence[socket.socket]) -> None:
    allocate, ready = RecyclingAllocator(), selectors.DefaultSelector()
    for lane in lanes:
        ready.register(lane, selectors.EVENT_READ, lane)
    with contextlib.suppress(EOFError, ConnectionError):  # the loader is gone
        while True:
            for chosen, _ in ready.select():
                lane = chosen.data
                slots, fetched = pickle.loads(receive(lane, []))
                for source, handed in fetched.items():
                    builder.catalog.tables[source].reader.fetcher.handed = handed
                _, arrays = builder.empty(slots, allocate)
                try:
                    stats = on_watched_thread(builder.fill, slots, arrays, True)
                    lists = {name: array for name, array in arrays.items() if array.dtype == object}
                    reply = pickle.dumps((stats, lists, None))
                except BaseException as error:
                    reply = pickle.dumps((None, None, pack_error(error, "a worker process")))
                for buffer in tensor_buffers(arrays):
                    lane.sendall(buffer)
                send(lane, reply)


def send(lane: socket.socket, message: bytes, is_alive: Callable[[], bool] = lambda: True) -> None:
    rest = memoryview(_LENGTH.pack(len(message)) + message)
    while rest:
        try:
            rest = rest[lane.send(rest, _NO_SIGNAL) :]
        except socket.timeout:
            if not is_alive():
                raise EOFError from None


def tensor_buffers(arrays: Arrays) -> list[memoryview]:
    """Lists travel in the message instead."""
    return [array.reshape(-1).view(np.uint8).data for array in arrays.values() if array.dtype != object]


def receive(lane: socket.socket, buffers: list[memoryview], is_alive: Callable[[], bool] = lambda: True) -> bytearray:
    """Fills `buffers`, and returns the message that follows them."""
    length = bytearray(_LENGTH.size)
    _read_into(lane, [*buffers, memoryview(length)], is_alive)
    message = bytearray(*_LENGTH.unpack(length))
    _read_into(lane, [memoryview(message)], is_alive)
    return message


def _read_into(lane: socket.socket, buffers: list[memoryview], is_alive: Callable[[], bool]) -> None:
    while buffers:
        try:
            count = system.receive_into(lane, buffers)
        except (BlockingIOError, socket.timeout):
            if is_alive():
                continue
            count = 0  # a child of the dead worker holds its end open
        if not count:
            raise EOFError
        while buffers and count >= len(buffers[0]):
            count -= len(buffers.pop(0))
        buffers[:1] = [buffer[count:] for buffer in buffers[:1]]
