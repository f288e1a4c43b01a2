"""What to change about a bottleneck. It names only settings that this loader lacks and would take."""

from __future__ import annotations

import math
import multiprocessing
from typing import Mapping, NamedTuple

from loaders import native
from loaders.parallel.cpus import default_workers
from loaders.running.feed import Feed

_READING_THREADS = 64
_READING_PROCESSES_PER_CPU = 4
_STALLED = 0.75  # Workers that run on a CPU for less of their time than this are held up by something.
_FULL = 0.9  # A cache that serves this share of the samples needs no more filling.


class Spelling(NamedTuple):
    """How one interface names the settings. The defaults are `Loader`'s."""

    workers: str = "workers="
    processes: str = "processes=True"
    cache: str = 'cache="DIR"'
    budget: str = "Cache(budget=...)"
    prepare: str = "loader.prepare()"
    uint8: str = 'dtype="uint8", with no value_range or normalize'
    batch_size: str = "batch_size"


GET_DATA = Spelling("dataloader_workers=", "worker_processes=True", budget="cache_budget", uint8="byteio=True")


def advice_for(
    bottleneck: str, report: Mapping[str, float], totals: Mapping[str, float], feed: Feed, say: Spelling
) -> list[str]:
    """Returns the changes that apply, the most useful first. `totals` are those that the report was made from."""
    traits = feed.traits
    cpus = default_workers(processes=True)
    cpus_needed = math.ceil(totals["computing"] / (totals["stepping"] or 1))
    workers = default_workers(feed.processes)
    readers = _READING_PROCESSES_PER_CPU * cpus if feed.processes else _READING_THREADS

    lacks_cpus = cpus_needed > cpus
    lacks_workers = feed.workers < workers
    lacks_readers = feed.workers < readers and not (traits.fetches_ahead and feed.workers)
    is_stalled = report["cpu_share"] < _STALLED
    could_use_processes = feed.workers and not feed.processes and not multiprocessing.current_process().daemon
    # Threads can queue for the GIL only while the process keeps a whole core busy.
    may_want_gil = is_stalled and cpus > 1 and (bottleneck != "storage" or report["cores_while_waiting"] >= 1)
    misses = report["samples"] - report["cached"] if traits.picture_cache else 0
    has_misses = bottleneck == "encoders" or misses > (1 - _FULL) * report["samples"]
    is_filling = totals["kept"] > misses / 2

    computing = ("decoding", "transform", "tokenizing", "copying")
    loading = ("storage", "decoding", "copying", "contention")
    more_workers = f"{say.workers}{workers}: it now has {feed.workers}, which leaves some of this rank's CPUs unused"
    cache = "Cache(pixels=True)" if traits.has_cache else say.cache
    # Each row has the bottlenecks that a change mends, whether it applies to this loader, and its words.
    table = (
        (
            ("storage",),
            lacks_readers,
            f"{say.workers}{readers}: more reads are then under way at once, and they need no CPU",
        ),
        (
            ("transform",),
            traits.has_collate_fn and could_use_processes and not may_want_gil,
            f"{say.processes}: threads take turns in collate_fn",
        ),
        (computing, lacks_workers and not is_stalled, more_workers),
        (
            (*loading, "encoders"),
            has_misses and is_filling,
            f"{say.prepare} before training: the cache was still being filled, which happens only once",
        ),
        (
            (*loading, "encoders"),
            has_misses and not is_filling,
            f"a larger {say.budget}, or a larger disk: the cache had no room for what was missing",
        ),
        (
            loading,
            traits.could_cache_pictures,
            f"{cache}: each picture is then read and decoded only once, so later epochs are faster",
        ),
        (
            (*computing, *loading),
            may_want_gil and could_use_processes,
            f"{say.processes}: threads wait for the GIL while your training step or your functions run Python",
        ),
        (computing, lacks_workers and is_stalled, more_workers),
        (("storage",), True, "a local SSD for the dataset, and for the cache if there is one"),
        (("decoding",), native.advice, native.advice),
        (
            ("transform",),
            traits.has_transform,
            "a quicker transform, or crop=Crop(...) if it only crops and flips: it gets each picture at full size",
        ),
        (("transform",), traits.has_collate_fn, "a quicker collate_fn: it runs for every batch"),
        (
            ("transform",),
            not (traits.has_transform or traits.has_collate_fn),
            "a quicker Captions(function=...): it runs for every sample",
        ),
        (("tokenizing",), True, "a quicker tokenizer, such as the fast kind from Hugging Face"),
        (
            ("copying", "handover", "contention"),
            traits.could_send_bytes,
            f"{say.uint8}: floats are larger, and the training step can make them",
        ),
        (("handover",), True, f"a larger {say.batch_size}: handing a batch over costs about the same at any size"),
        (
            computing,
            lacks_cpus,
            f"more CPUs: keeping up with these steps takes about {cpus_needed:,}, and this rank has {cpus}",
        ),
        (
            (*computing, *loading),
            is_stalled or bottleneck == "contention" or not (lacks_workers or lacks_cpus),
            "fewer other programs, if they or the training step keep this rank's CPUs busy",
        ),
    )
    return [str(words) for mends, applies, words in table if bottleneck in mends and applies]
