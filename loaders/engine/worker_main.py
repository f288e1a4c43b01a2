"""What runs inside a worker process."""

from __future__ import annotations

import contextlib
import functools
import gc
import pickle
import select
import signal
import socket
from typing import Sequence

import torch

from loaders.engine.memory import RecyclingAllocator
from loaders.engine.portable_errors import pack_error
from loaders.engine.producer import Producer
from loaders.engine.wire import framed, receive, row_buffers
from loaders.images.draws import claim_global_generators
from loaders.parallel.stalls import on_watched_thread


def serve_loader(producer: Producer, lanes: Sequence[socket.socket]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the loader's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # not a trainer's inherited handler, which would save a checkpoint
    gc.freeze()  # inherited objects, such as CUDA tensors, are not ours to free
    torch.set_num_threads(1)
    claim_global_generators()
    producer.share_out()
    # A new thread, like a worker thread, has none of the forking thread's modes, such as autocast.
    on_watched_thread(functools.partial(_serve, producer, lanes))


def _serve(producer: Producer, lanes: Sequence[socket.socket]) -> None:
    allocate, ready = RecyclingAllocator(), select.poll()
    by_number = {lane.fileno(): lane for lane in lanes}
    for lane in lanes:
        ready.register(lane, select.POLLIN)
    with contextlib.suppress(EOFError, ConnectionError):  # the loader is gone
        while True:
            for number, _ in ready.poll():
                lane = by_number[number]
                slots, fetched = pickle.loads(receive(lane, []))
                producer.take_fetched(fetched)
                batch, rows = producer.empty_batch(slots, allocate), range(len(slots))
                try:
                    batch.stats = on_watched_thread(functools.partial(producer.filler(slots, batch), rows))
                    reply = pickle.dumps((batch.without_tensors(), None))
                except BaseException as error:
                    reply = pickle.dumps((None, pack_error(error, "a worker process")))
                for buffer in [*row_buffers(batch, rows), memoryview(framed(reply))]:
                    lane.sendall(buffer)
