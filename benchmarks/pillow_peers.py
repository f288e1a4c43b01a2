"""Buckets and image pairs as a user would write them with Pillow and a torch DataLoader."""

from __future__ import annotations

import math
import random
from collections import defaultdict
from pathlib import Path
from typing import Any, Iterator

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from benchmarks.stock import TEXT_LEN
from loaders import Buckets
from loaders.tokenizers import SimpleTokenizer

JITTER = 20


def load_framed(path: Path | str, size: tuple[int, int], shift: float, flip: bool) -> tuple[torch.Tensor, list[int]]:
    """uint8 pixels from one crop-and-resize call, and SDXL's conditioning."""
    height, width = size
    with Image.open(path) as image:
        scale = min(image.height / height, image.width / width)
        rooms = image.height - height * scale, image.width - width * scale
        top, left = (max(0, room / 2 + shift * min(room / 2, JITTER * scale)) for room in rooms)
        box = (left, top, min(image.width, left + width * scale), min(image.height, top + height * scale))
        rgb = image if image.mode == "RGB" else image.convert("RGB")
        resized = rgb.resize((width, height), Image.Resampling.BILINEAR, box)
    if flip:
        resized, left = resized.transpose(Image.Transpose.FLIP_LEFT_RIGHT), rooms[1] - left
    conditioning = [image.height, image.width, round(top / scale), round(left / scale), height, width]
    return torch.from_numpy(np.array(resized)).permute(2, 0, 1), conditioning


class PillowBuckets(Dataset):
    def __init__(self, folder: Path, resolution: int) -> None:
        self.photos, self.sizes, self.tokenizer = sorted(folder.glob("*.jpg")), [], SimpleTokenizer()
        buckets = Buckets().generate(resolution**2)
        for photo in self.photos:
            with Image.open(photo) as image:
                aspect = image.width / image.height
            self.sizes.append(min((abs(math.log(w / h / aspect)), (h, w)) for h, w in buckets)[1])

    def __getitem__(self, number: int) -> dict[str, Any]:
        photo = self.photos[number]
        caption = random.choice(photo.with_suffix(".txt").read_text(encoding="utf-8").splitlines())
        image, conditioning = load_framed(photo, self.sizes[number], random.uniform(-1, 1), random.random() < 0.5)
        tokens = self.tokenizer.tokenize(caption, TEXT_LEN, True)[0]
        return {"image": image, "tokens": tokens, "conditioning": torch.tensor(conditioning)}


class BucketSampler:
    def __init__(self, sizes: list[tuple[int, int]], batch_size: int) -> None:
        self.sizes, self.batch_size = sizes, batch_size

    def __iter__(self) -> Iterator[list[int]]:
        members = defaultdict(list)
        for number in random.sample(range(len(self.sizes)), len(self.sizes)):
            members[self.sizes[number]].append(number)
        step = self.batch_size
        batches = [bucket[at : at + step] for bucket in members.values() for at in range(0, len(bucket), step)]
        return iter(random.sample(batches, len(batches)))


def pillow_bucket_loader(folder: Path, resolution: int, batch_size: int, workers: int) -> DataLoader:
    dataset = PillowBuckets(folder, resolution)
    sampler = BucketSampler(dataset.sizes, batch_size)
    return DataLoader(dataset, batch_sampler=sampler, num_workers=workers, persistent_workers=True)


class PillowPairs(Dataset):
    def __init__(self, records: list[dict[str, str]], side: int) -> None:
        self.records, self.size, self.tokenizer = records, (side, side), SimpleTokenizer()

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, number: int) -> dict[str, Any]:
        record, draws = self.records[number], (random.uniform(-1, 1), random.random() < 0.5)
        image, conditioning = load_framed(record["target"], self.size, *draws)
        source, _ = load_framed(record["source"], self.size, *draws)
        tokens = self.tokenizer.tokenize(record["caption"], TEXT_LEN, True)[0]
        return {"image": image, "source": source, "tokens": tokens, "conditioning": torch.tensor(conditioning)}
