"""The host memory that batches are written into: how it is handed out, and how NumPy sees it."""

from __future__ import annotations

import functools
import math
import weakref
from collections import deque
from typing import Callable, Sequence

import numpy as np
import torch

Allocate = Callable[[Sequence[int], torch.dtype], torch.Tensor]
_NUMPY_TYPES = {torch.uint8: np.uint8, torch.float32: np.float32, torch.int64: np.int64, torch.bool: np.bool_}
_SPARE_BUFFERS = 4
_CACHE_LINE = 64
_SMALLEST_RECYCLED = 1 << 16  # bytes
_LARGEST_ROUNDED_UP = 1 << 30
_LARGE_BLOCK = 30 << 20  # glibc learns from blocks of up to 32 MiB


@functools.lru_cache(maxsize=None)
def item_bytes(dtype: torch.dtype) -> int:
    return torch.empty(0, dtype=dtype, device="cpu").element_size()


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """Returns a view of a host tensor. NumPy has no bfloat16, so those items are seen as integers."""
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.view(torch.int16)
    return tensor.numpy()


@functools.lru_cache(maxsize=None)
def array_type(dtype: torch.dtype) -> np.dtype:
    """Returns the type that `as_array` gives such a tensor's items."""
    return as_array(torch.empty(0, dtype=dtype, device="cpu")).dtype


def as_bytes(tensor: torch.Tensor) -> np.ndarray:
    """Returns a host tensor's bytes in order, as a view if it is contiguous."""
    plain = tensor.detach().resolve_conj().contiguous()
    flat = plain.as_strided((tensor.numel(),), (1,))  # A lone item has any stride.
    return flat.view(torch.uint8).numpy()


def widened(array: np.ndarray) -> np.ndarray:
    """Returns an array of signed integers as int64, and any other as it is.

    On Windows, NumPy 1 gives Python's whole numbers 32 bits, so their products and hashes would differ there.
    """
    return array.astype(np.int64, copy=False) if array.dtype.kind == "i" else array


@functools.lru_cache(maxsize=None)
def keep_freed_memory() -> None:
    """Stops glibc from handing a picture's memory back to the system, only to fault it in again for the next one.

    That took a third of a PNG's time. glibc keeps up to twice the largest block that it has seen freed, for each thread
    of the whole process. This block is never touched, so it costs nothing. Freeing any large tensor does the same.
    """
    np.empty(_LARGE_BLOCK, np.uint8)


def allocate_fresh(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Returns an uninitialised host tensor in new memory."""
    if dtype in _NUMPY_TYPES:  # Every torch call gives up the GIL, and then waits to get it back.
        return torch.from_numpy(np.empty(shape, _NUMPY_TYPES[dtype]))
    return torch.empty(tuple(shape), dtype=dtype, device="cpu")


class RecyclingAllocator:
    """Hands out host memory again once every tensor and view on it is gone.

    Fresh memory costs a page fault per page, which is several times the cost of filling it.
    """

    def __init__(self) -> None:
        self._spare: dict[int, deque[np.ndarray]] = {}  # by their capacity in bytes

    def __call__(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        nbytes = math.prod(shape) * item_bytes(dtype)
        if nbytes < _SMALLEST_RECYCLED:
            return allocate_fresh(shape, dtype)
        capacity = nbytes
        if nbytes < _LARGEST_ROUNDED_UP:
            # A power of two lets buckets of about one size share their buffers. Untouched pages cost nothing.
            capacity = 1 << (nbytes - 1).bit_length()
        spare = self._spare.get(capacity)
        if spare is None:
            # Tasks may have grown, so the buffers of smaller sizes are let go of. Those still needed are made again.
            self._spare = {size: buffers for size, buffers in list(self._spare.items()) if size > capacity}
            spare = self._spare[capacity] = deque(maxlen=_SPARE_BUFFERS)
        memory = spare.pop() if spare else _aligned(capacity)
        lease = np.frombuffer(memory.data, np.uint8, nbytes)  # torch holds this for as long as the storage lives.
        finalizer = weakref.finalize(lease, _give_back, memory, weakref.ref(spare))
        finalizer.atexit = False
        if dtype in _NUMPY_TYPES:
            return torch.from_numpy(lease.view(_NUMPY_TYPES[dtype]).reshape(shape))
        return torch.from_numpy(lease).view(dtype).view(tuple(shape))


def _give_back(memory: np.ndarray, spare_reference: Callable[[], deque[np.ndarray] | None]) -> None:
    """Adds a buffer to the spare ones, if those are still there.

    The reference is weak, so that a batch that the user keeps does not keep the spare buffers too.
    """
    spare = spare_reference()
    if spare is not None:
        spare.append(memory)


def rows_of(tensor: torch.Tensor, rows: np.ndarray, cut: slice, allocate: Allocate) -> torch.Tensor:
    """Returns one batch's part of a tensor that several batches share. `rows` is the same part of its array."""
    if not isinstance(allocate, RecyclingAllocator):
        return tensor[cut]  # torch must know whose pinned memory a copy reads.
    # A view would be saved with all of its neighbours, and count their changes as its own.
    part = torch.from_numpy(rows)
    return part if part.dtype == tensor.dtype else part.view(tensor.dtype)


def _aligned(nbytes: int) -> np.ndarray:
    """Returns new memory that starts on a cache line.

    At malloc's offset of 16 bytes, copying from a page is six times slower on some AMD processors.
    """
    memory = np.empty(nbytes + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + nbytes]
