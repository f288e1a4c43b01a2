"""`Collating`: has a worker fill a whole step, and give its rows to the user's `collate_fn`."""

from __future__ import annotations

import dataclasses
import threading
from time import perf_counter, thread_time
from typing import Any, Callable, Dict, List, Mapping, NamedTuple, Union

import numpy as np
import torch

from loaders import system
from loaders.fields.field import Entry, empty_entries, tensors_of
from loaders.fields.rows import HIDDEN, Arrays, Name
from loaders.fields.stats import Stats
from loaders.images.draws import borrowed_global_generators, global_states, own_draws
from loaders.memory import Allocate, allocate_fresh
from loaders.plan.randomness import Purpose, mix
from loaders.plan.steps import Slots
from loaders.running.builder import ACCOUNTED, Batch, Builder
from loaders.running.failures import naming_batch
from loaders.running.nesting import leaves, map_tensors
from loaders.running.repeatability import Digests, Repeatability, digest_of

Collate = Callable[[List[Dict[str, Any]]], Any]

_OUTCOME = (HIDDEN, "outcome")  # Its first row has the whole step's.
_COMPARED = (torch.Tensor, np.ndarray, np.generic, str, bytes, int, float)

# A function that was written for a DataLoader's processes may share a tokenizer, whose padding each call sets.
_one_at_a_time = threading.Lock()
system.after_fork(lambda: globals().update(_one_at_a_time=threading.Lock()))


@dataclasses.dataclass
class CollatedBatch(Batch):
    """Of the rows' entries, it keeps only "valid"."""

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
        return {_OUTCOME: Entry()}

    def empty(self, slots: Slots, allocate: Allocate = allocate_fresh) -> tuple[dict[Name, torch.Tensor], Arrays]:
        return empty_entries(self.entries(slots.bucket), len(slots))

    def fill(
        self, slots: Slots, arrays: Arrays, is_alone: bool = False, cpu_time: Callable[[], float] = thread_time
    ) -> Stats:
        """A worker's task: fills a whole step, and collates it unless the caller has something to add."""
        own, stats = self._filled(slots, is_alone, cpu_time)
        if self._builder.needs_caller(own):
            arrays[_OUTCOME][0] = _Outcome(own)
            return stats
        start = perf_counter()
        cpu_start = cpu_time()
        value = self._collated(slots, own, is_alone)
        arrays[_OUTCOME][0] = _Outcome({name: own[name] for name in ACCOUNTED}, True, value)
        seconds = perf_counter() - start
        stats.add(Stats(transform=seconds, busy=seconds, computing=cpu_time() - cpu_start))
        return stats

    def finish(self, slots: Slots, tensors: dict[Name, torch.Tensor], arrays: Arrays, stats: Stats) -> Batch:
        own, is_collated, value = arrays[_OUTCOME][0]
        damage = self._builder.account(slots, own, stats)
        if not is_collated:
            self._builder.complete(slots, own, stats)
            value = self._collated(slots, own, self._is_caller_alone)
        return CollatedBatch({"valid": torch.from_numpy(own["valid"])}, {}, stats, damage, value=value)

    def _filled(
        self, slots: Slots, is_alone: bool, cpu_time: Callable[[], float] = thread_time
    ) -> tuple[Arrays, Stats]:
        _, arrays = self._builder.empty(slots)
        return arrays, self._builder.fill(slots, arrays, is_alone, cpu_time)

    def _collated(self, slots: Slots, arrays: Arrays, is_alone: bool) -> Any:
        """Returns the function's result, unless that would be another in a resumed run."""
        before = None if is_alone else global_states()
        value = self._call(slots, arrays, is_alone)

        def digests_anew(slots: Slots) -> Digests:
            again, _ = self._filled(slots, is_alone)  # The function may have changed the rows that it got.
            return {} if self._builder.needs_caller(again) else _digests(self._call(slots, again, is_alone))

        self._repeatability.check(digests_anew, slots, before, lambda _: _digests(value))
        return value

    def _call(self, slots: Slots, arrays: Arrays, is_alone: bool) -> Any:
        tensors = tensors_of(self._builder.entries(slots.bucket), arrays)
        batch = self._builder.assemble(slots, tensors, arrays).as_dict()
        rows = [_row_of(batch, row) for row in range(len(slots))]
        seed = mix(slots.seeds[:1], Purpose.COLLATE).item()
        alone: Any = borrowed_global_generators() if is_alone else _one_at_a_time
        with alone, own_draws(seed):
            try:
                return self._function(rows)
            except Exception as error:
                raise naming_batch("collate_fn", batch["key"], error) from error


Maker = Union[Builder, Collating]  # what prefetch and the workers make batches with


def _row_of(entries: Mapping[str, Any], row: int) -> dict[str, Any]:
    return {name: _row_of(cells, row) if isinstance(cells, dict) else cells[row] for name, cells in entries.items()}


def _digests(value: Any) -> Digests:
    """Objects of other kinds may show their address, and are left out."""
    return {0: [digest_of(leaf) for leaf in leaves(value) if isinstance(leaf, _COMPARED)]}
