"""What runs inside a worker process.

Rows travel through a socket straight into the batch, so nothing is ever put in shared memory.
"""

from __future__ import annotations

import contextlib
import gc
import pickle
import selectors
import signal
import socket
from multiprocessing.reduction import ForkingPickler
from typing import Sequence

import torch

from loaders.memory import RecyclingAllocator
from loaders.parallel.threads import on_watched_thread
from loaders.running.collating import Maker
from loaders.running.failures import pack_error
from loaders.running.messages import Reply, receive


class Parcel:
    """Takes the builder to a worker. A forked one inherits it, and any other is sent `packed` on its first lane.

    Among a process's arguments, it would hold up the start until that worker had imported torch, and for ever if it
    died first. It is still pickled during the start, which is when multiprocessing lets locks and shared values go.
    """

    def __init__(self, builder: Maker | None) -> None:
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


def _serve(builder: Maker, lanes: Sequence[socket.socket]) -> None:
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
                    reply = Reply((stats, lists, None))
                except BaseException as error:
                    reply = Reply((None, None, pack_error(error, "a worker process")))
                reply.send(lane, arrays)
                del reply  # It may hold a whole batch.
