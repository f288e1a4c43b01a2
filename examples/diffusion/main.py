"""Fills the cache, resumes if there is a checkpoint, and trains."""

from __future__ import annotations

import argparse
import itertools
import json
import statistics
import sys
from time import perf_counter

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed

from examples.diffusion import checkpoints
from examples.diffusion.data import make_loader
from examples.diffusion.models import Models
from examples.diffusion.training import denoising_loss


def main(args: argparse.Namespace) -> None:
    # With no GPU, accelerate joins torchrun's ranks only if it is told to use the CPU.
    accelerator, models = Accelerator(cpu=args.cpu or not torch.cuda.is_available()), Models()
    loader = make_loader(args, models, accelerator.device)
    loader.prepare()
    optimizer = torch.optim.AdamW(models.unet.parameters(), args.learning_rate)
    unet, optimizer = accelerator.prepare(models.unet, optimizer)  # the loader takes this rank's share by itself
    accelerator.register_for_checkpointing(loader)
    set_seed(args.seed, device_specific=True)
    done = checkpoints.resume(accelerator, args.output)
    if done >= args.steps:
        sys.exit(f"{args.output} holds a run of {done} steps; raise --steps to go on, or choose another --output")

    losses, start = [], perf_counter()
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for step, batch in zip(range(done + 1, args.steps + 1), batches):
        loss = denoising_loss(unet, models, batch)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if step == args.steps:  # before its checkpoint, so that a finished run always has its model
            report = {
                "resumed_at": done,
                "losses": losses,
                "waiting_share": loader.stats.waiting / (perf_counter() - start),
            }
            _save_result(accelerator, models, args, report)
        if step % args.checkpoint_every == 0 or step == args.steps:
            checkpoints.save(accelerator, args.output, step)
            accelerator.print(f"step {step}: loss {statistics.mean(losses[-args.checkpoint_every :]):.4f}", flush=True)
    accelerator.print(f"waited for data {report['waiting_share']:.1%} of the time; wrote {args.output / 'unet'}")
    accelerator.end_training()


def _save_result(accelerator: Accelerator, models: Models, args: argparse.Namespace, report: dict[str, object]) -> None:
    if accelerator.is_main_process:
        models.unet.save_pretrained(args.output / "unet")
        (args.output / "report.json").write_text(json.dumps(report))
