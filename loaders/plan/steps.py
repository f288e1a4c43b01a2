"""Which sample fills which slot of which step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterable, Iterator, NamedTuple

import numpy as np

from loaders.errors import BatchTooLarge
from loaders.plan.randomness import Purpose, epoch_key, mix


class Position(NamedTuple):
    seed: int
    epoch: int
    step: int


@dataclass(frozen=True)
class Slots:
    """Rows of a batch: each one's sample, the seed of all its random choices, and False where it is filler."""

    samples: np.ndarray
    seeds: np.ndarray
    valid: np.ndarray

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, rows: slice) -> Slots:
        return Slots(self.samples[rows], self.seeds[rows], self.valid[rows])

    def __add__(self, other: Slots) -> Slots:
        return Slots(
            np.concatenate((self.samples, other.samples)),
            np.concatenate((self.seeds, other.seeds)),
            np.concatenate((self.valid, other.valid)),
        )


@dataclass(frozen=True)
class Plan:
    """Global steps. It knows nothing of ranks, which take slices afterwards."""

    size: int
    global_batch: int
    shuffle: bool
    drop_last: bool
    fill_last: bool

    def __post_init__(self) -> None:
        if len(self) == 0:
            raise BatchTooLarge(
                f"one step takes {self.global_batch} samples over all ranks, but the dataset has {self.size} "
                "and a partial step is dropped; use a smaller batch or more data"
            )

    def __len__(self) -> int:
        return self.size // self.global_batch if self.drop_last else -(-self.size // self.global_batch)

    def steps(self, start: Position) -> Iterator[Slots]:
        """From `start` to the end of its epoch."""
        order = np.arange(self.size)
        if self.shuffle:
            order = np.argsort(mix(epoch_key(start.seed, start.epoch, Purpose.ORDER), order))
        slot_key = epoch_key(start.seed, start.epoch, Purpose.SLOT)
        for step in range(start.step, len(self)):
            end = (step + 1) * self.global_batch
            places = np.arange(step * self.global_batch, end if self.fill_last else min(end, self.size))
            yield Slots(order[places % self.size], mix(slot_key, places), places < self.size)


def regroup(groups: Iterable[Slots], rows: int) -> Iterator[Slots]:
    """The same slots in the same order, `rows` at a time."""
    rest = None
    for group in groups:
        rest = rest + group if rest else group
        while len(rest) >= rows:
            yield rest[:rows]
            rest = rest[rows:]
    if rest:
        yield rest
