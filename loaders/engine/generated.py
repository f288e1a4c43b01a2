"""Fills batches with random samples."""

from __future__ import annotations

import math
from functools import cached_property
from time import perf_counter
from typing import Any

import numpy as np
import torch

from loaders.engine.batch import Batch
from loaders.engine.producer import FillRows, Producer
from loaders.engine.stats import Stats
from loaders.images.format import PixelFormat
from loaders.plan.randomness import Purpose, epoch_key, mix, uniform
from loaders.plan.steps import Slots
from loaders.sources.synthetic import RandomData, SyntheticData

_WINDOW_STARTS = 1 << 20


class RandomProducer(Producer):
    """Each image is a window at a random place in one strip of noise, so making it is one memory copy."""

    rows_per_task = 32

    def __init__(self, source: RandomData, pixels: PixelFormat, text_len: int | None, vocab_size: int) -> None:
        self.size = len(source)
        self.pixels = pixels
        self.text_len = text_len
        self.vocab_size = vocab_size
        self.label = source.label
        self.repeats_one_batch = isinstance(source, SyntheticData)

    def fingerprint(self) -> dict[str, Any]:
        return {"dataset": f"{self.size} {self.label} samples", "vocab_size": self.vocab_size}

    def for_transfer(self) -> Producer:
        twin = super().for_transfer()
        vars(twin).pop("_noise", None)
        return twin

    @cached_property
    def _noise(self) -> torch.Tensor:
        words = -(-(_WINDOW_STARTS + math.prod(self.pixels.shape)) // 8)
        levels = mix(epoch_key(0, 0, Purpose.RANDOM_DATA), np.arange(words)).view(np.uint8)
        return self.pixels.from_bytes(torch.from_numpy(levels))

    def filler(self, slots: Slots, batch: Batch) -> FillRows:
        images = batch.image.view(len(slots), -1)
        windows = self._noise.unfold(0, images.shape[1], 1)
        draws = uniform(slots.seeds, Purpose.RANDOM_DATA, 1 + (self.text_len or 0))
        starts = torch.from_numpy((draws[:, 0] * _WINDOW_STARTS).astype(np.int64))
        batch.keys[:] = [f"{self.label}/{sample}" for sample in slots.samples.tolist()]
        if batch.tokens is not None:
            batch.tokens.numpy()[:] = draws[:, 1:] * self.vocab_size

        def fill(rows: range) -> Stats:
            start = perf_counter()
            # One call for all the rows: a row is copied in less time than the GIL takes to change hands.
            torch.index_select(windows, 0, starts[rows.start : rows.stop], out=images[rows.start : rows.stop])
            return Stats(generate=perf_counter() - start)

        return fill
