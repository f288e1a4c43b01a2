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
    def _noise(self) -> np.ndarray:
        """The bytes of pixel values in the output's dtype, a row for each value."""
        words = -(-(_WINDOW_STARTS + math.prod(self.pixels.shape)) // 8)
        levels = mix(epoch_key(0, 0, Purpose.PIXELS), np.arange(words)).view(np.uint8)
        return self.pixels.from_bytes(torch.from_numpy(levels))[:, None].view(torch.uint8).numpy()

    def filler(self, slots: Slots, batch: Batch) -> FillRows:
        noise = self._noise
        starts = (uniform(slots.seeds, Purpose.PIXELS)[:, 0] * _WINDOW_STARTS).astype(np.int64).tolist()
        images = batch.image.view(torch.uint8).numpy().reshape(len(slots), -1, noise.shape[1])
        batch.keys[:] = [f"{self.label}/{sample}" for sample in slots.samples.tolist()]
        if batch.tokens is not None:
            batch.tokens.numpy()[:] = uniform(slots.seeds, Purpose.TOKENS, batch.tokens.shape[1]) * self.vocab_size

        def fill(rows: range) -> Stats:
            start = perf_counter()
            for row in rows:
                images[row] = noise[starts[row] : starts[row] + images.shape[1]]
            return Stats(generate=perf_counter() - start)

        return fill
