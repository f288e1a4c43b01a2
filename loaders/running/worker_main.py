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
from typing import NamedTuple, Sequence

import torch

from loaders.fields.rows import Arrays
from loaders.fields.stats import Stats
from loaders.memory import Allocate, RecyclingAllocator
from loaders.parallel.threads import on_watched_thread
from loaders.running.collating import Maker
from loaders.running.failures import pack_error
from loaders.running.messages import Reply, receive
from loaders.running.read_ahead import fetchers_of


class Handover:
    """Takes the maker to a worker. A forked one inherits it, and any other is sent `pickled` on its first channel.

    Among a process's arguments, the maker would hold up the start until that worker had imported torch, and for ever if
    it died first. It is still pickled during the start, which is when multiprocessing lets locks and shared values go.
    """

    def __init__(self, maker: Maker | None) -> None:
        self.maker = maker
        self.pickled = b""

    def __reduce__(self) -> tuple[type, tuple[None]]:
        """Keeps the pickled maker here, and gives the new process an empty handover."""
        self.pickled = bytes(ForkingPickler.dumps(self.maker))
        return Handover, (None,)


class TaskResult(NamedTuple):
    """What a worker sends back besides the task's tensors."""

    stats: Stats
    lists: Arrays  # the entries that hold Python objects
    error: bytes = b""  # from `pack_error`, if the task failed


def serve_loader(handover: Handover, channels: Sequence[socket.socket]) -> None:
    """Does the loader's tasks until it is gone. This is a worker's main function."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the loader's to handle.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A trainer's inherited handler would save a checkpoint.
    try:
        maker = handover.maker or pickle.loads(receive(channels[0], []))
    except (EOFError, ConnectionError):  # The loader ended before it had a task for this worker.
        return
    gc.freeze()  # Inherited objects, such as CUDA tensors, are not ours to free.
    torch.set_num_threads(1)
    # A new thread, like a worker thread, has none of the forking thread's modes, such as autocast.
    on_watched_thread(_serve, maker, channels)


def _serve(maker: Maker, channels: Sequence[socket.socket]) -> None:
    allocate = RecyclingAllocator()
    selector = selectors.DefaultSelector()
    for channel in channels:
        selector.register(channel, selectors.EVENT_READ, data=channel)
    with contextlib.suppress(EOFError, ConnectionError):  # The loader is gone.
        while True:
            for ready, _ in selector.select():
                _do_task(maker, ready.data, allocate)


def _do_task(maker: Maker, channel: socket.socket, allocate: Allocate) -> None:
    """Receives one task, fills its rows and replies."""
    slots, fetched = pickle.loads(receive(channel, []))
    for source, contents in fetched.items():
        fetchers_of(maker.catalog)[source].handed = contents
    _, arrays = maker.empty(slots, allocate)
    try:
        stats = on_watched_thread(maker.fill, slots, arrays, True)  # No other thread is at work here.
        lists = {name: array for name, array in arrays.items() if array.dtype == object}
        reply = Reply(TaskResult(stats, lists))
    except BaseException as error:
        reply = Reply(TaskResult(Stats(), {}, pack_error(error, "a worker process")))
    reply.send(channel, arrays)
