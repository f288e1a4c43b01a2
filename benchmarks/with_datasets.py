"""A `datasets.Dataset` the way diffusers' training scripts load one: `with_transform` in a torch `DataLoader`."""

from __future__ import annotations

import random
from pathlib import Path
from typing import Any

import datasets
from torch.utils.data import DataLoader
from torchvision import transforms

from benchmarks.harness import BATCH_SIZE, TEXT_LEN, WORKERS
from benchmarks.stock import in_torch_loader
from loaders.tokenizers import SimpleTokenizer


class Preprocess:
    """A transform that gives uint8 and uses our tokenizer, as the loader that it is compared with does."""

    def __init__(self, size: int) -> None:
        self.tokenizer = SimpleTokenizer()
        self.pixels = transforms.Compose(
            [transforms.Resize(size), transforms.CenterCrop(size), transforms.PILToTensor()]
        )

    def __call__(self, rows: dict[str, list[Any]]) -> dict[str, Any]:
        captions = [random.choice(choices) for choices in rows["caption"]]
        return {
            "image": [self.pixels(image.convert("RGB")) for image in rows["image"]],
            "tokens": self.tokenizer.tokenize(captions, TEXT_LEN, truncate_text=True),
        }


def transformed_loader(folder: Path, size: int) -> DataLoader:
    rows = datasets.load_from_disk(folder).select_columns(["image", "caption"])
    return in_torch_loader(rows.with_transform(Preprocess(size)), BATCH_SIZE, WORKERS)
