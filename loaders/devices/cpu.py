"""Delivers batches in host memory. The other adapters build on it."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from typing import Generator

from loaders.engine.batch import Batch
from loaders.engine.feed import Feed
from loaders.engine.stats import Stats
from loaders.plan.buckets import Buckets
from loaders.plan.packs import Packs
from loaders.plan.steps import Position


class HostDevice:
    name = "cpu"  # as torch calls the place where batches end up

    def __init__(self) -> None:
        self._constant: Batch | None = None

    def check_shapes(self, buckets: Buckets | None, packs: Packs | None) -> None:
        """Refuses settings whose batches this device cannot take."""

    def adapt(self, feed: Feed) -> Feed:
        """The feed with whatever this device requires of its batches."""
        return feed

    def epoch(self, feed: Feed, start: Position) -> Generator[Batch, None, None]:
        return self._repeat(feed, start) if feed.producer.repeats_one_batch else self._stream(feed, start)

    def _stream(self, feed: Feed, start: Position) -> Generator[Batch, None, None]:
        return feed.fill(feed.slots(start))

    def _repeat(self, feed: Feed, start: Position) -> Generator[Batch, None, None]:
        if self._constant is None:
            one_step = dataclasses.replace(feed, workers=0, shuffle=False, fixed_shape=True)
            with contextlib.closing(self._stream(one_step, Position(0, 0, 0))) as batches:
                self._constant = dataclasses.replace(next(batches), stats=Stats(samples=feed.batch_size))
        yield from itertools.repeat(self._constant, len(feed.plan) - start.step)
