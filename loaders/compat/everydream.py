"""EveryDream's `EveryDreamBatch`, and the classes beneath it."""

from __future__ import annotations

import logging
import os
import secrets
from pathlib import Path
from typing import Any, Sequence

import numpy as np
import torch
from PIL import Image

from loaders.building.build import build
from loaders.building.recipe import Recipe
from loaders.checks import number, whole_number
from loaders.compat.everydream_geometry import EveryDreamBuckets, EveryDreamCrop, get_aspect_buckets
from loaders.compat.items import SIGNED_FLOATS, checked_index, seed_of
from loaders.errors import SettingError
from loaders.fields.text import Text
from loaders.images.crop import Size
from loaders.parallel.cpus import default_workers
from loaders.plan.randomness import MAX_SEED
from loaders.plan.steps import Plan, Position
from loaders.running.builder import Batch
from loaders.sources.captions import Captions
from loaders.sources.index import Index, PathColumn
from loaders.sources.source import Source

__all__ = ["DataLoaderMultiAspect", "EveryDreamBatch", "ImageTrainItem", "get_aspect_buckets"]

log = logging.getLogger("loaders")

_DEBUG_FOLDER = Path("test", "output")


class _WholeFile(Captions):
    def variants(self, text: str) -> list[str]:
        return [text.strip()] if text.strip() else []


class EveryDreamBatch(torch.utils.data.Dataset):
    """Items are {"image": float32 (H, W, 3) array in -1..1, "caption": str}. Batch them in order, unshuffled.

    The order changes once every batch has been read, in whichever worker; `set_epoch` chooses it outright.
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
    ) -> None:
        self.data_root, self.debug_level, self.resolution = data_root, debug_level, resolution
        self.batch_size = whole_number("batch_size", batch_size)
        self.seed = secrets.randbelow(10_000) if seed == -1 else whole_number("seed", seed, 0, MAX_SEED)
        if not number("repeats", repeats, 0):
            raise SettingError("repeats must be above 0")
        crop = EveryDreamCrop(flip=number("flip_p", flip_p, 0, 1), jitter=whole_number("crop_jitter", crop_jitter, 0))
        captions = _WholeFile(missing="empty", dropout=number("conditional_dropout", conditional_dropout, 0, 1))
        side, buckets = get_aspect_buckets(resolution)[0][0], EveryDreamBuckets(resolutions=[resolution])
        recipe = Recipe(
            Size(side, side), SIGNED_FLOATS, buckets, crop=crop, captions=captions, workers=default_workers()
        )
        self._builder = build(Source(data_root, layout="everydream", repeats=repeats), recipe).builder
        arrangement = self._builder.arrangement
        self._plan = Plan(arrangement, self.batch_size, shuffle=True, drop_last=False, fill_last=True)
        # For each batch, the epoch in which it is next due. DataLoader's workers share it.
        self._due = torch.zeros(len(self._plan), dtype=torch.int32, device="cpu").share_memory_()
        self._drawn: tuple[int, tuple[np.ndarray, np.ndarray]] | None = None
        self.num_images = sum(len(bucket.samples) for bucket in arrangement.buckets)
        log.info("%s set: %d images, %d steps of %d", set, self.num_images, len(self._plan), self.batch_size)

    def __len__(self) -> int:
        return len(self._plan) * self.batch_size

    def __getitem__(self, i: int) -> dict[str, Any]:
        return self.__getitems__([i])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """DataLoader asks for a whole batch at once, so a batch never straddles two orders."""
        epoch = int(self._due.numpy().min())
        (buckets, samples), items = self._table(epoch), []
        for index in indices:
            step, row = divmod(checked_index(index, len(self)), self.batch_size)
            batch = self._builder.one(samples.item(step, row), seed_of(index), buckets.item(step))
            caption = " " if batch.tensors["caption_dropped"].item() else batch.lists["caption"][0]
            items.append({"image": _channels_last(batch, save=self.debug_level > 2), "caption": caption})
            if row == self.batch_size - 1:
                self._due.numpy()[step] = epoch + 1
        return items

    def set_epoch(self, epoch: int) -> None:
        """Needed to resume, and where a process reads only some of the batches."""
        self._due.numpy()[:] = whole_number("epoch", epoch, 0)

    def _table(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        drawn = self._drawn
        if drawn is None or drawn[0] != epoch:
            drawn = self._drawn = epoch, self._plan.table(Position(self.seed, epoch, 0))
        return drawn[1]


class ImageTrainItem:
    def __init__(self, image: Any, caption: str, target_wh: Sequence[int], pathname: str, flip_p: float = 0.0) -> None:
        self.image, self.caption, self.target_wh, self.pathname, self.flip_p = (
            image,
            caption,
            target_wh,
            pathname,
            flip_p,
        )

    def hydrate(self, crop: bool = False, save: bool = False, crop_jitter: int = 20) -> ImageTrainItem:
        """Loads `image`, with a fresh crop and flip at each call."""
        folder, name = os.path.split(os.path.abspath(self.pathname))
        index = Index(folder, {"image": PathColumn([name])}, PathColumn([""]))
        size, own_crop = (
            Size(self.target_wh[1], self.target_wh[0]),
            EveryDreamCrop(flip=self.flip_p, jitter=crop_jitter),
        )
        recipe = Recipe(size, SIGNED_FLOATS, crop=own_crop, captions=_WholeFile(missing="empty"))
        self.image = _channels_last(build(index, recipe).builder.one(0, seed_of(None)), save)
        return self


class DataLoaderMultiAspect:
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
        """Not yet loaded, and in an order that can be batched consecutively."""
        builder, items = self._dataset._builder, []
        (index,), text = builder.catalog.indexes, builder.field(Text)
        for bucket, samples in zip(*self._dataset._table(0)):
            height, width = builder.arrangement.buckets[bucket].shape
            for sample in samples.tolist():
                caption = "".join(text.variants((0, index, sample)))
                items.append(ImageTrainItem(None, caption, [width, height], index.key_path(sample), self._flip_p))
        return items


def _channels_last(batch: Batch, save: bool) -> np.ndarray:
    pixels = np.ascontiguousarray(batch.tensors["image"].numpy()[0].transpose(1, 2, 0))
    if save:
        _DEBUG_FOLDER.mkdir(parents=True, exist_ok=True)
        name = batch.lists["key"][0].replace("/", "_")
        Image.fromarray(np.rint((pixels + 1) * 127.5).astype(np.uint8)).save(_DEBUG_FOLDER / f"{name}.png")
    return pixels
