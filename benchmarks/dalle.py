"""`get_data` beside the stock loader, interleaved in one run. Exits with 1 if a target is missed.

python -m benchmarks.dalle --coco DIR --photos DIR
"""

from __future__ import annotations

import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import BATCH_SIZE, TEXT_LEN, WORKERS, compare, start_run, verdict
from benchmarks.stock import DrawnDataset, StockDataset, in_torch_loader
from loaders import get_data

GENERATED_SAMPLES = 4000


def dalle_loader(size: int, **configs: Any) -> Any:
    shared = {"batch_size": BATCH_SIZE, "text_seq_len": TEXT_LEN, "dataloader_workers": WORKERS, "device": "cpu"}
    return get_data({**shared, "truncate_captions": True, **configs}, None, size)


def compare_on_folder(name: str, folder: Path, size: int, target: float, rounds: int) -> bool:
    builders = {
        "stock": partial(in_torch_loader, StockDataset(folder, size), BATCH_SIZE, WORKERS),
        "get_data": partial(dalle_loader, size, input_folder=folder, byteio=True),
    }
    return verdict("get_data", compare(f"{name} -> {size} px", builders, rounds)["get_data"], target)


def compare_generated(dtype: torch.dtype, rounds: int) -> bool:
    configs = {"generated_data": True, "byteio": dtype == torch.uint8, "fp16": dtype == torch.float16}
    builders = {
        "original": partial(in_torch_loader, DrawnDataset(GENERATED_SAMPLES, dtype), BATCH_SIZE, WORKERS),
        "get_data": partial(dalle_loader, 256, **configs),
    }
    return verdict("get_data", compare(f"generated data, {dtype}", builders, rounds)["get_data"], 15)


def main() -> int:
    args = start_run(__doc__, ("coco", "photos", "generated"))
    results = []
    if "coco" in args.only:
        results.append(compare_on_folder("coco", args.coco, 256, 2.3, args.rounds))
    if "photos" in args.only:
        results.append(compare_on_folder("photos", args.photos, 512, 3.3, args.rounds))
    if "generated" in args.only:
        results += [compare_generated(dtype, args.rounds) for dtype in (torch.uint8, torch.float16, torch.float32)]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
