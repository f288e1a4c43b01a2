"""Saves a feed's state, and decides where loaded state leads."""

from __future__ import annotations

import functools
import logging
from pathlib import Path
from typing import Any, Sequence

from loaders.checks import one_of
from loaders.errors import StateError
from loaders.plan.rest import Rest
from loaders.plan.steps import Position
from loaders.resume.changes import rest_after
from loaders.resume.earlier_sets import obtain
from loaders.resume.fingerprints import Change, changes_since, fingerprint_of, in_full, in_plain_words
from loaders.resume.matching import continued, may_be_replaced, source_ids
from loaders.resume.numbering import check_keys_last
from loaders.resume.set_records import SetRecords
from loaders.resume.sets import KnownSet, Sketch, sketch_of
from loaders.resume.state import LoopFacts, State, Stretch
from loaders.running.feed import Feed
from loaders.storage.urls import without_secrets

log = logging.getLogger("loaders")

ON_CHANGE = "error", "next_epoch", "continue"
_OF_THE_STEPS = "global batch", "shuffle", "drop_last", "rows"


class Saver:
    """Saves and loads one feed's state.

    An epoch is continued after a change in three steps:

    1. Today's sources are matched with the earlier ones (`matching`).
    2. Each earlier set is obtained (`earlier_sets`), and its keys are compared with today's (`numbering`).
    3. The earlier stretches are planned again, and what they delivered is taken out of today's epoch (`changes`).

    State holds the stretches, so a restore in a changed epoch takes the last two steps again.
    """

    def __init__(self, feed: Feed) -> None:
        self.feed = feed
        self.records = SetRecords()
        self._catalog = feed.builder.catalog
        self._history: tuple[Sketch, Sequence[Stretch]] | None = None  # what led to the feed's rest

    @functools.cached_property
    def _today(self) -> Sketch:
        return sketch_of(self._catalog, self.feed.builder.arrangement)

    def dump(self, position: Position, loop: LoopFacts) -> dict[str, Any]:
        state = self._state_at(position)
        # Earlier sets are recorded too, since a later change may take away what they were rebuilt from.
        for sketch in self._recordable(state):
            self.records.keep(sketch, functools.partial(self._obtain, sketch, state.set))
        return state._replace(loop=loop).as_dict()

    def copy_records(self, position: Position, folder: Path) -> None:
        state = self._state_at(position)
        for sketch in self._recordable(state):
            self.records.copy(sketch, folder, functools.partial(self._obtain, sketch, state.set))

    def load(self, saved: State, on_change: str) -> Position:
        """Returns where to go on. It sets the feed's rest, but only once nothing can be refused any more."""
        one_of("on_change", on_change, ON_CHANGE)
        position = saved.position
        has_begun = bool(position.step or saved.earlier)
        changes = changes_since(saved, fingerprint_of(self.feed))
        if has_begun and not changes:
            changes = self._replacements(saved)
        if not changes:
            return self._resume(saved)
        if on_change == "error":
            raise StateError(
                f"the state does not fit this loader: {in_full(changes)}. To go on with the samples not yet seen, call "
                'load_state_dict(state, on_change="continue"), or on_change="next_epoch" to start the next epoch. '
                "If a trainer loads the state, pass on_change= to the Loader"
            )
        if on_change == "continue" and has_begun:
            try:
                position = self._continue(saved, changes)
            except StateError as error:
                raise StateError(
                    f"epoch {position.epoch} cannot be continued exactly ({in_full(changes)}): {error}. "
                    'To start the next epoch instead, pass on_change="next_epoch"'
                ) from error
        else:
            position = Position(position.seed, position.epoch + has_begun, 0)
            self.feed.changed_epoch.rest = None
        log.info(
            "changed since the state was saved: %s. The run goes on with the %d steps that are left of epoch %d",
            in_plain_words(changes), len(self.feed.plan) - position.step, position.epoch,
        )  # fmt: skip
        return position

    def _replacements(self, saved: State) -> list[Change]:
        """Returns a change for each source that may be another dataset whose files have the same names."""
        sources = zip(saved.set.sources if saved.set else (), self._today.sources, self._catalog.tables)
        return [
            Change("a source", "elsewhere, with other captions", without_secrets(table.root))
            for old, new, table in sources
            if may_be_replaced(old, new)
        ]

    def _state_at(self, position: Position) -> State:
        rest = self.feed.rest_at(position)
        if rest is None or self._history is None:
            return State(position, fingerprint_of(self.feed), self._today)
        rest.check_fits(self.feed.plan)
        return State(position, fingerprint_of(self.feed), *self._history, rest.start.step)

    def _recordable(self, state: State) -> list[Sketch]:
        """Returns the sets that need a record. Generated data has none."""
        return [sketch for sketch in _sets_of(state) if sketch.made_with]

    def _obtain(self, sketch: Sketch, now: Any) -> KnownSet:
        return obtain(sketch, now, self._catalog, self.feed.builder.arrangement, self.records)

    def _resume(self, saved: State) -> Position:
        """Goes on at the saved step, of the same steps."""
        position = saved.position
        plan = self.feed.plan
        if position.step >= len(plan):
            raise StateError(f"the state is damaged: its step is {position.step}, in an epoch of {len(plan)}")
        if not saved.earlier:
            self.feed.changed_epoch.rest = None
            return position
        sets = _sets_of(saved)
        now = continued(self._today, sets, sets[-1].ids, self._catalog)
        rest = self.feed.rest_at(position)
        if rest is None or (now, saved.earlier) != self._history or rest.global_batch != plan.global_batch:
            try:
                rest = self._rest_after(saved.earlier, now, position)
            except StateError as error:
                raise StateError(f"the state was saved in an epoch that had been changed, and {error}") from error
        if rest.start.step != saved.first_step:
            raise StateError(f"the state is damaged: its first_step is {saved.first_step}, not {rest.start.step}")
        self.feed.changed_epoch.rest = rest
        self._history = now, saved.earlier
        return position

    def _continue(self, saved: State, changes: list[Change]) -> Position:
        """Goes on with what the saved epoch has not seen."""
        before = saved.set
        if before is None:
            raise StateError("the state has version 1, which does not tell which samples it had")
        sets = _sets_of(saved)
        now = continued(self._today, sets, source_ids(self._today, sets, self._catalog), self._catalog)
        check_keys_last([*sets, now])
        has_other_steps = any(change.name in _OF_THE_STEPS for change in changes)
        if (before.name, before.ids) == (now.name, now.ids) and not has_other_steps:
            return self._resume(saved)
        if self.feed.builder.arrangement.rows or "rows" in saved.fingerprint:
            raise StateError(
                "with Source.rows a source starts again whenever it runs out, so there is no set of samples that are "
                "left; only settings that keep the steps as they were may change"
            )
        earlier = [*saved.earlier, *saved.last_stretch()]
        rest = self._rest_after(earlier, now, saved.position)
        if rest.start.step == len(self.feed.plan):
            self.feed.changed_epoch.rest = None
            return saved.position.next_epoch()
        self.feed.changed_epoch.rest = rest
        self._history = now, earlier
        return rest.start

    def _rest_after(self, earlier: Sequence[Stretch], now: Sketch, at: Position) -> Rest:
        return rest_after(earlier, now, self.feed.plan, at, self._catalog, functools.partial(self._obtain, now=now))


def _sets_of(state: State) -> list[Sketch]:
    """Returns the sets that its epoch has had, from the first to the last."""
    assert state.set is not None
    return [*(stretch.set for stretch in state.earlier), state.set]
