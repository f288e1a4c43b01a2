"""What saved state must match of a loader's data and settings, and words for what has changed."""

from __future__ import annotations

import hashlib
import json
from typing import Any, Mapping, NamedTuple

from loaders.resume.state import State
from loaders.running.feed import Feed

_LONGEST_VALUE = 72
_OF_THE_SAMPLES = "dataset", "records", "contents", "arrangement", "window"  # Their values are digests.


class Change(NamedTuple):
    """One item of the fingerprint that differs from the saved one. None stands for the default."""

    name: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.name} was {_shown(self.old)} and is now {_shown(self.new)}"


def fingerprint_of(feed: Feed) -> dict[str, Any]:
    """Returns a feed's fingerprint as it is saved. Settings at None are left out, so that a release can add some."""
    return {name: _brief(value) for name, value in feed.fingerprint().items() if value is not None}


def changes_since(saved: State, fingerprint: Mapping[str, Any]) -> list[Change]:
    """Returns how a fingerprint differs from the saved one, in all that the saving release recorded."""
    changes = []
    for name in {**fingerprint, **saved.fingerprint}:
        change = Change(name, saved.fingerprint.get(name), fingerprint.get(name))
        if change.old != change.new and name not in saved.unrecorded:
            changes.append(change)
    return changes


def in_full(changes: list[Change]) -> str:
    """Names the changes with their old and new values."""
    return "; ".join(map(str, changes))


def in_plain_words(changes: list[Change]) -> str:
    """Names the changes without their values, many of which are digests."""
    names = ("the samples or their order" if change.name in _OF_THE_SAMPLES else change.name for change in changes)
    return ", ".join(dict.fromkeys(names))


def _shown(value: Any) -> str:
    return "the default" if value is None else repr(value)


def _brief(value: Any) -> Any:
    """Returns plain JSON, with anything long cut to its start and a hash."""
    text = json.dumps(value)
    if len(text) <= _LONGEST_VALUE:
        return json.loads(text)
    start = text.replace('"', "").replace("\\", "")[: _LONGEST_VALUE - 14]
    return f"{start}... {hashlib.sha256(text.encode()).hexdigest()[:8]}"
