"""The flags. Those that describe the data have the names that `get_data` reads."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Sequence

import torch

from loaders import demo_folder


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m examples.dalle",
        description="Trains a small DALL-E, tests it on held-out pairs, and saves a grid of samples.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--input-folder", help="your dataset, instead of the demo set")
    add("--device", choices=("ipu", "cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu", help=" ")
    add("--output", type=Path, default="runs/dalle", help="the folder for samples.png and report.json")
    add("--steps", type=int, default=1500, help="optimizer steps")
    add("--batch-size", type=int, default=16, help="on an IPU, the micro-batch")
    add("--gradient-accumulation", type=int, default=1, help="IPU only")
    add("--replication-factor", type=int, default=1, help="IPU only")
    add("--learning-rate", type=float, default=3e-3, help=" ")
    add("--grid", type=int, choices=(4, 8, 16, 32), default=16, help="cells along a picture's side")
    add("--image-size", type=int, choices=(64, 128, 256), default=256, help=" ")
    add("--text-seq-len", type=int, default=16, help="tokens a caption")
    add("--bpe-path", help="a YouTokenToMe model, instead of CLIP's BPE")
    add("--validation-share", type=float, default=0.1, help="of the pairs, held out")
    add("--cache", help="a folder that keeps decoded pictures")
    add("--random-seed", type=int, default=42, help=" ")
    parser.set_defaults(byteio=True, truncate_captions=True)
    args = parser.parse_args(arguments)
    if args.steps < 1 or not 0 < args.validation_share < 1:
        parser.error("--steps must be at least 1, and --validation-share between 0 and 1")
    args.input_folder = args.input_folder or demo_folder()
    return args
