"""The field of random pictures and tokens, for measuring throughput."""

from __future__ import annotations

import dataclasses
import math
from functools import cached_property
from time import perf_counter
from typing import Any, Mapping, NamedTuple

import numpy as np
import torch

from loaders.fields.details import CONDITIONING
from loaders.fields.field import Entry, Field
from loaders.fields.rows import Arrays, Name, Rows
from loaders.fields.text import text_entries, text_name
from loaders.images.crop import Size
from loaders.images.format import PixelFormat
from loaders.plan.randomness import Purpose, epoch_key, mix, uniform
from loaders.sources.synthetic import RandomData

_WINDOW_STARTS = 1 << 20


class RandomText(NamedTuple):
    """The form of one tokenizer's random tokens."""

    length: int
    vocab_size: int


@dataclasses.dataclass
class Generated(Field):
    """Delivers all the entries of random data.

    Each image is a window at a random offset in one strip of noise, so making it is one memory copy.
    """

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
        """A view of the strip, with a row for each image that it holds."""
        image_length = 3 * self.size.height * self.size.width
        words = math.ceil((_WINDOW_STARTS + image_length) / 8)
        strip = mix(epoch_key(0, 0, Purpose.RANDOM_DATA), np.arange(words)).view(np.uint8)
        # A window's channels lie anywhere, so values that differ by channel must be converted later.
        if not self.pixels.normalize:
            strip = self.pixels.values[0][strip]
        return torch.from_numpy(strip).unfold(0, image_length, 1)

    def fill(self, rows: Rows) -> None:
        start = perf_counter()
        draws = uniform(rows.slots.seeds, Purpose.RANDOM_DATA, 1 + sum(text.length for text in self.texts.values()))
        self._fill_images(rows.arrays["image"], draws[:, 0])
        self._fill_texts(rows.arrays, draws[:, 1:])
        if self.details:
            rows.arrays["original_size"][:] = self.size
            rows.arrays["target_size"][:] = self.size
            rows.arrays["crop_offset"][:] = 0
            rows.arrays["caption_dropped"][:] = False
        rows.stats.generate += perf_counter() - start

    def _fill_images(self, images: np.ndarray, draws: np.ndarray) -> None:
        """Copies all rows in one call, since a row takes less time than the GIL takes to change hands."""
        starts = torch.from_numpy((draws * _WINDOW_STARTS).astype(np.int64))
        if self.pixels.normalize:
            self.pixels.write(self._windows[starts].numpy().reshape(images.shape), images)
        else:
            torch.index_select(self._windows, 0, starts, out=torch.from_numpy(images.reshape(len(images), -1)))

    def _fill_texts(self, arrays: Arrays, draws: np.ndarray) -> None:
        arrays["caption"][:] = ""
        for name, text in self.texts.items():
            arrays[text_name("tokens", name)][:] = draws[:, : text.length] * text.vocab_size
            draws = draws[:, text.length :]
            if self.details:
                arrays[text_name("attention_mask", name)][:] = 1
