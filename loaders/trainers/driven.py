"""`Driven`: a loader's loops, and all else that trainers ask of a torch `DataLoader`."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from typing import Any, Iterator, Mapping, Sequence

import torch

from loaders.cache.prepare import Preparable
from loaders.checks import whole_number
from loaders.errors import SettingError
from loaders.running.batch import Batch
from loaders.running.feed import Feed
from loaders.running.ranks import Ranks
from loaders.trainers import checkpoints, torch_parts
from loaders.trainers.assignable import assignable
from loaders.trainers.callers import calling_driver
from loaders.trainers.driver import Driver


@assignable("dataset", "batch_sampler", "drop_last", "num_batches", "num_samples")
class Driven(Preparable):
    """A loader that follows whichever trainer calls it. It is no `DataLoader`, which frameworks would divide again."""

    # A DataLoader that a framework builds from this one's parts must only pass its batches on.
    num_workers = 0
    prefetch_factor = None
    pin_memory = False
    collate_fn = operator.itemgetter(0)  # Its one item is a whole batch.
    generator = torch.Generator()  # It draws a seed from this, which must not move the training run's own generator.

    batch_size: int
    _own_feed: Feed  # as the user has set it up, with any ranks that a trainer has told
    _is_accelerated = False  # Its device is an accelerator.

    def __len__(self) -> int:
        """The steps of a whole epoch. It is the same on every rank and in every epoch, wherever the loader stands."""
        if driver := calling_driver(self):
            self._follow(driver)
        return super().__len__()

    def __iter__(self) -> Iterator[Any]:
        return self._loop_from(0)

    @property
    def dataset(self) -> torch_parts.Dataset:
        """Has the length `samples`, for scripts that ask for `len(loader.dataset)`. It has no single items."""
        return torch_parts.Dataset(self)

    @property
    def sampler(self) -> torch_parts.Sampler:
        """Has the loader's own length and `set_epoch`, for trainers that call `loader.sampler.set_epoch`."""
        return torch_parts.Sampler(self)

    @property
    def batch_sampler(self) -> torch_parts.BatchSampler:
        """Has the same and `batch_size`. Through it, accelerate's `skip_first_batches` skips without reading."""
        return torch_parts.BatchSampler(self)

    @property
    def drop_last(self) -> bool:
        """Whether each bucket's last, partial batch is dropped."""
        return self._own_feed.drop_last

    @property
    def num_batches(self) -> int:
        """The loader's length, under open_clip's name for it."""
        return len(self)

    @property
    def num_samples(self) -> int:
        """The rows of an epoch on all ranks, with repeats and without filler, as open_clip asks for them."""
        plan = self._cursor.feed.plan
        return min(plan.arrangement.size, len(plan) * plan.global_batch)

    def _batches(self, is_endless: bool) -> Iterator[Batch]:
        """Returns one loop's batches, on the device."""
        raise NotImplementedError

    def _restore(self, state: Mapping[str, Any]) -> None:
        """Loads state that a framework has kept for this very loader."""
        raise NotImplementedError

    def _delivered(self, batches: Iterator[Batch]) -> Iterator[Any]:
        """Returns the batches as the user gets them."""
        raise NotImplementedError

    def _epoch_meant_by(self, named: int) -> int:
        driver = calling_driver(self) or Driver()
        return driver.loader_epoch(whole_number("epoch", named, 0), super().__len__())

    def _loop_from(self, step: int) -> Iterator[Any]:
        """Returns a loop that leaves out whatever comes before this step of its epoch."""
        driver = self._followed_driver()
        if driver.counts_steps:  # Restored state has set the position, so `step` only shortens the loop.
            return itertools.islice(self._forever(driver), super().__len__() - step)
        self._cursor.skip_to_step(step)
        return self._loop(driver, is_endless=False)

    def _forever(self, driver: Driver) -> Iterator[Any]:
        """Yields the batches of epoch after epoch."""
        while True:
            yield from self._loop(driver, is_endless=True)

    def _loop(self, driver: Driver, is_endless: bool) -> Iterator[Any]:
        """Returns one loop's batches, with whatever accelerate must know of them."""
        batches = self._batches(is_endless)
        if self._is_accelerated:
            batches = self._keeping_registration(batches)
        if self._is_accelerated or driver.accelerator:
            from loaders.trainers.accelerated import shown_to_accelerate

            batches = shown_to_accelerate(batches, self._cursor)
        return self._delivered(batches)

    def _keeping_registration(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Yields the batches, and sees to it that a loader in use is in its accelerator's checkpoints."""
        for batch in batches:
            checkpoints.take_back(self)
            yield batch
            del batch

    def _followed_driver(self) -> Driver:
        """Returns the driver of a loop that is about to start."""
        driver = calling_driver(self) or Driver()
        self._follow(driver)
        return driver

    def _follow(self, driver: Driver) -> None:
        """Takes on a driver's ranks for good, unless the user has set some, and repeats the first epoch if it asks."""
        if self._own_feed.fixed_ranks is None:
            of_trainer = driver.ranks()
            if of_trainer and of_trainer.ranks != self._own_feed.ranks:
                self._take_ranks(of_trainer.ranks, of_trainer.peers)
        if not driver.repeats_first_epoch:
            self._cursor.change_feed(self._own_feed)
        elif not self._cursor.feed.repeats_first_epoch:
            self._cursor.change_feed(dataclasses.replace(self._own_feed, repeats_first_epoch=True))

    def _take_ranks(self, ranks: Ranks, peers: Sequence[int]) -> None:
        """Fixes the loader's ranks. In mid-epoch that is refused, since the steps would be others."""
        if self._cursor.next_start().step:
            raise SettingError(
                f"the trainer shares the data among {ranks.world_size} ranks, but this loader has begun its epoch on "
                f"{self._own_feed.ranks.world_size}; pass the data-parallel process group as group="
            )
        self._own_feed = dataclasses.replace(self._own_feed, fixed_ranks=ranks)
        self._knows_all_ranks = True
        self._cursor.change_feed(self._own_feed, peers)
