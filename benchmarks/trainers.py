"""Normalising, CLIP's data, chat rows and ragged embeddings. Exits with 1 if a target is missed.

python -m benchmarks.trainers --coco DIR --photos DIR --web DIR

It needs the `bench` extra, and temporary space for a copy of coco and two of web.
"""

from __future__ import annotations

import os
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks import ours, shard_data
from benchmarks.harness import TURN_SECONDS, Build, interleaved, ratios, spread, start_run, verdict
from loaders import Cache, Crop, Encoder, Loader

CLIP_NORMALIZE = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
CLIP_SIZE = 224
_WIDTHS = {"T5-small": 512, "Qwen-Image": 3584}


def timed(title: str, builders: dict[str, Build], rounds: int) -> dict[str, float]:
    """Prints each loader's rate, and returns its median ratio to the first one's, round by round."""
    turns = interleaved(builders, rounds, TURN_SECONDS, warm_up=2 * TURN_SECONDS)
    first = next(iter(turns.values()))
    print(f"\n{title}")
    for name, own in turns.items():
        print(f"  {name:<24}{spread([turn.rate for turn in own]):>32} samples/s, {spread(ratios(own, first), 2)}")
    return {name: statistics.median(ratios(own, first)) for name, own in turns.items()}


def normalize(args: Any, folder: Path) -> list[bool]:
    met = []
    for dtype in ("float32", "bfloat16"):
        builders = {
            name: Build("benchmarks.ours:loader", args.web, CLIP_SIZE, dtype=dtype, normalize=setting)
            for name, setting in (("plain", None), ("normalize", CLIP_NORMALIZE))
        }
        found = timed(f"web -> {CLIP_SIZE} px, {dtype}", builders, args.rounds)
        met.append(verdict("over the rate without it", found["normalize"], 0.95))
    return met


def clip_loader(tars: Path) -> Loader:
    """With open_clip's own crop, filter, normalisation and ids."""
    crop = Crop(scale=(0.9, 1), ratio=(3 / 4, 4 / 3), interpolation="bicubic")
    settings = {"dtype": "float32", "normalize": CLIP_NORMALIZE, "tokenizer": "clip", "text_len": None}
    return ours.loader(tars, CLIP_SIZE, crop=crop, **settings)


def clip(args: Any, folder: Path) -> list[bool]:
    tars = folder / "tars"
    shard_data.pack_photos(args.web, tars, folder / "parquet")
    samples = len(list(args.web.glob("*.jpg")))
    builders = {
        "open_clip": Build("benchmarks.with_open_clip:loader", tars, samples, CLIP_SIZE),
        "Loader": Build("benchmarks.trainers:clip_loader", tars),
    }
    found = timed(f"web in tars -> {CLIP_SIZE} px, with random crops", builders, args.rounds)
    return [verdict("over open_clip", found["Loader"], 5)]


def chat(args: Any, folder: Path) -> list[bool]:
    from benchmarks.with_processor import save_chats

    save_chats(args.coco, folder)
    builders = {
        "DataLoader": Build("benchmarks.with_processor:torch_loader", folder),
        "Loader, processes": Build("benchmarks.with_processor:our_loader", folder, True),
        "Loader, threads": Build("benchmarks.with_processor:our_loader", folder, False),
    }
    found = timed("coco as chat rows, with LLaVA's processor", builders, args.rounds)
    return [verdict(f"{name} over DataLoader", found[name], 1) for name in list(builders)[1:]]


def ragged(args: Any, folder: Path) -> list[bool]:
    print("\ncoco's captions as bfloat16 embeddings, a row for each token")
    return [_cache_size(args.coco, folder / name, name, width) for name, width in _WIDTHS.items()]


def _cache_size(coco: Path, folder: Path, name: str, width: int) -> bool:
    lengths = {}

    def encode(batch: dict[str, Any]) -> list[torch.Tensor]:
        counts = batch["attention_mask"].sum(1).tolist()
        lengths.update(zip(batch["caption"], counts))
        return [torch.ones(count, width, dtype=torch.bfloat16) for count in counts]

    cache = Cache(folder, embeddings=Encoder(encode, name), pixels=False)
    ours.loader(coco, CLIP_SIZE, 8, tokenizer="clip", text_len="longest", cache=cache).prepare()
    stored = sum(path.stat().st_size for path in folder.iterdir())
    unpadded = 2 * width * sum(lengths.values())
    return verdict(f"{name}: {stored:,} bytes over the tensors' {unpadded:,}", stored / unpadded, 1.1, at_most=True)


def main() -> int:
    parts = {part.__name__: part for part in (normalize, clip, chat, ragged)}
    args = start_run(__doc__, tuple(parts), 7, web={"type": Path, "required": True, "help": "coco at 256 px"})
    met = []
    for name in args.only:
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
            met += parts[name](args, Path(folder))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
