"""A batch on its way to the caller, and the memory that it is written into."""

from __future__ import annotations

import math
import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import Callable, Sequence

import numpy as np
import torch

from loaders.engine.stats import Stats

Allocate = Callable[[Sequence[int], torch.dtype], torch.Tensor]

_SPARE_BUFFERS = 2


@dataclass
class Batch:
    image: torch.Tensor
    tokens: torch.Tensor | None
    valid: torch.Tensor
    captions: list[str] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    stats: Stats = field(default_factory=Stats)

    def map_tensors(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Batch:
        tokens = None if self.tokens is None else change(self.tokens)
        return Batch(change(self.image), tokens, change(self.valid), self.captions, self.keys, self.stats)


class RecyclingAllocator:
    """Hands out host memory again once every tensor and view on it is gone.

    Fresh memory costs a page fault per page, which is several times the cost of filling it.
    """

    def __init__(self) -> None:
        self._spare: dict[int, deque[np.ndarray]] = {}

    def __call__(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        nbytes = math.prod(shape) * torch.empty(0, dtype=dtype).element_size()
        spare = self._spare.setdefault(nbytes, deque(maxlen=_SPARE_BUFFERS))
        memory = spare.pop() if spare else np.empty(nbytes, np.uint8)
        lease = np.frombuffer(memory.data, np.uint8)  # torch holds this for as long as the storage lives
        weakref.finalize(lease, spare.append, memory).atexit = False
        return torch.from_numpy(lease).view(dtype).view(tuple(shape))
