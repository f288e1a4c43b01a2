"""The samples that take part, sorted into buckets: all that a plan needs to know of a dataset."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, Iterator, Sequence

import numpy as np

from loaders.plan.locality import Locality
from loaders.plan.shares import Share, count_extras


@dataclass(frozen=True)
class Bucket:
    """Samples that stack into one batch."""

    shape: Any
    samples: np.ndarray
    shares: tuple[Share, ...]  # under a PackList these hold pack numbers
    extras: int = 0
    pack_rows: int = 1  # rows for each unit of the batch size
    parts: tuple[Bucket, ...] = ()  # what it holds of each source, if each has its rows of a batch
    is_borrowed: bool = False  # It is a part whose samples belong to another bucket.

    @cached_property
    def size(self) -> int:
        """Samples, or listed packs, in one epoch."""
        return sum(len(share.samples) * share.copies for share in self.shares) + self.extras

    def renumbered(self, numbers: np.ndarray) -> Bucket:
        shares = tuple(share._replace(samples=numbers[share.samples]) for share in self.shares)
        return replace(self, samples=shares[0].samples if len(shares) == 1 else numbers[self.samples], shares=shares)


@dataclass(frozen=True)
class PackList:
    """Ready-made batches: pack n is `samples[starts[n] : starts[n + 1]]`."""

    samples: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, packs: Sequence[Sequence[int]]) -> PackList:
        samples = np.array([sample for pack in packs for sample in pack], np.int64)
        return cls(samples, np.cumsum([0, *map(len, packs)]))

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, pack: int) -> np.ndarray:
        return self.samples[self.starts[pack] : self.starts[pack + 1]]


@dataclass(frozen=True)
class Arrangement:
    buckets: tuple[Bucket, ...]
    packs: PackList | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # what led to it, for saved state to name
    locality: Locality | None = None
    rows: tuple[int, ...] = ()  # each source's, in every batch
    made_with: dict[str, Any] | None = None  # the settings in full, as JSON
    origin: Any = None  # It can arrange the same sources by an earlier run's `made_with`.

    def __getstate__(self) -> dict[str, Any]:
        """The origin holds the user's own objects, which need not be picklable."""
        return {**vars(self), "origin": None}

    @classmethod
    def plain(cls, size: int, shape: Any) -> Arrangement:
        """Samples 0 to `size` - 1, once each, in one shape."""
        samples = np.arange(size)
        return cls((Bucket(shape, samples, (Share(samples, Fraction(1)),)),), settings={"image_size": shape})

    @property
    def size(self) -> int:
        return sum(bucket.size for bucket in self.buckets)

    def samples(self) -> np.ndarray:
        """Each one once."""
        return np.flatnonzero(np.bincount(np.concatenate([bucket.samples for bucket in self.buckets])))

    def fingerprint(self) -> dict[str, Any]:
        return {
            "arrangement": f"{self.size} in {len(self.buckets)} buckets, {self.digest}",
            "window": self.locality and f"{self.locality.window} samples, runs {self.locality.digest}",
        }

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for bucket in self.buckets:
            for share in bucket.shares:
                digest.update(f"{list(bucket.shape)} {bucket.pack_rows} {share.repeats} {len(share.samples)}".encode())
                digest.update(np.ascontiguousarray(share.samples, "<i8").data)
        if self.packs:
            digest.update(np.concatenate((self.packs.starts, self.packs.samples)).astype("<i8").tobytes())
        return digest.hexdigest()[:12]


def sort_into_buckets(
    samples: np.ndarray,
    shape_numbers: np.ndarray,
    shapes: Sequence[Any],
    groups: np.ndarray | None = None,
    repeats: Sequence[Fraction] = (Fraction(1),),
) -> tuple[Bucket, ...]:
    """`samples[n]` takes `shapes[shape_numbers[n]]`, and is repeated `repeats[groups[n]]` times an epoch."""
    groups = np.zeros(len(samples), np.int64) if groups is None else groups
    found = [
        (
            shapes[number],
            samples[rows],
            [Share(samples[rows][part], repeats[n]) for n, part in equal_runs(groups[rows])],
        )
        for number, rows in equal_runs(shape_numbers)
    ]
    extras = count_extras([shares for _, _, shares in found])
    return tuple(Bucket(shape, members, tuple(shares), count) for (shape, members, shares), count in zip(found, extras))


def equal_runs(labels: np.ndarray) -> Iterator[tuple[int, np.ndarray | slice]]:
    """Each label, ascending, with the places that hold it."""
    if len(labels) and labels.min() == labels.max():
        yield int(labels[0]), slice(None)
        return
    narrow = len(labels) and labels.min() >= 0 and labels.max() < 1 << 16  # these sort in linear time
    order = np.argsort(labels.astype(np.uint16) if narrow else labels, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        if len(places):
            yield int(labels[places[0]]), places
