"""Delivers batches in host memory. The other adapters build on it."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from typing import Generator

from loaders.fields.stats import Stats
from loaders.plan.buckets import Buckets
from loaders.plan.packs import Packs
from loaders.plan.steps import Position
from loaders.running.batch import Batch
from loaders.running.builder import Builder
from loaders.running.feed import Feed


class HostDevice:
    """The adapter for the CPU, and the base of all others.

    While a loader is built, it calls `check_shapes`, `check_batches` and `adapt`, in this order. Each loop then gets
    its batches from `epoch`. A subclass that moves them overrides `_stream`.
    """

    name = "cpu"  # what torch calls the device where batches end up
    converts_pixels = False  # It is sent uint8 pixels, and makes floats of them itself.
    needs_one_shape = False

    def check_shapes(self, buckets: Buckets | None, packs: Packs | None) -> None:
        """Refuses settings whose batches this device cannot take."""

    def check_batches(self, builder: Builder) -> None:
        """Refuses batches that this device cannot take, where that shows only once the sources are open."""

    def adapt(self, feed: Feed) -> Feed:
        """Returns the feed with whatever this device requires of its batches."""
        return feed

    def epoch(self, feed: Feed, start: Position) -> Generator[Batch, None, None]:
        """Returns the batches from `start` on, at least to the end of its epoch."""
        return self._repeat(feed, start) if feed.repeats_one_batch else self._stream(feed, start)

    def _stream(self, feed: Feed, start: Position) -> Generator[Batch, None, None]:
        """Returns a new batch for each step from `start` on. They may stop at the end of its epoch."""
        return feed.fill(feed.slots_onward(start))

    def _repeat(self, feed: Feed, start: Position) -> Generator[Batch, None, None]:
        """Yields the rest of an epoch of synthetic data. Its one batch is made only once."""
        made = feed.synthetic_batches
        if self.name not in made:
            one_step = dataclasses.replace(feed, workers=0, shuffle=False, fixed_shape=True)
            with contextlib.closing(self._stream(one_step, Position(0, 0, 0))) as batches:
                first = next(batches)
            made[self.name] = dataclasses.replace(first, stats=Stats(samples=feed.batch_size), next_epoch_follows=False)
        yield from itertools.repeat(made[self.name], len(feed.plan) - start.step)
