"""`CacheField`: a field whose entries are in a store, and what such fields share for filling it ahead of training."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
from typing import Callable, Iterable, Sequence

import numpy as np
from tqdm import tqdm

from loaders.cache.store import Store
from loaders.fields.field import Field
from loaders.plan.arrangement import Bucket
from loaders.plan.steps import Slots
from loaders.running.batch import Batch
from loaders.running.budget import DamageLedger, ErrorBudget
from loaders.running.builder import Builder
from loaders.running.feed import Feed
from loaders.running.ranks import Ranks
from loaders.storage.privacy import Readers


@dataclasses.dataclass
class Tally:
    """What preparing has done so far, in entries."""

    progress: tqdm
    made: int = 0
    reused: int = 0
    left_out: int = 0
    damaged: dict[str, str] = dataclasses.field(default_factory=dict)

    def expect(self, count: int) -> None:
        """Adds to the progress bar's total."""
        self.progress.total = (self.progress.total or 0) + count


class CacheField(Field):
    """A field that can also be opened, tell its size, and fill its store ahead.

    In these methods, a builder's buckets list the samples that the cache should hold.
    """

    store: Store  # once it is open

    def open(self, builder: Builder, readers: Readers) -> None:
        """Gets its store ready, on the caller's thread and before the first epoch. `readers` may read the dataset."""
        self.store.restrict(readers)
        self.store.refresh()

    @abc.abstractmethod
    def disk_bytes(self, builder: Builder) -> int:
        """Returns about what all the samples' entries take."""

    @abc.abstractmethod
    def prepare(self, feed: Feed, tally: Tally) -> None:
        """Makes this rank's share of the entries."""


def load_all(
    feed: Feed, tally: Tally, fields: Sequence[Field], rows_in_batch: Callable[[Bucket], int], seeds: list[int]
) -> None:
    """Has these fields fill this rank's samples once with each seed, and with no substitutes."""
    steps = _share_of_steps(feed, rows_in_batch)
    row_count = sum(len(samples) for samples, _ in steps)
    builder = dataclasses.replace(feed.builder, fields=fields, substitute=None)
    feed = dataclasses.replace(feed, builder=builder, ledger=DamageLedger(ErrorBudget(share=1)))
    for seed in seeds:
        tally.expect(row_count)
        with contextlib.closing(feed.fill(Slots.of(samples, bucket, seed) for samples, bucket in steps)) as batches:
            done = _count_until_full(batches, tally)
        tally.left_out += row_count - done


def _share_of_steps(feed: Feed, rows_in_batch: Callable[[Bucket], int]) -> list[tuple[np.ndarray, int]]:
    """Returns the samples and the bucket of each of this rank's batches.

    Ranks take whole batches, so an encoder sees the same ones at any world size.
    """
    steps = []
    for index, bucket in enumerate(feed.builder.arrangement.buckets):
        count = rows_in_batch(bucket)
        steps += [(bucket.samples[start : start + count], index) for start in range(0, len(bucket.samples), count)]
    steps.sort(key=lambda step: step[0][0])  # by their first samples
    return steps[share_of(len(steps), feed.ranks)]


def _count_until_full(batches: Iterable[Batch], tally: Tally) -> int:
    """Adds batches to the tally. Returns how many of their rows are in the store, or are damaged.

    It stops at a batch of which nothing could be stored, since the rest would be decoded for nothing.
    """
    done = 0
    credit = 0  # Where steps share a task, the first reports the new entries of all, and so covers the later ones.
    for batch in batches:
        stats = batch.stats
        tally.made += stats.kept
        tally.reused += stats.cached
        tally.damaged.update((key, str(damage)) for key, damage in batch.damage.items())
        tally.progress.update(stats.samples)
        undamaged = stats.samples - stats.replaced
        credit += stats.kept + stats.cached
        stored = min(credit, undamaged)
        credit -= stored
        done += stored + stats.replaced
        if undamaged and not stored:
            break
    return done


def with_buckets(builder: Builder, buckets: Iterable[Bucket]) -> Builder:
    """Returns a builder of just what a cache must hold of these. Its arrangement lists samples, and suits no plan."""
    allowed = (dataclasses.replace(bucket, samples=builder.allowed(bucket)) for bucket in buckets)
    not_empty = tuple(bucket for bucket in allowed if len(bucket.samples))
    return dataclasses.replace(builder, arrangement=dataclasses.replace(builder.arrangement, buckets=not_empty))


def share_of(count: int, ranks: Ranks) -> slice:
    """Returns this rank's part of a list. It is one stretch, so that a rank reads few shards."""
    rank, world_size = ranks
    return slice(count * rank // world_size, count * (rank + 1) // world_size)


def spread_over(samples: np.ndarray, count: int) -> np.ndarray:
    """Returns up to `count` of the samples, evenly apart."""
    stride = 1 + max(0, len(samples) - 1) // count
    return samples[::stride]
