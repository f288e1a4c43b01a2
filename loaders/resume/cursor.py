"""The methods through which users read and move a loader's cursor."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Mapping

from loaders.errors import StateError
from loaders.resume.loops import Cursor
from loaders.running.meter import Reporting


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
        self._cursor.skip_to_epoch(self._own_epoch(epoch))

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

    def _own_epoch(self, named: int) -> int:
        """Returns the epoch that the caller of `set_epoch` means."""
        return named
