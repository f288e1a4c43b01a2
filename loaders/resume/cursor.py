"""`Cursor`: a loader's position, and how loops move it."""

from __future__ import annotations

import os
from typing import Any, Callable, Generator, Iterator, Mapping, Sequence, Tuple

from loaders.checks import whole_number
from loaders.errors import StateError
from loaders.plan.randomness import MAX_SEED
from loaders.plan.steps import Position
from loaders.resume.loop_history import Loop, LoopHistory
from loaders.resume.saver import Saver
from loaders.resume.state import parse_state
from loaders.running.agreement import Agreement
from loaders.running.batch import Batch
from loaders.running.feed import Feed
from loaders.running.meter import Meter
from loaders.running.ranks import Ranks, check_launcher

_ENDED = "this iterator was ended by a newer one, by set_epoch() or by load_state_dict()"

Stream = Generator[Batch, None, None]
OpenEpoch = Callable[[Feed, Position], Stream]  # a device's `epoch`
_StreamKey = Tuple[Position, Ranks, int]  # where a stream stands, for which ranks, and the id of its process


class Cursor:
    """Holds a loader's position. It counts steps delivered, never steps prepared.

    A loop takes these steps:

    1. `LoopHistory` says where it starts, which is not the position if the loop before was left early.
    2. It takes over the stream of batches that the last epoch left running, or else has the device open one there.
    3. For each batch, the position moves on before the caller gets it. So state that is saved in the loop's body goes
       on with the next batch.
    4. When the caller comes back for more, the `Agreement` may compare this rank with the others.
    5. At the epoch's end, a stream that has begun the next epoch is kept. Otherwise it is closed with the loop.

    `peers` are the global ranks whose loaders must agree with this one, as `Agreement` takes them.
    """

    def __init__(self, feed: Feed, seed: int, peers: Sequence[int] = ()) -> None:
        self.feed = feed
        self.position = Position(whole_number("seed", seed, 0, MAX_SEED), 0, 0)
        self.meter = Meter()
        self.saver = Saver(feed)
        self._history = LoopHistory()
        self._agreement = Agreement(feed, peers)
        self._hashes_of_saved: set[int] = set()
        self._start_after_change: Position | None = None  # where the last restore led, unless to the saved position
        self._is_lent = False  # Another loader draws on the plan through a sampler.
        self._generation = 0  # An iterator that has begun is current while this keeps its value.
        self._iterators = 0  # how many have been asked for. Only the latest may begin.
        self._running_on: dict[_StreamKey, Stream] = {}  # the one stream, if any, that has begun the next epoch
        len(feed.plan)  # This refuses an epoch with no steps.

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the running stream, which cannot be copied."""
        return {**vars(self), "_running_on": {}}

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._history.next_batch(self.position).epoch

    def next_start(self) -> Position:
        """Returns where a loop would start if it began now."""
        return self._history.next_start(self.position)

    def following(self, steps_in_epoch: int) -> Position:
        """Returns the position after the next batch."""
        if self.position.step + 1 < steps_in_epoch:
            return self.position._replace(step=self.position.step + 1)
        return self.position.next_epoch()

    def position_to_save(self) -> Position:
        """Returns the position that `dump` would save now."""
        return self._history.position_to_save(self.position)

    def dump(self) -> dict[str, Any]:
        """Returns the state from which `load` goes on."""
        position = self.position_to_save()
        self._history.note_saved(position)
        state = self.saver.dump(position, self._history.facts(self.position))
        self._hashes_of_saved.add(_hash_of(state))
        return state

    def has_saved(self, state: Mapping[str, Any]) -> bool:
        """Whether `dump` has ever returned this state."""
        return _hash_of(state) in self._hashes_of_saved

    def load(self, state: Mapping[str, Any], on_change: str) -> None:
        """Has the next loop go on from saved state."""
        saved = parse_state(state)
        position = self.saver.load(saved, on_change)
        self.move_to(position)
        self._start_after_change = None if position == saved.position else position
        self._history.note_restored(saved.loop, is_same_epoch=position.epoch == saved.position.epoch)

    def move_to(self, position: Position) -> None:
        """Has the next loop start at a position. It ends any open iterator, and drops what was prefetched."""
        self._set_position(position)
        self._running_on = {}
        self._history.note_moved()
        self._agreement.end_run()

    def skip_to_epoch(self, epoch: int) -> None:
        """Moves to the top of an epoch, unless the position has reached that epoch already."""
        epoch = whole_number("epoch", epoch, 0)
        if epoch > self.position.epoch:
            self.move_to(Position(self.position.seed, epoch, 0))
        self._history.note_named(epoch)

    def skip_to_step(self, step: int) -> None:
        """Has the next loop leave out whatever comes before this step of its epoch.

        Restored state knows better if it lies in mid-epoch, or if a change has renumbered the steps.
        """
        start = self.next_start()
        if step and not start.step and start != self._start_after_change:
            self.move_to(start._replace(step=step))

    def change_feed(self, feed: Feed, peers: Sequence[int] | None = None) -> None:
        """Has later loops draw on a feed of the same samples. Unless `peers` are given, they stay."""
        if feed is not self.feed:
            self.feed = feed
            self.saver.feed = feed
            self._agreement.change_feed(feed, peers)
            self._running_on = {}

    def lend(self) -> Position:
        """Starts a loop whose batches another loader delivers, and returns its start.

        Nothing tells how many that loader takes, so an epoch's first such loop counts as a look.
        """
        loop = self._begin(is_endless=False)
        loop.batches = 1
        self._is_lent = True
        return loop.start

    def check_counts_deliveries(self, unknown: str) -> None:
        """Raises StateError if another loader delivers the batches. The message names what is `unknown` then."""
        if self._is_lent:
            raise StateError(
                "this loader's batches are delivered by a rebuilt copy, as after accelerator.prepare(), so it cannot "
                f"know {unknown}; iterate the loader itself, which already takes only this rank's share"
            )

    def check_ranks_agree(self) -> None:
        """Raises SettingError if another rank has another seed or other data. It is for a loop that was lent."""
        self._agreement.check_order(self.position.seed)

    def deliver(self, open_epoch: OpenEpoch, is_endless: bool = False) -> Iterator[Batch]:
        """Returns one loop's batches. Nothing happens before the first next(), so state loaded after iter() counts."""
        self._iterators += 1
        return self._deliver(open_epoch, is_endless, self._iterators)

    def _deliver(self, open_epoch: OpenEpoch, is_endless: bool, iterator: int) -> Iterator[Batch]:
        """Runs one loop, by the steps in this class's docstring. `iterator` is the number that `deliver` gave it."""
        if iterator != self._iterators:
            raise StateError(_ENDED)
        self.meter.loop_starts()
        loop = self._begin(is_endless)
        steps = len(self.feed.plan)
        generation = self._generation
        pid = os.getpid()
        ranks = self.feed.ranks
        stream = self._running_on.get((loop.start, ranks, pid)) or open_epoch(self.feed, loop.start)
        self._running_on = {}
        is_stream_kept = False
        try:
            if is_endless:  # Its caller may take a single batch each time.
                self._agreement.check_when_due(self.position, steps)
            for _ in range(loop.start.step, steps):
                self._check_is_current(generation, pid)
                batch = next(stream)
                self._count(batch, loop, steps)
                if batch.next_epoch_follows:
                    self._running_on = {(self.position, ranks, pid): stream}
                    is_stream_kept = True
                    del stream  # This iterator may linger, and must not keep the workers.
                yield batch
                del batch
                if pid == os.getpid():  # A look never gets here, so it waits for no rank.
                    self._agreement.check_when_due(self.position, steps)
                self.meter.loop_returns()
            if loop.start.step == 0 and pid == os.getpid():
                self._agreement.end_pass()
            self._history.note_end(loop)
        finally:
            loop.is_left = True
            if not is_stream_kept:
                stream.close()

    def _begin(self, is_endless: bool) -> Loop:
        """Moves to the start of a new loop, and returns that loop."""
        if self.feed.fixed_ranks is None:
            check_launcher()
        start = self.next_start()
        rest = self.feed.rest_at(start)
        top = rest.start if rest else start._replace(step=0)
        loop = Loop(start, top, is_endless)
        self._history.begin(loop, self.position)
        self._set_position(start)
        self._is_lent = False
        return loop

    def _set_position(self, position: Position) -> None:
        """Sets the position, which ends any open iterator. A changed epoch's rest is dropped unless it lies there."""
        self.position = position
        self.feed.changed_epoch.rest = self.feed.rest_at(position)
        self._generation += 1

    def _count(self, batch: Batch, loop: Loop, steps_in_epoch: int) -> None:
        """Moves past a batch that is about to be delivered."""
        following = self.following(steps_in_epoch)
        self._agreement.note_step(self.position, following)
        self._history.note_step(loop, self.position)
        self.position = following
        self.meter.delivers(batch.stats)

    def _check_is_current(self, generation: int, pid: int) -> None:
        """Raises StateError unless an iterator that began in this generation and process may go on."""
        if generation != self._generation:
            raise StateError(_ENDED)
        if pid != os.getpid():
            raise StateError(
                "this iterator began before a fork, and its workers stayed behind; to go on from here, "
                "call loader.load_state_dict(loader.state_dict()) and iterate again"
            )


def _hash_of(state: Mapping[str, Any]) -> int:
    return hash(tuple(str(state[name]) for name in ("seed", "epoch", "step", "fingerprint")))
