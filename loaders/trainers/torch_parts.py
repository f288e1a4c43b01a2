"""A loader's stand-ins for the parts of a torch `DataLoader`.

Frameworks read their lengths, name epochs through the sampler, and build a `DataLoader` of their own from them to skip
some batches. That one gets a token for each step from the batch sampler, and hands it to the dataset for the loader's
own next batch. So skipped batches are never read.
"""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple

from torch.utils.data import SequentialSampler


class Sampler(SequentialSampler):
    """Counts an epoch's steps. Lightning leaves a loader as it is only if its sampler is of this class."""

    def __init__(self, loader: Any) -> None:
        self.data_source = loader

    def set_epoch(self, epoch: int) -> None:
        self.data_source.set_epoch(epoch)  # type: ignore[attr-defined]


class BatchSampler:
    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self.sampler = Sampler(loader)
        self.set_epoch = loader.set_epoch
        self.batch_size = loader.batch_size
        self.drop_last = loader._own_feed.drop_last

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[_Step]]:
        loop = _Loop(self._loader)
        number = 0
        while number < len(self) or loop.has_begun:  # Once it has, it ends with the loader's own loop.
            yield [_Step(loop, number)]
            number += 1


class Dataset:
    """Its length is the number of samples."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return int(self._loader.samples)

    def __getitem__(self, step: _Step) -> Any:
        if not isinstance(step, _Step):
            raise TypeError("a Loader has no single items; iterate it, and do not put it in a DataLoader")
        return step.loop.next_batch(step.number)


class _Loop:
    """The loader's loop behind one pass of such a DataLoader. It begins at the first step that is asked for."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._batches: Iterator[Any] | None = None

    @property
    def has_begun(self) -> bool:
        return self._batches is not None

    def next_batch(self, step: int) -> Any:
        """Its StopIteration ends the DataLoader's pass."""
        if self._batches is None:
            self._batches = self._loader._loop_from(step)
        return next(self._batches)


class _Step(NamedTuple):
    loop: _Loop
    number: int
