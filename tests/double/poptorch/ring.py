"""The asynchronous modes: a fetcher process that works on a pickled copy of the loader and reuses shared buffers."""

import atexit
import collections
import contextlib
import enum

import torch
import torch.multiprocessing

_END = "end"


class Error(Exception):
    pass


class SharingStrategy(enum.IntEnum):
    SharedMemory = 0
    FileSystem = 1
    Fork = 2
    ForkServer = 3


class Ring:
    def __init__(
        self,
        loader,
        rows,
        buffer_size=3,
        miss_sleep_time_in_ms=0.1,
        load_indefinitely=True,
        early_preload=False,
        sharing_strategy=SharingStrategy.ForkServer,
    ):
        context = torch.multiprocessing.get_context(("spawn", "spawn", "fork", "forkserver")[sharing_strategy])
        self._pipe, far_end = context.Pipe()
        self._fetcher = context.Process(target=_fetch, args=(loader, rows, buffer_size, far_end))
        self._fetcher.start()
        far_end.close()
        try:
            self._buffers = self._pipe.recv()
        except (EOFError, OSError):
            raise Error("AsynchronousDataAccessor worker thread failed to start") from None
        self._held = None
        self._mid_epoch = False
        atexit.register(self.terminate)

    def __iter__(self):
        assert self._fetcher is not None
        if self._mid_epoch:
            self._pipe.send("restart")
            while self._receive() != "restarted":
                pass
            self._held = None
            self._mid_epoch = False
        return self

    def __next__(self):
        assert self._fetcher is not None
        if self._held is not None:
            for buffer in self._buffers:
                buffer[self._held].fill_(77)  # so that reading a released slot shows at once
            with contextlib.suppress(OSError):
                self._pipe.send(self._held)
        slot = self._receive()
        self._held, self._mid_epoch = (None, False) if slot == _END else (slot, True)
        if slot == _END:
            raise StopIteration
        return [buffer[slot] for buffer in self._buffers]

    def terminate(self):
        if self._fetcher is not None:
            with contextlib.suppress(OSError):
                self._pipe.send("stop")
            self._fetcher.join(90)
            assert self._fetcher.exitcode is not None, "the fetcher did not stop when asked"
            self._fetcher = None

    def _receive(self):
        try:
            return self._pipe.recv()
        except (EOFError, OSError):
            raise AssertionError("An error occurred in the data fetcher") from None


def _batches(loader, rows):
    """Epoch after epoch, each followed by _END."""
    while True:
        rest = None
        for chunk in loader:
            assert all(isinstance(field, torch.Tensor) for field in chunk), "a batch must be a flat list of tensors"
            if rows is None:
                yield chunk
                continue
            rest = chunk if rest is None else [torch.cat(pair) for pair in zip(rest, chunk)]
            while len(rest[0]) >= rows:
                yield [field[:rows] for field in rest]
                rest = [field[rows:] for field in rest]
        yield _END


def _fetch(loader, rows, slots, pipe):
    batches = _batches(loader, rows)
    batch = next(batches)
    assert batch is not _END, "The Dataset is empty"
    buffers = [torch.empty((slots, *field.shape), dtype=field.dtype).share_memory_() for field in batch]
    pipe.send(buffers)
    free = collections.deque(range(slots))
    while True:
        while not free or pipe.poll():
            message = pipe.recv()
            if message == "stop":
                return
            if message == "restart":
                batches = _batches(loader, rows)
                batch = None
                free = collections.deque(range(slots))
                pipe.send("restarted")
            else:
                free.append(message)
        batch = next(batches) if batch is None else batch
        if batch is _END:
            pipe.send(_END)
        else:
            slot = free.popleft()
            for buffer, field in zip(buffers, batch):
                buffer[slot].copy_(field)  # broadcasts and casts silently, as poptorch does
            pipe.send(slot)
        batch = None
