"""What every cache has in common: it wraps a field, and is itself a field."""

from __future__ import annotations

import abc
import dataclasses
from typing import Any, Iterable, Sequence

from loaders.cache.folder import Folder
from loaders.cache.results import Results
from loaders.cache.shelf import Shelf
from loaders.fields.field import Entry, Field, Name, Rows
from loaders.plan.arrangement import Bucket
from loaders.running.builder import Builder
from loaders.running.feed import Feed
from loaders.running.ranks import Ranks


@dataclasses.dataclass
class Tally:
    """What preparing has done so far, in entries."""

    progress: Any
    made: int = 0
    reused: int = 0
    left_out: int = 0
    damaged: dict[str, str] = dataclasses.field(default_factory=dict)


class CachedField(Field):
    """Whatever a subclass does not change is the wrapped field's."""

    is_cache = True
    shelf: Shelf
    results: Results | None = None  # if a user's encoder makes the entries

    def __init__(self, field: Any, folder: Folder) -> None:
        self.field, self.folder, self.pixel_formats = field, folder, field.pixel_formats
        self.runs_user_code = field.runs_user_code

    @abc.abstractmethod
    def disk_bytes(self, builder: Builder) -> int:
        """About what the whole dataset's entries take."""

    @abc.abstractmethod
    def prepare(self, feed: Feed, tally: Tally) -> None:
        """Makes this rank's share of the entries."""

    def entries(self, shape: Any) -> dict[Name, Entry]:
        return dict(self.field.entries(shape))

    def fingerprint(self) -> dict[str, Any]:
        return dict(self.field.fingerprint())

    def stand_ins(self, shape: Any, shapes: Sequence[Any]) -> Iterable[int]:
        return list(self.field.stand_ins(shape, shapes))

    def will_read(self, rows: Rows) -> Iterable[int]:
        return list(self.field.will_read(rows))


def with_buckets(builder: Builder, buckets: Iterable[Bucket]) -> Builder:
    """A builder of just what a cache must hold of these. Its arrangement lists samples, and suits no plan."""
    allowed = (dataclasses.replace(bucket, samples=builder.allowed(bucket)) for bucket in buckets)
    arrangement = dataclasses.replace(builder.arrangement, buckets=tuple(each for each in allowed if len(each.samples)))
    return dataclasses.replace(builder, arrangement=arrangement)


def share_of(count: int, ranks: Ranks) -> slice:
    """It is unbroken, so that a rank reads few shards."""
    return slice(count * ranks.rank // ranks.world_size, count * (ranks.rank + 1) // ranks.world_size)


def spread_over(samples: Any, count: int) -> Any:
    """A few of them, for an estimate."""
    return samples[:: -(-len(samples) // count)]
