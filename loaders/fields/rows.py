"""`Rows`: the part of a batch that one task fills."""

from __future__ import annotations

import copy
import itertools
from time import perf_counter
from typing import Any, Dict, Iterable, Iterator, Sequence, Tuple, Union

import numpy as np

from loaders.errors import DamagedContent, LoaderError
from loaders.fields.stats import COUNTS, Stats
from loaders.images.crop_plan import CropPlan
from loaders.images.draws import seeded_draws
from loaders.plan.randomness import Purpose, mix, uniform
from loaders.plan.steps import Slots
from loaders.sources.catalog import Catalog, Pick

Name = Union[str, Tuple[str, str]]  # A pair is an entry within an entry, such as one tokenizer's tokens.
Arrays = Dict[Name, np.ndarray]

HIDDEN = ""  # Entries within the entry of this name pass between fields and threads, and are never delivered.
MARKS = (HIDDEN, "marks")  # which of the counts in `Stats` each row adds to
SIZE = (HIDDEN, "size")  # the height and width of each row's first picture


class Rows:
    """Some rows of a batch, numbered from 0, which each field fills in its turn.

    slots: each row's sample and seed.
    sources: the number of each one's source.
    shape: their bucket's.
    arrays: every entry's rows, as NumPy views. A list is an array of objects.
    """

    def __init__(self, slots: Slots, catalog: Catalog, shape: Any, arrays: Arrays) -> None:
        self.slots = slots
        self.catalog = catalog
        self.shape = shape
        self.arrays = arrays
        self.sources = catalog.source_indices(slots.samples)
        self.stats = Stats()
        self.failures: dict[int, Exception] = {}
        self.crop_seeds = slots.seeds  # They decide each row's flip, and its aligned pictures' crop.
        self.caption_seeds = slots.seeds  # They decide how each row's caption is varied.
        self.plans: dict[Any, CropPlan] = {}  # those that have been made for these rows
        self._wanted: Iterable[int] = range(len(slots))
        self._contents: dict[str, dict[int, Any]] = {}

    def __len__(self) -> int:
        return len(self.slots)

    def pick(self, row: int) -> Pick:
        """Returns where a row's sample lies in the catalog."""
        return self.catalog.find(self.slots.samples.item(row))

    def view(self, wanted: Iterable[int] | None = None, arrays: Arrays | None = None) -> Rows:
        """Returns the same rows for another field to fill: only the `wanted` ones, or into other `arrays`."""
        view = copy.copy(self)
        if wanted is not None:
            view._wanted = list(wanted)
        if arrays is not None:
            view.arrays = arrays
        return view

    def pending(self) -> Iterator[int]:
        """Yields the rows that are to be filled, and have not failed by then."""
        return itertools.filterfalse(self.failures.__contains__, self._wanted)

    def draws(self, purpose: Purpose) -> np.ndarray:
        """Returns a number in [0, 1) for each row, which follows from its slot."""
        return uniform(self.slots.seeds, purpose)[:, 0]

    def seed(self, row: int, purpose: Purpose) -> int:
        """Returns the seed for a user's code that works on one row."""
        return int(mix(self.slots.seeds[[row]], purpose).item())

    def read(self, slot: str) -> dict[int, Any]:
        """Returns each pending row's file in a slot, or None where it has none. No file is read twice.

        A row whose file cannot be read fails, and is left out.
        """
        start = perf_counter()
        contents = self._contents.setdefault(slot, {})
        unread = list(itertools.filterfalse(contents.__contains__, self.pending()))
        if unread:
            samples = self.slots.samples[as_index(unread)]
            quickly_read = self.catalog.gather(samples, lambda table, rows: table.try_reading(rows, slot))
            for row, content in zip(unread, quickly_read):
                contents[row] = content or self._read_one(row, slot)
        self.stats.read += perf_counter() - start
        return {row: contents[row] for row in self.pending()}

    def _read_one(self, row: int, slot: str) -> Any:
        """Reads a file that the quick try did not get, with retries, or else fails its row."""
        if row in self.failures or not self.has_file(row, slot):
            return None
        _, table, table_row = self.pick(row)
        try:
            if not table.reader.runs_user_code:
                return table.read(table_row, slot)
            with seeded_draws(self.seed(row, Purpose.RECORD)):
                return table.read(table_row, slot)
        except Exception as error:
            self.fail(row, error, slot)
            return None

    def has_file(self, row: int, slot: str) -> bool:
        _, table, table_row = self.pick(row)
        return slot in table.files and bool(table.files[slot][table_row])

    def path(self, row: int, slot: str) -> str:
        _, table, table_row = self.pick(row)
        return table.path(table_row, slot)

    def fail(self, row: int, error: Exception, slot: str | None = None) -> None:
        """Records a row's first failure. `slot` has the file at fault, unless the error names it already.

        DamagedContent gets the row a substitute. Any other error ends the run, so the later rows fail with it: each
        might otherwise wait for retries of its own.
        """
        if row in self.failures:
            return
        if slot is not None and isinstance(error, LoaderError):
            error.path = self.path(row, slot)
        if isinstance(error, DamagedContent):
            self.failures[row] = DamagedContent(error.cause, error.path)  # Its traceback would keep the whole batch.
            return
        for later in range(row, len(self)):
            self.failures.setdefault(later, error)

    def mark(self, count: str, rows: Any, value: Any = True) -> None:
        """Marks rows for one of the counts in `Stats`."""
        self.arrays[MARKS][rows, COUNTS.index(count)] = value

    def marked(self, count: str) -> np.ndarray:
        """Returns whether each row has such a mark."""
        return self.arrays[MARKS][:, COUNTS.index(count)]


def as_index(rows: Sequence[int]) -> Any:
    """Returns an index of these rows. It is a slice if they are a run, which gives a view.

    NumPy gives up the GIL for a list.
    """
    run = range(rows[0], rows[0] + len(rows)) if len(rows) else range(0)
    return slice(run.start, run.stop) if list(rows) == list(run) else rows
