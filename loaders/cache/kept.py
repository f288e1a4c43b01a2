"""What a field that keeps its entries in a cache offers besides: opening, a size, and filling ahead."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
from typing import Any, Iterable, Sequence

import numpy as np

from loaders.cache.results import Results
from loaders.cache.store import Store
from loaders.fields.field import Field
from loaders.plan.arrangement import Bucket
from loaders.plan.steps import Slots
from loaders.running.budget import DamageLedger, ErrorBudget
from loaders.running.builder import Builder
from loaders.running.feed import Feed
from loaders.running.ranks import Ranks
from loaders.storage.privacy import Readers


@dataclasses.dataclass
class Tally:
    """What preparing has done so far, in entries."""

    progress: Any
    made: int = 0
    reused: int = 0
    left_out: int = 0
    damaged: dict[str, str] = dataclasses.field(default_factory=dict)


class KeptField(Field):
    """In these methods, a builder's buckets list the samples that the cache should hold."""

    store: Store  # once it is open
    results: Results | None = None  # if a user's encoder makes the entries

    def open(self, builder: Builder, readers: Readers) -> None:
        """On the caller's thread, before the first epoch. `readers` are those who may read the dataset."""
        self.store.restrict(readers)

    @abc.abstractmethod
    def disk_bytes(self, builder: Builder) -> int:
        """Returns about what all the samples' entries take."""

    @abc.abstractmethod
    def prepare(self, feed: Feed, tally: Tally) -> None:
        """Makes this rank's share of the entries."""


def load_all(feed: Feed, tally: Tally, fields: Sequence[Field], batch_rows: Sequence[int], seeds: list[int]) -> None:
    """Has these fields fill each sample once with each seed, and with no substitute. `batch_rows` are by bucket."""
    batches = [
        (bucket.samples[start : start + count], number)
        for number, (bucket, count) in enumerate(zip(feed.builder.arrangement.buckets, batch_rows))
        for start in range(0, len(bucket.samples), count)
    ]
    # Ranks take whole batches, so an encoder sees the same ones at any world size.
    batches = sorted(batches, key=lambda batch: batch[0][0])[share_of(len(batches), feed.ranks)]
    builder = dataclasses.replace(feed.builder, fields=fields, substitute=None)
    alone = dataclasses.replace(feed, builder=builder, ledger=DamageLedger(ErrorBudget(share=1)))
    for seed in seeds:
        left = sum(len(samples) for samples, _ in batches)
        tally.progress.total += left
        kept_ahead = 0  # Of the steps that share a task, the first counts all that was kept.
        with contextlib.closing(alone.fill(Slots.of(*batch, seed) for batch in batches)) as filled:
            for batch in filled:
                stats = batch.stats
                tally.made += stats.kept
                tally.reused += stats.cached
                tally.damaged.update((key, str(damage)) for key, damage in batch.damage.items())
                tally.progress.update(stats.samples)
                kept = min(stats.kept + kept_ahead, stats.samples - stats.cached - stats.replaced)
                kept_ahead += stats.kept - kept
                left -= kept + stats.cached + stats.replaced
                if stats.replaced < stats.samples and not kept + stats.cached:
                    break  # There is no room, so the rest would be decoded for nothing.
        tally.left_out += left


def with_buckets(builder: Builder, buckets: Iterable[Bucket]) -> Builder:
    """Returns a builder of just what a cache must hold of these. Its arrangement lists samples, and suits no plan."""
    allowed = (dataclasses.replace(bucket, samples=builder.allowed(bucket)) for bucket in buckets)
    arrangement = dataclasses.replace(builder.arrangement, buckets=tuple(each for each in allowed if len(each.samples)))
    return dataclasses.replace(builder, arrangement=arrangement)


def share_of(count: int, ranks: Ranks) -> slice:
    """Returns this rank's part of a list. It is one stretch, so that a rank reads few shards."""
    return slice(count * ranks.rank // ranks.world_size, count * (ranks.rank + 1) // ranks.world_size)


def spread_over(samples: np.ndarray, count: int) -> np.ndarray:
    """Returns up to `count` of them, evenly apart."""
    return samples[:: 1 + (len(samples) - 1) // count] if len(samples) else samples
