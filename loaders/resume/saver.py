"""`Saver`: saves a feed's state, and decides where loaded state leads."""

from __future__ import annotations

import functools
import logging
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence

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
from loaders.resume.sets import KnownSet, SetDescription, describe_set
from loaders.resume.state import LoopFacts, State, Stretch
from loaders.running.feed import Feed
from loaders.storage.urls import without_secrets

log = logging.getLogger("loaders")

ON_CHANGE = "error", "next_epoch", "continue"
_OF_THE_STEPS = "global batch", "shuffle", "drop_last", "rows"  # These make other steps of the same set.


class Saver:
    """Saves and loads one feed's state.

    Saving takes two steps:

    1. The position is written down with the feed's fingerprint, a description of its set, and the stretches that this
       epoch had before any change.
    2. Each of those sets gets a record in the user's cache, unless it has one.

    Loading compares the fingerprints. If they match, the run goes on at the saved step. Otherwise `on_change` refuses,
    starts the next epoch, or continues this one in three steps:

    1. Today's sources are matched with the earlier ones (`matching`).
    2. Each earlier set is obtained (`earlier_sets`), and its keys are compared with today's (`numbering`).
    3. The earlier stretches are planned again, and what they delivered is taken out of today's epoch (`changes`).

    State holds the stretches, so a restore in a changed epoch takes the last two steps again.
    """

    def __init__(self, feed: Feed) -> None:
        self.feed = feed
        self.records = SetRecords()
        self._catalog = feed.builder.catalog
        # What led to the feed's rest: today's set as the changed epoch knows it, and the stretches before.
        self._rest_made_from: tuple[SetDescription, Sequence[Stretch]] | None = None

    @functools.cached_property
    def _today(self) -> SetDescription:
        return describe_set(self._catalog, self.feed.builder.arrangement)

    def dump(self, position: Position, loop: LoopFacts) -> dict[str, Any]:
        """Returns the state at a position, and sees to it that the user's cache has the records of its sets."""
        state = self._state_at(position)
        for description, make in self._sets_to_record(state):
            self.records.keep(description, make)
        return state._replace(loop=loop).as_dict()

    def copy_records(self, position: Position, folder: Path) -> None:
        """Puts the records that the state at a position needs into a folder."""
        for description, make in self._sets_to_record(self._state_at(position)):
            self.records.copy(description, folder, make)

    def load(self, saved: State, on_change: str) -> Position:
        """Returns where to go on. It sets the feed's rest, but only once nothing can be refused any more."""
        one_of("on_change", on_change, ON_CHANGE)
        changes = changes_since(saved, fingerprint_of(self.feed))
        if saved.has_begun and not changes:
            changes = self._replacements(saved)
        if not changes:
            return self._resume(saved)
        if on_change == "error":
            raise StateError(
                f"the state does not fit this loader: {in_full(changes)}. To go on with the samples not yet seen, call "
                'load_state_dict(state, on_change="continue"), or on_change="next_epoch" to start the next epoch. '
                "If a trainer loads the state, pass on_change= to the Loader"
            )
        if not saved.has_begun:
            position = self._without_rest(Position(saved.position.seed, saved.position.epoch, 0))
        elif on_change == "next_epoch":
            position = self._without_rest(saved.position.next_epoch())
        else:
            try:
                position = self._continue(saved, changes)
            except StateError as error:
                raise StateError(
                    f"epoch {saved.position.epoch} cannot be continued exactly ({in_full(changes)}): {error}. "
                    'To start the next epoch instead, pass on_change="next_epoch"'
                ) from error
        log.info(
            "changed since the state was saved: %s. The run goes on with the %d steps that are left of epoch %d",
            in_plain_words(changes), len(self.feed.plan) - position.step, position.epoch,
        )  # fmt: skip
        return position

    def _state_at(self, position: Position) -> State:
        rest = self.feed.rest_at(position)
        if rest is None or self._rest_made_from is None:
            return State(position, fingerprint_of(self.feed), self._today)
        rest.check_fits(self.feed.plan)
        now, earlier = self._rest_made_from
        return State(position, fingerprint_of(self.feed), now, earlier, first_step=rest.start.step)

    def _sets_to_record(self, state: State) -> Iterator[tuple[SetDescription, Callable[[], KnownSet]]]:
        """Yields each set that a state needs a record of, with a function that obtains it.

        Earlier sets are among them, since a later change may take away what they were rebuilt from.
        """
        sets = state.sets()
        for description in sets:
            if description.made_with:  # Generated data has no record.
                yield description, functools.partial(self._obtain, description, now=sets[-1])

    def _replacements(self, saved: State) -> list[Change]:
        """Returns a change for each source that may be another dataset whose files have the same names."""
        if saved.set is None:
            return []
        return [
            Change("a source", "elsewhere, with other captions", without_secrets(table.root))
            for old, new, table in zip(saved.set.sources, self._today.sources, self._catalog.tables)
            if may_be_replaced(old, new)
        ]

    def _resume(self, saved: State) -> Position:
        """Goes on at the saved step, of the same steps."""
        position = saved.position
        plan = self.feed.plan
        if position.step >= len(plan):
            raise StateError(f"the state is damaged: its step is {position.step}, in an epoch of {len(plan)}")
        if not saved.earlier:
            return self._without_rest(position)
        sets = saved.sets()
        now = continued(self._today, sets, sets[-1].ids, self._catalog)
        rest = self.feed.rest_at(position)  # This loader may have worked it out already.
        if rest is None or (now, saved.earlier) != self._rest_made_from or rest.global_batch != plan.global_batch:
            try:
                rest = self._rest_after(saved.earlier, now, position)
            except StateError as error:
                raise StateError(f"the state was saved in an epoch that had been changed, and {error}") from error
        if rest.start.step != saved.first_step:
            raise StateError(f"the state is damaged: its first_step is {saved.first_step}, not {rest.start.step}")
        self.feed.changed_epoch.rest = rest
        self._rest_made_from = now, saved.earlier
        return position

    def _continue(self, saved: State, changes: list[Change]) -> Position:
        """Goes on with what the saved epoch has not seen."""
        if saved.set is None:
            raise StateError("the state has version 1, which does not tell which samples it had")
        sets = saved.sets()
        now = continued(self._today, sets, source_ids(self._today, sets, self._catalog), self._catalog)
        check_keys_last([*sets, now])
        is_same_set = saved.set.name == now.name and saved.set.ids == now.ids
        has_other_steps = any(change.name in _OF_THE_STEPS for change in changes)
        if is_same_set and not has_other_steps:
            return self._resume(saved)
        if self.feed.builder.arrangement.rows or "rows" in saved.fingerprint:
            raise StateError(
                "with Source.rows a source starts again whenever it runs out, so there is no set of samples that are "
                "left; only settings that keep the steps as they were may change"
            )
        earlier = [*saved.earlier, *saved.last_stretch()]
        rest = self._rest_after(earlier, now, saved.position)
        if rest.start.step == len(self.feed.plan):  # Nothing is left.
            return self._without_rest(saved.position.next_epoch())
        self.feed.changed_epoch.rest = rest
        self._rest_made_from = now, earlier
        return rest.start

    def _without_rest(self, position: Position) -> Position:
        """Goes on at a position in an epoch that has had no change."""
        self.feed.changed_epoch.rest = None
        return position

    def _rest_after(self, earlier: Sequence[Stretch], now: SetDescription, at: Position) -> Rest:
        return rest_after(earlier, now, self.feed.plan, at, self._catalog, functools.partial(self._obtain, now=now))

    def _obtain(self, description: SetDescription, now: SetDescription) -> KnownSet:
        return obtain(description, now, self._catalog, self.feed.builder.arrangement, self.records)
