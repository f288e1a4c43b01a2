"""Fills a cache ahead of training. Ranks share the work, and whatever is there already is only checked."""

from __future__ import annotations

import dataclasses
import math
import os
import tempfile
from typing import Iterable, Iterator, NamedTuple, Sequence

import torch.distributed
from tqdm import tqdm

from loaders.cache.by_files import ResultsByFiles
from loaders.cache.encoder import Encoder
from loaders.cache.field import CacheField, Tally, with_buckets
from loaders.cache.model import Model
from loaders.cache.wrap import CachingBuilder
from loaders.checks import switch
from loaders.errors import CacheError, DamagedContent, SettingError
from loaders.parallel.on_ray import spread_on_ray
from loaders.plan.arrangement import Bucket
from loaders.plan.steps import Slots
from loaders.resume.resumable import Resumable
from loaders.running.builder import MAX_SUBSTITUTES, Builder
from loaders.running.feed import Feed
from loaders.running.groups import share_out
from loaders.running.ranks import Ranks, is_distributed

_PIECE_SAMPLES = 64  # The work is cut into pieces of about this size, unless that makes too many.
_MOST_RAY_TASKS = 1024
_PIECES_PER_RANK = 16


class Prepared(NamedTuple):
    """What `prepare()` has done of this rank's share, in entries."""

    made: int
    reused: int
    left_out: int  # for lack of room
    damaged: dict[str, str]  # key -> the file and the cause


class Preparable(Resumable):
    """A loader that may have a cache."""

    _knows_all_ranks = False  # Its ranks were not given as numbers, but come from a group that spans the job.

    def prepare(self, ray: str | None = None, release: bool = False) -> Prepared:
        """Fills the cache now, instead of during the first epoch.

        Call it on every rank. The ranks share the work, and wait for each other if `torch.distributed` is set up and
        they were not given as numbers. It can be stopped and called again, and then makes only what is missing.

        Args:
            ray: The address of a Ray cluster to do the work on, or "auto". Every node needs this package, access to the
                data, and the cache's folder at the same path.
            release: Whether the loader then lets go of its encoders, so that deleting your own references frees their
                models. From then on it only reads their results.

        Returns:
            This rank's numbers of entries that were `made`, `reused`, and `left_out` for lack of room; and `damaged`, a
            dict of key -> the file and the cause.

        Raises:
            SettingError: The loader has no cache.
            CacheError: `release` is set and some entries did not fit, or an encoder does not fit its cache.

        Example:
            ```python
            from loaders import Loader, demo_folder

            loader = Loader(demo_folder(), 8, image_size=32, cache="cache/")
            done = loader.prepare()
            assert done.made + done.reused == 512
            ```
        """
        feed = dataclasses.replace(self._cursor.feed, collate=None)
        builder = feed.builder
        switch("release", release)
        if not isinstance(builder, CachingBuilder):
            raise SettingError("prepare() fills a cache, and this loader has none; pass cache=")
        builder.begin()
        caches = builder.caching.caches
        is_shared = is_distributed() and (feed.fixed_ranks is None or self._knows_all_ranks)
        hides_bar = True if feed.ranks.rank else None  # With None, it shows on a terminal.
        with tqdm(desc="preparing", unit=" entries", total=0, leave=False, disable=hides_bar) as progress:
            run = _Run(feed, ray, is_shared, Tally(progress))
            left_out = run.fill(caches, builder.arrangement.buckets)
            if by_files := [cache for cache in caches if isinstance(cache, ResultsByFiles)]:
                left_out += run.fill(by_files, _borrowed_buckets(builder))
        if release:
            _release(builder.caching.models, left_out)
        return _prepared(run.tally)


def _release(models: Sequence[Model], left_out: int) -> None:
    """Lets go of the encoders, unless entries were left out."""
    if left_out:
        raise CacheError(
            f"{left_out:,} entries do not fit in the cache, so the encoders are still needed; "
            "raise Cache.budget, or leave release out"
        )
    for model in models:
        model.release()


def _prepared(tally: Tally) -> Prepared:
    return Prepared(tally.made, tally.reused, tally.left_out, tally.damaged)


