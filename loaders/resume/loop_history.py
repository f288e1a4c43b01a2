"""`LoopHistory`: where a loop starts after one that was left early, and where state that is saved then points."""

from __future__ import annotations

import dataclasses
import logging

from loaders.plan.steps import Position
from loaders.resume.state import LoopFacts

log = logging.getLogger("loaders")

_SAVED_AFTER_LOOK = (
    "the state that was just saved counts a batch of epoch %d that this run only looked at, so a run that resumes from "
    "it would skip that batch. Save state before you look"
)
_SAVED_AFTER_CUT = (
    "the state that was just saved goes on at step %d of epoch %d, where its loop was left, but this run starts a new "
    "epoch. To resume from it exactly, call loader.set_epoch(epoch) before each loop"
)


@dataclasses.dataclass
class Loop:
    """A loop that has not run to its end."""

    start: Position
    top: Position  # the first step of its epoch, or of that epoch's rest after a change
    is_endless: bool  # It belongs to `forever()`.
    batches: int = 0  # that it has delivered
    is_left: bool = False
    is_ahead: bool = False  # It began in an epoch that a trainer, which names each one, had not named yet.
    starts_again: bool = False  # That epoch has been named since.
    saved_at: Position | None = None  # what the last state that was taken during it, or after it, holds


class LoopHistory:
    """Remembers how a run has used its loops. A method's `position` is the cursor's: that after the last batch.

    A loop starts at the position, unless the one before it was a plain loop that was left early. Then:

    1. If that loop ran *ahead* into an epoch which `set_epoch` has named since, the new one starts at that epoch's top.
       Lightning cycles the shorter of two loaders so, and at an epoch's end it restores nothing but the epoch's number.
    2. If that loop took only one batch, it was a *look*, and the new one starts where it did. That works once an epoch.
    3. Otherwise the epoch was *cut* short, and the new loop is the next epoch, as with torch.

    State that is saved after such a loop goes on with the next batch of its epoch, since the run may be about to end.
    Once the run has shown that it goes on instead, by looks or by cutting its epochs short, state follows these rules.
    """

    def __init__(self) -> None:
        self._loop: Loop | None = None  # the latest, unless it ran to its end or the position was moved
        self._looked_at: Position | None = None  # where the free look has been used
        self._saves_after_looks = False
        self._cut_step = 0  # where the last loop was left that a new epoch followed, until a loop gets further
        self._named_epoch: int | None = None  # the highest that `set_epoch` got since the last restore
        self._loops_since_named = 0
        self._resumes_ahead = False  # The restored state `is_ahead`.

    def next_start(self, position: Position) -> Position:
        """Returns where a loop would start if it began now."""
        last = self._loop
        if last is None or not last.batches or last.is_endless:
            return position
        if last.starts_again:
            return last.top
        if last.batches == 1 and last.start != self._looked_at:
            return last.start
        return last.start.next_epoch()

    def next_batch(self, position: Position) -> Position:
        """Returns the position of the next batch, whether the open loop or a new one takes it."""
        if self._loop and self._loop.is_left:
            return self.next_start(position)
        return position

    def position_to_save(self, position: Position) -> Position:
        """Returns the position that state which is saved now must hold."""
        loop = self._loop
        if loop is None or not loop.is_left:
            return position
        start = self.next_start(position)
        was_a_look = start == loop.start
        will_go_on = self._saves_after_looks if was_a_look else position.step == self._cut_step
        return start if will_go_on else position

    def facts(self, position: Position) -> LoopFacts:
        """Returns what saved state holds of this history."""
        return LoopFacts(self._is_ahead(position), self._cut_step)

    def begin(self, loop: Loop, position: Position) -> None:
        """Notes a new loop, which starts at `next_start(position)`."""
        last = self._loop
        if last and loop.start != position and not last.starts_again:
            self._note_habit(last, position, loop.start)
        if last and last.batches and last.start == loop.start:
            self._looked_at = loop.start
        if self._named_epoch is not None and loop.start.epoch > self._named_epoch:
            loop.is_ahead = self._resumes_ahead or self._loops_since_named > 0
        self._loop = loop
        self._loops_since_named += 1
        self._resumes_ahead = False

    def note_step(self, loop: Loop, position: Position) -> None:
        """Notes that a loop delivers the step at this position."""
        if position.step == self._cut_step:
            self._cut_step = 0
        loop.batches += 1
        loop.starts_again = False

    def note_end(self, loop: Loop) -> None:
        """Notes that a loop has run to its end."""
        if self._loop is loop:
            self._loop = None

    def note_saved(self, saved_at: Position) -> None:
        """Notes that state has been taken, which holds this position."""
        if self._loop:
            self._loop.saved_at = saved_at

    def note_moved(self) -> None:
        """Notes that the position has been set, so that the next loop starts there."""
        self._loop = None
        self._looked_at = None
        self._resumes_ahead = False

    def note_restored(self, facts: LoopFacts, is_same_epoch: bool) -> None:
        """Takes on what saved state holds. `is_same_epoch` is False if a change has led on to another."""
        self._named_epoch = None  # So the first `set_epoch` cannot undo the restore.
        self._resumes_ahead = facts.is_ahead and is_same_epoch
        self._cut_step = facts.cut_step

    def note_named(self, epoch: int) -> None:
        """Notes a call of `set_epoch`, once the position lies in that epoch or a later one."""
        if self._loop and epoch > self._loop.start.epoch:
            self._loop = None  # It took its epoch's last batch, and was no look. Lightning never asks for more.
        if self._named_epoch is None or epoch > self._named_epoch:
            if self._loop and self._loop.is_ahead and self._loop.start.epoch == epoch:
                self._loop.starts_again = True
            self._named_epoch = epoch
            self._loops_since_named = 0

    def _is_ahead(self, position: Position) -> bool:
        """Whether a loop is open, and the next batch lies in an epoch that the trainer has not named yet."""
        loop = self._loop
        if loop is None:
            return self._resumes_ahead
        if loop.is_left:
            return False
        if position.epoch == loop.start.epoch:
            return loop.is_ahead
        return loop.start.epoch == self._named_epoch

    def _note_habit(self, left: Loop, left_at: Position, start: Position) -> None:
        """Notes that the run goes on from `start` after a loop that it left, and warns if saved state does not."""
        was_saved = left.saved_at == left_at
        if start == left.start:
            if was_saved and not self._saves_after_looks:
                log.warning(_SAVED_AFTER_LOOK, start.epoch)
                self._saves_after_looks = True
        else:
            if was_saved and not self._cut_step:
                log.warning(_SAVED_AFTER_CUT, left_at.step, left_at.epoch)
            self._cut_step = left_at.step
