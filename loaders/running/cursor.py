"""The one owner of a loader's position, and the methods through which users read and move it."""

from __future__ import annotations

import logging
import os
from pathlib import Path
from time import perf_counter
from typing import Any, Callable, Generator, Iterator, Mapping

from loaders.checks import whole_number
from loaders.errors import StateError
from loaders.fields.field import Stats
from loaders.plan.randomness import MAX_SEED
from loaders.plan.steps import Position
from loaders.running.builder import Batch
from loaders.running.feed import Feed
from loaders.running.state import Saver

log = logging.getLogger("loaders")

_ENDED = "this iterator was ended by a newer one, by set_epoch() or by load_state_dict()"

OpenEpoch = Callable[[Feed, Position], Generator[Batch, None, None]]


class Cursor:
    """Counts steps delivered, never steps prepared."""

    def __init__(self, feed: Feed, seed: int) -> None:
        self.feed = feed
        self.position = Position(whole_number("seed", seed, 0, MAX_SEED), 0, 0)
        self.stats = Stats()
        self.saver = Saver(feed)
        self.counts_deliveries = True  # False while another loader draws on the plan through a sampler
        self._restored: Position | None = None
        self._turn = 0  # an iterator is current while this keeps the value that it started with
        self._iterators = 0  # that have been asked for
        self._running_on: dict[Any, Generator[Batch, None, None]] = {}  # the stream that has begun the next epoch
        len(feed.plan)  # refuses an epoch with no steps

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_running_on": {}}

    def move_to(self, position: Position) -> None:
        self.position = self._restored = position
        self.feed.course.rest = self.feed.rest_at(position)
        self._turn += 1
        self._running_on = {}

    def skip_to_epoch(self, epoch: int) -> None:
        if whole_number("epoch", epoch, 0) > self.position.epoch:
            self.move_to(Position(self.position.seed, int(epoch), 0))

    def begin(self) -> Position:
        """Starts a pass: where state was just loaded, or else at the top of the current epoch or its last change."""
        rest = self.feed.course.rest = self.feed.rest_at(self.position)
        top = rest.start.step if rest else 0
        if self.position != self._restored:
            if self._restored and self._restored.step > top and self._restored.epoch == self.position.epoch:
                log.warning(
                    "epoch %d was restored at step %d and now restarts from step %d; peek before load_state_dict()",
                    self.position.epoch,
                    self._restored.step,
                    top,
                )
            self.position, self._restored = self.position._replace(step=top), None
        self._turn += 1
        return self.position

    def following(self, steps_in_epoch: int) -> Position:
        seed, epoch, step = self.position
        return Position(seed, epoch, step + 1) if step + 1 < steps_in_epoch else Position(seed, epoch + 1, 0)

    def deliver(self, open_epoch: OpenEpoch) -> Iterator[Batch]:
        """Nothing happens before the first next(), so state loaded after iter() still counts."""
        self._iterators += 1
        return self._deliver(open_epoch, self._iterators)

    def _deliver(self, open_epoch: OpenEpoch, number: int) -> Iterator[Batch]:
        if number != self._iterators:
            raise StateError(_ENDED)
        asked = perf_counter()
        start, steps = self.begin(), len(self.feed.plan)
        turn, process, self.counts_deliveries = self._turn, os.getpid(), True
        ranks = self.feed.ranks
        batches = self._running_on.get((start, ranks, process)) or open_epoch(self.feed, start)
        self._running_on, leads_on = {}, False
        try:
            for _ in range(start.step, steps):
                if turn != self._turn:
                    raise StateError(_ENDED)
                if process != os.getpid():
                    raise StateError(
                        "this iterator began before a fork, and its workers stayed behind; to go on from here, "
                        "call loader.load_state_dict(loader.state_dict()) and iterate again"
                    )
                batch = next(batches)
                self.position = self.following(steps)
                self.stats.add(batch.stats)
                self.stats.waiting += perf_counter() - asked
                if leads_on := batch.leads_on:
                    self._running_on = {(self.position, ranks, process): batches}
                    del batches  # This iterator may linger, and must not keep the workers.
                yield batch
                del batch
                asked = perf_counter()
        finally:
            if not leads_on:
                batches.close()


class Resumable:
    """What `Loader` and the results of `get_data` have in common."""

    _cursor: Cursor

    def __len__(self) -> int:
        """The steps of a whole epoch, wherever the loader stands in it."""
        return len(self._cursor.feed.plan)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._cursor.position.epoch

    @property
    def stats(self) -> Stats:
        return self._cursor.stats

    def set_epoch(self, epoch: int) -> None:
        """Moves forward to the top of `epoch`. It never moves back, so it cannot undo a restore."""
        self._cursor.skip_to_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON values, the same on every rank."""
        if not self._cursor.counts_deliveries:
            raise StateError(
                "this loader's batches are delivered by a rebuilt copy, as after accelerator.prepare(), so it cannot "
                "know its position; iterate the loader itself, which already takes only this rank's share"
            )
        return self._cursor.saver.dump(self._cursor.position)

    def load_state_dict(self, state: Mapping[str, Any], on_change: str = "error") -> None:
        """The next iteration starts at the saved step, under the saved seed.

        If the data or settings have changed, `on_change` decides: "error" refuses, "continue" goes on with the
        samples that this epoch has not yet seen, and "next_epoch" starts the next. A refusal changes nothing.
        """
        self._cursor.move_to(self._cursor.saver.load(state, on_change))

    def save_set_records(self, folder: str | os.PathLike[str]) -> None:
        """Puts into `folder` what another machine needs to continue `state_dict()` after samples have been removed.

        That is one file for each set of samples that this epoch has had. Those that are there already are left alone.
        """
        self._cursor.saver.copy_records(self._cursor.position, Path(folder).expanduser())

    def load_set_records(self, folder: str | os.PathLike[str]) -> None:
        """Has `load_state_dict` also look in a folder that `save_set_records` wrote."""
        path = Path(folder).expanduser().absolute()
        if not path.is_dir():
            raise StateError(f"{path} is not a folder; pass the one that save_set_records() was given")
        self._cursor.saver.records.folders.append(path)
