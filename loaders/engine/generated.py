"""Fills batches with random samples."""

from __future__ import annotations

import dataclasses
from functools import cached_property
from time import perf_counter
from typing import Any, Mapping, NamedTuple

import numpy as np
import torch

from loaders.engine.batch import Batch, Entry, EntryName, text_entry
from loaders.engine.pictures import Pictures
from loaders.engine.producer import FillRows, Producer, caption_entries
from loaders.engine.stats import Stats
from loaders.images.crop import Crop, Size
from loaders.images.format import PixelFormat
from loaders.plan.arrangement import Arrangement
from loaders.plan.randomness import Purpose, epoch_key, mix, uniform
from loaders.plan.steps import Slots
from loaders.sources.synthetic import RandomData, SyntheticData

_WINDOW_STARTS = 1 << 20


class RandomText(NamedTuple):
    length: int
    vocab_size: int


@dataclasses.dataclass
class RandomProducer(Producer):
    """Each image is a window at a random place in one strip of noise, so making it is one memory copy."""

    source: RandomData
    size: Size
    pixels: PixelFormat
    texts: Mapping[str, RandomText]
    details: bool = False
    rows_per_task = 32

    def __post_init__(self) -> None:
        self.arrangement = Arrangement.plain(len(self.source), self.size)
        self.repeats_one_batch = isinstance(self.source, SyntheticData)

    @property
    def pixel_formats(self) -> Mapping[str, PixelFormat]:
        return {"image": self.pixels}

    def entries(self, bucket: int) -> dict[EntryName, Entry]:
        return {
            **Pictures(self.pixel_formats, Crop()).entries(self.size, self.details),
            **caption_entries({name: text.length for name, text in self.texts.items()}, self.details),
        }

    def fingerprint(self) -> dict[str, Any]:
        return {
            "dataset": f"{len(self.source)} {self.source.label} samples",
            "vocab_size": [text.vocab_size for text in self.texts.values()],
            "text_len": [text.length for text in self.texts.values()],
        }

    def for_transfer(self) -> Producer:
        return dataclasses.replace(self, pixels=self.pixels.as_bytes())

    @cached_property
    def _noise(self) -> torch.Tensor:
        words = -(-(_WINDOW_STARTS + 3 * self.size.height * self.size.width) // 8)
        levels = mix(epoch_key(0, 0, Purpose.RANDOM_DATA), np.arange(words)).view(np.uint8)
        return self.pixels.from_bytes(torch.from_numpy(levels))

    def filler(self, slots: Slots, batch: Batch) -> FillRows:
        images = batch.tensors["image"].view(len(slots), -1)
        windows = self._noise.unfold(0, images.shape[1], 1)
        lengths = [1, *(text.length for text in self.texts.values())]
        image_draws, *text_draws, _ = np.hsplit(
            uniform(slots.seeds, Purpose.RANDOM_DATA, sum(lengths)), np.cumsum(lengths)
        )
        starts = torch.from_numpy((image_draws[:, 0] * _WINDOW_STARTS).astype(np.int64))
        batch.keys[:] = [f"{self.source.label}/{sample}" for sample in slots.samples.tolist()]
        values: dict[EntryName, Any] = {"original_size": self.size, "target_size": self.size}
        values.update({"crop_offset": 0, "caption_dropped": False, "source_index": 0})
        for (name, text), draws in zip(self.texts.items(), text_draws):
            values.update({text_entry("tokens", name): draws * text.vocab_size, text_entry("attention_mask", name): 1})
        for entry in values.keys() & batch.tensors.keys():
            batch.tensors[entry].numpy()[:] = values[entry]

        def fill(rows: range) -> Stats:
            start = perf_counter()
            # One call for all the rows: a row is copied in less time than the GIL takes to change hands.
            torch.index_select(windows, 0, starts[rows.start : rows.stop], out=images[rows.start : rows.stop])
            return Stats(generate=perf_counter() - start)

        return fill
