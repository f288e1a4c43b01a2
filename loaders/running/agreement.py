"""Stops ranks whose seeds, data or positions differ. Their slices would overlap, and lose part of every epoch."""

from __future__ import annotations

import contextlib
import json
import logging
import threading
from typing import Any, Mapping, NamedTuple, Sequence, Tuple

import torch.distributed

from loaders.errors import SettingError
from loaders.plan.steps import Position
from loaders.running.feed import Feed
from loaders.running.fixed import FixedFeed
from loaders.running.meetings import Meeting, next_visit, place_in_program
from loaders.running.ranks import is_distributed, launcher_ranks

log = logging.getLogger("loaders")

_DECIDE_THE_ORDER = "dataset", "records", "arrangement", "window", "global batch", "shuffle", "drop_last", "rows"
_LONGER_THAN_A_PREVIEW = 16  # steps
_NO_EPOCH = -1

_Step = Tuple[int, int]  # an epoch, and a step in it


class _Span(NamedTuple):
    """The steps from `start` up to `stop`, which is not among them."""

    start: _Step = (0, 0)
    stop: _Step = (0, 0)

    def overlaps(self, other: _Span) -> bool:
        return max(self.start, other.start) < min(self.stop, other.stop)


class Agreement:
    """Compares one loader with its counterparts on other ranks.

    Those are the loaders that were built at the same place in the program. If some are missing for longer than a
    preview takes, they are also those with the same data and settings, wherever they were built.

    Seeds and data are compared once. Positions cannot be, since ranks reach them at different moments. Instead, each
    rank tells which steps it last skipped, and its neighbour stops if it delivers those. The store is asked after
    1, 2, 4 and so on steps in a row, and before each epoch's last.

    A rank that takes a whole epoch by itself skips nothing, and may be merely early. It shows once another rank takes
    that epoch with collectives between its steps, since the first took part in none.

    `peers` are the global ranks that must agree. Without them it is all ranks, if the loader's ranks are the job's.
    """

    def __init__(self, feed: Feed, peers: Sequence[int] = ()) -> None:
        self._feed = feed
        self._given_peers = peers
        is_alone = len(peers) == 1 or (feed.fixed_ranks is not None and feed.fixed_ranks.world_size == 1 and not peers)
        self._place = "" if is_alone else next_visit(place_in_program())
        self._likeness = ""  # names the meeting of loaders with the same data and settings
        self._joined: list[str] = []
        self._is_settled = False  # All counterparts have come, with the same seed and data.
        self._lone_passes = 0
        self._run = _Span()  # delivered since the last jump
        self._steps_in_run = 0
        self._skipped = _Span()  # by the last jump forward
        self._landings: set[_Step] = set()
        self._collectives_at_top: dict[int, int | None] = {}  # of the last epoch that was begun

    def change_feed(self, feed: Feed, peers: Sequence[int] | None) -> None:
        self._feed = feed
        if peers is not None:
            self._given_peers = peers

    def end_run(self) -> None:
        """Has the next step count as a jump. What was delivered before a restore is no longer this rank's course."""
        self._steps_in_run = 0

    def note_step(self, start: Position, following: Position) -> None:
        """Counts a step as delivered."""
        step = start.epoch, start.step
        if step != self._run.stop or not self._steps_in_run:
            self._jump_to(step)
        self._run = _Span(self._run.start, (following.epoch, following.step))
        self._steps_in_run += 1
        if start.step == 0 and self._peers():
            self._collectives_at_top = {start.epoch: _collectives_so_far()}

    def check_when_due(self, at: Position, steps_in_epoch: int) -> None:
        """Raises SettingError if a counterpart differs. At most steps it does nothing."""
        count = self._steps_in_run
        is_last = at.step == steps_in_epoch - 1
        has_doubled = at.step > 0 and count & (count - 1) == 0
        if count and (is_last or has_doubled):
            self.check_order(at.seed, is_no_preview=is_last or count >= _LONGER_THAN_A_PREVIEW)
            if not self._peers() or isinstance(self._feed, FixedFeed):  # Its passes are all alike.
                return
            self._check_position(at)
            if is_last and at.step:
                self._check_in_step(at.epoch)

    def check_order(self, seed: int, is_no_preview: bool = False) -> None:
        """Raises SettingError if a counterpart has another seed or other data. It waits only on joining a meeting."""
        if self._is_settled or not self._peers():
            return
        with contextlib.suppress(RuntimeError):  # The rank that hosted the store has finished, and is gone.
            if not self._joined:
                self._likeness = next_visit(self._feed.fingerprint())
                self._join(self._place, seed)
            self._settle()
            if is_no_preview and not self._is_settled and self._likeness not in self._joined:
                self._join(self._likeness, seed)
                self._settle()

    def end_pass(self) -> None:
        """Warns if a whole epoch has gone by with no counterpart. It cannot stop, since they may still come."""
        if self._is_settled or not self._peers():
            return
        with contextlib.suppress(RuntimeError):
            if any(meeting.count("joined") > 1 for meeting in self._meetings()):
                return
            self._lone_passes += 1
            # Other ranks are often a pass ahead of the first, while it saves a checkpoint.
            if self._lone_passes == (1 if torch.distributed.get_rank() == self._peers()[0] else 2):
                log.warning(
                    "a whole pass gave only this rank's share, 1/%d of the samples, and no other rank has run this "
                    "loader. If this rank alone is to run it, as for validation, pass world_size=1",
                    self._feed.ranks.world_size,
                )

    def _peers(self) -> Sequence[int]:
        """Returns the global ranks that must agree, or nothing if there is no other."""
        if not self._place or not is_distributed():
            return ()
        ranks = self._feed.ranks
        if not self._given_peers and ranks.world_size > 1 and ranks == launcher_ranks():
            return range(ranks.world_size)
        return self._given_peers

    def _neighbour(self) -> int:
        peers = self._peers()
        return peers[(peers.index(torch.distributed.get_rank()) + 1) % len(peers)]

    def _meetings(self) -> list[Meeting]:
        peers = self._peers()
        return [Meeting(f"{name}/{peers[0]}") for name in self._joined if peers]

    def _join(self, name: str, seed: int) -> None:
        self._joined.append(name)
        meeting = self._meetings()[-1]
        _announce(meeting, self._feed, seed)
        self._tell("skipped", self._skipped)
        meeting.join(len(self._peers()))

    def _settle(self) -> None:
        for meeting in self._meetings():
            have_all_joined = meeting.count("joined") >= len(self._peers())
            _raise_objection(meeting)
            self._is_settled |= have_all_joined

    def _jump_to(self, step: _Step) -> None:
        goes_back = step < self._run.stop
        if step > self._run.stop:
            self._skipped = _Span(self._run.stop, step)
        else:
            self._skipped = _Span(self._skipped.start, min(self._skipped.stop, step))
        self._landings.add(step)
        self._run = _Span(step, step)
        self._steps_in_run = 0
        with contextlib.suppress(RuntimeError):
            self._tell("skipped", self._skipped)
            if goes_back:
                self._tell("alone", _NO_EPOCH)

    def _tell(self, topic: str, fact: Any) -> None:
        for meeting in self._meetings():
            meeting.write(f"{topic}/{torch.distributed.get_rank()}", json.dumps(fact))

    def _check_position(self, at: Position) -> None:
        """Raises SettingError if this rank delivers steps that the next has skipped, or another has found such."""
        run = self._run
        if at.step and run.stop == (at.epoch, at.step):  # That step has been asked for.
            run = _Span(run.start, (at.epoch, at.step + 1))
        rank = torch.distributed.get_rank()
        neighbour = self._neighbour()
        with contextlib.suppress(RuntimeError):
            for meeting in self._meetings():
                start, stop = json.loads(meeting.propose(f"skipped/{neighbour}", json.dumps(_Span())))
                skipped = _Span(tuple(start), tuple(stop))
                if skipped.overlaps(run) and skipped.stop not in self._landings:
                    _object(meeting, _other_position(neighbour, skipped, rank))
                _raise_objection(meeting)

    def _check_in_step(self, epoch: int) -> None:
        """Raises SettingError if this rank is taking an epoch between collectives that the next took with none."""
        now = _collectives_so_far()
        before = self._collectives_at_top.get(epoch)
        if now is None or before is None:
            return
        neighbour = self._neighbour()
        with contextlib.suppress(RuntimeError):
            if now == before:
                self._tell("alone", epoch)
                return
            for meeting in self._meetings():
                if epoch <= json.loads(meeting.propose(f"alone/{neighbour}", json.dumps(_NO_EPOCH))):
                    _object(meeting, _alone(neighbour, epoch))
                _raise_objection(meeting)


