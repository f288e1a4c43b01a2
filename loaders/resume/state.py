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
from loaders.resume.sets import SetDescription

STATE_VERSION = 3


class Stretch(NamedTuple):
    """The steps of an epoch between two changes."""

    set: SetDescription
    global_batch: int
    shuffle: bool
    drop_last: bool
    steps: int  # how many it delivered


class LoopFacts(NamedTuple):
    """What decides, besides the position, where later loops start. `LoopHistory` has the rules."""

    is_ahead: bool = False  # The next batch lies in an epoch that the open loop's trainer has not named yet.
    cut_step: int = 0  # where the run has been cutting its epochs short, or 0


class State(NamedTuple):
    """All that saved state holds."""

    position: Position
    fingerprint: dict[str, Any]
    set: SetDescription | None  # Version 1 had none.
    earlier: Sequence[Stretch] = ()  # this epoch's, before its last change
    first_step: int = 0  # the step at which the epoch went on after its last change
    unrecorded: Sequence[str] = ()  # the names that its release's fingerprints did not have
    loop: LoopFacts = LoopFacts()

    @property
    def has_begun(self) -> bool:
        """Whether any of its epoch has been delivered."""
        return bool(self.position.step or self.earlier)

    def sets(self) -> list[SetDescription]:
        """Returns the sets that its epoch has had, from the first to the last."""
        assert self.set is not None
        return [*(stretch.set for stretch in self.earlier), self.set]

    def last_stretch(self) -> list[Stretch]:
        """Returns the steps since the last change as one more stretch, or nothing if there were none."""
        steps = self.position.step - self.first_step
        if self.set is None or not steps:
            return []
        shuffle = bool(self.fingerprint.get("shuffle"))
        drop_last = bool(self.fingerprint.get("drop_last"))
        return [Stretch(self.set, self.fingerprint["global batch"], shuffle, drop_last, steps)]

    def as_dict(self) -> dict[str, Any]:
        """Returns the saved form."""
        sets = self.sets()
        earlier = []
        for stretch, next_set in zip(self.earlier, sets[1:]):
            saved_set = None if stretch.set == next_set else stretch.set._asdict()  # This keeps state small.
            earlier.append({**stretch._asdict(), "set": saved_set})
        details = {
            "order": self.position.order_version,
            "fingerprint": self.fingerprint,
            "set": sets[-1]._asdict(),
            "earlier": earlier,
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


def parse_state(state: Mapping[str, Any]) -> State:
    """Reads and checks what `state_dict()` returned, in this release or an earlier one."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise StateError("this is not a loader's state: pass what state_dict() returned")
    if state["version"] not in range(1, STATE_VERSION + 1):
        raise StateError(f"the state has version {state['version']!r}, and this release reads 1 to {STATE_VERSION}")
    try:
        if state["version"] < STATE_VERSION:
            return _parse(state, migrate.state_details(state))
        return _parse(state, json.loads(state["fingerprint"]["dataset"]))
    except StateError:
        raise
    except ValueError as error:
        raise StateError(f"the state is damaged: {error}") from None
    except (AttributeError, LookupError, TypeError) as error:
        raise StateError(f"the state is damaged: its fingerprint cannot be read ({error!r})") from None


def _parse(state: Mapping[str, Any], details: Mapping[str, Any]) -> State:
    """Reads state whose `details` are in today's form. Damage raises one of Python's own errors."""
    position = Position(
        whole_number("seed", state.get("seed"), 0, MAX_SEED),
        whole_number("epoch", state.get("epoch"), 0),
        whole_number("step", state.get("step"), 0),
        whole_number("order", details["order"], 1, ORDER_VERSION),
    )
    last_set = details["set"] and SetDescription.parse(details["set"])
    earlier = _parse_stretches(details["earlier"], last_set)
    if earlier and not last_set:
        raise ValueError("it has changes, but no set")
    first_step = whole_number("first_step", details["first_step"], 0, position.step if earlier else 0)
    fingerprint = details["fingerprint"]
    whole_number("global batch", fingerprint["global batch"])
    loop = LoopFacts(**details["loop"])
    return State(position, fingerprint, last_set, earlier, first_step, details.get("unrecorded", ()), loop)


def _parse_stretches(saved: Sequence[Mapping[str, Any]], last_set: SetDescription) -> list[Stretch]:
    """Reads an epoch's earlier stretches. It goes backwards, since one with no set has the same as the next."""
    stretches: list[Stretch] = []
    description = last_set
    for stretch in reversed(saved):
        if stretch["set"] is not None:
            description = SetDescription.parse(stretch["set"])
        global_batch = whole_number("global_batch", stretch["global_batch"])
        steps = whole_number("steps", stretch["steps"], limit=MAX_STEPS)
        stretches.insert(
            0, Stretch(description, global_batch, bool(stretch["shuffle"]), bool(stretch["drop_last"]), steps)
        )
    return stretches
