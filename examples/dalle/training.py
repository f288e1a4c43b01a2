"""The training loop. It is poptorch's, in which one call is one whole step; on a CPU or GPU a closure stands in."""

from __future__ import annotations

import argparse
import itertools
from time import perf_counter
from typing import Any, Callable, Iterable

import torch
from tqdm import tqdm

from examples.dalle.model import Dalle


def ipu_options(args: argparse.Namespace) -> Any:
    """None on other devices, which is how `get_data` is told."""
    if args.device != "ipu":
        return None
    try:
        import poptorch
    except ImportError as error:
        raise SystemExit(f"error: --device ipu needs poptorch, from the Poplar SDK: {error}") from error
    options = poptorch.Options().replicationFactor(args.replication_factor).randomSeed(args.random_seed)
    options.Training.gradientAccumulation(args.gradient_accumulation)
    return options


def train(model: Dalle, loader: Iterable[Any], options: Any, args: argparse.Namespace) -> tuple[list[float], float]:
    """Each step's loss, and the share of the time that was spent waiting for data."""
    step: Any = _host_step(model, args) if options is None else _ipu_step(model, options, args)
    if options is not None:
        step.compile(*next(iter(loader)))  # the peek costs no data: the loop below starts the epoch again
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    losses, waiting, start = [], 0.0, perf_counter()
    for _ in (progress := tqdm(range(args.steps), "training", disable=None, leave=False)):
        asked = perf_counter()
        text, images = next(batches)
        waiting += perf_counter() - asked
        losses.append(step(text, images).mean().item())
        progress.set_postfix(loss=losses[-1], refresh=False)
    seconds = perf_counter() - start
    if options is not None:
        step.copyWeightsToHost()
    return losses, waiting / seconds


def _ipu_step(model: Dalle, options: Any, args: argparse.Namespace) -> Any:
    import poptorch

    return poptorch.trainingModel(model, options, poptorch.optim.AdamW(model.parameters(), args.learning_rate))


def _host_step(model: Dalle, args: argparse.Namespace) -> Callable[..., torch.Tensor]:
    optimizer = torch.optim.AdamW(model.to(args.device).parameters(), args.learning_rate)

    def step(text: torch.Tensor, images: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = model(text, images)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step
