"""The saved form of a position, and the checks on loading it."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import logging
from pathlib import Path
from typing import Any, Callable, Mapping, NamedTuple, Sequence

from loaders.checks import one_of, whole_number
from loaders.errors import SettingError, StateError
from loaders.plan.randomness import MAX_SEED
from loaders.plan.rest import Rest
from loaders.plan.shares import ORDER_VERSION
from loaders.plan.steps import Position
from loaders.resume.changes import Stretch, rest_after
from loaders.resume.earlier_sets import EarlierSets
from loaders.resume.matching import source_ids
from loaders.resume.set_records import SetRecords
from loaders.resume.sets import KnownSet, Sketch, keyed_as, sketch_of
from loaders.running.feed import Feed
from loaders.sources.catalog import Catalog

log = logging.getLogger("loaders")

STATE_VERSION = 2
_LONGEST_VALUE = 72
_OF_THE_SAMPLES = "dataset", "arrangement"
_OF_THE_STEPS = "global batch", "shuffle", "drop_last", "rows"


class _Saved(NamedTuple):
    """State that has been checked. Version 1 has no `set`."""

    position: Position
    order_version: int
    fingerprint: dict[str, Any]
    set: Sketch | None
    earlier: list[Stretch]
    first_step: int  # since the last change


@dataclasses.dataclass
class Saver:
    """Saves and loads one feed's state. It remembers how the current epoch was changed."""

    feed: Feed
    records: SetRecords = dataclasses.field(default_factory=SetRecords)
    _earlier: Sequence[Stretch] = ()  # what led to the feed's `rest`
    _set: Sketch | None = None
    _keyed: Catalog | None = None  # with the keys that the loaded state means
    _is_recorded: bool = False

    @property
    def _catalog(self) -> Catalog:
        return self._keyed or self.feed.builder.catalog

    @property
    def _today(self) -> Sketch:
        if self._set is None:
            self._set = sketch_of(self._catalog, self.feed.builder.arrangement)
        return self._set

    def dump(self, position: Position) -> dict[str, Any]:
        if not self._is_recorded:  # Also of earlier sets, since a later change may take away what they were made from.
            for sketch, make in self._sets_at(position):
                self.records.keep(sketch, make)
            self._is_recorded = True
        state = {"version": STATE_VERSION, "order": self.feed.course.order_version, **position._asdict()}
        state.update(fingerprint=_fingerprint(self.feed))
        if (rest := self.feed.rest_at(position)) is None:
            return {**state, "set": self._today.with_ids(range(len(self._today.sources))).as_json()}
        rest.check_fits(self.feed.plan)
        # A set is left out where it is the same as the next.
        following = [*(stretch.set for stretch in self._earlier[1:]), self._today]
        earlier = [
            {**stretch._asdict(), "set": None if stretch.set == after else stretch.set.as_json()}
            for stretch, after in zip(self._earlier, following)
        ]
        return {**state, "set": self._today.as_json(), "earlier": earlier, "first_step": rest.start.step}

    def load(self, state: Mapping[str, Any], on_change: str) -> Position:
        """Sets the feed's course, but only once nothing can be refused any more."""
        one_of("on_change", on_change, ("error", "next_epoch", "continue"))
        saved, fingerprint = _parse(state), _fingerprint(self.feed)
        changes = _changes(saved.fingerprint, fingerprint)
        if saved.set and (saved.earlier or (changes and on_change == "continue")) and not self._earlier:
            self._use_keys_of([saved.set, *(stretch.set for stretch in saved.earlier)])
        seed, epoch, step = saved.position
        if not changes:
            return self._resume(saved)
        if on_change == "error":
            raise StateError(
                f"the state does not fit this loader: {changes}. To go on with the samples not yet seen, call "
                'load_state_dict(state, on_change="continue"), or on_change="next_epoch" to start the next epoch'
            )
        if on_change == "next_epoch" or not (step or saved.earlier):
            epoch += bool(step or saved.earlier)  # Otherwise the saved epoch has yet to begin.
            log.warning("%s; going on from the top of epoch %d", changes, epoch)
            return self._settle(saved, Position(seed, epoch, 0))
        try:
            return self._continue(saved, fingerprint, changes)
        except StateError as error:
            raise StateError(
                f"epoch {epoch} cannot be continued exactly ({changes}): {error}. "
                'To start the next epoch instead, pass on_change="next_epoch"'
            ) from error

    def _use_keys_of(self, saved: Sequence[Sketch]) -> None:
        catalog = keyed_as(saved, self.feed.builder.catalog)
        if catalog is not self._catalog:
            self._keyed, self._set, self._is_recorded = catalog, None, False

    def copy_records(self, position: Position, folder: Path) -> None:
        for sketch, make in self._sets_at(position):
            self.records.copy(sketch, folder, make)

    def _sets_at(self, position: Position) -> list[tuple[Sketch, Callable[[], KnownSet]]]:
        """Those that the state at `position` speaks of, each with what recovers it. Generated data has no records."""
        earlier = [stretch.set for stretch in self._earlier] if self.feed.rest_at(position) else []
        sketches = [self._today, *earlier] if self.feed.builder.arrangement.made_with else []
        return [(sketch, functools.partial(self._sets().recover, sketch, self._today)) for sketch in sketches]

    def _resume(self, saved: _Saved) -> Position:
        """At the saved step, of the same steps."""
        position, plan, rest = saved.position, self.feed.plan, None
        if position.step >= len(plan):
            raise StateError(f"the state is damaged: its step is {position.step}, in an epoch of {len(plan)}")
        if not saved.earlier:
            return self._settle(saved, position)
        assert saved.set is not None
        now = self._today.with_ids(saved.set.ids)
        if (now, saved.earlier, saved.order_version) == (self._set, self._earlier, plan.order_version):
            rest = self.feed.rest_at(position)
        if rest is None or rest.global_batch != plan.global_batch:
            try:
                rest, _ = self._rest(saved, saved.earlier, now)
            except StateError as error:
                raise StateError(f"the state was saved in an epoch that had been changed, and {error}") from error
        if rest.start.step != saved.first_step:
            raise StateError(f"the state is damaged: its first_step is {saved.first_step}, not {rest.start.step}")
        return self._settle(saved, position, rest, saved.earlier, now)

    def _continue(self, saved: _Saved, fingerprint: Mapping[str, Any], changes: str) -> Position:
        def are_same(*names: str) -> bool:
            return all(saved.fingerprint.get(name) == fingerprint.get(name) for name in names)

        sets, before, now, earlier = self._sets(), saved.set, self._today, list(saved.earlier)
        if before is None:
            if not are_same(*_OF_THE_SAMPLES, "window"):
                raise StateError("the state has version 1, which does not tell which samples it had")
            before = now
        now = now.with_ids(source_ids(now, [*(stretch.set for stretch in earlier), before], self._catalog))
        if (before.name, before.ids) == (now.name, now.ids) and are_same(*_OF_THE_STEPS):
            position = self._resume(saved)
            log.info("%s; going on with the same steps of epoch %d", changes, position.epoch)
            return position
        if "rows" in fingerprint or "rows" in saved.fingerprint:
            raise StateError(
                "with Source.rows a source starts again whenever it runs out, so there is no set of samples that are "
                "left; only settings that keep the steps as they were may change"
            )
        if steps := saved.position.step - saved.first_step:
            earlier.append(_stretch(before, *map(saved.fingerprint.get, _OF_THE_STEPS[:3]), steps=steps))
        rest, gone = self._rest(saved, earlier, now, sets)
        seed, epoch, step = rest.start
        steps = len(self.feed.plan) - step
        note = f" (the samples of {gone:,} rows that were delivered are gone)" * bool(gone)
        log.info("%s; epoch %d goes on with what was not yet seen, in %d steps%s", changes, epoch, steps, note)
        if not steps:
            return self._settle(saved, Position(seed, epoch + 1, 0))
        return self._settle(saved, rest.start, rest, earlier, now)

    def _rest(
        self, saved: _Saved, earlier: Sequence[Stretch], now: Sketch, sets: EarlierSets | None = None
    ) -> tuple[Rest, int]:
        whole = dataclasses.replace(self.feed.plan, order_version=saved.order_version)
        return rest_after(earlier, now, whole, saved.position, self._catalog, sets or self._sets())

    def _sets(self) -> EarlierSets:
        return EarlierSets(self._catalog, self.feed.builder.arrangement, self.records)

    def _settle(
        self,
        saved: _Saved,
        position: Position,
        rest: Rest | None = None,
        earlier: Sequence[Stretch] = (),
        now: Sketch | None = None,
    ) -> Position:
        self.feed.course.order_version, self.feed.course.rest = saved.order_version, rest
        self._earlier, self._set = earlier, now or self._set
        self._is_recorded &= not earlier
        return position


