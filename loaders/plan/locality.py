"""An order for samples that are cheap to read only together with their neighbours.

Neighbours form *runs*. The runs are shuffled and laid along *lanes*, one for each row of the global step, and each
lane mixes the few runs that it is passing. So a step draws on many runs, a run is read once, and since a rank owns
whole lanes at any world size, few runs are read by two ranks. Leftovers are taken evenly from all lanes to keep it so.

An epoch is cut into *stages*, and the lanes start afresh in each. That keeps the buckets in step with each other.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Iterator, NamedTuple, Sequence

import numpy as np
import xxhash

from loaders.plan.randomness import mix

_FEWEST_STEPS_MIXED = 16
_WINDOWS_PER_STAGE = 4
_HALF_A_HASH = np.uint64(32)  # bits


@dataclass(frozen=True)
class Locality:
    """Which samples lie together, and how many are mixed at a time."""

    runs: np.ndarray  # each sample's run. The values never fall.
    window: int  # the number of samples that are being mixed at any time, over all ranks

    @cached_property
    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.runs.data)[:8]

    def stage_samples(self, global_batch: int) -> int:
        """Returns the number of samples in one stage, over all ranks."""
        return _WINDOWS_PER_STAGE * max(self.window, _FEWEST_STEPS_MIXED * global_batch)


class LaneOrder(NamedTuple):
    """One bucket's epoch."""

    samples: np.ndarray  # step after step, with one sample from each lane in a step
    step_times: np.ndarray  # when each step comes in the epoch, counted in stages


def joined_runs(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Returns several sources' runs as one array. Each source's are counted on from the index of its first sample."""
    if len(parts) == 1:
        return parts[0]
    starts = np.cumsum([0, *map(len, parts)])
    return np.concatenate([part.astype(np.int64) + start for part, start in zip(parts, starts)])


def order_in_lanes(
    samples: np.ndarray, locality: Locality, key: np.ndarray, lanes: int, epoch_stages: float, first_index: int
) -> LaneOrder:
    """Returns one bucket's order for an epoch.

    For each stage:

    1. The stage's samples join those that the last stage left over, in their order across the lanes.
    2. They are cut into equally long lanes. What does not fill a step is left over for the next stage.
    3. Each lane is shuffled within a window.

    Args:
        samples: The bucket's samples, with its repeats one after another.
        locality: Gives each sample's run.
        key: The epoch's, for all random choices.
        lanes: The number of rows in a step.
        epoch_stages: The whole epoch's samples over a stage's.
        first_index: Where this bucket's hashes begin, so that they are no other bucket's.
    """
    if not len(samples):
        return LaneOrder(samples, np.empty(0))
    stages = math.ceil(epoch_stages)
    window_share = stages / (epoch_stages * _WINDOWS_PER_STAGE)  # of a stage
    order = np.empty_like(samples)
    times = []
    done = 0
    waiting = samples[:0]
    waiting_across = np.empty(0, np.uint32)
    for stage, (arriving, across) in enumerate(_stages(samples, locality, key, stages)):
        insert_at = across.searchsorted(waiting_across)
        waiting = np.insert(arriving, insert_at, waiting)
        waiting_across = np.insert(across, insert_at, waiting_across)

        steps, spare = divmod(len(waiting), lanes)
        if not steps:
            continue
        stop = done + steps * lanes
        draws = mix(key, np.arange(done, stop) + first_index) >> _HALF_A_HASH
        # The leftovers are spread evenly. Taken from one end, they would shift this bucket against the others.
        offset = int(draws[0]) % len(waiting)
        left_over = (np.arange(spare, dtype=np.int64) * len(waiting) + offset) // max(1, spare)
        in_lanes = np.delete(waiting, left_over).reshape(lanes, steps)
        waiting = waiting[left_over]
        waiting_across = waiting_across[left_over]

        # Each sample is delayed by up to one window, and its lane is sorted by the outcome.
        due = np.arange(steps) + draws.reshape(lanes, steps) * (steps * window_share / 2**32)
        in_lanes = np.take_along_axis(in_lanes, np.argsort(due, 1, "stable"), 1)
        order[done:stop] = in_lanes.T.ravel()
        jitter = (draws[:steps] & np.uint64(0xFFFF)) / 2**16
        times.append(stage + (np.arange(steps) + jitter) / steps)
        done = stop
    if len(waiting):  # A partial step ends the epoch.
        order[done:] = waiting
        times.append(np.array([float(stages)]))
    return LaneOrder(order, np.concatenate(times))


def spread_over_lanes(count: int, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns which of a last step's `count` samples each of its `rows` takes, and whether it is the first to take it.

    Each sample stays near its own lane, so no rank has to read another's runs, not even for filler.
    """
    taken = np.arange(rows, dtype=np.int64) * count // rows
    return taken, np.diff(taken, prepend=-1) > 0


def _stages(
    samples: np.ndarray, locality: Locality, key: np.ndarray, stages: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields each stage's samples run by run, and where each lies across the lanes, as a number that never falls."""
    starts, lengths, hashes = _shuffled_runs(samples, locality, key)
    # Where in the epoch each run lies: the high half is its stage, and the low half is its position across the lanes.
    positions = (hashes >> _HALF_A_HASH) * np.uint64(stages)
    edges = (positions >> _HALF_A_HASH).astype(np.int64).searchsorted(np.arange(stages + 1)).tolist()
    for runs in map(slice, edges, edges[1:]):
        across = np.repeat(positions[runs].astype(np.uint32), lengths[runs])
        yield samples[_indices_in_runs(starts[runs], lengths[runs], hashes[runs])], across


def _shuffled_runs(samples: np.ndarray, locality: Locality, key: np.ndarray) -> tuple[np.ndarray, ...]:
    """Returns the start in `samples`, the length and the hash of each run, in the order of the hashes."""
    runs = locality.runs[samples]
    begins_repeat = samples[1:] <= samples[:-1]
    begins_run = (runs[1:] != runs[:-1]) | begins_repeat
    starts = np.flatnonzero(np.concatenate(([True], begins_run)))
    repeats_before = np.flatnonzero(begins_repeat).searchsorted(starts)
    hashes = mix(mix(key, runs[starts]), repeats_before)  # A run has the same hash in every bucket.
    lengths = np.diff(starts, append=len(samples))
    shuffled = np.argsort(hashes, kind="stable")
    return starts[shuffled], lengths[shuffled], hashes[shuffled]


def _indices_in_runs(starts: np.ndarray, lengths: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Returns the indices that these runs cover, one run after another.

    Each begins at a random sample and wraps around, or `drop_last` would favour its first ones.
    """
    rotations = (hashes & np.uint64(0xFFFFFF)).astype(np.int64)
    within_run = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths - rotations, lengths)
    indices: np.ndarray = np.repeat(starts, lengths) + within_run % np.repeat(lengths, lengths)
    return indices
