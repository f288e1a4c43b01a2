"""Fills batches from an index of files: read, decode, resize, tokenize."""

from __future__ import annotations

import dataclasses
import itertools
import logging
from time import perf_counter
from typing import Any, Iterator, NamedTuple

import numpy as np

from loaders.engine.batch import Batch
from loaders.engine.producer import FillRows, Producer
from loaders.engine.stats import Stats
from loaders.errors import DamagedContent, DatasetError, LoaderError, SampleError
from loaders.images.crop import Crop
from loaders.images.decode import MAX_IMAGE_BYTES, decode_region, decode_upright
from loaders.images.format import PixelFormat
from loaders.images.resize import resize_region
from loaders.images.transform import Transform, apply_transform, fit_transformed
from loaders.plan.randomness import Purpose, mix, substitutes, uniform
from loaders.plan.steps import Slots
from loaders.sources.captions import CaptionReader, Captions
from loaders.sources.index import Index
from loaders.storage.files import read_file
from loaders.tokenizers.encoder import TextEncoder

log = logging.getLogger("loaders")

MAX_SUBSTITUTES = 200


class _Choices(NamedTuple):
    """One slot's randomness. A substitute inherits it."""

    caption: float
    crop: list[float]
    transform: int


@dataclasses.dataclass
class FileProducer(Producer):
    index: Index
    pixels: PixelFormat
    text: TextEncoder | None
    crop: Crop
    captions: Captions
    transform: Transform | None = None
    substitute_next: bool = False  # the following sample stands in for a damaged one, not a hashed choice

    def __post_init__(self) -> None:
        self.size = len(self.index)
        self.text_len = self.text.length if self.text else None
        self.damaged: dict[str, str] = {}
        self._caption_reader = CaptionReader()

    def fingerprint(self) -> dict[str, Any]:
        return {
            "dataset": f"{self.size} pairs, names {self.index.fingerprint}",
            "tokenizer": self.text.fingerprint() if self.text else None,
            "crop": dataclasses.asdict(self.crop),
            "captions.lines": self.captions.lines,
            "transform": self.transform is not None,
        }

    def for_transfer(self) -> Producer:
        return self if self.transform else super().for_transfer()  # a transform may return floats

    def filler(self, slots: Slots, batch: Batch) -> FillRows:
        caption_draws = uniform(slots.seeds, Purpose.CAPTION)
        crop_draws = uniform(slots.seeds, Purpose.CROP, self.crop.draws_needed)
        transform_seeds = mix(slots.seeds, Purpose.TRANSFORM)

        def fill(rows: range) -> Stats:
            stats, samples = Stats(), []
            for row in rows:
                choices = _Choices(caption_draws.item(row), crop_draws[row].tolist(), transform_seeds.item(row))
                candidates = self._candidates(slots.samples.item(row), slots.seeds.item(row))
                samples.append(self._fill_row(batch, row, candidates, choices, stats))
            # Apart from decoding, which flushes the CPU's caches: tokenizing in a run is several times faster.
            if self.text is not None and batch.tokens is not None:
                start = perf_counter()
                for row, tokens, sample in zip(rows, batch.tokens.numpy()[rows.start :], samples):
                    stats.truncated += self._tokenize(self.text, batch.captions[row], sample, tokens)
                stats.tokenize += perf_counter() - start
            return stats

        return fill

    def _candidates(self, sample: int, slot_seed: int) -> Iterator[int]:
        yield sample
        if self.substitute_next:
            others: Iterator[int] = itertools.chain(range(sample + 1, self.size), range(sample))
        else:
            others = (other for other in substitutes(slot_seed, self.size) if other != sample)
        yield from itertools.islice(others, MAX_SUBSTITUTES)

    def _fill_row(self, batch: Batch, row: int, candidates: Iterator[int], choices: _Choices, stats: Stats) -> int:
        """Writes the first candidate that is not damaged, and returns it."""
        problems: list[str] = []
        for sample in candidates:
            key = self.index.images[sample]
            path = self.index.caption_path(sample)
            try:
                start = perf_counter()
                caption = self.captions.choose(self._caption_reader.lines(path), choices.caption)
                path = self.index.image_path(sample)
                data = read_file(path, MAX_IMAGE_BYTES)
                stats.read += perf_counter() - start
                pixels = self._picture(data, choices, stats)
                start = perf_counter()
                self.pixels.write(pixels, batch.image, row)
                stats.write += perf_counter() - start
            except DamagedContent as damage:
                problems.append(f"{path}: {damage}")
                if self.damaged.setdefault(key, problems[-1]) is problems[-1]:  # atomic, so it is logged once
                    log.warning("replacing a damaged sample: %s", problems[-1])
            except LoaderError:
                raise
            except Exception as error:
                raise self._failure(sample, error) from error
            else:
                batch.keys[row], batch.captions[row] = key, caption
                stats.replaced += bool(problems)
                return sample
        raise DatasetError(f"{len(problems)} samples in a row are damaged, starting with {problems[0]}")

    def _picture(self, data: bytes, choices: _Choices, stats: Stats) -> np.ndarray:
        size = self.pixels.size
        start = perf_counter()
        if self.transform is None:
            region = decode_region(data, lambda picture: self.crop.box(picture, size, choices.crop), size)
            decoded = transformed = perf_counter()
            pixels = resize_region(region, size)
        else:
            pixels = decode_upright(data)
            decoded = perf_counter()
            pixels = apply_transform(self.transform, pixels, choices.transform)
            transformed = perf_counter()
            stats.transform += transformed - decoded
            pixels = fit_transformed(pixels, self.crop, choices.crop, self.pixels)
        stats.decode += decoded - start
        stats.resize += perf_counter() - transformed
        return pixels[:, ::-1] if self.crop.flips(choices.crop) else pixels

    def _tokenize(self, text: TextEncoder, caption: str, sample: int, tokens: np.ndarray) -> bool:
        """Fills one row of tokens, and says whether the caption was cut."""
        try:
            ids, truncated = text.encode(caption, self.index.caption_path(sample))
            tokens[: len(ids)] = ids
        except LoaderError:
            raise
        except Exception as error:
            raise self._failure(sample, error) from error
        tokens[len(ids) :] = text.pad_id
        return truncated

    def _failure(self, sample: int, error: Exception) -> SampleError:
        return SampleError(f"sample {self.index.image_path(sample)}: {type(error).__name__}: {error}")
