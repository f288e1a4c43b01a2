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
from loaders.running.meetings import Meeting, call_site, next_visit
from loaders.running.ranks import is_distributed, launcher_ranks
from loaders.running.repeatability import is_power_of_two

log = logging.getLogger("loaders")

_DECIDE_THE_ORDER = "dataset", "records", "arrangement", "window", "global batch", "shuffle", "drop_last", "rows"
_LONGER_THAN_A_PREVIEW = 16  # steps
_NO_EPOCH = -1
_unless_store_is_gone = contextlib.suppress(RuntimeError)  # The rank that hosted the store may have finished.

_Step = Tuple[int, int]  # an epoch, and a step in it


class _Span(NamedTuple):
    """The steps from `start` up to `stop`, which is not among them."""

    start: _Step = (0, 0)
    stop: _Step = (0, 0)

    def overlaps(self, other: _Span) -> bool:
        return max(self.start, other.start) < min(self.stop, other.stop)


class Agreement:
    """Compares one loader with its *counterparts* on other ranks.

    Those are the loaders that were built at the same call site. If some are missing for longer than a preview takes,
    they are also those with the same data and settings, wherever they were built. Each kind has a `Meeting`.

    The store is asked after 1, 2, 4 and so on steps in a row, and before each epoch's last. Three things are checked:

    1. Seeds and data, until all counterparts have come with the same.
    2. Positions. They cannot be compared, since ranks reach them at different moments. Instead, each rank tells which
       steps it last skipped, and its neighbour stops if it delivers those.
    3. Whole epochs that a rank took by itself. It skips nothing, and may be merely early. That shows once another rank
       takes the epoch with collectives between its steps, since the first took part in none.

    `peers` are the global ranks that must agree. Without them it is all ranks, if the loader's ranks are the job's.
    """

    def __init__(self, feed: Feed, peers: Sequence[int] = ()) -> None:
        self._feed = feed
        self._given_peers = peers
        has_one_rank = feed.fixed_ranks is not None and feed.fixed_ranks.world_size == 1
        is_alone = len(peers) == 1 if peers else has_one_rank
        # The names of the two meetings, and those of them that have been joined.
        self._by_call_site = "" if is_alone else next_visit(call_site())
        self._by_fingerprint = ""
        self._joined: list[str] = []
        self._is_settled = False  # All counterparts have come, with the same seed and data.
        self._lone_passes = 0
        self._run = _Span()  # the steps delivered since the last jump
        self._steps_in_run = 0
        self._skipped = _Span()  # by the last jump forward
        self._landings: set[_Step] = set()  # where all jumps have led
        self._collectives_at_top: dict[int, int | None] = {}  # by epoch, but only of the last that was begun

    def change_feed(self, feed: Feed, peers: Sequence[int] | None) -> None:
        """Goes on with another feed of the same samples. Unless `peers` are given, they stay."""
        self._feed = feed
        if peers is not None:
            self._given_peers = peers

    def end_run(self) -> None:
        """Has the next step count as a jump. What was delivered before a restore says nothing of later steps."""
        self._steps_in_run = 0

    def note_step(self, start: Position, following: Position) -> None:
        """Counts the step at `start` as delivered."""
        step = start.epoch, start.step
        if step != self._run.stop or not self._steps_in_run:
            self._jump_to(step)
        self._run = _Span(self._run.start, (following.epoch, following.step))
        self._steps_in_run += 1
        if start.step == 0 and self._peers():
            self._collectives_at_top = {start.epoch: _collectives_so_far()}

    def check_when_due(self, at: Position, steps_in_epoch: int) -> None:
        """Raises SettingError if a counterpart differs. At most steps it does nothing."""
        is_last = at.step == steps_in_epoch - 1
        has_doubled = at.step > 0 and is_power_of_two(self._steps_in_run)
        if not self._steps_in_run or not (is_last or has_doubled):
            return
        self.check_order(at.seed, is_past_preview=is_last or self._steps_in_run >= _LONGER_THAN_A_PREVIEW)
        if not self._peers() or self._feed.repeats_first_epoch:  # Where all passes are alike, none can be out of step.
            return
        self._check_position(at)
        if is_last and at.step:
            self._check_in_step(at.epoch)

    def check_order(self, seed: int, is_past_preview: bool = False) -> None:
        """Raises SettingError if a counterpart has another seed or other data. It waits only on joining a meeting."""
        if self._is_settled or not self._peers():
            return
        with _unless_store_is_gone:
            if not self._joined:
                self._by_fingerprint = next_visit(self._feed.fingerprint())
                self._join(self._by_call_site, seed)
            self._settle()
            if is_past_preview and not self._is_settled and self._by_fingerprint not in self._joined:
                self._join(self._by_fingerprint, seed)
                self._settle()

    def end_pass(self) -> None:
        """Warns if a whole epoch has gone by with no counterpart. It cannot stop, since they may still come."""
        if self._is_settled or not self._peers():
            return
        with _unless_store_is_gone:
            if any(meeting.count("joined") > 1 for meeting in self._meetings()):
                return
            self._lone_passes += 1
            # Other ranks are often a pass ahead of the first, while it saves a checkpoint.
            is_first_rank = torch.distributed.get_rank() == self._peers()[0]
            passes_to_wait = 1 if is_first_rank else 2
            if self._lone_passes == passes_to_wait:
                log.warning(
                    "a whole pass gave only this rank's share, 1/%d of the samples, and no other rank has run this "
                    "loader. If this rank alone is to run it, as for validation, pass world_size=1",
                    self._feed.ranks.world_size,
                )

    def _peers(self) -> Sequence[int]:
        """Returns the global ranks that must agree, or nothing if there is no other."""
        if not self._by_call_site or not is_distributed():
            return ()
        ranks = self._feed.ranks
        if not self._given_peers and ranks.world_size > 1 and ranks == launcher_ranks():
            return range(ranks.world_size)
        return self._given_peers

    def _neighbour(self) -> int:
        """Returns the next of the peers. After the last comes the first."""
        peers = self._peers()
        return peers[(peers.index(torch.distributed.get_rank()) + 1) % len(peers)]

    def _meetings(self) -> list[Meeting]:
        """Returns the meetings that have been joined. Each group of peers has its own."""
        peers = self._peers()
        return [Meeting(f"{name}/{peers[0]}") for name in self._joined if peers]

    def _join(self, name: str, seed: int) -> None:
        """Leaves this rank's facts at a meeting, and waits a moment for the others."""
        self._joined.append(name)
        meeting = self._meetings()[-1]
        _announce(meeting, self._feed, seed)
        self._tell("skipped", self._skipped)
        meeting.join(len(self._peers()))

    def _settle(self) -> None:
        """Raises any rank's objection, and notes whether all counterparts have come."""
        for meeting in self._meetings():
            # The count is read first, since a rank objects before it counts as joined.
            have_all_joined = meeting.count("joined") >= len(self._peers())
            _raise_objection(meeting)
            self._is_settled |= have_all_joined

    def _jump_to(self, step: _Step) -> None:
        """Starts a new run of steps, and tells the other ranks what was skipped."""
        goes_back = step < self._run.stop
        if step > self._run.stop:
            self._skipped = _Span(self._run.stop, step)
        else:  # The steps from here on will be delivered after all.
            self._skipped = _Span(self._skipped.start, min(self._skipped.stop, step))
        self._landings.add(step)
        self._run = _Span(step, step)
        self._steps_in_run = 0
        with _unless_store_is_gone:
            self._tell("skipped", self._skipped)
            if goes_back:
                self._tell("alone", _NO_EPOCH)

    def _tell(self, topic: str, fact: Any) -> None:
        """Writes this rank's note on a topic in all of its meetings."""
        for meeting in self._meetings():
            meeting.write(f"{topic}/{torch.distributed.get_rank()}", json.dumps(fact))

    def _hear(self, meeting: Meeting, topic: str, default: Any) -> Any:
        """Returns the neighbour's note on a topic. Reading one that is not there would wait, so it gets a default."""
        return json.loads(meeting.propose(f"{topic}/{self._neighbour()}", json.dumps(default)))

    def _check_position(self, at: Position) -> None:
        """Raises SettingError if this rank delivers steps that the next has skipped, or another has found such."""
        run = self._run
        if at.step and run.stop == (at.epoch, at.step):  # That step has been asked for.
            run = _Span(run.start, (at.epoch, at.step + 1))
        with _unless_store_is_gone:
            for meeting in self._meetings():
                start, stop = self._hear(meeting, "skipped", _Span())
                skipped = _Span(tuple(start), tuple(stop))
                if skipped.overlaps(run) and skipped.stop not in self._landings:
                    _object(meeting, _other_position(self._neighbour(), skipped, torch.distributed.get_rank()))
                _raise_objection(meeting)

    def _check_in_step(self, epoch: int) -> None:
        """Raises SettingError if this rank is taking an epoch between collectives that the next took with none."""
        now = _collectives_so_far()
        before = self._collectives_at_top.get(epoch)
        if now is None or before is None:
            return
        with _unless_store_is_gone:
            if now == before:
                self._tell("alone", epoch)
                return
            for meeting in self._meetings():
                if epoch <= self._hear(meeting, "alone", _NO_EPOCH):
                    _object(meeting, _alone(self._neighbour(), epoch))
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
    """Returns the objection to a rank that took an epoch by itself."""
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
    this_rank = json.loads(note)  # Both have then been through JSON.
    if first["facts"] != this_rank["facts"]:
        _object(meeting, _other_order(first, this_rank))


