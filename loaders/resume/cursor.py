"""The one owner of a loader's position, and the methods through which users read and move it."""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import Any, Callable, Generator, Iterator, Mapping

from loaders.checks import whole_number
from loaders.errors import StateError
from loaders.plan.randomness import MAX_SEED
from loaders.plan.steps import Position
from loaders.resume.state import Saver
from loaders.running.builder import Batch
from loaders.running.feed import Feed
from loaders.running.meter import Meter, Reporting

log = logging.getLogger("loaders")

_ENDED = "this iterator was ended by a newer one, by set_epoch() or by load_state_dict()"

OpenEpoch = Callable[[Feed, Position], Generator[Batch, None, None]]


class Cursor:
    """Counts steps delivered, never steps prepared."""

    def __init__(self, feed: Feed, seed: int) -> None:
        self.feed = feed
        self.position = Position(whole_number("seed", seed, 0, MAX_SEED), 0, 0)
        self.meter = Meter()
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

    def check_counts_deliveries(self, wanted: str) -> None:
        if not self.counts_deliveries:
            raise StateError(
                "this loader's batches are delivered by a rebuilt copy, as after accelerator.prepare(), so it cannot "
                f"know {wanted}; iterate the loader itself, which already takes only this rank's share"
            )

    def deliver(self, open_epoch: OpenEpoch) -> Iterator[Batch]:
        """Nothing happens before the first next(), so state loaded after iter() still counts."""
        self._iterators += 1
        return self._deliver(open_epoch, self._iterators)

    def _deliver(self, open_epoch: OpenEpoch, number: int) -> Iterator[Batch]:
        if number != self._iterators:
            raise StateError(_ENDED)
        self.meter.loop_starts()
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
                self.meter.delivers(batch.stats)
                if leads_on := batch.leads_on:
                    self._running_on = {(self.position, ranks, process): batches}
                    del batches  # This iterator may linger, and must not keep the workers.
                yield batch
                del batch
                self.meter.loop_returns()
        finally:
            if not leads_on:
                batches.close()


class Resumable(Reporting):
    """What `Loader` and the results of `get_data` have in common."""

    _cursor: Cursor

    def __len__(self) -> int:
        """The steps of a whole epoch. It is the same on every rank and in every epoch, wherever the loader stands.

        Example:
            ```python
            from loaders import Loader, demo_folder

            assert len(Loader(demo_folder(), 32)) == 512 // 32
            ```
        """
        return len(self._cursor.feed.plan)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, counted from 0. It rises as soon as an epoch's last batch is delivered.

        Example:
            ```python
            from loaders import Loader, demo_folder

            loader = Loader(demo_folder(), 32, image_size=64)
            while loader.epoch < 2:  # This also holds after load_state_dict().
                for batch in loader:
                    pass
            ```
        """
        return self._cursor.position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Moves forward to the top of an epoch. A loader goes on to the next by itself, so this is seldom needed.

        It never moves back, so calling it before each loop cannot undo a restore. A move ends any open iterator.

        Args:
            epoch: Counted from 0. The current epoch, or an earlier one, changes nothing.

        Raises:
            SettingError: If `epoch` is not a whole number from 0 up.

        Example:
            ```python
            from loaders import Loader, demo_folder

            loader = Loader(demo_folder(), 32)
            loader.set_epoch(3)
            loader.set_epoch(1)
            assert loader.epoch == 3
            ```
        """
        self._cursor.skip_to_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was delivered, whatever has been prefetched since.

        Returns:
            Plain JSON values, the same on every rank, for `load_state_dict`.

        Raises:
            StateError: If a rebuilt copy delivers the batches, as after `accelerator.prepare(get_data(...))`.

        Example:
            ```python
            import json

            from loaders import Loader, demo_folder

            loader = Loader(demo_folder(), 32, image_size=64)
            next(iter(loader))
            assert json.loads(json.dumps(loader.state_dict()))["step"] == 1
            ```
        """
        self._cursor.check_counts_deliveries("its position")
        return self._cursor.saver.dump(self._cursor.position)

    def load_state_dict(self, state: Mapping[str, Any], on_change: str = "error") -> None:
        """Has the next iteration start at the saved step, under the saved seed. It ends any open iterator.

        Args:
            state: What `state_dict()` returned. The workers and the device may differ, and so may the number of
                ranks if the global batch stays the same.
            on_change: What to do if the data or settings have changed. "error" refuses, "continue" goes on with the
                samples that this epoch has not yet seen, and "next_epoch" starts the next.

        Raises:
            StateError: If the state is malformed or does not fit this loader. A refusal changes nothing.
            SettingError: If `on_change` is none of the three.

        Example:
            ```python
            from loaders import Loader, demo_folder

            loader = Loader(demo_folder(), 32, image_size=64)
            batches = iter(loader)
            next(batches)
            resumed = Loader(demo_folder(), 32, image_size=64)
            resumed.load_state_dict(loader.state_dict())
            assert next(iter(resumed))["key"] == next(batches)["key"]
            ```
        """
        self._cursor.move_to(self._cursor.saver.load(state, on_change))

    def save_set_records(self, folder: str | os.PathLike[str]) -> None:
        """Writes what another machine needs to continue `state_dict()` after samples have been removed.

        That is one file for each set of samples that this epoch has had. Those that are there already are left alone.

        Args:
            folder: Where to put them, such as beside the checkpoint.

        Example:
            ```python
            from loaders import Loader, demo_folder

            loader = Loader(demo_folder(), 32)
            state = loader.state_dict()
            loader.save_set_records("checkpoint/")
            ```
        """
        self._cursor.saver.copy_records(self._cursor.position, Path(folder).expanduser())

    def load_set_records(self, folder: str | os.PathLike[str]) -> None:
        """Has `load_state_dict(state, on_change="continue")` also look in a folder for the saved sets of samples.

        Args:
            folder: One that `save_set_records` wrote.

        Raises:
            StateError: If it is not a folder.

        Example:
            ```python
            import tempfile

            from loaders import Loader, Source, demo_folder

            loader = Loader(demo_folder(), 32, image_size=64)
            next(iter(loader))
            with tempfile.TemporaryDirectory() as checkpoint:
                loader.save_set_records(checkpoint)
                smaller = Loader(Source(demo_folder(), limit=400), 32, image_size=64)
                smaller.load_set_records(checkpoint)
                smaller.load_state_dict(loader.state_dict(), on_change="continue")
            ```
        """
        path = Path(folder).expanduser().absolute()
        if not path.is_dir():
            raise StateError(f"{path} is not a folder; pass the one that save_set_records() was given")
        self._cursor.saver.records.folders.append(path)
