"""Trains, tests on held-out pairs, and draws."""

from __future__ import annotations

import argparse
import itertools
import json
import statistics
from typing import Any

import torch

from examples.dalle.model import Dalle
from examples.dalle.samples import save_grid
from examples.dalle.training import ipu_options, train
from loaders import get_data
from loaders.tokenizers import SimpleTokenizer, YttmTokenizer

_MOST_TESTED, _DRAWN = 128, 12


def main(args: argparse.Namespace) -> None:
    torch.manual_seed(args.random_seed)
    args.output.mkdir(parents=True, exist_ok=True)
    tokenizer: Any = YttmTokenizer(args.bpe_path) if args.bpe_path else SimpleTokenizer()
    model, options = Dalle(tokenizer.vocab_size, args.text_seq_len, args.grid), ipu_options(args)
    text, images = held_out_pairs(args)

    loader = get_data(args, options, args.image_size, train=True, async_dataloader=True)
    losses, waiting = train(model, loader, options, args)

    tenth = max(1, len(losses) // 10)
    with torch.no_grad():
        report = {
            "first_loss": statistics.mean(losses[:tenth]),
            "last_loss": statistics.mean(losses[-tenth:]),
            "held_out_pairs": len(text),
            "held_out_loss": model(text, images).item(),
            "held_out_loss_with_shuffled_captions": model(text.roll(1, 0), images).item(),
            "waiting_share": waiting,
        }
    captions = ["".join(tokenizer.decode(row)) for row in text[:_DRAWN].cpu()]
    save_grid(args.output / "samples.png", captions, images[:_DRAWN], model.draw(text[:_DRAWN]))
    (args.output / "report.json").write_text(json.dumps(report, indent=1))
    print(*(f"{name.replace('_', ' '):<38}{value:.4g}" for name, value in report.items()), sep="\n")
    print(f"wrote {args.output / 'samples.png'}: real pictures on the left, the model's on the right")


def held_out_pairs(args: argparse.Namespace) -> list[torch.Tensor]:
    """They are tested on the host if training is on an IPU, and in batches of one so that none is dropped."""
    configs = {**vars(args), "batch_size": 1, "device": "cpu" if args.device == "ipu" else args.device}
    pairs = itertools.islice(get_data(configs, None, args.image_size, train=False), _MOST_TESTED)
    return [torch.cat(column) for column in zip(*pairs)]
