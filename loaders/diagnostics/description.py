"""`describe`: what a loader reads, and what it runs on."""

from __future__ import annotations

from typing import Any, NamedTuple

from loaders import checks, native
from loaders.cache.prepare import Preparable
from loaders.devices.ipu.device import IpuDevice
from loaders.running.feed import Feed
from loaders.sources.catalog import Catalog


class Description(NamedTuple):
    """What `describe` returns.

    Attributes:
        device: Where batches arrive, such as "cpu", "cuda:1" or "ipu".
        rank: This process's number among the ranks that share the data.
        world_size: The number of those ranks.
        data: "files" for any real dataset, or else "generated" or "synthetic".
        layout: The sources' layouts, with commas between them.
        dataset_size: The number of samples in an epoch over all ranks, with their repeats.
        buckets: The number of buckets.
        workers: The number of threads or processes that load.
        worker_processes: Whether they are processes.
        cache: The folder that keeps its pixels or latents, or None.
        kernel: The native routines that make pictures: "avx2", "portable" or "off".
        kernel_advice: How to get faster routines, or None if there are none for this machine.

    Example:
        ```python
        from loaders import Loader, demo_folder
        from loaders.diagnostics import Description, describe

        description: Description = describe(Loader(demo_folder(), 8, workers=2))
        assert (description.dataset_size, description.workers) == (512, 2)
        ```
    """

    device: str
    rank: int
    world_size: int
    data: str
    layout: str
    dataset_size: int
    buckets: int
    workers: int
    worker_processes: bool
    cache: str | None
    kernel: str
    kernel_advice: str | None


def describe(loader: Any) -> Description:
    """Returns what a loader reads and runs on, with every default settled. It loads no batch.

    Args:
        loader: A `Loader`, or what `get_data` returns.

    Example:
        ```python
        from loaders import Loader, demo_folder
        from loaders.diagnostics import describe

        print(describe(Loader(demo_folder(), 8))._asdict())  # for the log of a run
        ```
    """
    feed = feed_of(loader)
    if feed.traits.has_files:
        data = "files"
    elif feed.repeats_one_batch:
        data = "synthetic"
    else:
        data = "generated"
    return Description(
        device="ipu" if isinstance(loader._device, IpuDevice) else loader._device.name,
        **feed.ranks._asdict(),
        data=data,
        layout=layouts_of(feed.builder.catalog),
        dataset_size=feed.builder.arrangement.size,
        buckets=len(feed.builder.arrangement.buckets),
        workers=feed.workers,
        worker_processes=feed.processes,
        cache=feed.traits.picture_cache,
        kernel=native.routines,
        kernel_advice=native.advice,
    )


def feed_of(loader: Any) -> Feed:
    """Returns a loader's feed, and refuses what is no loader."""
    checks.instance("loader", loader, Preparable, "a Loader")
    return loader._cursor.feed


def layouts_of(catalog: Catalog) -> str:
    """Returns the names of the sources' layouts, each once."""
    return ", ".join(dict.fromkeys(table.layout for table in catalog.tables))
