"""torchvision.io in a torch DataLoader: libjpeg-turbo, then a crop and torch's uint8 resize."""

from __future__ import annotations

from pathlib import Path

import torch
from torch.utils.data import DataLoader
from torchvision import io
from torchvision.transforms.v2 import functional

from benchmarks.harness import BATCH_SIZE, WORKERS
from benchmarks.stock import StockDataset, caption_tokens, in_torch_loader


class TorchvisionDataset(StockDataset):
    def __init__(self, folder: Path, size: int) -> None:
        super().__init__(folder, size)
        self.size = [size, size]

    def __getitem__(self, number: int) -> tuple[torch.Tensor, torch.Tensor]:
        photo = self.photos[number]
        pixels = io.decode_jpeg(io.read_file(str(photo)), io.ImageReadMode.RGB)
        square = functional.center_crop(pixels, [min(pixels.shape[1:])] * 2)
        return caption_tokens(self.tokenizer, photo), functional.resize(square, self.size, antialias=True)


def torchvision_loader(folder: Path, size: int) -> DataLoader:
    return in_torch_loader(TorchvisionDataset(folder, size), BATCH_SIZE, WORKERS)
