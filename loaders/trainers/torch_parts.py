"""A loader's stand-ins for the parts of a torch `DataLoader`.

Frameworks read their lengths, name epochs through the sampler, and build a `DataLoader` of their own from them to skip
some batches. That one gets a token for each step from the batch sampler, and hands it to the dataset for the loader's
own next batch. So skipped batches are never read.
"""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple, Protocol

from torch.utils.data import SequentialSampler

from loaders.running.feed import Feed


class _Loader(Protocol):
    """What these parts need of a loader."""

    batch_size: int
    _own_feed: Feed

    def __len__(self) -> int: ...

    def set_epoch(self, epoch: int) -> None: ...

    def _loop_from(self, step: int) -> Iterator[Any]: ...


class Sampler(SequentialSampler):
    """Counts an epoch's steps. Lightning leaves a loader as it is only if its sampler is of this class."""

    def __init__(self, loader: _Loader) -> None:
        self.data_source: _Loader = loader

    def set_epoch(self, epoch: int) -> None:
        self.data_source.set_epoch(epoch)


class BatchSampler:
    """Yields a token for each step, which `Dataset` takes for that step's batch."""

    def __init__(self, loader: _Loader) -> None:
        self._loader = loader
        self.sampler = Sampler(loader)
        self.set_epoch = loader.set_epoch
        self.batch_size = loader.batch_size
        self.drop_last = loader._own_feed.drop_last

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[_Token]]:
        loop = _Loop(self._loader)
        step = 0
        while step < len(self) or loop.has_begun:  # Once it has, it ends with the loader's own loop.
            yield [_Token(loop, step)]
            step += 1


class Dataset:
    """Gives the loader's next batch for a token of `BatchSampler`. Its length is the number of samples."""

    def __init__(self, loader: _Loader) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader._own_feed.builder.arrangement.samples())

    def __getitem__(self, token: _Token) -> Any:
        if not isinstance(token, _Token):
            raise TypeError("a Loader has no single items; iterate it, and do not put it in a DataLoader")
        return token.loop.next_batch(token.step)


class _Loop:
    """The loader's loop behind one pass of such a DataLoader. It begins at the first step that is asked for."""

    def __init__(self, loader: _Loader) -> None:
        self._loader = loader
        self._batches: Iterator[Any] | None = None

    @property
    def has_begun(self) -> bool:
        return self._batches is not None

    def next_batch(self, step: int) -> Any:
        """Returns the loader's next batch. Its StopIteration ends the DataLoader's pass."""
        if self._batches is None:
            self._batches = self._loader._loop_from(step)
        return next(self._batches)


class _Token(NamedTuple):
    """Stands for one step of one pass."""

    loop: _Loop
    step: int
