"""TiM's order of batches, which differs from the core's so that a run can change loaders and keep its data."""

from __future__ import annotations

from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
import torch

from loaders.checks import MAX_ROWS, whole_number
from loaders.compat.items import SeededIndex
from loaders.errors import SettingError
from loaders.plan.randomness import Purpose, epoch_key, mix
from loaders.running.ranks import Ranks, checked_ranks

_MAX_SEED = 2**63 - 1  # torch's limit is twice this, and the epoch is added to it


def get_packed_batch_sampler(
    dataset: Sequence[Sequence[int]], rank: int, world_size: int, max_steps: int, resume_step: int, seed: int | None
) -> Sequence[list[int]]:
    """Returns one rank's batches for the rest of a run, in TiM's own order, for `DataLoader(batch_sampler=...)`.

    The result is a read-only sequence, which works out each batch when it is asked for.

    Args:
        dataset: The list of batches, each a list of record numbers. It is shuffled anew for each pass.
        rank: This process's number, from 0.
        world_size: The number of ranks.
        max_steps: The step at which the run ends.
        resume_step: The number of steps that were already taken.
        seed: It decides the order, and the captions that `T2IDatasetMS` then chooses. None counts as 0.

    Example:
        ```python
        from loaders import get_packed_batch_sampler

        batches = [[0, 1], [2], [3, 4, 5]]
        whole = get_packed_batch_sampler(batches, rank=0, world_size=1, max_steps=10, resume_step=0, seed=0)
        rest = get_packed_batch_sampler(batches, rank=0, world_size=1, max_steps=10, resume_step=4, seed=0)
        assert rest == whole[4:]
        ```
    """
    return _Schedule(len(dataset), checked_ranks(rank, world_size), _steps(resume_step, max_steps), seed, dataset)


def get_train_sampler(
    dataset: Sized,
    rank: int,
    world_size: int,
    global_batch_size: int,
    max_steps: int,
    resume_step: int,
    seed: int | None,
) -> Sequence[int]:
    """Returns one rank's record numbers for the rest of a run, in TiM's own order, for `DataLoader(sampler=...)`.

    The result is a read-only sequence, which works out each number when it is asked for.

    Args:
        dataset: The dataset, of which only the length is used.
        rank: This process's number, from 0.
        world_size: The number of ranks.
        global_batch_size: The number of samples in a step, over all ranks.
        max_steps: The step at which the run ends.
        resume_step: The number of steps that were already taken.
        seed: It decides the order. None counts as 0.

    Example:
        ```python
        from loaders.compat.tim import get_train_sampler

        numbers = get_train_sampler(range(100), 0, 2, global_batch_size=8, max_steps=10, resume_step=0, seed=0)
        assert len(numbers) == 40  # Each of the 2 ranks takes 4 samples a step.
        ```
    """
    ranks = checked_ranks(rank, world_size)
    steps = _steps(resume_step, max_steps)
    rows = whole_number("global_batch_size", global_batch_size, limit=MAX_ROWS)
    rounds = range(steps.start * rows // world_size, steps.stop * rows // world_size)
    return _Schedule(len(dataset), ranks, rounds, seed)


def _steps(resume_step: int, max_steps: int) -> range:
    """Returns the steps that are left of a run."""
    return range(whole_number("resume_step", resume_step, 0), whole_number("max_steps", max_steps, 0))


class _Schedule(Sequence):
    """One rank's share of an endless series of shuffles. It reads and compares like the list that it stands for.

    The series is dealt out in rounds, in each of which every rank gets one item. The items are `size` records, or else
    as many `batches` of them. Each record comes with a seed.
    """

    def __init__(
        self, size: int, ranks: Ranks, rounds: range, seed: int | None, batches: Sequence[Sequence[int]] | None = None
    ) -> None:
        if not size:
            raise SettingError("the dataset is empty, so there is nothing to schedule")
        self._size = size
        self._ranks = ranks
        self._rounds = rounds
        self._seed = 0 if seed is None else whole_number("seed", seed, 0, _MAX_SEED)
        self._batches = batches
        self._last_shuffle: dict[int, np.ndarray] = {}  # by its epoch

    def __len__(self) -> int:
        return len(self._rounds)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, (list, _Schedule)) and len(self) == len(other) and list(self) == list(other)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self._item(round_number) for round_number in self._rounds[index]]
        return self._item(self._rounds[index])

    def _item(self, round_number: int) -> SeededIndex | list[SeededIndex]:
        """Returns the record or the batch that this rank gets in a round."""
        epoch, position = divmod(round_number * self._ranks.world_size + self._ranks.rank, self._size)
        item = self._shuffle(epoch).item(position)
        item_seed = mix(epoch_key(self._seed, epoch, Purpose.SLOT), position)
        if self._batches is None:
            return _with_seeds([item], item_seed)[0]
        return _with_seeds(self._batches[item], item_seed)

    def _shuffle(self, epoch: int) -> np.ndarray:
        """Returns the items in an epoch's order, which is kept until another is asked for."""
        if epoch not in self._last_shuffle:
            generator = torch.Generator("cpu").manual_seed(self._seed + epoch)
            self._last_shuffle = {epoch: torch.randperm(self._size, generator=generator, device="cpu").numpy()}
        return self._last_shuffle[epoch]


def _with_seeds(records: Sequence[int], item_seed: np.ndarray) -> list[SeededIndex]:
    seeds = mix(item_seed, np.arange(len(records)))
    return list(map(SeededIndex, records, seeds.tolist()))
