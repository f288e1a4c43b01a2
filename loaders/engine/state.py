"""The saved form of a position, and the checks on loading it."""

from __future__ import annotations

import json
from typing import Any, Mapping

from loaders.checks import whole_number
from loaders.engine.feed import Feed
from loaders.errors import SettingError, StateError
from loaders.plan.randomness import MAX_SEED
from loaders.plan.steps import Position

STATE_VERSION = 1


def dump_state(feed: Feed, position: Position) -> dict[str, Any]:
    return {"version": STATE_VERSION, "fingerprint": _plain(feed.fingerprint()), **position._asdict()}


def parse_state(feed: Feed, state: Mapping[str, Any]) -> Position:
    if not isinstance(state, Mapping) or "version" not in state:
        raise StateError("this is not a loader's state: pass what state_dict() returned")
    if state["version"] != STATE_VERSION:
        raise StateError(f"the state has version {state['version']!r}, and this release reads version {STATE_VERSION}")
    if not isinstance(state.get("fingerprint"), Mapping):
        raise StateError("the state is damaged: it has no fingerprint")
    saved, current = _plain(dict(state["fingerprint"])), _plain(feed.fingerprint())
    changes = [
        f"{name} was {saved.get(name)!r} and is now {value!r}"
        for name, value in current.items()
        if saved.get(name) != value
    ]
    if changes:
        raise StateError(
            f"the state does not fit this loader: {'; '.join(changes)}. "
            'To go on from the next epoch instead, call set_epoch(state["epoch"] + 1)'
        )
    try:
        return Position(
            whole_number("seed", state.get("seed"), 0, MAX_SEED),
            whole_number("epoch", state.get("epoch"), 0),
            whole_number("step", state.get("step"), 0, len(feed.plan) - 1),
        )
    except SettingError as error:
        raise StateError(f"the state is damaged: {error}") from None


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    return dict(json.loads(json.dumps(values)))
