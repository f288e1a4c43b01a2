"""EveryDream's `EveryDreamBatch`, and the classes beneath it."""

from __future__ import annotations

import logging
import os
import secrets
from pathlib import Path
from typing import Any, NamedTuple, Sequence

import numpy as np
import torch
from PIL import Image

from loaders.building.build import build
from loaders.building.recipe import Recipe
from loaders.checks import MAX_ROWS, instance, number, whole_number
from loaders.compat.everydream_geometry import EveryDreamBuckets, EveryDreamCrop, get_aspect_buckets
from loaders.compat.items import SIGNED_FLOATS, checked_index, seed_of
from loaders.errors import SettingError
from loaders.fields.text import Text
from loaders.images.crop import Size
from loaders.parallel.cpus import default_workers
from loaders.plan.randomness import MAX_SEED
from loaders.plan.steps import Plan, Position
from loaders.running.batch import Batch
from loaders.running.budget import ErrorBudget
from loaders.running.ranks import launcher_ranks
from loaders.sources.captions import Captions
from loaders.sources.source import Source
from loaders.sources.strings import Strings
from loaders.sources.table import Reader, SampleTable
from loaders.storage.text import try_decoding

__all__ = ["DataLoaderMultiAspect", "EveryDreamBatch", "ImageTrainItem", "get_aspect_buckets"]

log = logging.getLogger("loaders")

_DEBUG_FOLDER = Path("test", "output")


class _WholeFile(Captions):
    """Takes all of a caption file as one caption, however many lines it has."""

    def variants(self, files: Sequence[bytes | None], table: SampleTable) -> list[list[str]]:
        texts = [try_decoding(file, table.encoding).strip() for file in files]
        return [[text] if text else [] for text in texts]


class _Order(NamedTuple):
    """The steps of one epoch."""

    epoch: int
    buckets: np.ndarray  # each step's
    samples: np.ndarray  # (steps, batch size)


