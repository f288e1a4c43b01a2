"""TiM's `T2IDatasetMS` and `T2ILoader`."""

from __future__ import annotations

import logging
import os
import re
from typing import Any, Sequence

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

from loaders.building.build import build
from loaders.building.recipe import Recipe
from loaders.checks import MAX_WORKERS, instance, one_of, whole_number
from loaders.compat.configs import read_setting, required_setting
from loaders.compat.items import SIGNED_FLOATS, checked_index, seed_of
from loaders.compat.records import open_records
from loaders.compat.tim_order import get_packed_batch_sampler, get_train_sampler
from loaders.errors import DatasetError
from loaders.images.crop import Crop, Size, whole_picture
from loaders.images.pillow import rgb_pixels
from loaders.images.render import Target, render_pixels
from loaders.plan.arrangement import Arrangement, sort_into_buckets
from loaders.running.budget import ErrorBudget, budget_of_share
from loaders.sources.captions import Captions
from loaders.sources.listing import existing_folder
from loaders.sources.pack_list import read_pack_list
from loaders.sources.tables.read import read_json_lines

__all__ = [
    "T2IDatasetMS",
    "T2ILoader",
    "bucket_collate_fn",
    "get_packed_batch_sampler",
    "get_train_sampler",
    "resize_arr",
]

log = logging.getLogger("loaders")

_SIDE_STEP = 32
_BUCKET = re.compile(r"(?:.*-)?\s*(\d{1,5})\s*x\s*(\d{1,5})\s*")  # It ends in height x width.


class T2IDatasetMS(torch.utils.data.Dataset):
    """TiM's dataset of pictures that are each resized, without cropping, to the size in their record.

    An item is a dict of "image", a float32 (3, H, W) tensor in -1 to 1, and "caption". Items are numbered as the
    records are, not counting blank lines. A damaged sample is replaced by one of its size.

    Args:
        root_dir: The folder where the images' paths start.
        packed_json: A JSON file with a list of batches, each a list of the numbers of records that have one size.
        jsonl_dir: The JSON Lines file of records. Each has "image_file"; "captions", of which one is drawn; and
            "bucket", such as "512-400x650". That ends in height x width, which are rounded down to multiples of 32.
        errors: An `ErrorBudget`, which says how many lost samples stop the run. Each worker counts its own items.

    Attributes:
        packed_dataset (list[list[int]]): The batches in `packed_json`.

    Raises:
        DatasetError: A record is malformed, or a batch names an unknown record or records of different sizes.

    Example:
        ```python
        from loaders import T2IDatasetMS

        # Each line is like {"image_file": "000.jpg", "captions": ["a fox"], "bucket": "256-200x330"}.
        dataset = T2IDatasetMS("photos/", "batches.json", "records.jsonl")
        assert dataset[0]["image"].shape == (3, 192, 320)
        ```
    """

    def __init__(
        self,
        root_dir: str | os.PathLike[str],
        packed_json: str | os.PathLike[str],
        jsonl_dir: str | os.PathLike[str],
        *,
        errors: ErrorBudget = ErrorBudget(),
    ) -> None:
        instance("errors", errors, ErrorBudget)
        self.root_dir = root_dir
        columns = read_json_lines(jsonl_dir)
        sizes = [_bucket_size(cell, columns.name_row(row)) for row, cell in enumerate(columns["bucket"].texts())]
        table = open_records(columns, {"image": "image_file"}, "captions", existing_folder(root_dir))
        self.packed_dataset = read_pack_list(packed_json, table)
        _check_batches(self.packed_dataset, sizes, os.fspath(packed_json))

        bucket_sizes = sorted(set(sizes))
        bucket_of_size = {size: bucket for bucket, size in enumerate(bucket_sizes)}
        self._buckets = np.array([bucket_of_size[size] for size in sizes])  # each record's
        recipe = Recipe(
            sizes[0],
            SIGNED_FLOATS,
            crop=Crop(stretch=True, interpolation="bicubic"),
            errors=errors,
            captions=Captions(missing="empty"),
            arrangement=Arrangement(sort_into_buckets(np.arange(len(table)), self._buckets, bucket_sizes)),
        )
        self._feed = build(table, recipe)

    def __len__(self) -> int:
        return len(self._buckets)

    def __getitem__(self, idx: int) -> dict[str, Any]:
        record = checked_index(idx, len(self))
        batch = self._feed.one(record, seed_of(idx), self._buckets.item(record))
        return {"image": batch.tensors["image"][0], "caption": batch.lists["caption"][0]}


def bucket_collate_fn(batch: Sequence[dict[str, Any] | None]) -> dict[str, Any]:
    """Joins items of `T2IDatasetMS` into a dict of "image", a (B, 3, H, W) tensor, and "caption", a list.

    Args:
        batch: Items of one size. Any that is None is left out, with a warning.

    Raises:
        DatasetError: No item is left.

    Example:
        ```python
        from loaders import T2IDatasetMS, bucket_collate_fn

        dataset = T2IDatasetMS("photos/", "batches.json", "records.jsonl")
        batch = bucket_collate_fn([dataset[number] for number in dataset.packed_dataset[0]])
        assert len(batch["image"]) == len(batch["caption"])
        ```
    """
    items = [item for item in batch if item is not None]
    if not items:
        raise DatasetError(f"none of this batch's {len(batch)} items holds an image")
    if len(items) < len(batch):
        log.warning("leaving out %d of a batch's %d items, which are None", len(batch) - len(items), len(batch))
    return {"image": torch.stack([item["image"] for item in items]), "caption": [item["caption"] for item in items]}


