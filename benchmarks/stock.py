"""The loaders that ours is measured against: what a user would write with Pillow, torchvision and torch."""

from __future__ import annotations

import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Iterator

import numpy as np
import simplejpeg
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from loaders.tokenizers import SimpleTokenizer

TEXT_LEN = 80


class StockDataset(Dataset):
    """DALL-E's recipe with uint8 output, except that the tokenizer (ours, with its cache) is built only once."""

    def __init__(self, folder: Path, size: int) -> None:
        self.photos = sorted(folder.glob("*.jpg"))
        self.tokenizer = SimpleTokenizer()
        self.crop = transforms.RandomResizedCrop(size, scale=(1.0, 1.0), ratio=(1.0, 1.0))
        self.to_tensor = transforms.ToTensor()

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, number: int) -> tuple[torch.Tensor, torch.Tensor]:
        photo = self.photos[number]
        caption = random.choice(photo.with_suffix(".txt").read_text(encoding="utf-8").splitlines())
        with Image.open(photo) as image:
            rgb = image.convert("RGB") if image.mode != "RGB" else image
            pixels = self.to_tensor(self.crop(rgb))
        return self.tokenizer.tokenize(caption, TEXT_LEN, True)[0], pixels.mul_(255).round_().byte()


class DrawnDataset(Dataset):
    """Generated data the way DALL-E makes it: torch draws every pixel of every sample."""

    def __init__(self, length: int, dtype: torch.dtype) -> None:
        self.length, self.dtype = length, dtype

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, number: int) -> tuple[torch.Tensor, torch.Tensor]:
        shape, dtype = (3, 256, 256), self.dtype
        pixels = torch.rand(shape, dtype=dtype) if dtype.is_floating_point else torch.randint(255, shape, dtype=dtype)
        return torch.randint(4096, (TEXT_LEN,)), pixels


class DecodeOnly:
    """The limit for any loader without a cache: read, and decode at the smallest size that covers the output."""

    def __init__(self, folder: Path, size: int, workers: int) -> None:
        self.photos = sorted(folder.glob("*.jpg"))
        self.size, self.workers = size, workers

    def __iter__(self) -> Iterator[tuple[None, list[Path]]]:
        with ThreadPoolExecutor(self.workers) as pool:
            list(pool.map(self._decode, [iter(self.photos)] * self.workers))
        yield None, self.photos

    def _decode(self, photos: Iterator[Path]) -> None:
        pixels = np.empty(1 << 27, np.uint8)  # reused, so that no time goes to page faults
        for photo in photos:
            data = photo.read_bytes()
            height, width, _, _ = simplejpeg.decode_jpeg_header(data)
            reduction = next((factor for factor in (8, 4, 2) if min(height, width) >= factor * self.size), 1)
            height, width = -(-height // reduction), -(-width // reduction)
            simplejpeg.decode_jpeg(data, "RGBX", min_height=height, min_width=width, buffer=pixels)


def in_torch_loader(dataset: Dataset, batch_size: int, workers: int) -> DataLoader:
    return DataLoader(dataset, batch_size, shuffle=True, num_workers=workers, drop_last=True, persistent_workers=True)
