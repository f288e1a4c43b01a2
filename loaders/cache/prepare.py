"""Fills a cache ahead of training. Ranks share the work, and whatever is there already is only checked."""

from __future__ import annotations

import dataclasses
import os
import tempfile
from typing import Iterable, Iterator, NamedTuple, Sequence

import torch.distributed
from tqdm import tqdm

from loaders.cache.by_files import ResultsByFiles
from loaders.cache.encoder import Encoder
from loaders.cache.kept import KeptField, Tally, with_buckets
from loaders.cache.results import Results
from loaders.cache.wrap import CachingBuilder
from loaders.checks import switch
from loaders.errors import CacheError, DamagedContent, SettingError
from loaders.parallel.on_ray import spread_on_ray
from loaders.plan.arrangement import Bucket
from loaders.plan.steps import Slots
from loaders.resume.cursor import Resumable
from loaders.running.builder import MAX_SUBSTITUTES, Builder
from loaders.running.feed import Feed
from loaders.running.groups import share_out
from loaders.running.ranks import Ranks, is_distributed

_TASK_SAMPLES, _MOST_TASKS = 64, 1024  # on Ray
_PIECES_PER_RANK = 16


class Prepared(NamedTuple):
    """This rank's share, in entries."""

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
        caching = builder.caching
        builder.begin()
        is_shared = is_distributed() and (feed.fixed_ranks is None or self._knows_all_ranks)
        with tqdm(desc="preparing", unit=" entries", total=0, leave=False, disable=feed.ranks.rank > 0 or None) as bar:
            run = _Run(feed, ray, is_shared, Tally(bar))
            left_out = run.fill(caching.caches, builder.arrangement.buckets)
            if by_files := [cache for cache in caching.caches if isinstance(cache, ResultsByFiles)]:
                left_out += run.fill(by_files, _borrowed(builder))
        if release and left_out:
            raise CacheError(
                f"{left_out:,} entries do not fit in the cache, so the encoders are still needed; "
                "raise Cache.budget, or leave release out"
            )
        for results in caching.results if release else ():
            results.model.release()
        return Prepared(run.tally.made, run.tally.reused, run.tally.left_out, run.tally.damaged)


class _Run(NamedTuple):
    feed: Feed
    ray: str | None
    is_shared: bool  # The ranks take pieces of the work as they become free.
    tally: Tally

    def fill(self, caches: Sequence[KeptField], buckets: Iterable[Bucket]) -> int:
        """Makes the entries of these buckets' samples. Returns how many were left out, on all ranks that share."""
        builder = with_buckets(self.feed.builder, buckets)
        samples = sum(len(bucket.samples) for bucket in builder.arrangement.buckets)

        def work(share: Ranks) -> int:
            piece = dataclasses.replace(self.feed, builder=builder, fixed_ranks=share)
            left_out = self.tally.left_out
            if self.ray is None:
                _prepare(piece, caches, self.tally)
            else:
                _prepare_on_ray(piece, caches, self.tally, self.ray)
            return self.tally.left_out - left_out

        if not self.is_shared:
            return work(self.feed.ranks) if samples else 0
        # With several pieces each, all ranks have a part in what is missing, even if that lies in one stretch.
        world_size = torch.distributed.get_world_size()
        most = world_size if self.ray else world_size * _PIECES_PER_RANK
        pieces = samples and min(most, max(world_size, samples // _TASK_SAMPLES))
        roots = [table.root for table in builder.catalog.tables]
        folders = [str(cache.store.folder.path) for cache in caches]
        return share_out(pieces, work, subject=[self.feed.fingerprint(), roots, folders])


def _borrowed(builder: Builder) -> Iterator[Bucket]:
    """Yields, for each bucket with no sound sample, the one that its substitutes will come from, at its own shape."""

    def has_sound_sample(lender: Bucket, bucket: int) -> bool:
        samples = builder.allowed(lender).tolist()
        if len(samples) > MAX_SUBSTITUTES + 1:  # Substitutes never get past it.
            return True
        failures = (builder.try_out(Slots.of([sample], bucket)).failures.get(0) for sample in samples)
        return not all(isinstance(failure, DamagedContent) for failure in failures)

    for number, bucket in enumerate(builder.arrangement.buckets):
        for source in range(len(bucket.parts) or 1):
            for turn, lender in enumerate(builder.lenders(number, source)):
                if has_sound_sample(lender, number):
                    if turn:
                        yield dataclasses.replace(lender, shape=bucket.shape, pack_rows=bucket.pack_rows)
                    break


def _prepare(feed: Feed, caches: Sequence[KeptField], tally: Tally) -> None:
    for cache in caches:
        with cache.store.folder.insisting():
            cache.prepare(feed, tally)


def _prepare_on_ray(feed: Feed, caches: Sequence[KeptField], tally: Tally, address: str) -> None:
    """This rank's share is cut again, and each task takes a piece as if it were a rank."""
    pieces = min(_MOST_TASKS, -(-feed.builder.arrangement.size // _TASK_SAMPLES))
    rank, world_size = feed.ranks
    shares = [Ranks(rank * pieces + piece, world_size * pieces) for piece in range(pieces)]
    models = [results.model for results in _results_of(feed)]
    gpus = int(any(model.device != "cpu" for model in models))
    tally.progress.unit = " tasks"
    tally.progress.total += pieces
    folder = caches[0].store.folder.path
    os.makedirs(folder, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder, prefix="shared-") as proof:
        shared = feed, caches, [model.encoder for model in models], proof.name
        for part in spread_on_ray(_prepare_piece, shared, shares, address, gpus):
            tally.made += part.made
            tally.reused += part.reused
            tally.left_out += part.left_out
            tally.damaged.update(part.damaged)
            tally.progress.update()


def _prepare_piece(shared: tuple[Feed, Sequence[KeptField], list[Encoder], str], share: Ranks) -> Prepared:
    feed, caches, encoders, proof = shared
    if not os.path.exists(proof):
        raise SettingError(f"every Ray node must mount the cache folder, {os.path.dirname(proof)}")
    for results, encoder in zip(_results_of(feed), encoders):
        results.model.encoder = encoder
        results.model.device = results.model.device.partition(":")[0]  # Ray shows a task one GPU.
    feed.builder.begin()
    tally = Tally(tqdm(total=0, disable=True))
    _prepare(dataclasses.replace(feed, workers=0, fixed_ranks=share), caches, tally)
    return Prepared(tally.made, tally.reused, tally.left_out, tally.damaged)


def _results_of(feed: Feed) -> list[Results]:
    assert isinstance(feed.builder, CachingBuilder)
    return feed.builder.caching.results