class _Run(NamedTuple):
    """One call of `prepare()`."""

    feed: Feed
    ray: str | None
    is_shared: bool  # The ranks take pieces of the work as they become free.
    tally: Tally

    def fill(self, caches: Sequence[CacheField], buckets: Iterable[Bucket]) -> int:
        """Makes the entries of these buckets' samples. Returns how many were left out, on all ranks that share."""
        builder = with_buckets(self.feed.builder, buckets)
        sample_count = sum(len(bucket.samples) for bucket in builder.arrangement.buckets)

        def fill_share(share: Ranks) -> int:
            feed = dataclasses.replace(self.feed, builder=builder, fixed_ranks=share)
            left_out_before = self.tally.left_out
            if self.ray is None:
                _prepare_here(feed, caches, self.tally)
            else:
                _prepare_on_ray(feed, caches, self.tally, self.ray)
            return self.tally.left_out - left_out_before

        if not self.is_shared:
            return fill_share(self.feed.ranks) if sample_count else 0
        roots = [table.root for table in builder.catalog.tables]
        folders = [str(cache.store.folder.path) for cache in caches]
        subject = [self.feed.fingerprint(), roots, folders]
        return share_out(self._count_pieces(sample_count), fill_share, subject)

    def _count_pieces(self, sample_count: int) -> int:
        """Returns how many pieces the ranks share.

        With several each, all ranks have a part in what is missing, even if that lies in one stretch. Ray cuts each
        piece again, so there one is enough.
        """
        if not sample_count:
            return 0
        world_size = torch.distributed.get_world_size()
        if self.ray:
            return world_size
        return min(world_size * _PIECES_PER_RANK, max(world_size, sample_count // _PIECE_SAMPLES))


def _borrowed_buckets(builder: Builder) -> Iterator[Bucket]:
    """Yields, for each bucket whose samples are all damaged, those that stand in for them, at that bucket's shape."""
    for index, bucket in enumerate(builder.arrangement.buckets):
        for source in range(len(bucket.parts) or 1):
            if other := _other_bucket_of_substitutes(builder, index, source):
                yield dataclasses.replace(other, shape=bucket.shape, pack_rows=bucket.pack_rows)


def _other_bucket_of_substitutes(builder: Builder, bucket: int, source: int) -> Bucket | None:
    """Returns the bucket that gives a bucket its substitutes, or None if it has its own, or no bucket has any."""
    for position, other in enumerate(builder.substitute_buckets(bucket, source)):
        if _has_substitute(builder, other, bucket):
            return other if position > 0 else None  # The first is the bucket itself.
    return None


def _has_substitute(builder: Builder, other: Bucket, bucket: int) -> bool:
    """Whether the search for a substitute in a bucket ends with `other`."""
    samples = builder.allowed(other).tolist()
    if len(samples) > MAX_SUBSTITUTES + 1:  # The search gives up before it gets past so many.
        return True
    failures = (builder.try_out(Slots.of([sample], bucket)).failures.get(0) for sample in samples)
    return not all(isinstance(failure, DamagedContent) for failure in failures)


def _prepare_here(feed: Feed, caches: Sequence[CacheField], tally: Tally) -> None:
    for cache in caches:
        with cache.store.folder.insisting():
            cache.prepare(feed, tally)


class _RayJob(NamedTuple):
    """What all tasks on Ray are sent."""

    feed: Feed
    caches: Sequence[CacheField]
    encoders: list[Encoder]  # A model is pickled without its own.
    marker: str  # a file in the cache's folder, which a node sees only if it has mounted that


def _prepare_on_ray(feed: Feed, caches: Sequence[CacheField], tally: Tally, address: str) -> None:
    """Cuts this rank's share again, and has each task on Ray take a piece as if it were a rank."""
    pieces = min(_MOST_RAY_TASKS, math.ceil(feed.builder.arrangement.size / _PIECE_SAMPLES))
    rank, world_size = feed.ranks
    shares = [Ranks(rank * pieces + piece, world_size * pieces) for piece in range(pieces)]
    models = _models_of(feed)
    gpus = int(any(model.device != "cpu" for model in models))
    tally.progress.unit = " tasks"
    tally.expect(pieces)
    folder = caches[0].store.folder.path
    os.makedirs(folder, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder, prefix="shared-") as marker:
        job = _RayJob(feed, caches, [model.encoder for model in models], marker.name)
        for prepared in spread_on_ray(_prepare_piece, job, shares, address, gpus):
            tally.made += prepared.made
            tally.reused += prepared.reused
            tally.left_out += prepared.left_out
            tally.damaged.update(prepared.damaged)
            tally.progress.update()


def _prepare_piece(job: _RayJob, share: Ranks) -> Prepared:
    """Does one task on a Ray node."""
    if not os.path.exists(job.marker):
        raise SettingError(f"every Ray node must mount the cache folder, {os.path.dirname(job.marker)}")
    for model, encoder in zip(_models_of(job.feed), job.encoders):
        model.encoder = encoder
        model.device = model.device.partition(":")[0]  # Ray shows a task one GPU.
    job.feed.builder.begin()
    tally = Tally(tqdm(total=0, disable=True))
    _prepare_here(dataclasses.replace(job.feed, workers=0, fixed_ranks=share), job.caches, tally)
    return _prepared(tally)


def _models_of(feed: Feed) -> list[Model]:
    assert isinstance(feed.builder, CachingBuilder)
    return feed.builder.caching.models
