"""`Resumable`: the methods through which users read and move a loader's position, and get its report."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Mapping

from loaders.errors import StateError
from loaders.fields.stats import Stats
from loaders.resume.cursor import Cursor
from loaders.running.advice import SettingNames
from loaders.running.report import Report


class Resumable:
    """What `Loader` and the results of `get_data` have in common. Each method passes on to their `Cursor`.

    A run resumes in three steps:

    1. `state_dict()` gives the position after the last delivered batch, with a fingerprint of the data and settings.
    2. `load_state_dict()` compares that fingerprint with the new loader's, and moves its cursor.
    3. The next loop plans the epoch again from the seed, and starts at that step. It reads nothing that came before.
    """

    _cursor: Cursor
    _setting_names = SettingNames()  # how the report's advice names this loader's settings

    @property
    def stats(self) -> Stats:
        """Counts and times over the batches that this rank has delivered. They are not part of saved state.

        It is one object, which changes with each batch. `report()` says what its figures mean.

        Example:
            ```python
            from loaders import Loader, demo_folder

            loader = Loader(demo_folder(), 32, image_size=64)
            next(iter(loader))
            assert loader.stats.samples == 32
            ```
        """
        return self._cursor.meter.stats

    def report(self, since: Report | None = None) -> Report:
        """Says whether training waits for data on this rank, why, and what to change.

        It changes nothing, and may be called at any time, also inside the loop. The times leave out the wait for the
        loader's first batch, whatever happens between two loops over it, and pauses within one, as for validation. A
        pause is a step that takes over 2 seconds and over 20 times as long as the one before.

        Args:
            since: An earlier report of this loader, to cover only what came after it. By default the report covers
                the whole run.

        Returns:
            A dict of plain numbers for a logger, which prints as text.

        Raises:
            SettingError: If `since` is not a report of this loader.
            StateError: If a rebuilt copy delivers the batches, as after `accelerator.prepare(get_data(...))`.

        Example:
            ```python
            import time

            from loaders import Loader, demo_folder

            loader, report = Loader(demo_folder(), 32, image_size=64), None
            for epoch in range(2):
                for batch in loader:
                    time.sleep(0.01)  # Your training step goes here.
                report = loader.report(since=report)
                print(epoch, report["waiting_share"])
            print(loader.report())
            ```
        """
        self._cursor.check_counts_deliveries("how long they were waited for")
        return self._cursor.meter.report(self._cursor.feed, self._setting_names, since)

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
        """The epoch of the next batch, counted from 0.

        It rises as soon as an epoch's last batch is delivered, or its loop is left early.

        Example:
            ```python
            from loaders import Loader, demo_folder

            loader = Loader(demo_folder(), 32, image_size=64)
            while loader.epoch < 2:  # This also holds after load_state_dict().
                for batch in loader:
                    pass
            ```
        """
        return self._cursor.epoch

    def set_epoch(self, epoch: int) -> None:
        """Moves forward to the top of an epoch. A loader goes on to the next by itself, so this is seldom needed.

        It never moves back, so calling it before each loop cannot undo a restore. A move ends any open iterator.
        If an extra loop ran ahead into this epoch and was left, the next loop starts the epoch from its top.

        Args:
            epoch: Counted from 0. An earlier epoch than the current one changes nothing.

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
        self._cursor.skip_to_epoch(self._epoch_meant_by(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was delivered, whatever has been prefetched since.

        Returns:
            Plain JSON values, the same on every rank, for `load_state_dict`. Their keys never vary.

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
        return self._cursor.dump()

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
        self._cursor.load(state, on_change)

    def save_set_records(self, folder: str | os.PathLike[str]) -> None:
        """Writes what another machine needs to continue `state_dict()` after samples have been removed.

        That is one file for each set of samples that this epoch has had. Sound ones that are there already stay.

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
        self._cursor.saver.copy_records(self._cursor.position_to_save(), Path(folder).expanduser())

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

    def _epoch_meant_by(self, named: int) -> int:
        """Returns the loader's epoch for one that a caller of `set_epoch` names. A trainer may count otherwise."""
        return named
