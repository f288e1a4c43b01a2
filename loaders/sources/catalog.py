"""The indexes of a loader's sources."""

from __future__ import annotations

import bisect
import hashlib
import itertools
from functools import cached_property
from typing import Sequence

from loaders.sources.index import Index


class Catalog:
    """Several indexes, with their samples numbered through."""

    def __init__(self, indexes: Sequence[Index]) -> None:
        self.indexes = tuple(indexes)
        self.starts = [0, *itertools.accumulate(map(len, indexes))]

    def find(self, sample: int) -> tuple[int, Index, int]:
        """The source's number, its index, and the sample's row there."""
        source = bisect.bisect_right(self.starts, sample) - 1
        return source, self.indexes[source], sample - self.starts[source]

    def label(self, source: int, path: str) -> str:
        """How reports name a file: in full where relative paths could clash."""
        return path if len(self.indexes) == 1 else self.indexes[source].locate(path)

    @cached_property
    def fingerprint(self) -> str:
        """Covers the names only, so that moving the folder or repairing a file keeps saved state valid."""
        columns = (column for index in self.indexes for column in (*index.files.values(), index.captions))
        digest = hashlib.sha256(b"".join(column.digest() for column in columns))
        return f"{self.starts[-1]} samples, names {digest.hexdigest()[:16]}"
