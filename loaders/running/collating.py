"""`Collating`: has a worker fill a whole step, and give its rows to the user's `collate_fn`."""

from __future__ import annotations

import dataclasses
import functools
import threading
from time import perf_counter, thread_time
from typing import Any, Callable, ContextManager, Dict, List, Mapping, NamedTuple, Union

import numpy as np
import torch

from loaders import system
from loaders.fields.field import Entry, empty_entries, tensors_of
from loaders.fields.rows import HIDDEN, Arrays, Name
from loaders.fields.stats import Stats
from loaders.images.draws import borrowed_global_generators, global_states, seeded_draws
from loaders.memory import Allocate, allocate_fresh
from loaders.plan.randomness import Purpose, mix
from loaders.plan.steps import Slots
from loaders.running.batch import Batch
from loaders.running.builder import ACCOUNTED, Builder
from loaders.running.failures import naming_batch
from loaders.running.nesting import leaves, map_tensors
from loaders.running.repeatability import Digests, Repeatability, digest_of

Collate = Callable[[List[Dict[str, Any]]], Any]

_OUTCOME = (HIDDEN, "outcome")  # the only entry that prefetch sees. Its first row has the whole step's `_Outcome`.
# Objects of other kinds may show their address, so they are not compared when the function is called again.
_COMPARED = (torch.Tensor, np.ndarray, np.generic, str, bytes, int, float)

# A function that was written for a DataLoader's processes may share a tokenizer, whose padding each call sets.
_one_at_a_time = threading.Lock()


def _renew_lock() -> None:
    """Gives a forked child a free lock, since the thread that may hold the old one was not copied."""
    global _one_at_a_time
    _one_at_a_time = threading.Lock()


system.after_fork(_renew_lock)


@dataclasses.dataclass
class CollatedBatch(Batch):
    """A batch that is a `collate_fn`'s result. Of the rows' entries, it keeps only "valid"."""

    value: Any = None  # what `collate_fn` returned

    def map_tensors(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Batch:
        return dataclasses.replace(self, value=map_tensors(change, self.value))

    def delivered(self) -> Any:
        return self.value


class _Outcome(NamedTuple):
    """What a worker has made of a step."""

    arrays: Arrays  # all of them if it could not collate them, and otherwise only what the caller keeps count of
    is_collated: bool = False
    value: Any = None


class Collating:
    """Takes a builder's place in prefetch. It is picklable if the function is, and safe on many threads.

    A step that needs a cache's encoder is collated on the caller's thread, once that has run the encoder.
    `is_caller_alone` says that there are no worker threads, so that the global generators can be seeded there.
    """

    runs_user_code = True
    takes_whole_steps = True

    def __init__(self, builder: Builder, function: Collate, is_caller_alone: bool) -> None:
        self._builder = builder
        self._function = function
        self._is_caller_alone = is_caller_alone
        self._repeatability = Repeatability("collate_fn", takes_whole_steps=True)
        self.catalog = builder.catalog
        self.arrangement = builder.arrangement
        self.begin = builder.begin
        self.file_versions = builder.file_versions

    def entries(self, bucket: int) -> dict[Name, Entry]:
        """Returns the one entry through which a worker hands back a step."""
        return {_OUTCOME: Entry()}

    def empty(self, slots: Slots, allocate: Allocate = allocate_fresh) -> tuple[dict[Name, torch.Tensor], Arrays]:
        return empty_entries(self.entries(slots.bucket), len(slots))

    def fill(
        self, slots: Slots, arrays: Arrays, is_alone: bool = False, cpu_time: Callable[[], float] = thread_time
    ) -> Stats:
        """Fills a whole step, and collates it unless the caller has something to add. This is a worker's task."""
        tensors, filled = self._builder.empty(slots)
        stats = self._builder.fill(slots, filled, is_alone, cpu_time)
        if self._builder.needs_caller(filled):
            arrays[_OUTCOME][0] = _Outcome(filled)
            return stats
        start = perf_counter()
        cpu_start = cpu_time()
        value = self._checked_call(slots, tensors, filled, is_alone)
        accounted: Arrays = {name: filled[name] for name in ACCOUNTED}
        arrays[_OUTCOME][0] = _Outcome(accounted, is_collated=True, value=value)
        seconds = perf_counter() - start
        stats.add(Stats(transform=seconds, busy=seconds, computing=cpu_time() - cpu_start))
        return stats

    def finish(self, slots: Slots, tensors: dict[Name, torch.Tensor], arrays: Arrays, stats: Stats) -> Batch:
        """Makes a batch of a worker's outcome, and collates it if the worker could not."""
        filled, is_collated, value = arrays[_OUTCOME][0]
        damage = self._builder.account(slots, filled, stats)
        if not is_collated:
            self._builder.complete(slots, filled, stats)
            tensors = tensors_of(self._builder.entries(slots.bucket), filled)  # Only arrays come back from a process.
            value = self._checked_call(slots, tensors, filled, self._is_caller_alone)
        return CollatedBatch({"valid": torch.from_numpy(filled["valid"])}, stats=stats, damage=damage, value=value)

    def _checked_call(self, slots: Slots, tensors: dict[Name, torch.Tensor], arrays: Arrays, is_alone: bool) -> Any:
        """Returns the function's result, but raises SettingError if that would be another in a resumed run."""
        states_before = None if is_alone else global_states()
        value = self._call(slots, tensors, arrays, is_alone)
        remake = functools.partial(self._digests_anew, is_alone=is_alone)
        self._repeatability.check(remake, slots, states_before, digests_of_first=lambda: _digests(value))
        return value

    def _digests_anew(self, slots: Slots, is_alone: bool) -> Digests:
        """Collates a step again, and returns the result's digests.

        The step is filled again too, since the function may have changed the rows that it got.
        """
        tensors, arrays = self._builder.empty(slots)
        self._builder.fill(slots, arrays, is_alone)
        if self._builder.needs_caller(arrays):
            return {}
        return _digests(self._call(slots, tensors, arrays, is_alone))

    def _call(self, slots: Slots, tensors: dict[Name, torch.Tensor], arrays: Arrays, is_alone: bool) -> Any:
        """Calls the function on a step's rows, with generators that are seeded for that step."""
        batch = Batch(*self._builder.assemble(slots, tensors, arrays)).as_dict()
        rows = [_row_of(batch, row) for row in range(len(slots))]
        seed = mix(slots.seeds[:1], Purpose.COLLATE).item()
        guard: ContextManager[Any] = borrowed_global_generators() if is_alone else _one_at_a_time
        with guard, seeded_draws(seed):
            try:
                return self._function(rows)
            except Exception as error:
                raise naming_batch("collate_fn", batch["key"], error) from error


Maker = Union[Builder, Collating]  # what prefetch and the workers make batches with


def _row_of(entries: Mapping[str, Any], row: int) -> dict[str, Any]:
    """Returns one row of a batch as a dict, with a dict for the entries within an entry."""
    return {name: _row_of(cells, row) if isinstance(cells, dict) else cells[row] for name, cells in entries.items()}


def _digests(value: Any) -> Digests:
    """Returns the digests of a function's result, which counts as one row."""
    return {0: [digest_of(leaf) for leaf in leaves(value) if isinstance(leaf, _COMPARED)]}
