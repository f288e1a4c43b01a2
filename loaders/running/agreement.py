"""Stops ranks whose seeds or data differ. Each would take its slice of another order, and lose part of every epoch."""

from __future__ import annotations

import contextlib
import json
from typing import Any, Mapping, Sequence

import torch.distributed

from loaders.errors import SettingError
from loaders.running.feed import Feed
from loaders.running.meetings import Meeting, place_in_program
from loaders.running.ranks import is_distributed, launcher_ranks

_DECIDE_THE_ORDER = "dataset", "records", "arrangement", "window", "global batch", "shuffle", "drop_last", "rows"


class Agreement:
    """Compares one loader with its counterparts: those that other ranks built at the same place in the program.

    `peers` are the global ranks that must agree. Without them it is all ranks, if the loader's ranks are the job's.
    """

    def __init__(self, peers: Sequence[int] = ()) -> None:
        self._name = place_in_program()
        self._peers = peers
        self._has_joined = False
        self._is_settled = False

    def check(self, feed: Feed, seed: int) -> None:
        """Raises SettingError if a counterpart differs. Only the first call waits for them, and only for a moment."""
        if self._is_settled or not is_distributed():
            return
        peers = self._peers
        if not peers and feed.ranks == launcher_ranks():
            peers = range(feed.ranks.world_size)
        if len(peers) < 2:
            return
        meeting = Meeting(f"{self._name}/{peers[0]}")
        with contextlib.suppress(RuntimeError):  # The rank that hosted the store has finished, and is gone.
            if not self._has_joined:
                self._has_joined = True
                _announce(meeting, feed, seed)
                meeting.join(len(peers))
            have_all_joined = meeting.count("joined") >= len(peers)
            if meeting.count("disagreeing"):
                raise _disagreement(json.loads(meeting.read("first")), json.loads(meeting.read("other")))
            self._is_settled = have_all_joined


def _announce(meeting: Meeting, feed: Feed, seed: int) -> None:
    """Leaves this rank's facts as the first, or else as the other ones if they differ from the first."""
    fingerprint = feed.fingerprint()
    facts = {"seed": seed, **{name: fingerprint.get(name) for name in _DECIDE_THE_ORDER}}
    own = json.dumps({"rank": torch.distributed.get_rank(), "facts": facts})
    if json.loads(meeting.propose("first", own))["facts"] != json.loads(own)["facts"]:
        meeting.propose("other", own)
        meeting.add("disagreeing")


def _disagreement(first: Mapping[str, Any], other: Mapping[str, Any]) -> SettingError:
    name = next(name for name, value in first["facts"].items() if value != other["facts"][name])
    return SettingError(
        f"the ranks' loaders differ: {name} is {first['facts'][name]!r} on rank {first['rank']}, and "
        f"{other['facts'][name]!r} on rank {other['rank']}. Each takes its own share of one order, so give all ranks "
        "the same seed, data and settings. If each rank has data of its own, pass world_size=1"
    )
