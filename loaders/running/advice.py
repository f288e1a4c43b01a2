"""What to change about a bottleneck. It names only settings that this loader lacks and would take."""

from __future__ import annotations

import math
import multiprocessing
from typing import Iterator, Mapping, NamedTuple

from loaders import native
from loaders.parallel.cpus import default_workers
from loaders.running.feed import Feed
from loaders.running.traits import Traits

_READING_THREADS = 64
_READING_PROCESSES_PER_CPU = 4
_STALLED = 0.75  # Workers that run on a CPU for less of their time than this are held up by something.
_FULL = 0.9  # A cache that serves this share of the samples needs no more filling.

# Bottlenecks that the same changes mend.
_COMPUTING = "decoding", "transform", "tokenizing", "copying"
_LOADING = "storage", "decoding", "copying", "contention"


class SettingNames(NamedTuple):
    """How one interface names the settings. The defaults are `Loader`'s."""

    workers: str = "workers="
    processes: str = "processes=True"
    cache: str = 'cache="DIR"'
    budget: str = "Cache(budget=...)"
    prepare: str = "loader.prepare()"
    uint8: str = 'dtype="uint8", with no value_range or normalize'
    batch_size: str = "batch_size"


GET_DATA = SettingNames("dataloader_workers=", "worker_processes=True", budget="cache_budget", uint8="byteio=True")


def advice_for(
    bottleneck: str, report: Mapping[str, float], totals: Mapping[str, float], feed: Feed, say: SettingNames
) -> Iterator[str]:
    """Yields the changes that apply, the most useful first. `totals` are those that the report was made from."""
    cpus = default_workers(processes=True)
    cpus_needed = math.ceil(totals["computing"] / (totals["stepping"] or 1))
    workers = default_workers(feed.processes)
    readers = _READING_PROCESSES_PER_CPU * cpus if feed.processes else _READING_THREADS

    is_computing = bottleneck in _COMPUTING
    is_in_workers = is_computing or bottleneck in _LOADING
    lacks_cpus = cpus_needed > cpus
    lacks_workers = feed.workers < workers
    lacks_readers = feed.workers < readers and not (feed.traits.fetches_ahead and feed.workers)
    is_stalled = report["cpu_share"] < _STALLED
    could_use_processes = feed.workers and not feed.processes and not multiprocessing.current_process().daemon
    # Threads can queue for the GIL only while the process keeps a whole core busy.
    may_want_gil = is_stalled and cpus > 1 and (bottleneck != "storage" or report["cores_while_waiting"] >= 1)
    more_workers = f"{say.workers}{workers}: it now has {feed.workers}, which leaves some of this rank's CPUs unused"

    if bottleneck == "storage" and lacks_readers:
        yield f"{say.workers}{readers}: more reads are then under way at once, and they need no CPU"
    if bottleneck == "transform" and feed.traits.has_collate_fn and could_use_processes and not may_want_gil:
        yield f"{say.processes}: threads take turns in collate_fn"
    if is_computing and lacks_workers and not is_stalled:
        yield more_workers
    yield from _on_caches(bottleneck, totals, feed.traits, say)
    if is_in_workers and may_want_gil and could_use_processes:
        yield f"{say.processes}: threads wait for the GIL while your training step or your functions run Python"
    if is_computing and lacks_workers and is_stalled:
        yield more_workers
    yield from _on_the_work(bottleneck, feed.traits, say)
    if is_computing and lacks_cpus:
        yield f"more CPUs: keeping up with these steps takes about {cpus_needed:,}, and this rank has {cpus}"
    if is_in_workers and (is_stalled or bottleneck == "contention" or not (lacks_workers or lacks_cpus)):
        yield "fewer other programs, if they or the training step keep this rank's CPUs busy"


def _on_caches(bottleneck: str, totals: Mapping[str, float], traits: Traits, say: SettingNames) -> Iterator[str]:
    """Yields what filling, enlarging or adding a cache would mend."""
    misses = totals["samples"] - totals["cached"] if traits.picture_cache else 0
    has_many_misses = misses > (1 - _FULL) * totals["samples"]
    if bottleneck == "encoders" or (bottleneck in _LOADING and has_many_misses):
        if totals["kept"] > misses / 2:
            yield f"{say.prepare} before training: the cache was still being filled, which happens only once"
        else:
            yield f"a larger {say.budget}, or a larger disk: the cache had no room for what was missing"
    if bottleneck in _LOADING and traits.could_cache_pictures:
        cache = "Cache(pixels=True)" if traits.has_cache else say.cache
        yield f"{cache}: each picture is then read and decoded only once, so later epochs are faster"


def _on_the_work(bottleneck: str, traits: Traits, say: SettingNames) -> Iterator[str]:
    """Yields what would make the slow work itself quicker."""
    if bottleneck == "storage":
        yield "a local SSD for the dataset, and for the cache if there is one"
    if bottleneck == "decoding" and native.advice:
        yield native.advice
    if bottleneck == "transform":
        if traits.has_transform:
            yield "a quicker transform, or crop=Crop(...) if it only crops and flips: it gets each picture at full size"
        if traits.has_collate_fn:
            yield "a quicker collate_fn: it runs for every batch"
        if not (traits.has_transform or traits.has_collate_fn):
            yield "a quicker Captions(function=...): it runs for every sample"
    if bottleneck == "tokenizing":
        yield "a quicker tokenizer, such as the fast kind from Hugging Face"
    if bottleneck in ("copying", "handover", "contention") and traits.could_send_bytes:
        yield f"{say.uint8}: floats are larger, and the training step can make them"
    if bottleneck == "handover":
        yield f"a larger {say.batch_size}: handing a batch over costs about the same at any size"
