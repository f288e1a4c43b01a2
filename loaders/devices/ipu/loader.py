"""A poptorch.DataLoader over a feed. Importing this module imports poptorch."""

from __future__ import annotations

import shutil
from functools import partial
from typing import Any, Generator, Iterator

import poptorch

from loaders.cache.prepare import Preparable
from loaders.devices.ipu.device import IpuDevice
from loaders.devices.ipu.view import Offsets, PlanView, already_collated
from loaders.errors import DeviceError
from loaders.plan.steps import Position
from loaders.resume.cursor import Cursor
from loaders.running.advice import GET_DATA
from loaders.running.batch import Batch
from loaders.running.feed import Feed

_RING_SLOTS = 3  # poptorch's default
_SHARED_MEMORY = "/dev/shm"


class IpuDataLoader(Preparable, poptorch.DataLoader):
    """Yields [tokens, images] of one combined batch. Order and partitioning are the plan's, so poptorch's are off.

    If it is asynchronous, a copy of it runs in poptorch's *fetcher* process, where it iterates a `PlanView` as any
    poptorch loader would. The batches come back through a *ring* of buffers in shared memory. The copy in the training
    process has the cursor, and restarts the fetcher whenever the two stand at different positions.
    """

    _setting_names = GET_DATA

    def __init__(
        self, device: IpuDevice, dataset: Any, cursor: Cursor, micro_batch: int, chunk_rows: int, asynchronous: bool
    ) -> None:
        self._accessor = None  # poptorch's __del__ reads it, even if its constructor never ran.
        feed = cursor.feed
        chunk_rows = min(chunk_rows, feed.batch_size)
        view = None
        mode = poptorch.DataLoaderMode.Sync
        options_for_view = {}
        if asynchronous and not feed.repeats_one_batch:
            _check_ring_fits(feed)
            view = PlanView(dataset, feed, chunk_rows, cursor.position)
            mode = poptorch.DataLoaderMode.AsyncRebatched if feed.batch_size > 1 else poptorch.DataLoaderMode.Async
            options_for_view = {"sampler": Offsets(), "collate_fn": already_collated}
        super().__init__(
            device.options,
            dataset if view is None else view,
            batch_size=micro_batch,
            shuffle=False,
            num_workers=0,  # The feed's own threads do the work.
            drop_last=True,
            auto_distributed_partitioning=False,
            mode=mode,
            rebatched_worker_size=chunk_rows,
            async_options={"early_preload": True, "load_indefinitely": True},
            **options_for_view,
        )
        # The fetcher's copy was pickled above, so it has none of these.
        self._cursor = cursor
        self._device = device
        self._view = view
        self._ring: Iterator[Any] | None = None
        self._ring_position: Position | None = cursor.position  # of the batch that the ring gives next
        self._rows_taken = 0  # since the fetcher's last restart
        self._terminated = False

    def __len__(self) -> int:
        if self._trains_here:
            return Preparable.__len__(self)
        return int(poptorch.DataLoader.__len__(self))

    def __iter__(self) -> Iterator[Any]:
        if not self._trains_here:
            return iter(super().__iter__())
        open_epoch = self._device.epoch if self._view is None else partial(self._from_ring, self._view)
        return (batch.as_pair() for batch in self._cursor.deliver(open_epoch))

    def terminate(self) -> None:
        """Stops the fetcher. This also happens at exit."""
        self._terminated = True
        super().terminate()

    @property
    def _trains_here(self) -> bool:
        """False for the fetcher's copy."""
        return hasattr(self, "_cursor")

    def _from_ring(self, view: PlanView, feed: Feed, start: Position) -> Generator[Batch, None, None]:
        """Yields the fetcher's batches, from `start` to the end of its epoch."""
        if feed.rest_at(start):  # The fetcher's copy of the feed knows nothing of a change.
            yield from feed.fill(feed.slots(start))
            return
        for slots in feed.slots(start):
            if self._terminated:
                raise DeviceError("this loader was terminated; build a new one")
            try:
                ring = self._ring_at(view, self._cursor.position)
                self._ring_position = None  # It stays unknown if this step fails or is interrupted.
                view.sleep_until_made(self._rows_taken + len(slots))
                tensors = next(ring)
                self._rows_taken += len(slots)
            except (AssertionError, BrokenPipeError) as error:
                self.terminate()
                raise DeviceError("poptorch's fetcher process died; it may have run out of memory") from error
            batch = view.unpack(tensors, slots)
            self._ring_position = self._cursor.following(len(self))
            yield batch

    def _ring_at(self, view: PlanView, position: Position) -> Iterator[Any]:
        """Returns an iterator over the ring, after restarting the fetcher unless it stands at this position."""
        if self._ring is None:
            self._ring = super().__iter__()
        if position != self._ring_position:
            if not self._rows_taken:
                next(self._ring)  # poptorch ignores a restart until a batch has been taken since the last one.
            view.start_at(position)
            self._ring = super().__iter__()
            self._rows_taken = 0
        return self._ring


def _check_ring_fits(feed: Feed) -> None:
    """Raises DeviceError if shared memory has no room for poptorch's ring."""
    try:
        free = shutil.disk_usage(_SHARED_MEMORY).free
    except OSError:
        return
    row_bytes = sum(feed.builder.entries(0)[name].nbytes for name in ("tokens", "image"))
    needed = _RING_SLOTS * feed.batch_size * row_bytes
    if needed > free:
        raise DeviceError(
            f"poptorch's ring does not fit in shared memory: {_RING_SLOTS} slots x {feed.batch_size} samples x "
            f"{row_bytes} bytes = {needed / 2**20:,.1f} MiB, but {_SHARED_MEMORY} has {free / 2**20:,.1f} MiB free. "
            "Use byteio, a smaller combined batch or async_dataloader=False, or enlarge it (docker run --shm-size)"
        )