def _parse(state: Mapping[str, Any]) -> _Saved:
    if not isinstance(state, Mapping) or "version" not in state:
        raise StateError("this is not a loader's state: pass what state_dict() returned")
    if state["version"] not in (1, STATE_VERSION):
        raise StateError(f"the state has version {state['version']!r}, and this release reads 1 to {STATE_VERSION}")
    if not isinstance(state.get("fingerprint"), Mapping):
        raise StateError("the state is damaged: it has no fingerprint")
    fingerprint = json.loads(json.dumps(dict(state["fingerprint"])))
    try:
        seed = whole_number("seed", state.get("seed"), 0, MAX_SEED)
        position = Position(
            seed, whole_number("epoch", state.get("epoch"), 0), whole_number("step", state.get("step"), 0)
        )
        if state["version"] == 1:
            return _Saved(position, 1, fingerprint, None, [], 0)
        order = whole_number("order", state.get("order"), 1, ORDER_VERSION)
        first_step = whole_number(
            "first_step", state.get("first_step", 0), 0, position.step if state.get("earlier") else 0
        )
        last = sketch = Sketch.parse(state["set"])
        earlier: list[Stretch] = []
        for each in reversed(state.get("earlier", ())):
            sketch = sketch if each["set"] is None else Sketch.parse(each["set"])
            earlier.insert(0, _stretch(**{**each, "set": sketch}))
        return _Saved(position, order, fingerprint, last, earlier, first_step)
    except SettingError as error:
        raise StateError(f"the state is damaged: {error}") from None
    except (KeyError, TypeError, ValueError) as error:
        raise StateError(f"the state is damaged: its set or its earlier changes cannot be read ({error!r})") from None


