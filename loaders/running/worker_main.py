"""What runs inside a worker process."""

from __future__ import annotations

import contextlib
import gc
import pickle
import select
import signal
import socket
from typing import Sequence

import torch

from loaders.images.draws import claim_global_generators
from loaders.memory import RecyclingAllocator
from loaders.parallel.threads import on_watched_thread
from loaders.running.builder import Builder
from loaders.running.failures import pack_error
from loaders.running.wire import framed, receive, tensor_buffers


def serve_loader(builder: Builder, lanes: Sequence[socket.socket]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the loader's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # not a trainer's inherited handler, which would save a checkpoint
    gc.freeze()  # inherited objects, such as CUDA tensors, are not ours to free
    torch.set_num_threads(1)
    claim_global_generators()
    # A new thread, like a worker thread, has none of the forking thread's modes, such as autocast.
    on_watched_thread(_serve, builder, lanes)


def _serve(builder: Builder, lanes: Sequence[socket.socket]) -> None:
    allocate, ready = RecyclingAllocator(), select.poll()
    by_number = {lane.fileno(): lane for lane in lanes}
    for lane in lanes:
        ready.register(lane, select.POLLIN)
    with contextlib.suppress(EOFError, ConnectionError):  # the loader is gone
        while True:
            for number, _ in ready.poll():
                lane = by_number[number]
                slots, fetched = pickle.loads(receive(lane, []))
                for source, handed in fetched.items():
                    builder.catalog.indexes[source].fetcher.handed = handed
                _, arrays = builder.empty(slots, allocate)
                try:
                    stats = on_watched_thread(builder.fill, slots, arrays)
                    lists = {name: array for name, array in arrays.items() if array.dtype == object}
                    reply = pickle.dumps((stats, lists, None))
                except BaseException as error:
                    reply = pickle.dumps((None, None, pack_error(error, "a worker process")))
                for buffer in [*tensor_buffers(arrays), memoryview(framed(reply))]:
                    lane.sendall(buffer)
