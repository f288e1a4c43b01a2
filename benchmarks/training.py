"""The share of time that each example spends waiting for data, beside the stock loader in the same loop."""

from __future__ import annotations

import itertools
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from time import perf_counter
from typing import Any, Iterator

import torch

from benchmarks.harness import WORKERS, spread, start_run
from benchmarks.pillow_peers import pillow_bucket_loader
from benchmarks.stock import StockDataset, in_torch_loader
from examples.dalle import options as dalle_options
from examples.dalle.model import Dalle
from examples.dalle.training import train
from examples.diffusion import options as diffusion_options
from examples.diffusion.data import make_loader
from examples.diffusion.models import TEXT_LEN, Models
from examples.diffusion.training import denoising_loss
from loaders import demo_folder, get_data
from loaders.fields.details import CONDITIONING
from loaders.tokenizers import SimpleTokenizer

STEPS = 60


class ShortCaptions(StockDataset):
    def __init__(self, folder: Path, size: int, text_len: int) -> None:
        super().__init__(folder, size)
        self.text_len = text_len

    def __getitem__(self, number: int) -> tuple[torch.Tensor, torch.Tensor]:
        tokens, pixels = super().__getitem__(number)
        return tokens[: self.text_len], pixels


def run_dalle(folder: Path, kind: str, cache: str) -> tuple[float, float]:
    """The share spent waiting, and samples/s."""
    args = dalle_options.parse(f"--device cpu --steps {STEPS}".split() + ["--input-folder", str(folder)])
    args.validation_share, args.dataloader_workers, args.cache = 0, WORKERS, cache if kind == "cached" else None
    if kind == "stock":
        loader: Any = in_torch_loader(
            ShortCaptions(folder, args.image_size, args.text_seq_len), args.batch_size, WORKERS
        )
    else:
        loader = get_data(args, None, args.image_size)
    if kind == "cached":
        loader.prepare()
    model = Dalle(SimpleTokenizer.vocab_size, args.text_seq_len, args.grid)
    torch.optim.AdamW(model.parameters())  # the first one imports for a second
    start = perf_counter()
    _, waiting = train(model, loader, None, args)
    return waiting, STEPS * args.batch_size / (perf_counter() - start)


def encoded_in_the_loop(batch: dict[str, Any], models: Models) -> dict[str, Any]:
    """As diffusers' own scripts do it. The stock loader is spared the second tokenizer."""
    tokens = batch["tokens"][:, :TEXT_LEN]
    inputs = {"image": batch["image"] / 127.5 - 1, "tokens": {"first": tokens, "second": tokens % 1024}}
    with torch.no_grad():
        encoded = {**models.encode_pictures(inputs), **models.encode_captions(inputs)}
    return {**encoded, **dict(zip(CONDITIONING, batch["conditioning"].split(2, 1))), "valid": torch.ones(len(tokens))}


def run_diffusion(folder: Path, kind: str, cache: str) -> tuple[float, float]:
    args, models = diffusion_options.parse(["--input-folder", str(folder), "--cache", cache]), Models()
    if kind == "stock":
        loader: Any = pillow_bucket_loader(folder, args.image_size, args.batch_size, WORKERS)
    else:
        loader = make_loader(args, models, torch.device("cpu"))
        loader.prepare()
    optimizer = torch.optim.AdamW(models.unet.parameters(), args.learning_rate)
    batches: Iterator[Any] = itertools.chain.from_iterable(itertools.repeat(loader))
    waiting, samples, start = 0.0, 0, perf_counter()
    for _ in range(STEPS):
        asked = perf_counter()
        batch = next(batches)
        waiting += perf_counter() - asked
        denoising_loss(models.unet, models, encoded_in_the_loop(batch, models) if kind == "stock" else batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        samples += len(batch["image" if kind == "stock" else "valid"])
    seconds = perf_counter() - start
    return waiting / seconds, samples / seconds


def main() -> int:
    args = start_run(__doc__, ("dalle", "diffusion"))
    kinds = {"dalle": ("stock", "uncached", "cached"), "diffusion": ("stock", "cached")}
    for example, (name, folder) in itertools.product(args.only, {"demo": demo_folder(), "photos": args.photos}.items()):
        runs = defaultdict(list)
        with tempfile.TemporaryDirectory() as cache:
            for _, kind in itertools.product(range(args.rounds), kinds[example]):
                runs[kind].append({"dalle": run_dalle, "diffusion": run_diffusion}[example](folder, kind, cache))
        print(f"\n{example} on {name}, {STEPS} steps")
        for kind, figures in runs.items():
            waiting, rates = zip(*figures)
            print(
                f"  {kind:<10}waiting {spread([100 * each for each in waiting])}%, {spread(rates)} samples/s",
                flush=True,
            )
    return 0


if __name__ == "__main__":
    sys.exit(main())
