"""Times loaders in turns, each in a fresh process of its own.

Sharing a process skews the result: how often the stock loader's workers fault in memory depends on what the process
had allocated before it forked them.
"""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from time import perf_counter
from typing import Any, Callable

_loader: Any = None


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
