"""The methods that `Loader` and what `get_data` returns have in common."""

from __future__ import annotations

from typing import Any, Mapping

from loaders.engine.cursor import Cursor
from loaders.engine.prepare import Prepared, prepare
from loaders.engine.state import dump_state, parse_state
from loaders.engine.stats import Stats
from loaders.errors import StateError


class Resumable:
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

    def prepare(self, ray: str | None = None) -> Prepared:
        """Fills the cache now instead of during the first epoch. Call it on every rank: they share the work.

        `ray` is the address of a Ray cluster to do it on, or "auto".
        """
        return prepare(self._cursor.feed, ray)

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
        return dump_state(self._cursor.feed, self._cursor.position)

    def load_state_dict(self, state: Mapping[str, Any], on_change: str = "error") -> None:
        """The next iteration starts at the saved step, under the saved seed.

        If the data or settings have changed, that is an error, unless `on_change` is "next_epoch".
        """
        self._cursor.move_to(parse_state(self._cursor.feed, state, on_change))
