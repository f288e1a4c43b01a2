"""Fills a cache ahead of training. Ranks share the work, and whatever is there already is only checked."""

from __future__ import annotations

import dataclasses
import os
import tempfile
from typing import Iterator, NamedTuple, Sequence

import torch.distributed
from tqdm import tqdm

from loaders.cache.cached_field import Tally, with_buckets
from loaders.cache.encoder import Encoder
from loaders.cache.latents import CachedLatents
from loaders.cache.results import Results
from loaders.cache.wrap import caches_of
from loaders.checks import switch
from loaders.errors import CacheError, SettingError
from loaders.parallel.on_ray import spread_on_ray
from loaders.plan.arrangement import Bucket
from loaders.resume.cursor import Resumable
from loaders.running.builder import MAX_SUBSTITUTES, Builder
from loaders.running.feed import Feed
from loaders.running.groups import is_distributed, share_out
from loaders.running.ranks import Ranks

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
        feed, release = self._cursor.feed, switch("release", release)
        caches = caches_of(feed.builder.fields)
        if not caches:
            raise SettingError("prepare() fills a cache, and this loader has none; pass cache=")
        together = is_distributed() and (feed.fixed_ranks is None or self._knows_all_ranks)
        parts: list[Prepared] = []
        with tqdm(desc="preparing", unit=" entries", total=0, leave=False, disable=feed.ranks.rank > 0 or None) as bar:

            def fill(builder: Builder) -> int:
                def work(share: Ranks) -> int:
                    piece = dataclasses.replace(feed, builder=builder, fixed_ranks=share)
                    parts.append(_prepare(piece, Tally(bar)) if ray is None else _prepare_on_ray(piece, ray, bar))
                    return parts[-1].left_out

                if not together:
                    return work(feed.ranks) if builder.arrangement.buckets else 0
                return share_out(_pieces(builder, ray is None), work)

            left_out = fill(with_buckets(feed.builder, feed.builder.arrangement.buckets))
            if latents := [cache for cache in caches if isinstance(cache, CachedLatents)]:
                left_out += fill(
                    with_buckets(dataclasses.replace(feed.builder, fields=latents), _borrowed(feed.builder))
                )
        if release:
            if left_out:
                raise CacheError(
                    f"{left_out:,} entries do not fit in the cache, so the encoders are still needed; "
                    "raise Cache.budget, or leave release out"
                )
            for results in _results_of(feed):
                results.release()
        return _summed(parts)


def _pieces(builder: Builder, is_balanced: bool) -> int:
    """Several for each rank, so that all have a part in what is missing even if that lies in one stretch."""
    world_size, samples = (
        torch.distributed.get_world_size(),
        sum(len(each.samples) for each in builder.arrangement.buckets),
    )
    most = world_size * _PIECES_PER_RANK if is_balanced else world_size
    return samples and min(most, max(world_size, samples // _TASK_SAMPLES))


def _borrowed(builder: Builder) -> Iterator[Bucket]:
    """For each bucket with no sound sample: the one that its substitutes will come from, at the first one's shape."""
    builder.begin()
    for number, bucket in enumerate(builder.arrangement.buckets):
        for source in range(len(bucket.parts) or 1):
            for turn, lender in enumerate(builder.lenders(number, source)):
                samples = builder.allowed(lender)
                # Substitutes never get past a bucket that has more samples than are tried.
                if len(samples) > MAX_SUBSTITUTES + 1 or not all(
                    builder.is_damaged(n, number) for n in samples.tolist()
                ):
                    if turn:
                        yield dataclasses.replace(lender, shape=bucket.shape, pack_rows=bucket.pack_rows)
                    break


def _summed(parts: Sequence[Prepared]) -> Prepared:
    made, reused, left_out = (sum(getattr(part, name) for part in parts) for name in ("made", "reused", "left_out"))
    return Prepared(made, reused, left_out, {key: why for part in parts for key, why in part.damaged.items()})


def _prepare(feed: Feed, tally: Tally) -> Prepared:
    feed.builder.begin()
    for cache in caches_of(feed.builder.fields):
        with cache.folder.insisting():
            cache.prepare(feed, tally)
    return Prepared(tally.made, tally.reused, tally.left_out, tally.damaged)


def _prepare_on_ray(feed: Feed, address: str, bar: tqdm) -> Prepared:
    """This rank's share is cut again, and each task takes a piece as if it were a rank."""
    feed.builder.begin()
    pieces, (rank, world_size) = min(_MOST_TASKS, -(-feed.builder.arrangement.size // _TASK_SAMPLES)), feed.ranks
    shares = [Ranks(rank * pieces + piece, world_size * pieces) for piece in range(pieces)]
    gpus = int(any(results.device != "cpu" for results in _results_of(feed)))
    bar.total, bar.unit, parts = pieces, " tasks", []
    with tempfile.NamedTemporaryFile(dir=caches_of(feed.builder.fields)[0].folder.path, prefix="shared-") as proof:
        shared = feed, [results.encoder for results in _results_of(feed)], proof.name
        for part in spread_on_ray(_prepare_piece, shared, shares, address, gpus):
            parts.append(part)
            bar.update()
    return _summed(parts)


def _prepare_piece(shared: tuple[Feed, list[Encoder], str], share: Ranks) -> Prepared:
    feed, encoders, proof = shared
    if not os.path.exists(proof):
        raise SettingError(f"every Ray node must mount the cache folder, {os.path.dirname(proof)}")
    for results, encoder in zip(_results_of(feed), encoders):
        # Ray shows a task one GPU, whatever its number is for the caller.
        results.encoder, results.device = encoder, results.device.partition(":")[0]
    return _prepare(dataclasses.replace(feed, workers=0, fixed_ranks=share), Tally(tqdm(total=0, disable=True)))


def _results_of(feed: Feed) -> list[Results]:
    return [cache.results for cache in caches_of(feed.builder.fields) if cache.results]
