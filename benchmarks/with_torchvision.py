"""torchvision.io in a torch DataLoader: libjpeg-turbo, then a crop and torch's uint8 resize."""

from __future__ import annotations

from pathlib import Path
from typing import Iterator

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

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        photo = self.photos[index]
        pixels = io.decode_jpeg(io.read_file(str(photo)), io.ImageReadMode.RGB)
        square = functional.center_crop(pixels, [min(pixels.shape[1:])] * 2)
        return caption_tokens(self.tokenizer, photo), functional.resize(square, self.size, antialias=True)


def torchvision_loader(folder: Path, size: int) -> DataLoader:
    return in_torch_loader(TorchvisionDataset(folder, size), BATCH_SIZE, WORKERS)


class _EncodedDataset(StockDataset):
    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return caption_tokens(self.tokenizer, self.photos[index]), io.read_file(str(self.photos[index]))


def _in_one_tensor(samples: list[tuple[torch.Tensor, torch.Tensor]]) -> tuple[torch.Tensor, torch.Tensor, list[int]]:
    """Returns the tokens, the files joined, and their lengths. Each tensor that leaves a worker costs a shared file."""
    tokens, files = zip(*samples)
    return torch.stack(tokens), torch.cat(files), list(map(len, files))


def why_no_nvjpeg() -> str:
    """Returns what keeps this torchvision from decoding a batch on the GPU, or "" if it can."""
    file = io.encode_jpeg(torch.zeros(3, 16, 16, dtype=torch.uint8))
    try:
        io.decode_jpeg([file], io.ImageReadMode.RGB, device="cuda")
    except (AttributeError, RuntimeError, TypeError) as error:
        return f"torchvision cannot decode a batch with it ({error})"
    return ""


class NvJpegLoader:
    """Workers read and tokenize. The caller decodes each batch with nvJPEG, and crops and resizes on the GPU."""

    def __init__(self, folder: Path, size: int, batch_size: int, workers: int) -> None:
        self.size = [size, size]
        self.files = in_torch_loader(_EncodedDataset(folder, size), batch_size, workers, collate_fn=_in_one_tensor)

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for tokens, data, lengths in self.files:
            pictures = io.decode_jpeg(list(data.split(lengths)), io.ImageReadMode.RGB, device="cuda")
            squares = (functional.center_crop(pixels, [min(pixels.shape[1:])] * 2) for pixels in pictures)
            resized = [functional.resize(square, self.size, antialias=True) for square in squares]
            yield tokens.cuda(), torch.stack(resized)
