"""Fills a cache ahead of training. Ranks share the work, and whatever is there already is only checked."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from typing import Any, Iterator, Mapping, NamedTuple

import numpy as np
import torch.distributed
from tqdm import tqdm

from loaders.cache.keys import text_key
from loaders.engine.batch import Batch, Entry, EntryName
from loaders.engine.cached import CachedContent
from loaders.engine.cached_latents import CachedLatents
from loaders.engine.content import Pick
from loaders.engine.feed import Feed
from loaders.engine.files import FileProducer
from loaders.engine.filler import failure_of
from loaders.engine.producer import FillRows, Producer
from loaders.engine.stats import Stats
from loaders.errors import DamagedContent, SettingError
from loaders.images.format import PixelFormat
from loaders.plan.steps import Slots

_PIXEL_ROWS = 32


class Prepared(NamedTuple):
    """This rank's share, in entries."""

    made: int
    reused: int
    left_out: int  # for lack of room
    damaged: dict[str, str]  # key -> the file and the cause


@dataclasses.dataclass
class _Tally:
    progress: Any
    made: int = 0
    reused: int = 0
    left_out: int = 0
    damaged: dict[str, str] = dataclasses.field(default_factory=dict)


def prepare(feed: Feed) -> Prepared:
    producer = feed.producer
    if not isinstance(producer, FileProducer) or producer.caching is None:
        raise SettingError("prepare() fills a cache, and this loader has none; pass cache=")
    producer.begin()
    with tqdm(desc="preparing", unit=" entries", total=0, leave=False, disable=feed.ranks.rank > 0 or None) as progress:
        tally = _Tally(progress)
        if isinstance(producer.content, CachedContent):
            for content in _variants(producer.content):
                _prepare_pictures(feed, _EntryProducer(producer, content), tally)
        if producer.embeddings is not None:
            _prepare_captions(feed, producer, tally)
    if feed.fixed_ranks is None and torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.barrier()
    return Prepared(tally.made, tally.reused, tally.left_out, tally.damaged)


def _variants(content: CachedContent) -> Iterator[CachedContent]:
    pictures = content.pictures
    if not isinstance(content, CachedLatents):
        yield content.with_pictures(pictures.for_transfer())
        return
    for flip in (0, 1) if 0 < pictures.crop.flip < 1 else (pictures.crop.flip,):
        yield content.with_pictures(dataclasses.replace(pictures, crop=dataclasses.replace(pictures.crop, flip=flip)))


def _prepare_pictures(feed: Feed, producer: _EntryProducer, tally: _Tally) -> None:
    (rank, world_size), buckets = feed.ranks, feed.producer.arrangement.buckets
    encodes = isinstance(producer.content, CachedLatents)
    steps = []
    for number, bucket in enumerate(buckets):
        rows = feed.batch_size * bucket.pack_rows if encodes else _PIXEL_ROWS
        steps += [(number, bucket.samples[start : start + rows]) for start in range(0, len(bucket.samples), rows)]
    steps = steps[rank::world_size]  # whole batches, so an encoder sees the same ones at any world size
    left = sum(len(samples) for _, samples in steps)
    tally.progress.total += left
    groups = (Slots(each, np.zeros(len(each), np.uint64), np.ones(len(each), bool), number) for number, each in steps)
    with contextlib.closing(dataclasses.replace(feed, producer=producer).fill(groups)) as batches:
        for batch in batches:
            stats = batch.stats
            tally.made, tally.reused = tally.made + stats.kept, tally.reused + stats.cached
            tally.damaged.update(problem for met in batch.damage.values() for problem in met.items())
            tally.progress.update(stats.samples)
            done = stats.kept + stats.cached + len(batch.damage)
            left -= done
            if done < stats.samples and not stats.kept + stats.cached:
                break  # there is no room, so the rest would be decoded for nothing
    tally.left_out += left


def _prepare_captions(feed: Feed, producer: FileProducer, tally: _Tally) -> None:
    """Each caption belongs to one rank, however many samples have it."""
    assert producer.embeddings is not None
    rank, world_size = feed.ranks
    every = itertools.chain.from_iterable(map(producer.possible_captions, map(int, producer.arrangement.samples())))
    keyed = ((text_key(caption), caption) for caption in itertools.chain([""], every))
    captions = list({caption: None for key, caption in keyed if int.from_bytes(key[:4], "little") % world_size == rank})
    tally.progress.total += len(captions)
    for start in range(0, len(captions), feed.batch_size):
        part = captions[start : start + feed.batch_size]
        made, refused = producer.embeddings.prepare(part)
        tally.made, tally.reused = tally.made + made, tally.reused + len(part) - made - refused
        tally.progress.update(len(part))
        if refused:
            tally.left_out += refused + len(captions) - start - len(part)
            break


class _EntryProducer(Producer):
    """Each slot's own pictures, with no caption and no substitute."""

    def __init__(self, producer: FileProducer, content: CachedContent) -> None:
        self.catalog, self.arrangement, self.content = producer.catalog, producer.arrangement, content

    @property
    def pixel_formats(self) -> Mapping[str, PixelFormat]:
        return self.content.formats

    def entries(self, bucket: int) -> dict[EntryName, Entry]:
        return self.content.entries(self.arrangement.buckets[bucket].shape, False)

    def fingerprint(self) -> dict[str, Any]:
        return self.content.fingerprint()

    def for_transfer(self) -> Producer:
        return self

    def filler(self, slots: Slots, batch: Batch) -> FillRows:
        write = self.content.writer(slots, self.arrangement.buckets[slots.bucket].shape, batch)

        def fill(rows: range) -> Stats:
            stats, found = Stats(), {row: self.catalog.find(slots.samples.item(row)) for row in rows}
            batch.keys[rows.start : rows.stop] = [index.keys[place] for _, index, place in found.values()]
            failures = write([Pick(row, index, place) for row, (_, index, place) in found.items()], stats)
            for row, failure in sorted(failures.items()):
                source, index, place = found[row]
                if not isinstance(failure, DamagedContent):
                    raise failure_of(index, place, failure)
                batch.damage[row] = {self.catalog.label(source, index.keys[place]): str(failure)}
            return stats

        return fill

    def complete(self, batch: Batch, bucket: int) -> None:
        self.content.complete(batch, self.arrangement.buckets[bucket].shape)
