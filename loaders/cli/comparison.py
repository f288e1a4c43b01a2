"""Runs a user's training step on real and on synthetic batches, in short turns, so both meet the same machine."""

from __future__ import annotations

import math
from collections import defaultdict
from time import perf_counter
from typing import Any, Callable

import numpy as np
import torch.distributed
from tqdm import tqdm

from loaders.cli.batches import shapes_of, twin_of
from loaders.cli.measure import Timing, endless, stop_workers, totals_of, totals_since, wait_for_devices
from loaders.errors import SettingError
from loaders.running.ranks import is_distributed

_WARM_UP_STEPS = 3  # for each shape. A model compiles, tunes its kernels and allocates when it first meets one.
_TURN_SECONDS = 1.0
_SHORTEST_TURN = 4  # steps
_FEWEST_TURNS = 4
_DEFAULT_SECONDS = 8.0  # with real data
_MOST_SHAPES = 8  # in one turn. A batch of each stays on the device until the turn is over.


class Comparison:
    """A synthetic turn has the same shapes in the same order as the real turn before it.

    Its batches are that turn's first of each shape, so they hold values that the model can take, on the right device.
    The workers are stopped meanwhile, so they neither disturb it nor get a head start on the next real turn.
    """

    def __init__(self, loader: Any, step: Callable[[Any], object]) -> None:
        if loader._cursor.feed.repeats_one_batch:
            raise SettingError("--model compares real data with synthetic, so the loader must not be on SyntheticData")
        self._loader = loader
        self._step = step
        self._warm: set[Any] = set()
        self._turns: list[tuple[float, float]] = []  # seconds with real and with synthetic data
        self._latencies: list[float] = []
        self._totals: dict[str, float] = defaultdict(int)

    def run(self, steps: int) -> Timing:
        """Takes `steps` of each kind, or with 0 as many as fit in a few seconds."""
        with tqdm(total=steps or None, unit="step", desc="real and synthetic", leave=False, disable=None) as progress:
            while count := _agreed(self._next_turn(steps)):
                self._take_turns(count)
                progress.update(len(self._latencies) - progress.n)
        return Timing(self._latencies, self._totals, self._totals)

    def figures(self) -> dict[str, Any]:
        real, synthetic = np.array(self._turns).T
        kept = synthetic.sum() / real.sum()
        turns = len(real)
        # This is twice the standard error of a ratio of sums.
        margin = 2 * np.std(synthetic - kept * real, ddof=1) * math.sqrt(turns) / real.sum() if turns > 1 else 0
        return {
            "real_samples_per_second": float(self._totals["samples"] / real.sum()),
            "synthetic_samples_per_second": float(self._totals["samples"] / synthetic.sum()),
            "lost_share": max(0.0, float(1 - kept)),
            "lost_share_margin": float(margin),
            "turns": turns,
            "shapes": len(self._warm),
        }

    def _next_turn(self, steps: int) -> int:
        """Returns the next turn's number of steps, or 0 at the end."""
        done = len(self._latencies)
        seconds = sum(self._latencies)
        # Turns grow slowly, since a few steps can be quick by chance.
        count = max(_SHORTEST_TURN, min(4 * done, round(_TURN_SECONDS * done / (seconds or 1))))
        if steps:
            return min(count, steps - done, math.ceil(steps / _FEWEST_TURNS))
        return count if seconds < _DEFAULT_SECONDS or len(self._turns) < _FEWEST_TURNS else 0

    def _take_turns(self, count: int) -> None:
        """Takes a real turn of up to `count` steps, and its synthetic twin. A new shape ends it, and is warmed up."""
        batches = endless(self._loader)
        batch = next(batches)  # A turn starts as a starved loop does: with one batch in hand, and none ready.
        kept: dict[Any, Any] = {}
        order: list[Any] = []
        wait_for_devices()
        before = totals_of(self._loader)
        clock = [before["seconds"]]
        while len(order) < count and len(kept) < _MOST_SHAPES and (shapes := shapes_of(batch)) in self._warm:
            order.append(kept.setdefault(shapes, batch))
            self._step(twin_of(batch))
            batch = next(batches)
            clock.append(perf_counter())
        real = totals_since(before, self._loader)
        del batches
        stop_workers(self._loader)

        if order:
            self._turns.append((real["seconds"], self._synthetic_seconds(order)))
            self._latencies += np.diff(clock).tolist()
            for name, value in real.items():
                self._totals[name] += value
        if shapes_of(batch) not in self._warm:
            self._warm.add(shapes_of(batch))
            self._synthetic_seconds([batch] * _WARM_UP_STEPS)

    def _synthetic_seconds(self, batches: list[Any]) -> float:
        start = perf_counter()
        for batch in batches:
            self._step(twin_of(batch))
        wait_for_devices()
        return perf_counter() - start


def _agreed(count: int) -> int:
    """Returns the first rank's count, since ranks that share gradients must all take the same number of steps."""
    counts = [count]
    if is_distributed():
        torch.distributed.broadcast_object_list(counts)
    return counts[0]
