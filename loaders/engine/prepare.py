"""Fills a cache ahead of training. Ranks share the work, and whatever is there already is only checked."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import tempfile
from typing import Any, Iterator, NamedTuple

import torch.distributed
from tqdm import tqdm

from loaders.cache.encoder import Encoder
from loaders.cache.results import Results
from loaders.engine.cached import CachedContent
from loaders.engine.cached_latents import CachedLatents
from loaders.engine.caching import CachedProducer
from loaders.engine.embeddings import Embeddings
from loaders.engine.entry_producer import EntryProducer
from loaders.engine.feed import Feed
from loaders.engine.files import FileProducer
from loaders.engine.ranks import Ranks
from loaders.errors import SettingError
from loaders.parallel.in_threads import map_in_threads
from loaders.parallel.on_ray import spread_on_ray
from loaders.plan.steps import Slots

_PIXEL_ROWS = 32
_TASK_SAMPLES, _MOST_TASKS = 64, 1024  # on Ray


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

    def result(self) -> Prepared:
        return Prepared(self.made, self.reused, self.left_out, self.damaged)


def prepare(feed: Feed, ray: str | None) -> Prepared:
    producer = feed.producer
    if not isinstance(producer, CachedProducer):
        raise SettingError("prepare() fills a cache, and this loader has none; pass cache=")
    producer.begin()
    with tqdm(desc="preparing", unit=" entries", total=0, leave=False, disable=feed.ranks.rank > 0 or None) as progress:
        tally = _Tally(progress)
        if ray is None:
            _prepare_share(feed, producer, tally)
        else:
            _prepare_on_ray(feed, producer, producer.folder.path, ray, tally)
    if feed.fixed_ranks is None and torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.barrier()
    return tally.result()


def _prepare_share(feed: Feed, producer: FileProducer, tally: _Tally) -> None:
    if isinstance(producer.content, CachedContent):
        for content in _variants(producer.content):
            _prepare_pictures(feed, EntryProducer(producer, content), tally)
    if producer.embeddings is not None:
        _prepare_captions(feed, producer, tally)


def _prepare_on_ray(feed: Feed, producer: FileProducer, folder: str, address: str, tally: _Tally) -> None:
    """This rank's share is cut again, and each task takes a piece as if it were a rank."""
    pieces, (rank, world_size) = min(_MOST_TASKS, -(-producer.arrangement.size // _TASK_SAMPLES)), feed.ranks
    shares = [Ranks(rank * pieces + piece, world_size * pieces) for piece in range(pieces)]
    gpus = int(any(results.device != "cpu" for results in _results_of(producer)))
    tally.progress.total, tally.progress.unit = pieces, " tasks"
    with tempfile.NamedTemporaryFile(dir=folder, prefix="shared-") as proof:
        shared = feed, [results.encoder for results in _results_of(producer)], proof.name
        for done in spread_on_ray(_prepare_piece, shared, shares, address, gpus):
            tally.made, tally.reused = tally.made + done.made, tally.reused + done.reused
            tally.left_out += done.left_out
            tally.damaged.update(done.damaged)
            tally.progress.update()


def _prepare_piece(shared: tuple[Feed, list[Encoder], str], share: Ranks) -> Prepared:
    feed, encoders, proof = shared
    if not os.path.exists(proof):
        raise SettingError(f"every Ray node must mount the cache folder, {os.path.dirname(proof)}")
    assert isinstance(feed.producer, FileProducer)
    for results, encoder in zip(_results_of(feed.producer), encoders):
        results.encoder = encoder
    feed.producer.begin()
    tally = _Tally(tqdm(total=0, disable=True))
    _prepare_share(dataclasses.replace(feed, workers=0, fixed_ranks=share), feed.producer, tally)
    return tally.result()


def _results_of(producer: FileProducer) -> list[Results]:
    return [
        each.results
        for each in (producer.content, producer.embeddings)
        if isinstance(each, (CachedLatents, Embeddings))
    ]


def _share(count: int, ranks: Ranks) -> slice:
    """Unbroken, so that a rank reads few shards."""
    return slice(count * ranks.rank // ranks.world_size, count * (ranks.rank + 1) // ranks.world_size)


def _variants(content: CachedContent) -> Iterator[CachedContent]:
    pictures = content.pictures
    if not isinstance(content, CachedLatents):
        yield content.with_pictures(pictures.for_transfer())
        return
    for flip in (0, 1) if 0 < pictures.crop.flip < 1 else (pictures.crop.flip,):
        yield content.with_pictures(dataclasses.replace(pictures, crop=dataclasses.replace(pictures.crop, flip=flip)))


def _prepare_pictures(feed: Feed, producer: EntryProducer, tally: _Tally) -> None:
    buckets = feed.producer.arrangement.buckets
    encodes = isinstance(producer.content, CachedLatents)
    steps = []
    for number, bucket in enumerate(buckets):
        rows = feed.batch_size * bucket.pack_rows if encodes else _PIXEL_ROWS
        steps += [(number, bucket.samples[start : start + rows]) for start in range(0, len(bucket.samples), rows)]
    steps.sort(key=lambda step: step[1][0])
    steps = steps[_share(len(steps), feed.ranks)]  # whole batches, so an encoder sees the same ones at any world size
    left = sum(len(samples) for _, samples in steps)
    tally.progress.total += left
    groups = (Slots.of(each, number) for number, each in steps)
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
    assert producer.embeddings is not None
    samples = producer.arrangement.samples()
    own: Any = samples[_share(len(samples), feed.ranks)]
    every = map_in_threads(lambda sample: producer.texts.possible_captions(int(sample)), own, 1, "reading captions")
    captions, is_full = itertools.chain([""] * (feed.ranks.rank == 0), itertools.chain.from_iterable(every)), False
    while part := list(dict.fromkeys(itertools.islice(captions, feed.batch_size))):
        made, refused = (0, len(part)) if is_full else producer.embeddings.prepare(part)
        tally.made, tally.reused = tally.made + made, tally.reused + len(part) - made - refused
        tally.left_out, is_full = tally.left_out + refused, refused > 0
        tally.progress.total += len(part)
        tally.progress.update(len(part))
