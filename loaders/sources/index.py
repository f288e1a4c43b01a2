"""The immutable, sorted list of a dataset's samples."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass
from functools import cached_property
from typing import Iterable, Iterator, NamedTuple

import numpy as np


class PathColumn:
    """Many paths in one buffer: forked workers would slowly copy a Python object per sample."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._bytes = os.fsencode("".join(f"{path}\0" for path in paths))
        ends = np.flatnonzero(np.frombuffer(self._bytes, np.uint8) == 0)
        self._starts = np.concatenate(([0], ends + 1))

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, row: int) -> str:
        return os.fsdecode(self._bytes[self._starts.item(row) : self._starts.item(row + 1) - 1])

    def __iter__(self) -> Iterator[str]:
        return (self[row] for row in range(len(self)))

    def digest(self) -> bytes:
        return hashlib.sha256(self._bytes).digest()


class Skipped(NamedTuple):
    """A file that was found but is not used."""

    path: str
    reason: str


@dataclass(frozen=True)
class Index:
    """Paths are relative to `root`, with forward slashes. An image's path is its sample's key."""

    root: str
    images: PathColumn
    captions: PathColumn
    skipped: tuple[Skipped, ...]

    def __len__(self) -> int:
        return len(self.images)

    def image_path(self, sample: int) -> str:
        return f"{self.root}/{self.images[sample]}"

    def caption_path(self, sample: int) -> str:
        return f"{self.root}/{self.captions[sample]}"

    @cached_property
    def fingerprint(self) -> str:
        """Covers the names only, so that moving the folder or repairing a file keeps saved state valid."""
        return hashlib.sha256(self.images.digest() + self.captions.digest()).hexdigest()[:16]
