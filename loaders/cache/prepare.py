"""Fills a cache ahead of training. Ranks share the work, and whatever is there already is only checked."""

from __future__ import annotations

import dataclasses
import os
import tempfile
from typing import NamedTuple

import torch.distributed
from tqdm import tqdm

from loaders.cache.cached_field import Tally
from loaders.cache.encoder import Encoder
from loaders.cache.results import Results
from loaders.cache.wrap import caches_of
from loaders.checks import switch
from loaders.errors import CacheError, SettingError
from loaders.parallel.on_ray import spread_on_ray
from loaders.running.cursor import Resumable
from loaders.running.feed import Feed, Ranks

_TASK_SAMPLES, _MOST_TASKS = 64, 1024  # on Ray


class Prepared(NamedTuple):
    """This rank's share, in entries."""

    made: int
    reused: int
    left_out: int  # for lack of room
    damaged: dict[str, str]  # key -> the file and the cause


class Preparable(Resumable):
    """A loader that may have a cache."""

    def prepare(self, ray: str | None = None, release: bool = False) -> Prepared:
        """Fills the cache now instead of during the first epoch. Call it on every rank: they share the work.

        `ray` is the address of a Ray cluster to do it on, or "auto". With `release`, the loader then lets go of its
        encoders, so that their models can be freed.
        """
        feed = self._cursor.feed
        if not caches_of(feed.builder.fields):
            raise SettingError("prepare() fills a cache, and this loader has none; pass cache=")
        with tqdm(desc="preparing", unit=" entries", total=0, leave=False, disable=feed.ranks.rank > 0 or None) as bar:
            done = _prepare(feed, Tally(bar)) if ray is None else _prepare_on_ray(feed, ray, bar)
        if feed.fixed_ranks is None and torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.barrier()
        if switch("release", release):
            if done.left_out:
                raise CacheError(
                    f"{done.left_out:,} entries do not fit in the cache, so the encoders are still needed; "
                    "raise Cache.budget, or leave release out"
                )
            for results in _results_of(feed):
                results.release()
        return done


def _prepare(feed: Feed, tally: Tally) -> Prepared:
    feed.builder.begin()
    for cache in caches_of(feed.builder.fields):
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
    made, reused, left_out, damaged = zip(*parts)
    return Prepared(sum(made), sum(reused), sum(left_out), {key: why for each in damaged for key, why in each.items()})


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