class _Progress:
    """Tells the epoch from the items that are read, since a dataset is not told. DataLoader's workers share it.

    An epoch is over when an item is read again, after a rank's share of all. So a look at the first batches ends none.
    """

    def __init__(self, steps: int, batch_size: int) -> None:
        self._steps = steps
        self._batch_size = batch_size
        self._world_size = launcher_ranks().world_size
        self._epoch = torch.zeros(1, dtype=torch.int32, device="cpu").share_memory_()
        # For each item, the first epoch in which it has not been read.
        self._due = torch.zeros(steps * batch_size, dtype=torch.int32, device="cpu").share_memory_()

    def start(self, epoch: int) -> None:
        """Begins an epoch in which nothing has been read."""
        self._epoch.numpy()[0] = epoch
        self._due.numpy()[:] = epoch

    def read(self, items: list[int]) -> int:
        """Notes that these items are read, and returns the epoch that they belong to."""
        due = self._due.numpy()
        epoch = self._epoch.numpy().item()
        is_read_again = (due[items] > epoch).any()
        if is_read_again and np.count_nonzero(due > epoch) >= self._share():
            epoch += 1
            self._epoch.numpy()[0] = epoch
        due[items] = epoch + 1
        return epoch

    def _share(self) -> int:
        """Returns the fewest items that a rank reads in an epoch."""
        # The ranks may be launched after the dataset is made, and a spawned worker has no process group.
        world_size = max(self._world_size, launcher_ranks().world_size)
        return max(1, self._steps // world_size) * self._batch_size


class EveryDreamBatch(torch.utils.data.Dataset):
    """EveryDream-trainer's dataset, whose consecutive items form batches of one shape.

    An item is a dict of "image", a float32 (H, W, 3) array in -1 to 1, and "caption". Give it to a `DataLoader` with
    the same `batch_size` and no shuffling. A bucket's last batch is filled with repeats, and a damaged sample is
    replaced by one of its size. The order changes once this rank's share of the batches has been read, in whichever
    worker. Crops, flips and dropout are drawn at each access, from torch's global generator.

    Args:
        data_root: The folder of images. A caption is the whole of its caption file, or else the image's name up to the
            first underscore.
        repeats: How often an epoch holds each image. It may be fractional, and multiplies a folder's `multiply.txt`.
        flip_p: The probability of mirroring left and right.
        debug_level: From 3 up, each crop is saved as a PNG in `test/output`.
        batch_size: The number of consecutive items that have one shape.
        set: A name for this dataset in the log.
        conditional_dropout: The probability of a single space instead of the caption.
        resolution: It chooses the image sizes, as in `get_aspect_buckets`.
        crop_jitter: Moves the crop by up to this many of the source's pixels from the centre, in buckets that are not
            square.
        seed: It decides the order. With -1, one is drawn at random.
        errors: An `ErrorBudget`, which says how many lost samples stop the run. Each worker counts its own items.

    Example:
        ```python
        from torch.utils.data import DataLoader

        from loaders import EveryDreamBatch, demo_folder

        dataset = EveryDreamBatch(demo_folder(), repeats=1, batch_size=4, resolution=256)
        batch = next(iter(DataLoader(dataset, batch_size=4)))
        assert batch["image"].shape == (4, 256, 256, 3)
        ```
    """

    def __init__(
        self,
        data_root: str | os.PathLike[str],
        repeats: float = 10,
        flip_p: float = 0.0,
        debug_level: int = 0,
        batch_size: int = 1,
        set: str = "train",
        conditional_dropout: float = 0.02,
        resolution: int = 512,
        crop_jitter: int = 20,
        seed: int = 555,
        *,
        errors: ErrorBudget = ErrorBudget(),
    ) -> None:
        instance("errors", errors, ErrorBudget)
        self.data_root = data_root
        self.debug_level = debug_level
        self.resolution = resolution
        self.batch_size = whole_number("batch_size", batch_size, limit=MAX_ROWS)
        if seed == -1:
            seed = secrets.randbelow(10_000)
        self.seed = whole_number("seed", seed, 0, MAX_SEED)
        if not number("repeats", repeats, 0):
            raise SettingError("repeats must be above 0")
        crop = EveryDreamCrop(flip=number("flip_p", flip_p, 0, 1), jitter=whole_number("crop_jitter", crop_jitter, 0))
        captions = _WholeFile(missing="empty", dropout=number("conditional_dropout", conditional_dropout, 0, 1))
        square = Size(*get_aspect_buckets(resolution)[0])
        recipe = Recipe(
            square,
            SIGNED_FLOATS,
            EveryDreamBuckets(resolutions=[resolution]),
            crop=crop,
            errors=errors,
            captions=captions,
            workers=default_workers(),
        )
        self._feed = build(Source(data_root, layout="everydream", repeats=repeats), recipe)
        arrangement = self._feed.builder.arrangement
        self._plan = Plan(arrangement, self.batch_size, shuffle=True, drop_last=False, fill_last=True)
        self._progress = _Progress(len(self._plan), self.batch_size)
        self._last_order: _Order | None = None
        self.num_images = sum(len(bucket.samples) for bucket in arrangement.buckets)
        log.info("%s set: %d images, %d steps of %d", set, self.num_images, len(self._plan), self.batch_size)

    def __len__(self) -> int:
        return len(self._plan) * self.batch_size

    def __getitem__(self, i: int) -> dict[str, Any]:
        return self.__getitems__([i])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Returns several items, all from one epoch's order.

        DataLoader asks for a whole batch in this way, so a batch never straddles two orders.
        """
        positions = [checked_index(index, len(self)) for index in indices]
        order = self._order(self._progress.read(positions))
        items = []
        for index, position in zip(indices, positions):
            step, row = divmod(position, self.batch_size)
            batch = self._feed.one(order.samples.item(step, row), seed_of(index), order.buckets.item(step))
            caption = " " if batch.tensors["caption_dropped"].item() else batch.lists["caption"][0]
            items.append({"image": _channels_last(batch, save=self.debug_level > 2), "caption": caption})
        return items

    def set_epoch(self, epoch: int) -> None:
        """Chooses an epoch's order. Call it to resume, or if you leave epochs early.

        Args:
            epoch: The epoch's number, from 0.

        Example:
            ```python
            from loaders import EveryDreamBatch, demo_folder

            dataset = EveryDreamBatch(demo_folder(), batch_size=4)
            dataset.set_epoch(3)
            ```
        """
        self._progress.start(whole_number("epoch", epoch, 0))

    def _order(self, epoch: int) -> _Order:
        """Returns an epoch's order, which is kept until another is asked for."""
        order = self._last_order
        if order is None or order.epoch != epoch:
            order = _Order(epoch, *self._plan.table(Position(self.seed, epoch, 0)))
            self._last_order = order
        return order


class ImageTrainItem:
    """One of EveryDream's samples, whose picture is read when `hydrate` is called. The arguments become attributes.

    Args:
        image: The pixels, or None while they are not loaded. `hydrate` replaces them.
        caption: The caption.
        target_wh: The [width, height] to crop and resize to.
        pathname: The path of the image file.
        flip_p: The probability of mirroring left and right.

    Example:
        ```python
        from loaders import demo_folder
        from loaders.compat.everydream import ImageTrainItem

        item = ImageTrainItem(None, "a shape", [384, 192], str(demo_folder() / "0000.jpg"))
        assert item.hydrate().image.shape == (192, 384, 3)
        ```
    """

    def __init__(self, image: Any, caption: str, target_wh: Sequence[int], pathname: str, flip_p: float = 0.0) -> None:
        self.image = image
        self.caption = caption
        self.target_wh = target_wh
        self.pathname = pathname
        self.flip_p = flip_p

    def hydrate(self, crop: bool = False, save: bool = False, crop_jitter: int = 20) -> ImageTrainItem:
        """Sets `image` to a float32 (H, W, 3) array in -1 to 1, with a fresh crop and flip, and returns this item.

        Args:
            crop: It has no effect: the picture is always cropped to the shape of `target_wh`.
            save: Whether to save the crop as a PNG in `test/output`.
            crop_jitter: Moves the crop by up to this many of the source's pixels from the centre, unless it is square.
        """
        folder, name = os.path.split(os.path.abspath(self.pathname))
        table = SampleTable(Reader(folder), {"image": Strings([name])})
        recipe = Recipe(
            Size(height=self.target_wh[1], width=self.target_wh[0]),
            SIGNED_FLOATS,
            crop=EveryDreamCrop(flip=self.flip_p, jitter=crop_jitter),
            captions=_WholeFile(missing="empty"),
        )
        batch = build(table, recipe).one(0, seed_of(None))
        self.image = _channels_last(batch, save)
        return self


class DataLoaderMultiAspect:
    """Sorts a folder's images into EveryDream's buckets, and lists them as `ImageTrainItem`s.

    Args:
        data_root: The folder of images, as in `EveryDreamBatch`.
        seed: It decides the order. With -1, one is drawn at random.
        debug_level: It has no effect, since files that cannot be used are always reported.
        batch_size: The number of consecutive items that have one shape.
        flip_p: Each item's probability of mirroring left and right.
        resolution: It chooses the image sizes, as in `get_aspect_buckets`.

    Example:
        ```python
        from loaders import demo_folder
        from loaders.compat.everydream import DataLoaderMultiAspect

        items = DataLoaderMultiAspect(demo_folder(), batch_size=2).get_all_images()
        assert items[0].target_wh == items[1].target_wh
        ```
    """

    def __init__(
        self,
        data_root: str | os.PathLike[str],
        seed: int = 555,
        debug_level: int = 0,
        batch_size: int = 1,
        flip_p: float = 0.0,
        resolution: int = 512,
    ) -> None:
        self._dataset = EveryDreamBatch(data_root, 1, flip_p, debug_level, batch_size, resolution=resolution, seed=seed)
        self._flip_p = flip_p

    def get_all_images(self) -> list[ImageTrainItem]:
        """Returns the items, not yet loaded, in whole batches of one shape. Repeats fill each bucket's last batch."""
        builder = self._dataset._feed.builder
        (table,) = builder.catalog.tables
        text = builder.field(Text)
        order = self._dataset._order(epoch=0)
        items = []
        for bucket, samples in zip(order.buckets, order.samples):
            height, width = builder.arrangement.buckets[bucket].shape
            for sample in samples.tolist():
                caption = "".join(text.variants((0, table, sample)))  # It has one, or none.
                items.append(ImageTrainItem(None, caption, [width, height], table.first_path(sample), self._flip_p))
        return items


def _channels_last(batch: Batch, save: bool) -> np.ndarray:
    """Returns a batch's one image as (H, W, 3). With `save`, it also writes that as a PNG to look at."""
    pixels = np.ascontiguousarray(batch.tensors["image"].numpy()[0].transpose(1, 2, 0))
    if save:
        _DEBUG_FOLDER.mkdir(parents=True, exist_ok=True)
        name = batch.lists["key"][0].replace("/", "_")
        levels = np.rint((pixels + 1) * 127.5).astype(np.uint8)
        Image.fromarray(levels).save(_DEBUG_FOLDER / f"{name}.png")
    return pixels
