"""Times a loader of [tokens, images]."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from time import perf_counter, sleep, thread_time
from typing import Any

import numpy as np
import psutil
from tqdm import tqdm

from loaders import system
from loaders.devices.cuda import wait_for_gpu
from loaders.fields.field import STAGES


def measure(loader: Any, steps: int, step_time: float | None = None, python_share: float = 0.0) -> dict[str, Any]:
    """Takes one batch, as a training script does to compile, then times `steps` from the top of the epoch.

    The restart throws away what was prefetched, so every timed sample is also made inside the timed span.
    """
    start = loader.state_dict()
    with tqdm(total=steps, unit="step", desc="first batch", leave=False, disable=None) as progress:
        asked = perf_counter()
        batches = iter(loader)
        tokens, images = next(batches)
        finish = wait_for_gpu if images.is_cuda else lambda: None
        finish()
        figures = {
            "first_batch_seconds": perf_counter() - asked,
            "batch_size": len(images),
            "image_shape": list(images.shape[1:]),
            "dtype": str(images.dtype).replace("torch.", ""),
            "text_len": tokens.shape[1],
        }
        del tokens, images, batches
        loader.load_state_dict(start)
        warm_up = dataclasses.asdict(loader.stats)
        progress.set_description("loading")
        progress.reset()

        clock, waits = [perf_counter()], []
        asked = clock[0]
        for _ in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), steps):
            clock.append(perf_counter())
            waits.append(clock[-1] - asked)
            progress.update()
            if step_time:
                _imitate_step(step_time, python_share)
            asked = perf_counter()
        finish()
        seconds = perf_counter() - clock[0]

    totals = {name: value - warm_up[name] for name, value in dataclasses.asdict(loader.stats).items()}
    latencies = np.diff(clock) * 1000
    return {
        **figures,
        "steps": steps,
        "samples": totals["samples"],
        "seconds": seconds,
        "samples_per_second": totals["samples"] / seconds,
        "step_latency_ms": dict(zip(("median", "p95", "max"), np.percentile(latencies, (50, 95, 100)).tolist())),
        "peak_memory_mb": _peak_memory_bytes() / 1e6,
        "stage_seconds": {stage: totals[stage] for stage in STAGES},
        # The first batch has its own figure.
        "waiting_share": step_time and sum(waits[1:] or waits) / (seconds - waits[0] * (len(waits) > 1)),
        "step_time": step_time,
        "cached": totals["cached"],
        "replaced": totals["replaced"],
        "truncated": totals["truncated"],
    }


def _imitate_step(seconds: float, python_share: float) -> None:
    """Python launches a model's kernels, holding the GIL, and then waits for the device."""
    end = thread_time() + seconds * python_share
    while thread_time() < end:
        sum(range(100))
    sleep(seconds * (1 - python_share))


def _peak_memory_bytes() -> int:
    """This process's peak, plus the memory that its children (workers, poptorch's fetcher) hold privately now."""
    total = system.peak_memory()
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):
            total += child.memory_full_info().uss
    return total
