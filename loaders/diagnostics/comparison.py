"""Runs a user's training step on real and on synthetic batches, in short turns, so both meet the same machine."""

from __future__ import annotations

import math
from collections import Counter
from time import perf_counter
from typing import Any, Callable

import numpy as np
import torch.distributed
from tqdm import tqdm

from loaders.cache.prepare import Preparable
from loaders.diagnostics.batches import shapes_of
from loaders.diagnostics.timing import Timing, endless, totals_of, totals_since, wait_for_devices
from loaders.running.nesting import map_tensors
from loaders.running.ranks import is_distributed

_WARM_UP_STEPS = 3  # for each shape. A model compiles, tunes its kernels and allocates when it first meets one.
_TURN_SECONDS = 1.0
_SHORTEST_TURN = 4  # steps
_FEWEST_TURNS = 4
_DEFAULT_SECONDS = 8.0  # with real data
_MOST_SHAPES = 8  # in one turn. A batch of each stays on the device until the turn is over.


class Comparison:
    """Times a training step in turns, with real and then with synthetic data.

    A synthetic turn has the same shapes in the same order as the real turn before it. Its batches are that turn's first
    of each shape, so they hold values that the model can take, on the right device. The workers are stopped meanwhile,
    so they neither disturb it nor get a head start on the next real turn.
    """

    def __init__(self, loader: Preparable, step: Callable[[Any], object]) -> None:
        self._loader = loader
        self._step = step
        self._warm_shapes: set[tuple[torch.Size, ...]] = set()
        self._turns: list[tuple[float, float]] = []  # seconds with real and with synthetic data
        self._latencies: list[float] = []  # of the real steps
        self._totals: Any = Counter()  # over the real turns. A Counter adds floats too, though its type says not.

    def run(self, steps: int | None) -> Timing:
        """Takes `steps` of each kind, or with None as many as fit in a few seconds."""
        with tqdm(total=steps, unit="step", desc="real and synthetic", leave=False, disable=None) as progress:
            while length := _from_first_rank(self._next_length(steps)):
                self._take_turns(length)
                progress.update(len(self._latencies) - progress.n)
        return Timing(self._latencies, self._totals, self._totals)

    def figures(self) -> dict[str, float]:
        """Returns the two speeds, and the share of the time that loading costs."""
        real, synthetic = np.array(self._turns).T
        ratio = float(synthetic.sum() / real.sum())
        margin = 0.0
        if len(real) > 1:  # It is twice the standard error of a ratio of sums.
            margin = float(2 * np.std(synthetic - ratio * real, ddof=1) * math.sqrt(len(real)) / real.sum())
        return {
            "real_samples_per_second": self._totals["samples"] / self._totals["seconds"],
            "synthetic_samples_per_second": float(self._totals["samples"] / synthetic.sum()),
            "lost_share": max(0.0, 1 - ratio),
            "lost_share_margin": margin,
            "turns": len(real),
            "shapes": len(self._warm_shapes),
        }

    def _next_length(self, steps: int | None) -> int:
        """Returns the next turn's number of steps, or 0 at the end."""
        done = len(self._latencies)
        seconds = sum(self._latencies)
        fitting = round(_TURN_SECONDS * done / (seconds or 1))
        # Turns grow slowly, since a few steps can be quick by chance.
        length = max(_SHORTEST_TURN, min(4 * done, fitting))
        if steps:
            return min(length, steps - done, math.ceil(steps / _FEWEST_TURNS))
        has_enough = seconds >= _DEFAULT_SECONDS and len(self._turns) >= _FEWEST_TURNS
        return 0 if has_enough else length

    def _take_turns(self, length: int) -> None:
        """Takes a real turn of up to `length` steps, and a synthetic one. A new shape ends it, and is warmed up."""
        batches = endless(self._loader)
        batch = next(batches)  # A turn starts as a starved loop does: with one batch in hand, and none ready.
        first_of_shape: dict[tuple[torch.Size, ...], Any] = {}
        replay: list[Any] = []  # the synthetic turn's batches
        wait_for_devices()
        before = totals_of(self._loader)
        clock = [before["seconds"]]
        while len(replay) < length and len(first_of_shape) < _MOST_SHAPES:
            shapes = shapes_of(batch)
            if shapes not in self._warm_shapes:
                break
            replay.append(first_of_shape.setdefault(shapes, batch))
            self._take_step(batch)
            batch = next(batches)
            clock.append(perf_counter())
        real = totals_since(before, self._loader)

        # This stops the workers, and drops what they have prefetched. The next turn goes on from the same step.
        del batches
        cursor = self._loader._cursor
        cursor.move_to(cursor.position)

        if replay:
            self._turns.append((real["seconds"], self._synthetic_seconds(replay)))
            self._latencies += np.diff(clock).tolist()
            self._totals.update(real)
        if shapes_of(batch) not in self._warm_shapes:
            self._warm_shapes.add(shapes_of(batch))
            self._synthetic_seconds([batch] * _WARM_UP_STEPS)

    def _take_step(self, batch: Any) -> None:
        """Runs the step on a shallow copy, whose entries it can pop or reshape without harm to the batch."""
        self._step(map_tensors(torch.Tensor.detach, batch))

    def _synthetic_seconds(self, batches: list[Any]) -> float:
        """Runs the step on these batches, and returns how long that took."""
        start = perf_counter()
        for batch in batches:
            self._take_step(batch)
        wait_for_devices()
        return perf_counter() - start


def _from_first_rank(length: int) -> int:
    """Returns the first rank's length, since ranks that share gradients must all take the same number of steps."""
    lengths = [length]
    if is_distributed():
        torch.distributed.broadcast_object_list(lengths)
    return lengths[0]