def _object(meeting: Meeting, reason: str) -> None:
    """Leaves a reason for all ranks to stop. The first one stands."""
    meeting.propose("objection", reason)
    meeting.add("objecting")


def _raise_objection(meeting: Meeting) -> None:
    if meeting.count("objecting"):
        raise SettingError(meeting.read("objection"))


def _other_order(first: Mapping[str, Any], other: Mapping[str, Any]) -> str:
    """Returns the objection to two ranks' notes, which names the first fact that differs."""
    name = next(name for name, value in first["facts"].items() if value != other["facts"][name])
    return (
        f"the ranks' loaders differ: {name} is {first['facts'][name]!r} on rank {first['rank']}, and "
        f"{other['facts'][name]!r} on rank {other['rank']}. Each takes its own share of one order, so give all ranks "
        "the same seed, data and settings. If each rank has data of its own, pass world_size=1"
    )


def _other_position(skipping: int, skipped: _Span, delivering: int) -> str:
    """Returns the objection to one rank's delivering steps that another has skipped."""
    epoch, step = skipped.stop
    return (
        f"the ranks' loaders stand at different positions: rank {skipping} went on at step {step} of epoch {epoch}, "
        f"and skipped steps that rank {delivering} delivers, so their samples overlap. Load state, call set_epoch() "
        "and leave loops on all ranks alike. To preview more than one batch on one rank, use a loader of its own with "
        "world_size=1"
    )
