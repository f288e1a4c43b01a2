"""The flags."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Sequence

from loaders import demo_folder

_USUAL_STEPS = 400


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
    add("--epochs", type=int, help="train this long, with a learning rate that falls to 0; otherwise it is constant")
    add(
        "--steps", type=int, help=f"stop at this optimizer step, over all runs; {_USUAL_STEPS} unless --epochs is given"
    )
    add("--gradient-accumulation", type=int, default=1, help="batches for each optimizer step")
    add("--checkpoint-every", type=int, default=50, help="steps")
    add("--batch-size", type=int, default=8, help="on each rank")
    add("--image-size", type=int, choices=(128, 256, 512, 1024), default=128, help="sets the buckets' area")
    add("--learning-rate", type=float, default=1e-3, help=" ")
    add("--seed", type=int, default=0, help=" ")
    add("--cpu", action="store_true", help="even if there is a GPU")
    args = parser.parse_args(arguments)
    counts = args.epochs, args.steps, args.gradient_accumulation, args.checkpoint_every
    if any(count is not None and count < 1 for count in counts):
        parser.error("--epochs, --steps, --gradient-accumulation and --checkpoint-every must be at least 1")
    args.steps = args.steps or (None if args.epochs else _USUAL_STEPS)
    args.input_folder = args.input_folder or demo_folder()
    return args
