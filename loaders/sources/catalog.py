"""`Catalog`: the sample tables of a loader's sources, with their rows numbered through."""

from __future__ import annotations

import bisect
import hashlib
import itertools
from collections import Counter
from functools import cached_property
from typing import Any, Callable, Iterator, Sequence, Tuple, TypeVar

import numpy as np

from loaders.sources.table import SampleTable

T = TypeVar("T")
Pick = Tuple[int, SampleTable, int]  # a source's index, its table, and a sample's row there


class Catalog:
    """The tables of all sources. A sample's index counts the rows of one table after another.

    The methods that take many samples run for every task. With one source they take a short cut, since a search in
    NumPy would give up the GIL.
    """

    def __init__(self, tables: Sequence[SampleTable]) -> None:
        self.tables = tuple(tables)
        self.starts = [0, *itertools.accumulate(map(len, tables))]  # each source's first sample, and then the total
        self._stops = np.array(self.starts[1:])
        self.has_exif_values = any(table.reader.exif_values is not None for table in tables)
        self._uses_of_root = Counter(table.root for table in tables)

    def find(self, sample: int) -> Pick:
        """Returns a sample's source, that source's table, and its row there."""
        source = bisect.bisect_right(self.starts, sample) - 1
        return source, self.tables[source], sample - self.starts[source]

    def find_all(self, samples: np.ndarray) -> list[Pick]:
        """Returns what `find` does for each sample."""
        if len(self.tables) > 1:
            return list(map(self.find, samples.tolist()))
        return list(zip(itertools.repeat(0), itertools.repeat(self.tables[0]), samples.tolist()))

    def source_indices(self, samples: np.ndarray) -> np.ndarray:
        """Returns the index of each sample's source."""
        if len(self.tables) == 1:
            return np.zeros(len(samples), np.intp)
        return self._stops.searchsorted(samples, "right")

    def by_source(self, samples: np.ndarray) -> Iterator[tuple[int, Sequence[int], np.ndarray]]:
        """Yields each source of some samples, with their positions among those and their rows in its table."""
        if len(self.tables) == 1:
            yield 0, range(len(samples)), samples
            return
        sources = self.source_indices(samples)
        for source in set(sources.tolist()):
            positions = np.flatnonzero(sources == source)
            yield source, positions.tolist(), samples[positions] - self.starts[source]

    def gather(self, samples: np.ndarray, take: Callable[[SampleTable, np.ndarray], list[T]]) -> list[T]:
        """Returns a value for each sample. `take` gives those of some rows of one table."""
        if len(self.tables) == 1:
            return take(self.tables[0], samples)
        values: list[Any] = [None] * len(samples)
        for source, positions, rows in self.by_source(samples):
            for position, value in zip(positions, take(self.tables[source], rows)):
                values[position] = value
        return values

    def keys(self, samples: np.ndarray) -> list[str]:
        return self.gather(samples, lambda table, rows: table.keys.take(rows))

    def loose_files(self, samples: np.ndarray, slot: str | None) -> list[str]:
        """Returns each sample's file in a slot, or with None its caption file. It is "" where there is none."""
        return self.gather(samples, lambda table, rows: table.loose_files(rows, slot))

    def without_columns(self) -> Catalog:
        """Returns a copy for the workers."""
        return Catalog([table.without_columns() for table in self.tables])

    def label(self, source: int, name: str) -> str:
        """Returns how reports name a file: in full where several sources' names could clash."""
        table = self.tables[source]
        if len(self.tables) == 1:
            return name
        if not table.reader.names_last and self._uses_of_root[table.root] > 1:  # Records have no path to tell them.
            return f"{table.locate(name)} of source {source}"
        return table.locate(name)

    def settings(self) -> dict[str, Any]:
        """Returns the settings of all the tables, with a list of each where there are several."""
        if len(self.tables) == 1:
            return dict(self.tables[0].settings)
        names = [name for table in self.tables for name in table.settings]
        return {name: [table.settings.get(name) for table in self.tables] for name in names}

    @cached_property
    def fingerprint(self) -> str:
        """What saved state knows the samples by.

        It covers the files' names only, so that moving the folder or repairing a file keeps saved state valid.
        """
        columns = (column for table in self.tables for column in (*table.files.values(), table.caption_files))
        digest = hashlib.sha256(b"".join(column.digest() for column in columns))
        return f"{self.starts[-1]} samples, names {digest.hexdigest()[:16]}"
