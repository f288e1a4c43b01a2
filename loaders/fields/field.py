"""The interface of everything that adds entries to a batch, and the rows that it is given to fill."""

from __future__ import annotations

import abc
import math
from typing import Any, Dict, Iterable, Iterator, Mapping, NamedTuple, Sequence, Tuple, Union

import numpy as np
import torch
import xxhash

from loaders.errors import DamagedContent
from loaders.fields.stats import COUNTS, Stats
from loaders.images.format import PixelFormat
from loaders.memory import Allocate, allocate_fresh, as_array, item_bytes
from loaders.plan.randomness import Purpose, mix, uniform
from loaders.plan.steps import Slots
from loaders.sources.catalog import Catalog

Name = Union[str, Tuple[str, str]]  # A pair is an entry within an entry, such as one tokenizer's tokens.
Arrays = Dict[Name, np.ndarray]

MARKS = ("builder", "marks")  # This entry says which of the counts each row adds to. It is never delivered.


class Entry(NamedTuple):
    """One row of one of a batch's tensors. With no dtype, the entry is a list of Python objects instead."""

    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * item_bytes(self.dtype) if self.dtype else 0


class Field(abc.ABC):
    """Adds one kind of entry to every batch. A new kind needs `entries` and `fill`, and a line in `FieldMaker`.

    It must be picklable and safe on many threads, and a row's content may depend only on its sample and its seed.
    """

    pixel_formats: Mapping[str, PixelFormat] = {}  # of its entries that hold pixels
    runs_user_code = False  # such as a transform
    is_cache = False  # It keeps another field's results.
    counts_as_cached = False  # The rows that it serves add to `Stats.cached`.

    @abc.abstractmethod
    def entries(self, shape: Any) -> dict[Name, Entry]:
        """What it adds to a batch from a bucket of this shape."""

    @abc.abstractmethod
    def fill(self, rows: Rows) -> None:
        """On a worker: writes `rows.arrays[name][row]` for each of `rows.sound()`, or calls `rows.fail`."""

    def fingerprint(self) -> dict[str, Any]:
        """The settings that saved state must match, as plain JSON values. A default must be None."""
        return {}

    def begin(self) -> None:
        """On the caller's thread, before each epoch."""
        return

    def finish(self, arrays: Arrays, shape: Any, stats: Stats) -> None:
        """On the caller's thread, for a whole batch: whatever workers must not do, such as running a model."""
        return

    def as_bytes(self) -> Field:
        """The same with uint8 pixels, for a device that converts them to `pixel_formats` itself."""
        return self

    def stand_ins(self, shape: Any, shapes: Sequence[Any]) -> Iterable[int]:
        """The buckets whose samples it can fit to `shape`, the best first."""
        return ()

    def will_read(self, rows: Rows) -> Iterable[int]:
        """The rows whose pictures it will read, so that slow storage can be asked for them early."""
        return ()


class Rows:
    """Some rows of a batch, numbered from 0, which each field fills in its turn.

    slots: each row's sample and seed. picks: where each sample lies in the catalog. shape: their bucket's.
    arrays: every entry's rows, as NumPy views. A list is an array of objects.
    """

    def __init__(self, slots: Slots, catalog: Catalog, shape: Any, arrays: Arrays) -> None:
        self.slots, self.catalog, self.shape, self.arrays = slots, catalog, shape, arrays
        self.picks = catalog.find_all(slots.samples)
        self.stats = Stats()
        self.failures: dict[int, Exception] = {}
        self._end = len(self.picks)

    def __len__(self) -> int:
        return len(self.picks)

    def sound(self, among: Iterable[int] | None = None) -> Iterator[int]:
        """The rows that are still worth filling."""
        for row in range(self._end) if among is None else among:
            if row < self._end and row not in self.failures:
                yield row

    def fail(self, row: int, error: Exception) -> None:
        """DamagedContent, which must name its file, gets the row a substitute. Any other error ends the run.

        The rows after such an error are left alone, since each might wait for retries of its own.
        """
        if row in self.failures:  # Only its first failure counts.
            return
        if isinstance(error, DamagedContent):
            error = DamagedContent(error.cause, error.path)  # Its traceback would keep the whole batch.
        else:
            self._end = min(self._end, row)
        self.failures[row] = error

    def fixed_seeds(self, count: int, purpose: Purpose, turn: int | None = None) -> np.ndarray:
        """For each row, one of its sample's `count` fixed seeds: the one that its slot draws, or else number `turn`."""
        drawn = uniform(mix(self.slots.seeds, Purpose.VARIANT), purpose)[:, 0] * count
        turns = drawn.astype(np.int64) if turn is None else np.full(len(self), turn % count)
        return fixed_seeds(self.catalog.keys(self.slots.samples), turns)

    def count(self, name: str, rows: list[int]) -> None:
        """Marks rows for one of the counts in `Stats`. A substitute starts afresh."""
        if rows:
            self.arrays[MARKS][rows if len(rows) < len(self.picks) else slice(None), COUNTS.index(name)] = True


def fixed_seeds(keys: Sequence[str], turns: np.ndarray) -> np.ndarray:
    """They follow from the key alone, so a cache of their results serves any seed, order or mix."""
    return mix(
        np.array([xxhash.xxh3_64_intdigest(key.encode("utf-8", "surrogatepass")) for key in keys], np.uint64), turns
    )


def empty_entries(
    entries: Mapping[Name, Entry], count: int, allocate: Allocate = allocate_fresh
) -> tuple[dict[Name, torch.Tensor], Arrays]:
    """The tensors of `count` rows, and the arrays through which all entries are written."""
    with torch.inference_mode(False):  # A batch that is made ahead may be used outside the caller's present mode.
        tensors = {name: allocate((count, *shape), dtype) for name, (shape, dtype) in entries.items() if dtype}
    return tensors, {name: as_array(tensors[name]) if name in tensors else np.empty(count, object) for name in entries}


def nested(entries: Mapping[Name, Any]) -> dict[str, Any]:
    """As users see them, with a dict for the entries within an entry."""
    found: dict[str, Any] = {}
    for name, value in entries.items():
        if isinstance(name, str):
            found[name] = value
        else:
            found.setdefault(name[0], {})[name[1]] = value
    return found
