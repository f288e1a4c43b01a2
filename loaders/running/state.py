"""The saved form of a position, and the checks on loading it."""

from __future__ import annotations

import hashlib
import json
import logging
from typing import Any, Mapping

from loaders.checks import one_of, whole_number
from loaders.errors import SettingError, StateError
from loaders.plan.randomness import MAX_SEED
from loaders.plan.shares import ORDER_VERSION
from loaders.plan.steps import Position
from loaders.running.feed import Feed

log = logging.getLogger("loaders")

STATE_VERSION = 2
_LONGEST_VALUE = 72


def dump_state(feed: Feed, position: Position) -> dict[str, Any]:
    return {
        "version": STATE_VERSION,
        "order": feed.course.order_version,
        "fingerprint": _fingerprint(feed),
        **position._asdict(),
    }


def parse_state(feed: Feed, state: Mapping[str, Any], on_change: str) -> tuple[Position, int]:
    """Where to go on, and in which version of the order."""
    one_of("on_change", on_change, ("error", "next_epoch"))
    if not isinstance(state, Mapping) or "version" not in state:
        raise StateError("this is not a loader's state: pass what state_dict() returned")
    if state["version"] not in (1, STATE_VERSION):
        raise StateError(f"the state has version {state['version']!r}, and this release reads 1 to {STATE_VERSION}")
    if not isinstance(state.get("fingerprint"), Mapping):
        raise StateError("the state is damaged: it has no fingerprint")
    changes = _changes(json.loads(json.dumps(dict(state["fingerprint"]))), _fingerprint(feed))
    if state["version"] == 1 and any(
        state["fingerprint"].get(name) != _fingerprint(feed)[name] for name in ("dataset",)
    ):
        changes += ". This release finds samples by mended rules; if the files are as they were, Source(..., rules=1) keeps the old set"
    if changes and on_change == "error":
        raise StateError(
            f"the state does not fit this loader: {changes}. "
            'To go on from the next epoch instead, call load_state_dict(state, on_change="next_epoch")'
        )
    try:
        order = 1 if state["version"] == 1 else whole_number("order", state.get("order"), 1, ORDER_VERSION)
        seed = whole_number("seed", state.get("seed"), 0, MAX_SEED)
        epoch = whole_number("epoch", state.get("epoch"), 0)
        step = whole_number("step", state.get("step"), 0, None if changes else len(feed.plan) - 1)
    except SettingError as error:
        raise StateError(f"the state is damaged: {error}") from None
    if not changes:
        return Position(seed, epoch, step), order
    epoch += step > 0  # at step 0, the saved epoch has yet to begin
    log.warning("%s; going on from the top of epoch %d", changes, epoch)
    return Position(seed, epoch, 0), order


def _changes(saved: dict[str, Any], current: dict[str, Any]) -> str:
    def shown(value: Any) -> str:
        return "the default" if value is None else repr(value)

    names = [name for name in {**current, **saved} if saved.get(name) != current.get(name)]
    return "; ".join(f"{name} was {shown(saved.get(name))} and is now {shown(current.get(name))}" for name in names)


def _fingerprint(feed: Feed) -> dict[str, Any]:
    """Settings left at None are not stored, so that a release can add new ones."""
    return {name: _brief(value) for name, value in feed.fingerprint().items() if value is not None}


def _brief(value: Any) -> Any:
    """Plain JSON, with anything long cut to its start and a hash, which keeps the whole state under 1 kB."""
    text = json.dumps(value)
    if len(text) <= _LONGEST_VALUE:
        return json.loads(text)
    start = text.replace('"', "").replace("\\", "")[: _LONGEST_VALUE - 14]
    return f"{start}... {hashlib.sha256(text.encode()).hexdigest()[:8]}"
