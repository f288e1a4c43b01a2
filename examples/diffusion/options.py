"""The flags."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Sequence

from loaders import demo_folder


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m examples.diffusion",
        description="Trains a tiny diffusion model on cached latents. Run it again to go on from its last checkpoint.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--input-folder", help="your dataset, instead of the demo set")
    add("--output", type=Path, default="runs/diffusion", help="the folder for checkpoints, the model and its report")
    add("--cache", type=Path, default="runs/cache", help="the folder for latents and embeddings")
    add("--steps", type=int, default=400, help="optimizer steps, over all runs")
    add("--checkpoint-every", type=int, default=50, help="steps")
    add("--batch-size", type=int, default=8, help="on each rank")
    add("--image-size", type=int, choices=(128, 256, 512, 1024), default=128, help="sets the buckets' area")
    add("--learning-rate", type=float, default=1e-3, help=" ")
    add("--seed", type=int, default=0, help=" ")
    add("--cpu", action="store_true", help="even if there is a GPU")
    args = parser.parse_args(arguments)
    if min(args.steps, args.checkpoint_every) < 1:
        parser.error("--steps and --checkpoint-every must be at least 1")
    args.input_folder = args.input_folder or demo_folder()
    return args
