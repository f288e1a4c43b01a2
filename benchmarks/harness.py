"""Times loaders in turns, each in a fresh process of its own.

Sharing a process skews the result: how often the stock loader's workers fault in memory depends on what the process
had allocated before it forked them.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import multiprocessing
import os
import platform
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from time import perf_counter
from typing import Any, Callable

import PIL
import torch

WORKERS = 2
BATCH_SIZE = 20  # divides both folders into an even number of batches, so neither stock worker idles at the end
OURS = ("Loader", "get_data")

_loader: Any = None


def start_run(description: str, parts: tuple[str, ...]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--coco", type=Path, required=True, help="pairs of .jpg and .txt, about 640x480")
    parser.add_argument("--photos", type=Path, required=True, help="pairs of .jpg and .txt, about 3000x2000")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=parts)
    args = parser.parse_args()
    print(
        f"{os.cpu_count()} CPUs, {WORKERS} workers, batches of {BATCH_SIZE}, median of {args.rounds} epochs; "
        f"Python {platform.python_version()}, torch {torch.__version__}, Pillow {PIL.__version__}"
    )
    return args


def compare(title: str, builders: dict[str, Any], target: float, rounds: int) -> bool:
    """Ratios are over the first loader."""
    rates, names = interleaved_rates(builders, rounds), list(builders)
    print(f"\n{title}")
    met = True
    for name, runs in rates.items():
        ratio = statistics.median(runs) / statistics.median(rates[names[0]])
        line = f"  {name:<16}{statistics.median(runs):>9,.1f} samples/s ({min(runs):,.1f} to {max(runs):,.1f})"
        line += f", {ratio:.2f}x"
        if name in OURS:
            met &= ratio >= target
            line += f", target {target}x: {'met' if ratio >= target else 'MISSED'}"
        print(line, flush=True)
    return met


def interleaved_rates(builders: dict[str, Callable[[], Any]], rounds: int) -> dict[str, list[float]]:
    """Samples/s of each loader's epochs. An untimed one first warms the page cache and starts the workers."""
    names = list(builders)
    rates: dict[str, list[float]] = {name: [] for name in names}
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        processes = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in names}
        for name, process in processes.items():
            process.submit(_build, builders[name]).result()
            process.submit(_epoch_rate).result()
        for turn in range(rounds):
            for name in itertools.islice(itertools.cycle(names), turn, turn + len(names)):
                rates[name].append(processes[name].submit(_epoch_rate).result())
    return rates


def _build(builder: Callable[[], Any]) -> None:
    global _loader
    multiprocessing.set_start_method(None, force=True)  # torch's workers start as they would in a user's script
    _loader = builder()


def _epoch_rate() -> float:
    start, samples = perf_counter(), 0
    for batch in _loader:
        samples += len(batch["image"] if isinstance(batch, dict) else batch[1])
    return samples / (perf_counter() - start)
