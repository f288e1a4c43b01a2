"""Delivers batches to a CUDA GPU, copying the next one while the model works on this one."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from collections import deque
from typing import Callable, Generator, NamedTuple, Sequence

import torch

from loaders.devices.cpu import HostDevice
from loaders.errors import DeviceError
from loaders.plan.steps import Position
from loaders.running.batch import Batch
from loaders.running.feed import Feed

log = logging.getLogger("loaders")

_STEPS_AHEAD = 2  # The host may be this far ahead of the GPU. Each such step keeps a batch in the GPU's memory.


def cuda_is_available() -> bool:
    """Whether torch finds a GPU.

    `torch.cuda.is_available()` would start the driver, and a process that forks later could not use it.
    """
    return torch.cuda.device_count() > 0


def wait_for_gpu() -> None:
    """Waits for the work that is queued on each GPU that this process has put anything on."""
    if not torch.cuda.is_initialized():
        return
    for index in range(torch.cuda.device_count()):
        if torch.cuda.memory_reserved(index):
            torch.cuda.synchronize(index)


def use_local_gpu() -> None:
    """Makes this rank's GPU the current one. A launcher only numbers the ranks, and selects no device."""
    rank = local_rank()
    if rank is not None and cuda_is_available():
        torch.cuda.set_device(rank % torch.cuda.device_count())


def local_rank() -> int | None:
    """Returns this process's rank on its machine, if a launcher has told it."""
    for name in ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"):
        text = os.environ.get(name, "")
        if text.isdecimal():
            return int(text)
    return None


class CudaDevice(HostDevice):
    """The adapter for one GPU. With no index, that is the current one when a loop begins.

    A batch takes three steps:

    1. Workers fill it in pinned memory, with its pixels as uint8.
    2. It is copied and converted on a side stream. If it is ready in time, that starts before the batch before it is
       handed over.
    3. At its handover, the caller's stream is made to wait for that work.
    """

    converts_pixels = True

    def __init__(self, index: int | None) -> None:
        if not cuda_is_available():
            raise DeviceError(f"device cuda was asked for, but torch {torch.__version__} finds no CUDA GPU")
        if index is not None and index >= torch.cuda.device_count():
            raise DeviceError(f"device cuda:{index} was asked for, but torch finds {torch.cuda.device_count()} GPUs")
        self._index = index
        self._has_warned = False
        self.name = "cuda" if index is None else f"cuda:{index}"

    def _stream(self, feed: Feed, start: Position) -> Generator[Batch, None, None]:
        copier = _Copier(self._chosen_index(), feed.finish_on_device)
        with contextlib.closing(feed.for_transfer.fill(feed.slots_onward(start), copier.allocate_pinned)) as staged:
            copies = map(copier.start, staged)
            current = next(copies, None)
            while current is not None:
                try:
                    upcoming = next(copies, None) if current.batch.next_is_ready else None
                except Exception:
                    yield copier.hand_over(current)  # The failure belongs to the step after this one.
                    raise
                yield copier.hand_over(current)
                del current
                copier.wait_for_earlier_steps()
                current = upcoming or next(copies, None)

    def _chosen_index(self) -> int:
        """Returns the GPU's index, and warns once if a rank seems to use GPU 0 by oversight.

        It is looked up late, since a script may call `torch.cuda.set_device()` after building the loader.
        """
        if self._index is not None:
            return self._index
        index = torch.cuda.current_device()
        gpu_of_rank = (local_rank() or 0) % torch.cuda.device_count()
        if index == 0 and gpu_of_rank != 0 and not self._has_warned:
            self._has_warned = True
            log.warning(
                'device "cuda" means GPU 0 here, but this is local rank %d. Call torch.cuda.set_device(%d) first, or '
                'ask for "cuda:%d"',
                local_rank(), gpu_of_rank, gpu_of_rank,
            )  # fmt: skip
        return index


@functools.lru_cache(maxsize=None)
def _side_stream(index: int) -> torch.cuda.Stream:
    """Returns the stream that copies to a GPU.

    There is only one, since torch keeps freed memory for the stream that allocated it. Each new one would strand some.
    """
    return torch.cuda.Stream(torch.device("cuda", index))


class _Copy(NamedTuple):
    """A batch on its way to the GPU."""

    batch: Batch
    ready: torch.cuda.Event  # marks the end of its copying and converting


class _Copier:
    """Moves one run of batches to a GPU.

    Everything runs under `torch.cuda.device`, or else every rank would open a context on GPU 0.
    """

    def __init__(self, index: int, finish: Callable[[Batch], None]) -> None:
        self._device = torch.device("cuda", index)
        self._finish = finish
        with torch.cuda.device(self._device):
            self._side_stream = _side_stream(index)
        self._steps: deque[torch.cuda.Event] = deque()  # Each marks the end of the work that a step has queued.

    def allocate_pinned(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Returns pinned host memory.

        torch caches pinned blocks, and reuses one only after the copies that read it have finished.
        """
        with torch.cuda.device(self._device):
            return torch.empty(tuple(shape), dtype=dtype, device="cpu", pin_memory=True)

    def start(self, staged: Batch) -> _Copy:
        """Queues the copying and converting of a batch on the side stream."""
        with torch.cuda.device(self._device), torch.cuda.stream(self._side_stream):
            batch = staged.map_tensors(lambda tensor: tensor.to(self._device, non_blocking=True))
            self._finish(batch)
            return _Copy(batch, self._side_stream.record_event())

    def hand_over(self, copy: _Copy) -> Batch:
        """Returns a batch that work on the caller's stream may use."""
        batch, ready = copy
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(ready)

        def claim(tensor: torch.Tensor) -> torch.Tensor:
            # Without this, the side stream may reuse the memory while the model's queued kernels still read it.
            tensor.record_stream(stream)
            return tensor

        return batch.map_tensors(claim)

    def wait_for_earlier_steps(self) -> None:
        """Waits until the GPU is at most `_STEPS_AHEAD` steps behind.

        A loop that never reads a result would otherwise run hundreds of batches ahead of the GPU.
        """
        with torch.cuda.device(self._device):
            self._steps.append(torch.cuda.current_stream(self._device).record_event())
            if len(self._steps) > _STEPS_AHEAD:
                self._steps.popleft().synchronize()