def resize_arr(pil_image: Image.Image, height: int, width: int) -> Image.Image:
    """Returns a whole picture resized with the bicubic filter, as a PIL RGB image.

    Args:
        pil_image: The picture.
        height: The result's height in pixels.
        width: The result's width in pixels.

    Example:
        ```python
        from PIL import Image

        from loaders.compat.tim import resize_arr

        assert resize_arr(Image.new("RGB", (640, 480)), height=64, width=96).size == (96, 64)
        ```
    """
    whole = whole_picture(Size(pil_image.height, pil_image.width))
    planes = render_pixels(rgb_pixels(pil_image), whole, Target.fresh(Size(height, width)), "bicubic")
    return Image.fromarray(np.dstack(tuple(planes)))


class T2ILoader:
    """Builds TiM's dataset and its `DataLoader` from a config.

    Args:
        data_config: A nested namespace or mapping. `data_type` must be "image_ms". `dataset` holds the three arguments
            of `T2IDatasetMS`. `dataloader` may hold `num_workers`, which is 0 by default, and `batch_size`, which only
            gets a warning if the listed batches all have another size. `error_budget` is as in `get_data`.

    Attributes:
        train_dataset (T2IDatasetMS): The dataset.

    Example:
        ```python
        from loaders import T2ILoader

        files = {"root_dir": "photos/", "packed_json": "batches.json", "jsonl_dir": "records.jsonl"}
        data = T2ILoader({"data_type": "image_ms", "dataset": files})
        loader = data.train_dataloader(rank=0, world_size=1, global_batch_size=2, max_steps=5, resume_steps=0, seed=0)
        assert len(list(loader)) == 5

        assert data.train_len() == len(data.train_dataset)
        assert data.val_dataloader() is None and data.test_dataloader() is None
        ```
    """

    def __init__(self, data_config: Any) -> None:
        self.data_type = one_of("data_type", read_setting(data_config, "data_type"), ["image_ms"])
        workers = read_setting(data_config, "dataloader.num_workers", 0)
        self.num_workers = whole_number("num_workers", workers, 0, limit=MAX_WORKERS)
        self.batch_size = read_setting(data_config, "dataloader.batch_size")
        names = ("root_dir", "packed_json", "jsonl_dir")
        files = [required_setting(data_config, f"dataset.{name}") for name in names]
        self.train_dataset = T2IDatasetMS(*files, errors=budget_of_share(read_setting(data_config, "error_budget")))

    def train_len(self) -> int:
        """Returns the number of records."""
        return len(self.train_dataset)

    def train_dataloader(
        self, rank: int, world_size: int, global_batch_size: int, max_steps: int, resume_steps: int, seed: int | None
    ) -> DataLoader:
        """Returns a torch `DataLoader` of one rank's batches, in TiM's own order.

        Do not pass it to `accelerator.prepare`, which would divide it among the ranks again.

        Args:
            rank: This process's number, from 0.
            world_size: The number of ranks.
            global_batch_size: The samples that you expect in a step, over all ranks. The listed batches decide, and
                there is a warning if they all have another size.
            max_steps: The step at which the run ends.
            resume_steps: The number of steps that were already taken.
            seed: It decides the order and the choice of captions. None counts as 0.
        """
        batches = self.train_dataset.packed_dataset
        sampler = get_packed_batch_sampler(batches, rank, world_size, max_steps, resume_steps, seed)
        lengths = set(map(len, batches))
        step_sizes = {length * world_size for length in lengths}
        if self.batch_size is not None and lengths != {self.batch_size}:
            _log_unused_size("dataloader.batch_size", self.batch_size, world_size, lengths)
        if global_batch_size is not None and step_sizes != {global_batch_size}:
            _log_unused_size("global_batch_size", global_batch_size, world_size, lengths)
        return DataLoader(
            self.train_dataset,
            batch_sampler=sampler,
            collate_fn=bucket_collate_fn,
            num_workers=self.num_workers,
            pin_memory=True,
        )

    def val_dataloader(self) -> None:
        """Returns None, since TiM has no validation set."""
        return None

    def test_dataloader(self) -> None:
        """Returns None, since TiM has no test set."""
        return None


def _bucket_size(cell: object, location: str) -> Size:
    """Returns the size that a record's "bucket" states, rounded down. `location` names the record in an error."""
    if isinstance(cell, str) and (match := _BUCKET.fullmatch(cell)):
        height, width = (int(side) // _SIDE_STEP * _SIDE_STEP for side in match.groups())
        if height and width:
            return Size(height, width)
    raise DatasetError(
        f'{location}: "bucket" must be height x width, such as "512-400x650", '
        f"with sides of at least {_SIDE_STEP}, not {cell!r:.80}"
    )


def _check_batches(batches: list[list[int]], sizes: list[Size], path: str) -> None:
    """Raises DatasetError if a batch in the file at `path` has records of different sizes."""
    for batch, records in enumerate(batches):
        for record in records:
            if sizes[record] != sizes[records[0]]:
                raise DatasetError(
                    f"{path}, batch {batch}: record {records[0]} is {tuple(sizes[records[0]])} "
                    f"but record {record} is {tuple(sizes[record])}, so they cannot be stacked"
                )


def _log_unused_size(setting: str, value: int, world_size: int, lengths: set[int]) -> None:
    """Logs that the listed batches overrule a setting. It warns only if some other value would fit them all."""
    level = logging.WARNING if len(lengths) == 1 else logging.INFO
    message = "%s is %s, but the packed list decides: each of %d ranks gets %d to %d samples a step"
    log.log(level, message, setting, value, world_size, min(lengths), max(lengths))
