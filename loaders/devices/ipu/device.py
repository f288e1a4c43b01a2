"""What poptorch Options mean for a feed: the combined batch, the hosts, and one fixed shape."""

from __future__ import annotations

import dataclasses
import logging
import sys
from typing import Any

from loaders.devices.cpu import HostDevice
from loaders.errors import BatchTooLarge, DeviceError, SettingError
from loaders.fields.unaligned import Unaligned
from loaders.fields.user_files import UserFiles
from loaders.plan.buckets import Buckets
from loaders.plan.packs import Packs
from loaders.running.builder import Builder
from loaders.running.feed import Feed
from loaders.running.ranks import Ranks

log = logging.getLogger("loaders")


def import_poptorch() -> Any:
    """Returns the module, or raises DeviceError with the reason why it does not import."""
    try:
        import poptorch
    except (ImportError, AssertionError) as error:  # It asserts on torch's version.
        cause = " ".join(str(error).split())
        raise DeviceError(
            f"an IPU needs poptorch, from Graphcore's Poplar SDK, and it does not import: {cause}"
        ) from error
    return poptorch


def make_options(iterations: int, replicas: int, accumulation: int) -> Any:
    """Returns `poptorch.Options` with these three factors of the combined batch."""
    options = import_poptorch().Options()
    options.deviceIterations(iterations).replicationFactor(replicas)
    options.Training.gradientAccumulation(accumulation)
    return options


def ipu_hardware_is_available() -> bool:
    try:
        return bool(import_poptorch().ipuHardwareIsAvailable())
    except DeviceError:
        return False


def is_options(value: object) -> bool:
    """Whether a value is `poptorch.Options`. It needs no import: whoever holds those has loaded poptorch."""
    poptorch = sys.modules.get("poptorch")
    return poptorch is not None and isinstance(value, poptorch.Options)


def combined_batch(micro_batch: int, iterations: int, replicas: int, accumulation: int) -> tuple[int, str]:
    """Returns the rows of one step on one host, and the arithmetic in words."""
    rows = micro_batch * iterations * replicas * accumulation
    return rows, (
        f"batch size {micro_batch} x device iterations {iterations} x replicas {replicas} "
        f"x gradient accumulation {accumulation} = {rows}"
    )


class IpuDevice(HostDevice):
    """The adapter for IPUs. Batches stay on the host, since a compiled poptorch model makes the transfer itself."""

    needs_one_shape = True

    def __init__(self, options: Any) -> None:
        self.options = options

    def check_shapes(self, buckets: Buckets | None, packs: Packs | None) -> None:
        if packs:
            raise SettingError(
                "an IPU compiles for one shape, and packs vary the number of rows; leave packs out and set batch_size"
            )
        if buckets and len(buckets.sizes or ()) != 1:
            raise SettingError(
                "an IPU compiles for one shape, and buckets vary it; leave buckets out and set "
                "image_size=(height, width). To see more of each picture, use Crop(jitter=...), Crop(scale=...) or "
                "Crop(stretch=True); the batch's size conditioning stays true"
            )

    def check_batches(self, builder: Builder) -> None:
        """Refuses batches that would not all have one shape, or whose rows must stay together."""
        if builder.arrangement.rows:
            raise SettingError(
                "an IPU cuts each batch into micro-batches, so Source.rows cannot hold; use Source.weight"
            )
        if builder.pixel_formats and len(builder.arrangement.buckets) > 1:
            raise SettingError("an IPU compiles for one shape, so all sources need the same image_size, and no buckets")
        for name, entry in builder.entries(0).items():
            if entry.padding:
                raise SettingError(
                    f"an IPU compiles for one shape, so {name!r} cannot be padded to each batch's longest row; give "
                    "text_len a number, and store arrays of one length"
                )
        for field in builder.fields:
            if isinstance(field, UserFiles) and None in field.headers.values():
                raise SettingError(f"an IPU compiles for one shape, so all arrays of {field.name!r} need the same")
            if isinstance(field, Unaligned) and field.keeps_sizes:
                raise SettingError("an IPU compiles for one shape, so image_size cannot be None")
            if isinstance(field, Unaligned) and field.is_ragged:
                raise SettingError(
                    f"an IPU compiles for one shape, so {field.name!r} must be one picture with size=(height, width)"
                )

    def adapt(self, feed: Feed) -> Feed:
        """Returns the feed with the Options' combined batch and hosts, and with every step filled up."""
        options = self.options
        ranks = feed.fixed_ranks or Ranks(options.Distributed.processId, options.Distributed.numProcesses)
        rows, arithmetic = combined_batch(
            feed.batch_size,
            options.device_iterations,
            options.replication_factor // options.input_group_size,
            options.Training.gradient_accumulation,
        )
        global_batch = rows * ranks.world_size
        if feed.drop_last and global_batch > feed.builder.arrangement.size:
            hosts = f", x {ranks.world_size} hosts = {global_batch}" if ranks.world_size > 1 else ""
            raise BatchTooLarge(
                f"the combined batch is larger than the dataset: {arithmetic}{hosts} samples a step, "
                f"but there are {feed.builder.arrangement.size}; lower one of the factors or use more data"
            )
        if feed.repeats_one_batch:
            try:
                options.enableSyntheticData(True)
            except AttributeError:
                log.warning(
                    "these Options are frozen; unless enableSyntheticData(True) was called, data is transferred"
                )
        return dataclasses.replace(feed, batch_size=rows, fixed_ranks=ranks, fixed_shape=True)
