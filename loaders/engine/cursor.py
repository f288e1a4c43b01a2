"""The one owner of a loader's position."""

from __future__ import annotations

import contextlib
import logging
import os
from time import perf_counter
from typing import Callable, Generator, Iterator

from loaders.checks import whole_number
from loaders.engine.batch import Batch
from loaders.engine.feed import Feed
from loaders.engine.stats import Stats
from loaders.errors import StateError
from loaders.plan.randomness import MAX_SEED
from loaders.plan.steps import Position

log = logging.getLogger("loaders")

OpenEpoch = Callable[[Feed, Position], Generator[Batch, None, None]]


class Cursor:
    """Counts steps delivered, never steps prepared."""

    def __init__(self, feed: Feed, seed: int) -> None:
        self.feed = feed
        self.position = Position(whole_number("seed", seed, 0, MAX_SEED), 0, 0)
        self.stats = Stats()
        self.counts_deliveries = True  # False while another loader draws on the plan through a sampler
        self._restored: Position | None = None
        self._turn = 0  # an iterator is current while this keeps the value that it started with
        len(feed.plan)  # refuses an epoch with no steps

    def move_to(self, position: Position) -> None:
        self.position = self._restored = position
        self._turn += 1

    def skip_to_epoch(self, epoch: int) -> None:
        if whole_number("epoch", epoch, 0) > self.position.epoch:
            self.move_to(Position(self.position.seed, int(epoch), 0))

    def begin(self) -> Position:
        """Starts a pass: where state was just loaded, or else at the top of the current epoch."""
        if self.position != self._restored:
            if self._restored and self._restored.step and self._restored.epoch == self.position.epoch:
                log.warning(
                    "epoch %d was restored at step %d and now restarts from step 0; peek before load_state_dict()",
                    self.position.epoch,
                    self._restored.step,
                )
            self.position, self._restored = self.position._replace(step=0), None
        self._turn += 1
        return self.position

    def following(self, steps_in_epoch: int) -> Position:
        seed, epoch, step = self.position
        return Position(seed, epoch, step + 1) if step + 1 < steps_in_epoch else Position(seed, epoch + 1, 0)

    def deliver(self, open_epoch: OpenEpoch) -> Iterator[Batch]:
        """Nothing happens before the first next(), so state loaded after iter() still counts."""
        asked = perf_counter()
        start, steps = self.begin(), len(self.feed.plan)
        turn, process, self.counts_deliveries = self._turn, os.getpid(), True
        with contextlib.closing(open_epoch(self.feed, start)) as batches:
            for _ in range(start.step, steps):
                if turn != self._turn:
                    raise StateError("this iterator was ended by a newer one, by set_epoch() or by load_state_dict()")
                if process != os.getpid():
                    raise StateError(
                        "this iterator began before a fork, and its workers stayed behind; to go on from here, "
                        "call loader.load_state_dict(loader.state_dict()) and iterate again"
                    )
                batch = next(batches)
                self.position = self.following(steps)
                self.stats.add(batch.stats)
                self.stats.waiting += perf_counter() - asked
                yield batch
                del batch
                asked = perf_counter()
