"""WebDataset with its usual pipeline: shuffled shards, a shuffle buffer, Pillow and torchvision."""

from __future__ import annotations

import random
from pathlib import Path
from typing import Any

import webdataset
from torch.utils.data import DataLoader
from torchvision import transforms

from benchmarks.harness import BATCH_SIZE, TEXT_LEN, WORKERS
from loaders.tokenizers import SimpleTokenizer


def _shuffled(folder: Path, buffer: int) -> Any:
    shards = sorted(map(str, folder.glob("*.tar")))
    return webdataset.WebDataset(shards, shardshuffle=len(shards)).shuffle(buffer, initial=buffer)


def webdataset_loader(folder: Path, size: int) -> DataLoader:
    tokenizer = SimpleTokenizer()
    crop = transforms.Compose([transforms.Resize(size), transforms.CenterCrop(size), transforms.PILToTensor()])

    def tokens(text: str) -> Any:
        return tokenizer.tokenize(random.choice(text.splitlines()), TEXT_LEN, True)[0]

    samples = _shuffled(folder, 1000).decode("pil").to_tuple("txt", "jpg").map_tuple(tokens, crop)
    return DataLoader(samples, BATCH_SIZE, num_workers=WORKERS, persistent_workers=True)


def shards_in_batches(folder: Path, batch_size: int, samples_in_memory: int) -> list[int]:
    samples = _shuffled(folder, samples_in_memory // WORKERS).to_tuple("__url__")
    return [len(set(urls)) for (urls,) in DataLoader(samples, batch_size, num_workers=WORKERS)]
