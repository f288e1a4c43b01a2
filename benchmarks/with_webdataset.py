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

_BUFFER = 1000  # samples


def webdataset_loader(folder: Path, size: int) -> DataLoader:
    tokenizer = SimpleTokenizer()
    crop = transforms.Compose([transforms.Resize(size), transforms.CenterCrop(size), transforms.PILToTensor()])

    def tokens(text: str) -> Any:
        return tokenizer.tokenize(random.choice(text.splitlines()), TEXT_LEN, truncate_text=True)[0]

    shards = sorted(map(str, folder.glob("*.tar")))
    shuffled = webdataset.WebDataset(shards, shardshuffle=len(shards)).shuffle(_BUFFER, initial=_BUFFER)
    samples = shuffled.decode("pil").to_tuple("txt", "jpg").map_tuple(tokens, crop)
    return DataLoader(samples, BATCH_SIZE, num_workers=WORKERS, persistent_workers=True)
