"""Our DALL-E path beside the stock loader, interleaved in one run. Exits with 1 if a target is missed.

python -m benchmarks.dalle --coco DIR --photos DIR
"""

from __future__ import annotations

import statistics
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import BATCH_SIZE, WORKERS, compare, start_run
from benchmarks.peers import TEXT_LEN, DecodeOnly, DrawnDataset, StockDataset, in_torch_loader
from benchmarks.quality import psnr_against_pillow
from loaders import Loader, get_data

GENERATED_SAMPLES = 4000


def dalle_loader(size: int, **configs: Any) -> Any:
    shared = {"batch_size": BATCH_SIZE, "text_seq_len": TEXT_LEN, "dataloader_workers": WORKERS, "device": "cpu"}
    return get_data({**shared, "truncate_captions": True, **configs}, None, size)


def compare_on_folder(name: str, folder: Path, size: int, target: float, rounds: int) -> bool:
    settings = {"image_size": size, "dtype": "uint8", "tokenizer": "simple", "text_len": TEXT_LEN, "workers": WORKERS}
    builders = {
        "stock": partial(in_torch_loader, StockDataset(folder, size), BATCH_SIZE, WORKERS),
        "decode only": partial(DecodeOnly, folder, size, WORKERS),
        "Loader": partial(Loader, folder, BATCH_SIZE, **settings),
        "get_data": partial(dalle_loader, size, input_folder=folder, byteio=True),
    }
    return compare(f"{name} -> {size} px", builders, target, rounds)


def compare_generated(dtype: torch.dtype, rounds: int) -> bool:
    configs = {"generated_data": True, "byteio": dtype == torch.uint8, "fp16": dtype == torch.float16}
    builders = {
        "original": partial(in_torch_loader, DrawnDataset(GENERATED_SAMPLES, dtype), BATCH_SIZE, WORKERS),
        "get_data": partial(dalle_loader, 256, **configs),
    }
    return compare(f"generated data, {dtype}", builders, 15, rounds)


def check_quality(name: str, folder: Path, size: int, images: int) -> bool:
    scores = psnr_against_pillow(folder, size, images)
    met = statistics.median(scores) >= 40 and min(scores) >= 35
    print(
        f"  {name} -> {size} px, {len(scores)} images: median {statistics.median(scores):.1f} dB, "
        f"lowest {min(scores):.1f} dB, targets 40 and 35: {'met' if met else 'MISSED'}"
    )
    return met


def main() -> int:
    args = start_run(__doc__, ("coco", "photos", "generated", "quality"))
    results = []
    if args.only in (None, "coco"):
        results.append(compare_on_folder("coco", args.coco, 256, 2.3, args.rounds))
    if args.only in (None, "photos"):
        results.append(compare_on_folder("photos", args.photos, 512, 3.3, args.rounds))
    if args.only in (None, "generated"):
        results += [compare_generated(dtype, args.rounds) for dtype in (torch.uint8, torch.float16, torch.float32)]
    if args.only in (None, "quality"):
        print("\nPSNR against Pillow")
        results += [check_quality("coco", args.coco, size, 400) for size in (128, 256)]
        results += [check_quality("photos", args.photos, size, 48) for size in (128, 256, 512)]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
