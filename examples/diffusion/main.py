"""Fills the cache, resumes if there is a checkpoint, and trains."""

from __future__ import annotations

import argparse
import json
import math
import statistics
import sys
from time import perf_counter

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from diffusers.optimization import get_scheduler

from examples.diffusion import checkpoints
from examples.diffusion.data import make_loader
from examples.diffusion.models import Models
from examples.diffusion.training import denoising_loss


def main(args: argparse.Namespace) -> None:
    # With no GPU, accelerate joins torchrun's ranks only if it is told to use the CPU.
    on_cpu = args.cpu or not torch.cuda.is_available()
    accelerator, models = Accelerator(cpu=on_cpu, gradient_accumulation_steps=args.gradient_accumulation), Models()
    loader = make_loader(args, models, accelerator)
    loader.prepare()
    optimizer = torch.optim.AdamW(models.unet.parameters(), args.learning_rate)
    schedule, last = None, args.steps
    if args.epochs:
        # len(loader) counts this rank's batches already, and a prepared schedule advances once for each process.
        steps = args.epochs * math.ceil(len(loader) / args.gradient_accumulation)
        schedule = get_scheduler(
            "cosine", optimizer, num_warmup_steps=0, num_training_steps=steps * accelerator.num_processes
        )
        last = min(steps, args.steps or steps)
    unet, optimizer, schedule = accelerator.prepare(models.unet, optimizer, schedule)
    set_seed(args.seed, device_specific=True)
    step = done = checkpoints.resume(accelerator, args.output)
    if done >= last:
        sys.exit(f"{args.output} holds a run of {done} steps; raise --steps or --epochs, or choose another --output")

    losses, rates, start = [], [], perf_counter()
    for batch in loader.forever():
        with accelerator.accumulate(unet):
            loss = denoising_loss(unet, models, batch)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            if schedule:
                schedule.step()
        if not accelerator.sync_gradients:
            continue
        step += 1
        losses.append(loss.item())
        rates.append(optimizer.param_groups[0]["lr"])
        if step == last:  # before its checkpoint, so that a finished run always has its model
            report = {
                "resumed_at": done,
                "losses": losses,
                "learning_rates": rates,
                "waiting_share": loader.stats.waiting / (perf_counter() - start),
            }
            _save_result(accelerator, models, args, report)
        if step % args.checkpoint_every == 0 or step == last:
            checkpoints.save(accelerator, args.output, step)
            accelerator.print(f"step {step}: loss {statistics.mean(losses[-args.checkpoint_every :]):.4f}", flush=True)
        if step == last:
            break
    accelerator.print(f"waited for data {report['waiting_share']:.1%} of the time; wrote {args.output / 'unet'}")
    accelerator.end_training()


def _save_result(accelerator: Accelerator, models: Models, args: argparse.Namespace, report: dict[str, object]) -> None:
    if accelerator.is_main_process:
        models.unet.save_pretrained(args.output / "unet")
        (args.output / "report.json").write_text(json.dumps(report))
