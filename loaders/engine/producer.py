"""The interface of whatever fills batches."""

from __future__ import annotations

import abc
import copy
from typing import Any, Callable

import torch

from loaders.engine.batch import Allocate, Batch
from loaders.engine.stats import Stats
from loaders.images.format import PixelFormat
from loaders.plan.steps import Slots

FillRows = Callable[[range], Stats]


class Producer(abc.ABC):
    """Picklable and safe on many threads. A row's content depends on its slot alone."""

    size: int
    pixels: PixelFormat
    text_len: int | None
    rows_per_task = 4
    repeats_one_batch = False

    @abc.abstractmethod
    def filler(self, slots: Slots, batch: Batch) -> FillRows:
        """Draws the whole batch's randomness, and returns the function that workers call on its rows."""

    @abc.abstractmethod
    def fingerprint(self) -> dict[str, Any]:
        """The data and settings that saved state must match, as plain JSON values."""

    @property
    def row_bytes(self) -> int:
        return self.pixels.nbytes + 8 * (self.text_len or 0)

    def for_transfer(self) -> Producer:
        """The same samples in uint8, where a device can finish converting them."""
        twin = copy.copy(self)
        twin.pixels = self.pixels.as_bytes()
        return twin

    def empty_batch(self, slots: Slots, allocate: Allocate) -> Batch:
        rows = len(slots)
        with torch.inference_mode(False):  # other threads cannot write to inference tensors
            image = allocate((rows, *self.pixels.shape), self.pixels.dtype)
            tokens = None if self.text_len is None else allocate((rows, self.text_len), torch.int64)
            valid = allocate((rows,), torch.bool)
        valid.numpy()[:] = slots.valid
        return Batch(image, tokens, valid, [""] * rows, [""] * rows, Stats(samples=rows))
