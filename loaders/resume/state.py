"""The saved form of a loader's state.

torch.distributed.checkpoint loads only the keys that a new loader's own state has, at every depth. So the keys are
fixed, and all that varies with the settings and the history is one string of JSON:

    {"version": 3, "seed": 0, "epoch": 0, "step": 0, "fingerprint": {"dataset": "{...}"}}

Every earlier version has these keys too, so an older checkpoint gets as far as `migrate`, which knows what to say.
"""

from __future__ import annotations

import json
from typing import Any, Mapping, NamedTuple, Sequence

from loaders import migrate
from loaders.checks import MAX_STEPS, whole_number
from loaders.errors import StateError
from loaders.plan.randomness import MAX_SEED
from loaders.plan.shares import ORDER_VERSION
from loaders.plan.steps import Position
from loaders.resume.sets import Sketch

STATE_VERSION = 3


class Stretch(NamedTuple):
    """The steps of an epoch between two changes."""

    set: Sketch
    global_batch: int
    shuffle: bool
    drop_last: bool
    steps: int


class LoopFacts(NamedTuple):
    """What decides, besides the position, where later loops start. `Cursor` has the rules."""

    is_ahead: bool = False  # The next batch lies in an epoch that the open loop's trainer has not named yet.
    cut_step: int = 0  # where the run has been cutting its epochs short, or 0


class State(NamedTuple):
    position: Position
    fingerprint: dict[str, Any]
    set: Sketch | None  # Version 1 had none.
    earlier: Sequence[Stretch] = ()  # this epoch's, before its last change
    first_step: int = 0  # since the last change
    unrecorded: Sequence[str] = ()  # the names that its release's fingerprints did not have
    loop: LoopFacts = LoopFacts()

    def last_stretch(self) -> list[Stretch]:
        """Returns the steps since the last change as one more stretch, or nothing if there were none."""
        steps = self.position.step - self.first_step
        if self.set is None or not steps:
            return []
        shuffle = bool(self.fingerprint.get("shuffle"))
        drop_last = bool(self.fingerprint.get("drop_last"))
        return [Stretch(self.set, self.fingerprint["global batch"], shuffle, drop_last, steps)]

    def as_dict(self) -> dict[str, Any]:
        assert self.set is not None
        following = [*(stretch.set for stretch in self.earlier[1:]), self.set]
        earlier = [
            {**stretch._asdict(), "set": None if stretch.set == after else stretch.set._asdict()}
            for stretch, after in zip(self.earlier, following)
        ]
        details = {
            "order": self.position.order_version,
            "fingerprint": self.fingerprint,
            "set": self.set._asdict(),
            "earlier": earlier,  # A set is left out where it is the same as the next.
            "first_step": self.first_step,
            "loop": self.loop._asdict(),
        }
        return {
            "version": STATE_VERSION,
            "seed": self.position.seed,
            "epoch": self.position.epoch,
            "step": self.position.step,
            "fingerprint": {"dataset": json.dumps(details, separators=(",", ":"))},
        }


def parse_state(given: Mapping[str, Any]) -> State:
    """Reads and checks what `state_dict()` returned, in this release or an earlier one."""
    if not isinstance(given, Mapping) or "version" not in given:
        raise StateError("this is not a loader's state: pass what state_dict() returned")
    if given["version"] not in range(1, STATE_VERSION + 1):
        raise StateError(f"the state has version {given['version']!r}, and this release reads 1 to {STATE_VERSION}")
    try:
        if given["version"] < STATE_VERSION:
            return _parse(given, migrate.state_details(given))
        return _parse(given, json.loads(given["fingerprint"]["dataset"]))
    except StateError:
        raise
    except ValueError as error:
        raise StateError(f"the state is damaged: {error}") from None
    except (AttributeError, LookupError, TypeError) as error:
        raise StateError(f"the state is damaged: its fingerprint cannot be read ({error!r})") from None


def _parse(given: Mapping[str, Any], details: Mapping[str, Any]) -> State:
    position = Position(
        whole_number("seed", given.get("seed"), 0, MAX_SEED),
        whole_number("epoch", given.get("epoch"), 0),
        whole_number("step", given.get("step"), 0),
        whole_number("order", details["order"], 1, ORDER_VERSION),
    )
    last = details["set"] and Sketch.parse(details["set"])
    sketch = last
    earlier: list[Stretch] = []
    for each in reversed(details["earlier"]):
        if each["set"] is not None:
            sketch = Sketch.parse(each["set"])
        global_batch = whole_number("global_batch", each["global_batch"])
        steps = whole_number("steps", each["steps"], limit=MAX_STEPS)
        earlier.insert(0, Stretch(sketch, global_batch, bool(each["shuffle"]), bool(each["drop_last"]), steps))
    if earlier and not last:
        raise ValueError("it has changes, but no set")
    first_step = whole_number("first_step", details["first_step"], 0, position.step if earlier else 0)
    fingerprint = details["fingerprint"]
    whole_number("global batch", fingerprint["global batch"])
    loop = LoopFacts(**details["loop"])
    return State(position, fingerprint, last, earlier, first_step, details.get("unrecorded", ()), loop)