def _collectives_so_far() -> int | None:
    """Returns a number that each collective of the default group changes, if it follows the loop's own order."""
    if threading.current_thread() is not threading.main_thread():  # A prefetching thread runs ahead by chance.
        return None
    world: Any = torch.distributed.group.WORLD
    try:
        return int(world._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):  # Only gloo and NCCL count them.
        return None


def _alone(rank: int, epoch: int) -> str:
    return (
        f"the ranks' loaders stand at different positions: rank {rank} took all of epoch {epoch} by itself and has "
        "gone on, so their samples overlap. For a pass that only one rank makes, use a loader of its own with "
        "world_size=1"
    )


def _announce(meeting: Meeting, feed: Feed, seed: int) -> None:
    """Leaves this rank's facts as the first, or objects if they differ from the first."""
    fingerprint = feed.fingerprint()
    facts = {"seed": seed, **{name: fingerprint.get(name) for name in _DECIDE_THE_ORDER}}
    note = json.dumps({"rank": torch.distributed.get_rank(), "facts": facts})
    first = json.loads(meeting.propose("first", note))
    own = json.loads(note)
    if first["facts"] != own["facts"]:
        _object(meeting, _other_order(first, own))


def _object(meeting: Meeting, reason: str) -> None:
    meeting.propose("objection", reason)
    meeting.add("objecting")


def _raise_objection(meeting: Meeting) -> None:
    if meeting.count("objecting"):
        raise SettingError(meeting.read("objection"))


def _other_order(first: Mapping[str, Any], other: Mapping[str, Any]) -> str:
    name = next(name for name, value in first["facts"].items() if value != other["facts"][name])
    return (
        f"the ranks' loaders differ: {name} is {first['facts'][name]!r} on rank {first['rank']}, and "
        f"{other['facts'][name]!r} on rank {other['rank']}. Each takes its own share of one order, so give all ranks "
        "the same seed, data and settings. If each rank has data of its own, pass world_size=1"
    )


def _other_position(skipping: int, skipped: _Span, delivering: int) -> str:
    epoch, step = skipped.stop
    return (
        f"the ranks' loaders stand at different positions: rank {skipping} went on at step {step} of epoch {epoch}, "
        f"and skipped steps that rank {delivering} delivers, so their samples overlap. Load state, call set_epoch() "
        "and leave loops on all ranks alike. To preview more than one batch on one rank, use a loader of its own with "
        "world_size=1"
    )
