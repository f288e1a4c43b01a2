"""A batch on its way to the caller, and the memory that it is written into."""

from __future__ import annotations

import math
import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple, Sequence, Tuple, Union

import numpy as np
import torch

from loaders.engine.stats import Stats
from loaders.tensors import item_bytes

Allocate = Callable[[Sequence[int], torch.dtype], torch.Tensor]
EntryName = Union[str, Tuple[str, str]]  # a pair is an entry within an entry, such as one tokenizer's tokens

CONDITIONING = ("original_size", "crop_offset", "target_size")
RESERVED_NAMES = (
    "caption",
    "key",
    "valid",
    "tokens",
    "attention_mask",
    "caption_dropped",
    "source_index",
    *CONDITIONING,
)

_NUMPY_TYPES = {torch.uint8: np.uint8, torch.float32: np.float32, torch.int64: np.int64, torch.bool: np.bool_}
_SPARE_BUFFERS = 4
_CACHE_LINE = 64
_RECYCLED_BYTES = range(1 << 16, 1 << 30)


class Entry(NamedTuple):
    """One row of one of a batch's tensors."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * item_bytes(self.dtype)


def text_entry(kind: str, tokenizer_name: str) -> EntryName:
    return (kind, tokenizer_name) if tokenizer_name else kind


@dataclass
class Batch:
    tensors: dict[EntryName, torch.Tensor]
    captions: list[str] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    stats: Stats = field(default_factory=Stats)
    damage: dict[int, dict[str, str]] = field(default_factory=dict)  # row -> the samples that it passed over, and why
    unencoded: dict[tuple[str, int], Any] = field(default_factory=dict)  # (cache, row) -> what its encoder needs
    _arrays: dict[EntryName, np.ndarray] = field(default_factory=dict, init=False, repr=False)

    def array(self, name: EntryName) -> np.ndarray:
        """A host tensor, as NumPy sees it."""
        if name not in self._arrays:
            self._arrays[name] = self.tensors[name].numpy()
        return self._arrays[name]

    @property
    def nbytes(self) -> int:
        return sum([tensor.numel() * tensor.element_size() for tensor in self.tensors.values()])

    def map_tensors(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Batch:
        tensors = {name: change(tensor) for name, tensor in self.tensors.items()}
        return Batch(tensors, self.captions, self.keys, self.stats, self.damage)

    def without_tensors(self) -> Batch:
        return Batch({}, self.captions, self.keys, self.stats, self.damage, self.unencoded)

    def absorb(self, part: Batch, rows: range) -> None:
        """Takes over what another process noted of some rows."""
        self.captions[rows.start : rows.stop], self.keys[rows.start : rows.stop] = part.captions, part.keys
        self.damage.update({rows[row]: met for row, met in part.damage.items()})
        self.unencoded.update({(kind, rows[row]): each for (kind, row), each in part.unencoded.items()})

    def take_unencoded(self, kind: str) -> dict[int, Any]:
        return {row: self.unencoded.pop((kind, row)) for each, row in sorted(self.unencoded) if each == kind}

    def as_dict(self) -> dict[str, Any]:
        entries: dict[str, Any] = {"caption": self.captions, "key": self.keys}
        for name, tensor in self.tensors.items():
            if isinstance(name, str):
                entries[name] = tensor
            else:
                entries.setdefault(name[0], {})[name[1]] = tensor
        return entries

    def as_pair(self) -> list[torch.Tensor]:
        return [self.tensors["tokens"], self.tensors["image"]]


def allocate_fresh(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    if dtype in _NUMPY_TYPES:  # every torch call gives up the GIL, and then waits to get it back
        return torch.from_numpy(np.empty(shape, _NUMPY_TYPES[dtype]))
    return torch.empty(tuple(shape), dtype=dtype, device="cpu")


class RecyclingAllocator:
    """Hands out host memory again once every tensor and view on it is gone.

    Fresh memory costs a page fault per page, which is several times the cost of filling it.
    """

    def __init__(self) -> None:
        self._spare: dict[int, deque[np.ndarray]] = {}

    def __call__(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        nbytes = math.prod(shape) * item_bytes(dtype)
        if nbytes < _RECYCLED_BYTES.start:
            return allocate_fresh(shape, dtype)
        # Buckets of about one size share their buffers. Pages that are never touched cost nothing.
        capacity = 1 << (nbytes - 1).bit_length() if nbytes in _RECYCLED_BYTES else nbytes
        spare = self._spare.setdefault(capacity, deque(maxlen=_SPARE_BUFFERS))
        memory = spare.pop() if spare else _aligned(capacity)
        lease = np.frombuffer(memory.data, np.uint8, nbytes)  # torch holds this for as long as the storage lives
        weakref.finalize(lease, spare.append, memory).atexit = False
        if dtype in _NUMPY_TYPES:
            return torch.from_numpy(lease.view(_NUMPY_TYPES[dtype]).reshape(shape))
        return torch.from_numpy(lease).view(dtype).view(tuple(shape))


def _aligned(nbytes: int) -> np.ndarray:
    """At malloc's offset of 16 bytes, copying from a page is six times slower on some AMD processors."""
    memory = np.empty(nbytes + _CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % _CACHE_LINE :][:nbytes]
