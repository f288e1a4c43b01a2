"""The loaders that ours is measured against: what a user would write with Pillow, torchvision and torch."""

from __future__ import annotations

import random
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from benchmarks.harness import BATCH_SIZE, TEXT_LEN, WORKERS
from loaders.tokenizers import SimpleTokenizer


def caption_tokens(tokenizer: SimpleTokenizer, photo: Path) -> torch.Tensor:
    """Returns the tokens of a random line of the photo's caption file."""
    caption = random.choice(photo.with_suffix(".txt").read_text(encoding="utf-8").splitlines())
    return tokenizer.tokenize(caption, TEXT_LEN, truncate_text=True)[0]


class StockDataset(Dataset):
    """DALL-E's recipe with uint8 output, except that the tokenizer (ours, with its cache) is built only once."""

    def __init__(self, folder: Path, size: int) -> None:
        self.photos = sorted(folder.glob("*.jpg"))
        self.tokenizer = SimpleTokenizer()
        self.crop = transforms.RandomResizedCrop(size, scale=(1.0, 1.0), ratio=(1.0, 1.0))
        self.to_tensor = transforms.ToTensor()

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        photo = self.photos[index]
        with Image.open(photo) as image:
            rgb = image.convert("RGB") if image.mode != "RGB" else image
            pixels = self.to_tensor(self.crop(rgb))
        return caption_tokens(self.tokenizer, photo), pixels.mul_(255).round_().byte()


def in_torch_loader(dataset: Dataset, batch_size: int, workers: int, **options: Any) -> DataLoader:
    return DataLoader(
        dataset, batch_size, shuffle=True, num_workers=workers, drop_last=True, persistent_workers=True, **options
    )


def stock_loader(folder: Path, size: int) -> DataLoader:
    return in_torch_loader(StockDataset(folder, size), BATCH_SIZE, WORKERS)
