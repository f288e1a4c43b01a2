"""`Cursor`: a loader's position, and how loops move it."""

from __future__ import annotations

import dataclasses
import logging
import os
from typing import Any, Callable, Generator, Iterator, Mapping, Sequence

from loaders.checks import whole_number
from loaders.errors import StateError
from loaders.plan.randomness import MAX_SEED
from loaders.plan.steps import Position
from loaders.resume.saver import Saver
from loaders.resume.state import LoopFacts, parse_state
from loaders.running.agreement import Agreement
from loaders.running.batch import Batch
from loaders.running.feed import Feed
from loaders.running.meter import Meter
from loaders.running.ranks import check_launcher

log = logging.getLogger("loaders")

_ENDED = "this iterator was ended by a newer one, by set_epoch() or by load_state_dict()"
_SAVED_AFTER_LOOK = (
    "the state that was just saved counts a batch of epoch %d that this run only looked at, so a run that resumes from "
    "it would skip that batch. Save state before you look"
)
_SAVED_AFTER_CUT = (
    "the state that was just saved goes on at step %d of epoch %d, where its loop was left, but this run starts a new "
    "epoch. To resume from it exactly, call loader.set_epoch(epoch) before each loop"
)

OpenEpoch = Callable[[Feed, Position], Generator[Batch, None, None]]


@dataclasses.dataclass
class _Loop:
    """A loop that has not run to its end."""

    start: Position
    is_endless: bool = False  # It belongs to `forever()`.
    batches: int = 0  # that it has delivered
    is_left: bool = False
    is_ahead: bool = False  # It began in an epoch that a trainer, which names each one, had not named yet.
    starts_again: bool = False  # That epoch has been named since.
    saved_at: Position | None = None  # what the last state that was taken during it, or after it, holds


