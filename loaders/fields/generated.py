"""The field of random pictures and tokens, for measuring throughput."""

from __future__ import annotations

import dataclasses
from functools import cached_property
from time import perf_counter
from typing import Any, Mapping, NamedTuple

import numpy as np
import torch

from loaders.fields.details import CONDITIONING
from loaders.fields.field import Entry, Field
from loaders.fields.rows import Name, Rows
from loaders.fields.text import text_entries, text_name
from loaders.images.crop import Size
from loaders.images.format import PixelFormat
from loaders.plan.randomness import Purpose, epoch_key, mix, uniform
from loaders.sources.synthetic import RandomData

_WINDOW_STARTS = 1 << 20


class RandomText(NamedTuple):
    length: int
    vocab_size: int


@dataclasses.dataclass
class Generated(Field):
    """Each image is a window at a random place in one strip of noise, so making it is one memory copy."""

    source: RandomData
    size: Size
    pixels: PixelFormat
    texts: Mapping[str, RandomText]
    details: bool

    def __post_init__(self) -> None:
        self.pixel_formats = {"image": self.pixels}

    def entries(self, shape: Any) -> dict[Name, Entry]:
        entries: dict[Name, Entry] = {"image": Entry((3, *shape), self.pixels.dtype)}
        if self.details:
            entries.update(dict.fromkeys(CONDITIONING, Entry((2,), torch.int64)))
        return {**entries, **text_entries({name: text.length for name, text in self.texts.items()}, self.details)}

    def fingerprint(self) -> dict[str, Any]:
        return {
            "dataset": f"{len(self.source)} {self.source.label} samples",
            "vocab_size": [text.vocab_size for text in self.texts.values()],
            "text_len": [text.length for text in self.texts.values()],
        }

    def for_transfer(self) -> Field:
        return dataclasses.replace(self, pixels=self.pixels.as_bytes())

    @cached_property
    def _windows(self) -> torch.Tensor:
        items = 3 * self.size.height * self.size.width
        levels = mix(epoch_key(0, 0, Purpose.RANDOM_DATA), np.arange(-(-(_WINDOW_STARTS + items) // 8))).view(np.uint8)
        strip = levels if self.pixels.normalize else self.pixels.values[0][levels]  # A window's channels lie anywhere.
        return torch.from_numpy(strip).unfold(0, items, 1)

    def fill(self, rows: Rows) -> None:
        start, lengths = perf_counter(), [1, *(text.length for text in self.texts.values())]
        draws = uniform(rows.slots.seeds, Purpose.RANDOM_DATA, sum(lengths))
        image_draws, *text_draws, _ = np.hsplit(draws, np.cumsum(lengths))
        values: dict[Name, Any] = {"original_size": self.size, "target_size": self.size, "crop_offset": 0}
        values.update({"caption": "", "caption_dropped": False})
        for (name, text), own in zip(self.texts.items(), text_draws):
            values.update({text_name("tokens", name): own * text.vocab_size, text_name("attention_mask", name): 1})
        for entry in values.keys() & rows.arrays.keys():
            rows.arrays[entry][:] = values[entry]
        starts = torch.from_numpy((image_draws[:, 0] * _WINDOW_STARTS).astype(np.int64))
        # It is one call for all the rows, since a row is copied in less time than the GIL takes to change hands.
        images = rows.arrays["image"]
        if self.pixels.normalize:
            self.pixels.write(self._windows[starts].numpy().reshape(images.shape), images)
        else:
            torch.index_select(self._windows, 0, starts, out=torch.from_numpy(images.reshape(len(rows), -1)))
        rows.stats.generate += perf_counter() - start