def _stretch(
    set: Sketch, global_batch: Any = None, shuffle: Any = None, drop_last: Any = None, *, steps: Any
) -> Stretch:
    try:
        rows, steps = whole_number("global_batch", global_batch), whole_number("steps", steps)
    except SettingError as error:
        raise StateError(f"the state is damaged: {error}") from None
    return Stretch(set, rows, bool(shuffle), bool(drop_last), steps)


def _changes(saved: dict[str, Any], current: dict[str, Any]) -> str:
    def shown(value: Any) -> str:
        return "the default" if value is None else repr(value)

    names = [name for name in {**current, **saved} if saved.get(name) != current.get(name)]
    return "; ".join(f"{name} was {shown(saved.get(name))} and is now {shown(current.get(name))}" for name in names)


def _fingerprint(feed: Feed) -> dict[str, Any]:
    """Settings left at None are not stored, so that a release can add new ones."""
    return {name: _brief(value) for name, value in feed.fingerprint().items() if value is not None}


def _brief(value: Any) -> Any:
    """Plain JSON, with anything long cut to its start and a hash."""
    text = json.dumps(value)
    if len(text) <= _LONGEST_VALUE:
        return json.loads(text)
    start = text.replace('"', "").replace("\\", "")[: _LONGEST_VALUE - 14]
    return f"{start}... {hashlib.sha256(text.encode()).hexdigest()[:8]}"
