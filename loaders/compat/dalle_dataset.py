"""DALL-E's `TextImageDataset`."""

from __future__ import annotations

import os
from collections import Counter
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from PIL import Image

from loaders.compat.sampler import SeededIndex
from loaders.engine.files import FileProducer
from loaders.engine.generated import RandomProducer
from loaders.engine.producer import Producer
from loaders.engine.threads import fill_batches
from loaders.errors import DamagedContent, SettingError
from loaders.images.crop import Crop
from loaders.images.format import PixelFormat
from loaders.images.pillow import rgb_pixels
from loaders.images.transform import Transform, fit_transformed
from loaders.plan.steps import Slots
from loaders.sources.captions import Captions, every_caption
from loaders.sources.folder import open_folder
from loaders.sources.index import Index
from loaders.sources.synthetic import GeneratedData, RandomData, SyntheticData
from loaders.tokenizers.encoder import TextEncoder

# Assigning to one of these takes effect at the next item.
_SETTINGS = {"text_len", "truncate_captions", "resize_ratio", "bpe_path", "shuffle", "image_dtype", "image_transform"}


class TextImageDataset(torch.utils.data.Dataset):
    """Items are (int64 tokens, image). Each access draws its caption and crop from torch's global generator."""

    _feeds_a_loader = False

    def __init__(
        self,
        folder: str | os.PathLike[str] | None,
        text_len: int = 256,
        image_size: int = 128,
        truncate_captions: bool = False,
        resize_ratio: float = 0.75,
        bpe_path: str | os.PathLike[str] | None = None,
        shuffle: bool = False,
        not_real_data: bool = False,
        image_dtype: torch.dtype | bool | None = False,
    ) -> None:
        self.text_len = text_len
        self.truncate_captions = truncate_captions
        self.resize_ratio = resize_ratio
        self.bpe_path = bpe_path
        self.shuffle = shuffle
        self.not_real_data = not_real_data
        self.image_dtype = image_dtype
        self.image_transform: Transform = self._crop_and_resize
        self._image_size = image_size
        self._source: Index | RandomData
        if not_real_data:
            self._source = GeneratedData()
        elif folder is None:
            raise SettingError("no input folder was given, and neither generated nor synthetic data was asked for")
        else:
            self._source = open_folder(folder)
        producer = self._producer
        if isinstance(producer, FileProducer) and producer.text and not truncate_captions:
            _check_caption_lengths(producer.index, producer.text)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTINGS:
            if self._feeds_a_loader:
                raise SettingError(f"{name} cannot change once get_data has built its loader; use loaders.Loader")
            vars(self).pop("_producer", None)
        super().__setattr__(name, value)

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, ind: int) -> tuple[torch.Tensor, torch.Tensor]:
        if not -len(self) <= ind < len(self):
            raise IndexError(f"index {ind} is out of range for {len(self)} samples")
        seed = ind.seed if isinstance(ind, SeededIndex) else _draw_below(2**63 - 1)
        slot = Slots(np.array([int(ind) % len(self)]), np.array([seed], np.uint64), np.ones(1, bool))
        (batch,) = fill_batches(self._producer, [slot], workers=0, allocate=_allocate)
        assert batch.tokens is not None
        return batch.tokens[0], batch.image[0]

    def random_sample(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self[_draw_below(len(self))]

    def sequential_sample(self, ind: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self[(ind + 1) % len(self)]

    def skip_sample(self, ind: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.random_sample() if self.shuffle else self.sequential_sample(ind)

    @cached_property
    def keys(self) -> list[str]:
        """Each image's stem, or its relative path where images share a stem."""
        paths = list(self._source.images) if isinstance(self._source, Index) else []
        stems = [PurePosixPath(path).stem for path in paths]
        uses = Counter(stems + paths)
        return [stem if uses[stem] == 1 else path for stem, path in zip(stems, paths)]

    @cached_property
    def image_files(self) -> dict[str, Path]:
        return self._files(Index.image_path)

    @cached_property
    def text_files(self) -> dict[str, Path]:
        return self._files(Index.caption_path)

    def _hand_over(self, synthetic: bool) -> Producer:
        """For get_data, whose engine then works without this object and would miss later assignments."""
        producer = self._producer
        if synthetic and isinstance(producer, RandomProducer):
            self._producer = RandomProducer(SyntheticData(), producer.pixels, producer.text_len, producer.vocab_size)
        self._feeds_a_loader = True
        return self._producer

    def _files(self, path_of: Any) -> dict[str, Path]:
        return {key: Path(path_of(self._source, sample)) for sample, key in enumerate(self.keys)}

    @property
    def _crop(self) -> Crop:
        return Crop() if self.resize_ratio == 1 else Crop(scale=(self.resize_ratio, 1.0))

    @cached_property
    def _producer(self) -> Producer:
        pixels = PixelFormat.parse(self._image_size, str(self.image_dtype or torch.float32))
        text = TextEncoder(Path(self.bpe_path) if self.bpe_path else "simple", self.text_len, self.truncate_captions)
        if isinstance(self._source, RandomData):
            return RandomProducer(self._source, pixels, text.length, text.vocab_size or 0)
        replaced = self.image_transform != self._crop_and_resize
        crop, transform = (Crop(), self.image_transform) if replaced else (self._crop, None)
        return FileProducer(self._source, pixels, text, crop, Captions(), transform, substitute_next=not self.shuffle)

    def _crop_and_resize(self, image: Image.Image) -> torch.Tensor:
        output = PixelFormat.parse(self._image_size, "float32")
        draws = torch.rand(self._crop.draws_needed, device="cpu").tolist()
        result = _allocate((1, *output.shape), output.dtype)
        output.write(fit_transformed(rgb_pixels(image), self._crop, draws, output), result, 0)
        return result[0]


def _check_caption_lengths(index: Index, text: TextEncoder) -> None:
    """Raises now what would otherwise stop training mid-epoch."""
    for path, lines in every_caption(index):
        if not isinstance(lines, DamagedContent):
            for line in lines:
                text.encode(line, path)


def _allocate(shape: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def _draw_below(limit: int) -> int:
    return int(torch.randint(limit, (), device="cpu"))
