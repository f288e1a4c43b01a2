"""An order for samples that are cheap to read only together with their neighbours.

Neighbours form runs. The runs are shuffled and laid along lanes, one for each row of the global step, and each lane
mixes the few runs that it is passing. So a step draws on many runs, a run is read once, and since a rank owns whole
lanes at any world size, few runs are read by two ranks.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Sequence

import numpy as np
import xxhash

from loaders.plan.randomness import mix

_FEWEST_STEPS_MIXED = 16
_WINDOWS_PER_STAGE = 4  # lanes start afresh at each stage, which keeps the buckets in step with each other


@dataclass(frozen=True)
class Locality:
    runs: np.ndarray  # each sample's, in rising order
    window: int  # samples that are being mixed at any time, over all ranks

    @cached_property
    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.runs.data)[:8]

    def stage_samples(self, global_batch: int) -> int:
        return _WINDOWS_PER_STAGE * max(self.window, _FEWEST_STEPS_MIXED * global_batch)


def joined_runs(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Each source's runs, numbered on from its first sample's number."""
    starts = np.cumsum([0, *map(len, parts)])
    return (
        parts[0] if len(parts) == 1 else np.concatenate([part.astype(np.int64) + at for part, at in zip(parts, starts)])
    )


def order_in_lanes(
    samples: np.ndarray, locality: Locality, key: np.ndarray, lanes: int, epoch_stages: float, first_place: int
) -> tuple[np.ndarray, np.ndarray]:
    """One bucket's order, and the time in the epoch, in stages, of each of its steps.

    `epoch_stages` is the whole epoch's samples over a stage's.
    """
    stages = math.ceil(epoch_stages)
    mixed = stages / (epoch_stages * _WINDOWS_PER_STAGE)  # the share of a stage that one window is
    if not len(samples):
        return samples, np.empty(0)
    runs = locality.runs[samples]
    wraps = samples[1:] <= samples[:-1]  # a repeat begins
    starts = np.flatnonzero(np.concatenate(([True], (runs[1:] != runs[:-1]) | wraps)))
    repeat = np.flatnonzero(wraps).searchsorted(starts)
    hashes = mix(mix(key, runs[starts]), repeat)  # the same in every bucket
    shuffled = np.argsort(hashes, kind="stable")
    starts, lengths, hashes = starts[shuffled], np.diff(starts, append=len(samples))[shuffled], hashes[shuffled]
    # Where in the epoch each run lies: the high half is its stage, and the low half its place across the lanes.
    spots = (hashes >> np.uint64(32)) * np.uint64(stages)
    edges = (spots >> np.uint64(32)).astype(np.int64).searchsorted(np.arange(stages + 1)).tolist()
    order, times, done = np.empty_like(samples), [], 0
    waiting, across = samples[:0], np.empty(0, np.uint32)
    for stage, part in enumerate(map(slice, edges, edges[1:])):
        own_across = np.repeat(spots[part].astype(np.uint32), lengths[part])
        at = own_across.searchsorted(across)
        waiting = np.insert(samples[_places(starts[part], lengths[part], hashes[part])], at, waiting)
        across = np.insert(own_across, at, across)
        steps, spare = divmod(len(waiting), lanes)
        if steps:
            draws = mix(key, np.arange(done, done + steps * lanes) + first_place) >> np.uint64(32)
            # The rest joins the next stage. Taken from one end, it would shift this bucket against the others.
            rest = (np.arange(spare, dtype=np.int64) * len(waiting) + int(draws[0]) % len(waiting)) // max(1, spare)
            in_lanes, waiting, across = np.delete(waiting, rest).reshape(lanes, steps), waiting[rest], across[rest]
            turns = np.arange(steps) + draws.reshape(lanes, steps) * (steps * mixed / 2**32)
            order[done : done + steps * lanes] = np.take_along_axis(
                in_lanes, np.argsort(turns, 1, "stable"), 1
            ).T.ravel()
            times.append(stage + (np.arange(steps) + (draws[:steps] & np.uint64(0xFFFF)) / 2**16) / steps)
            done += steps * lanes
    order[done:] = waiting
    return order, np.concatenate([*times, np.full(int(len(waiting) > 0), float(stages))])


def spread_over_lanes(count: int, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """For a last step of only `count` samples: the one that each row takes, and whether it is the first to take it.

    Each stays near its own lane, so no rank has to read another's runs, not even for filler.
    """
    taken = np.arange(rows, dtype=np.int64) * count // rows
    return taken, np.diff(taken, prepend=-1) > 0


def _places(starts: np.ndarray, lengths: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """The runs one after another. Each begins at a random sample, or `drop_last` would favour its first ones."""
    turned = (hashes & np.uint64(0xFFFFFF)).astype(np.int64)
    within = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths - turned, lengths)
    places: np.ndarray = np.repeat(starts, lengths) + within % np.repeat(lengths, lengths)
    return places