class Cursor:
    """Counts steps delivered, never steps prepared.

    A loop starts at the position, unless the one before it was a plain loop that was left early. Then:

    1. If that loop ran ahead into an epoch which `set_epoch` has named since, the new one starts at that epoch's top.
       Lightning cycles the shorter of two loaders so, and at an epoch's end it restores nothing but the epoch's number.
    2. If that loop took only one batch, it was a look, and the new one starts where it did. That works once an epoch.
    3. Otherwise the new loop is the next epoch, as with torch.

    State that is saved after such a loop goes on with the next batch of its epoch, since the run may be about to end.
    Once the run has shown that it goes on instead, by looks or by cutting its epochs short, state follows these rules.

    `peers` are the global ranks whose loaders must agree with this one, as `Agreement` takes them.
    """

    def __init__(self, feed: Feed, seed: int, peers: Sequence[int] = ()) -> None:
        self.feed = feed
        self.position = Position(whole_number("seed", seed, 0, MAX_SEED), 0, 0)
        self.meter = Meter()
        self.saver = Saver(feed)
        self._saved: set[int] = set()
        self._start_after_change: Position | None = None
        self._agreement = Agreement(feed, peers)
        self._is_lent = False  # Another loader draws on the plan through a sampler.
        self._loop: _Loop | None = None
        self._looked_at: Position | None = None
        self._saves_after_looks = False
        self._cut_step = 0  # where the last loop was left that a new epoch followed, until a loop gets further
        self._named_epoch: int | None = None  # the highest that `set_epoch` got since the last restore
        self._loops_since_named = 0
        self._resumes_ahead = False  # The restored state `is_ahead`.
        self._turn = 0  # An iterator is current while this keeps the value that it started with.
        self._iterators = 0  # that have been asked for
        self._running_on: dict[Any, Generator[Batch, None, None]] = {}  # the stream that has begun the next epoch
        len(feed.plan)  # refuses an epoch with no steps

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_running_on": {}}

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        if self._loop and self._loop.is_left:
            return self.next_start().epoch
        return self.position.epoch

    def dump(self) -> dict[str, Any]:
        """Returns the state from which `load` goes on."""
        position = self.position_to_save()
        if self._loop:
            self._loop.saved_at = position
        state = self.saver.dump(position, LoopFacts(self._is_ahead(), self._cut_step))
        self._saved.add(_hash_of(state))
        return state

    def position_to_save(self) -> Position:
        loop = self._loop
        if loop is None or not loop.is_left:
            return self.position
        start = self.next_start()
        will_go_on = self._saves_after_looks if start == loop.start else self.position.step == self._cut_step
        return start if will_go_on else self.position

    def load(self, state: Mapping[str, Any], on_change: str) -> None:
        """Has the next loop go on from saved state."""
        saved = parse_state(state)
        self.move_to(self.saver.load(saved, on_change))
        self._start_after_change = None if self.position == saved.position else self.position
        self._named_epoch = None  # So the first `set_epoch` cannot undo the restore.
        self._resumes_ahead = saved.loop.is_ahead and self.position.epoch == saved.position.epoch
        self._cut_step = saved.loop.cut_step

    def move_to(self, position: Position) -> None:
        """Has the next loop start at a position. It ends any open iterator, and drops what was prefetched."""
        self.position = position
        self.feed.changed_epoch.rest = self.feed.rest_at(position)
        self._loop = None
        self._looked_at = None
        self._resumes_ahead = False
        self._turn += 1
        self._running_on = {}
        self._agreement.end_run()

    def skip_to_epoch(self, epoch: int) -> None:
        epoch = whole_number("epoch", epoch, 0)
        if epoch > self.position.epoch:
            self.move_to(Position(self.position.seed, epoch, 0))
        elif self._loop and epoch > self._loop.start.epoch:
            self._loop = None  # It took its epoch's last batch, and was no look. Lightning never asks for more.
        if self._named_epoch is None or epoch > self._named_epoch:
            if self._loop and self._loop.is_ahead and self._loop.start.epoch == epoch:
                self._loop.starts_again = True
            self._named_epoch = epoch
            self._loops_since_named = 0

    def skip_to_step(self, step: int) -> None:
        """Has the next loop leave out whatever comes before this step of its epoch.

        Restored state knows better if it lies in mid-epoch, or if a change has renumbered the steps.
        """
        start = self.next_start()
        if step and not start.step and start != self._start_after_change:
            self.move_to(start._replace(step=step))

    def has_saved(self, state: Mapping[str, Any]) -> bool:
        """Whether `dump` has ever returned this state."""
        return _hash_of(state) in self._saved

    def change_feed(self, feed: Feed, peers: Sequence[int] | None = None) -> None:
        """Has later loops draw on a feed of the same samples. Unless `peers` are given, they stay."""
        if feed is not self.feed:
            self.feed = self.saver.feed = feed
            self._agreement.change_feed(feed, peers)
            self._running_on = {}

    def following(self, steps_in_epoch: int) -> Position:
        """Returns the position after the next batch."""
        if self.position.step + 1 < steps_in_epoch:
            return self.position._replace(step=self.position.step + 1)
        return self.position.next_epoch()

    def lend(self) -> Position:
        """Starts a loop whose batches another loader delivers, and returns its start.

        Nothing tells how many that loader takes, so an epoch's first such loop counts as a look.
        """
        loop = self._begin(is_endless=False)
        loop.batches = 1
        self._is_lent = True
        return loop.start

    def check_counts_deliveries(self, wanted: str) -> None:
        if self._is_lent:
            raise StateError(
                "this loader's batches are delivered by a rebuilt copy, as after accelerator.prepare(), so it cannot "
                f"know {wanted}; iterate the loader itself, which already takes only this rank's share"
            )

    def check_ranks_agree(self) -> None:
        self._agreement.check_order(self.position.seed)

    def deliver(self, open_epoch: OpenEpoch, is_endless: bool = False) -> Iterator[Batch]:
        """Returns one loop's batches. Nothing happens before the first next(), so state loaded after iter() counts."""
        self._iterators += 1
        return self._deliver(open_epoch, is_endless, self._iterators)

    def _is_ahead(self) -> bool:
        """Whether a loop is open, and the next batch lies in an epoch that the trainer has not named yet."""
        loop = self._loop
        if loop is None:
            return self._resumes_ahead
        if loop.is_left:
            return False
        if self.position.epoch == loop.start.epoch:
            return loop.is_ahead
        return loop.start.epoch == self._named_epoch

    def next_start(self) -> Position:
        """Returns where a loop would start if it began now."""
        last = self._loop
        if last is None or not last.batches or last.is_endless:
            return self.position
        if last.starts_again:
            rest = self.feed.rest_at(last.start)
            return rest.start if rest else last.start._replace(step=0)
        if last.batches == 1 and last.start != self._looked_at:
            return last.start
        return last.start.next_epoch()

    def _note_habit(self, left: _Loop, start: Position) -> None:
        """Notes that the run goes on from `start` after a loop that it left, and warns if saved state does not."""
        was_saved = left.saved_at == self.position
        if start == left.start:
            if was_saved and not self._saves_after_looks:
                log.warning(_SAVED_AFTER_LOOK, start.epoch)
            self._saves_after_looks |= was_saved
        else:
            if was_saved and not self._cut_step:
                log.warning(_SAVED_AFTER_CUT, self.position.step, self.position.epoch)
            self._cut_step = self.position.step

    def _begin(self, is_endless: bool) -> _Loop:
        if self.feed.fixed_ranks is None:
            check_launcher()
        start = self.next_start()
        if self._loop and start != self.position and not self._loop.starts_again:
            self._note_habit(self._loop, start)
        self.position = start
        if self._loop and self._loop.batches and self._loop.start == self.position:
            self._looked_at = self.position
        self.feed.changed_epoch.rest = self.feed.rest_at(self.position)
        self._loop = _Loop(self.position, is_endless)
        if self._named_epoch is not None and self.position.epoch > self._named_epoch:
            self._loop.is_ahead = self._resumes_ahead or self._loops_since_named > 0
        self._loops_since_named += 1
        self._resumes_ahead = False
        self._is_lent = False
        self._turn += 1
        return self._loop

    def _deliver(self, open_epoch: OpenEpoch, is_endless: bool, number: int) -> Iterator[Batch]:
        if number != self._iterators:
            raise StateError(_ENDED)
        self.meter.loop_starts()
        loop = self._begin(is_endless)
        steps = len(self.feed.plan)
        turn = self._turn
        process = os.getpid()
        ranks = self.feed.ranks
        batches = self._running_on.get((loop.start, ranks, process)) or open_epoch(self.feed, loop.start)
        self._running_on = {}
        next_epoch_follows = False
        try:
            if is_endless:  # Its caller may take a single batch each time.
                self._agreement.check_when_due(self.position, steps)
            for _ in range(loop.start.step, steps):
                self._check_is_current(turn, process)
                batch = next(batches)
                following = self.following(steps)
                self._agreement.note_step(self.position, following)
                if self.position.step == self._cut_step:
                    self._cut_step = 0
                self.position = following
                loop.batches += 1
                loop.starts_again = False
                self.meter.delivers(batch.stats)
                if next_epoch_follows := batch.next_epoch_follows:
                    self._running_on = {(self.position, ranks, process): batches}
                    del batches  # This iterator may linger, and must not keep the workers.
                yield batch
                del batch
                if process == os.getpid():  # A look never gets here, so it waits for no rank.
                    self._agreement.check_when_due(self.position, steps)
                self.meter.loop_returns()
            if loop.start.step == 0 and process == os.getpid():
                self._agreement.end_pass()
            if self._loop is loop:
                self._loop = None
        finally:
            loop.is_left = True
            if not next_epoch_follows:
                batches.close()

    def _check_is_current(self, turn: int, process: int) -> None:
        if turn != self._turn:
            raise StateError(_ENDED)
        if process != os.getpid():
            raise StateError(
                "this iterator began before a fork, and its workers stayed behind; to go on from here, "
                "call loader.load_state_dict(loader.state_dict()) and iterate again"
            )


def _hash_of(state: Mapping[str, Any]) -> int:
    return hash(tuple(str(state[name]) for name in ("seed", "epoch", "step", "fingerprint")))
