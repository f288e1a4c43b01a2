"""The samples that take part, sorted into buckets: all that a plan needs to know of a dataset."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, Iterator, Mapping, Protocol, Sequence

import numpy as np

from loaders.plan.locality import Locality
from loaders.plan.shares import Share, count_extras


@dataclass(frozen=True)
class Bucket:
    """Samples of one shape, which stack into a batch.

    Attributes:
        shape: A picture's size, or whatever else the fields need to be equal within a batch.
        samples: Each of its samples once.
        shares: The same samples, grouped by how often they are repeated. Under a `PackList` they hold packs' indices.
        extras: How many samples the shares' fractional repeats add to an epoch.
        pack_rows: The rows that it takes for each unit of the batch size.
        parts: With `Source(rows=)`, what it holds of each source.
        is_borrowed: Whether it is such a part, and its samples belong to another bucket.
    """

    shape: Any
    samples: np.ndarray
    shares: tuple[Share, ...]
    extras: int = 0
    pack_rows: int = 1
    parts: tuple[Bucket, ...] = ()
    is_borrowed: bool = False

    @cached_property
    def size(self) -> int:
        """The number of samples, or of listed packs, that it gives to one epoch."""
        return sum(len(share.samples) * share.copies for share in self.shares) + self.extras

    def renumbered(self, numbers: np.ndarray) -> Bucket:
        """Returns the bucket with `numbers[sample]` instead of each sample."""
        shares = tuple(share._replace(samples=numbers[share.samples]) for share in self.shares)
        if len(shares) == 1:  # One array serves both, which saves memory.
            return replace(self, samples=shares[0].samples, shares=shares)
        return replace(self, samples=numbers[self.samples], shares=shares)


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

    def as_bytes(self) -> bytes:
        """Returns the list in the form that saved state has digests of."""
        return np.concatenate((self.starts, self.samples)).astype("<i8").tobytes()


class Rearranger(Protocol):
    """Arranges a loader's sources again, by the settings of an earlier run.

    `settings` are that run's `Arrangement.made_with`, and `indices` say where its sources are among today's. The
    catalog and the tables are those of `loaders.sources`, which the plan must not import.
    """

    def reopened(self, settings: Mapping[str, Any], indices: Sequence[int], catalog: Any, /) -> Sequence[Any]:
        """Returns the table of each of those sources, under its earlier filters."""

    def arranged(
        self,
        settings: Mapping[str, Any],
        indices: Sequence[int],
        tables: Sequence[Any],
        rows: Sequence[Sequence[range]],
        window: int,
        /,
    ) -> Arrangement:
        """Returns the arrangement that the earlier run had, if each table held only its `rows` then."""


@dataclass(frozen=True)
class Arrangement:
    """All the buckets of a loader, and what else decides their order.

    Attributes:
        buckets: An epoch's order depends on theirs.
        packs: The user's own list of batches, if there is one.
        settings: The settings that led to it, for saved state to name when they change.
        locality: For shards, which samples are cheap to read together.
        rows: With `Source(rows=)`, each source's rows in every batch.
        made_with: The settings in full, as JSON. Generated data has none.
        origin: What can arrange the same sources by an earlier run's `made_with`.
    """

    buckets: tuple[Bucket, ...]
    packs: PackList | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    locality: Locality | None = None
    rows: tuple[int, ...] = ()
    made_with: dict[str, Any] | None = None
    origin: Rearranger | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the origin. It holds the user's own objects, which need not be picklable."""
        return {**vars(self), "origin": None}

    @classmethod
    def plain(cls, size: int, shape: Any) -> Arrangement:
        """Returns an arrangement of samples 0 to `size` - 1, once each, in one shape."""
        samples = np.arange(size)
        bucket = Bucket(shape, samples, (Share(samples, Fraction(1)),))
        return cls((bucket,), settings={"image_size": shape})

    @property
    def size(self) -> int:
        """The number of samples, or of listed packs, in one epoch."""
        return sum(bucket.size for bucket in self.buckets)

    def samples(self) -> np.ndarray:
        """Returns each sample once, in rising order."""
        in_all_buckets = np.concatenate([bucket.samples for bucket in self.buckets])
        return np.flatnonzero(np.bincount(in_all_buckets))

    def fingerprint(self) -> dict[str, Any]:
        """Returns what saved state must match of it."""
        return {
            "arrangement": f"{self.size} in {len(self.buckets)} buckets, {self.digest}",
            "window": self.locality and f"{self.locality.window} samples, runs {self.locality.digest}",
        }

    @cached_property
    def digest(self) -> str:
        """A hash of the buckets and the packs. Saved state holds it, so it must not change."""
        digest = hashlib.sha256()
        for bucket in self.buckets:
            for share in bucket.shares:
                digest.update(f"{list(bucket.shape)} {bucket.pack_rows} {share.repeats} {len(share.samples)}".encode())
                digest.update(np.ascontiguousarray(share.samples, "<i8").data)
        if self.packs:
            digest.update(self.packs.as_bytes())
        return digest.hexdigest()[:12]


def sort_into_buckets(
    samples: np.ndarray,
    shape_indices: np.ndarray,
    shapes: Sequence[Any],
    groups: np.ndarray | None = None,
    repeats: Sequence[Fraction] = (Fraction(1),),
) -> tuple[Bucket, ...]:
    """Returns a bucket for each shape that has samples.

    `samples[n]` takes `shapes[shape_indices[n]]`, and is repeated `repeats[groups[n]]` times an epoch.
    """
    if groups is None:
        groups = np.zeros(len(samples), np.int64)
    buckets = []
    for shape_index, indices in equal_runs(shape_indices):
        members = samples[indices]
        shares = [Share(members[in_group], repeats[group]) for group, in_group in equal_runs(groups[indices])]
        buckets.append(Bucket(shapes[shape_index], members, tuple(shares)))
    extras = count_extras([bucket.shares for bucket in buckets])
    return tuple(replace(bucket, extras=count) for bucket, count in zip(buckets, extras))


def equal_runs(labels: np.ndarray) -> Iterator[tuple[int, np.ndarray | slice]]:
    """Yields each distinct label, in rising order, with the indices that hold it."""
    if not len(labels):
        return
    lowest = labels.min()
    highest = labels.max()
    if lowest == highest:
        yield int(lowest), slice(None)
        return
    fit_16_bits = lowest >= 0 and highest < 1 << 16  # NumPy sorts those in linear time.
    order = np.argsort(labels.astype(np.uint16) if fit_16_bits else labels, kind="stable")
    run_starts = np.flatnonzero(np.diff(labels[order])) + 1
    for indices in np.split(order, run_starts):
        yield int(labels[indices[0]]), indices
