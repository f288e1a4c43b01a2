"""Our loader in each of the states that is measured. Only public names are used, so that any version will do."""

from __future__ import annotations

import itertools
import logging
import os
import shutil
from pathlib import Path
from typing import Any, Iterator

from benchmarks.harness import BATCH_SIZE, TEXT_LEN, WORKERS
from loaders import Crop, Loader, Source, get_data

logging.getLogger("loaders").setLevel(logging.ERROR)  # Every new cache would state its size.


def loader(source: Any, size: int, batch_size: int = BATCH_SIZE, **changes: Any) -> Loader:
    settings = {"image_size": size, "dtype": "uint8", "tokenizer": "simple", "text_len": TEXT_LEN, "workers": WORKERS}
    settings.update(changes)
    return Loader(source, batch_size, **settings)


def with_kernel(routines: str, folder: Path, size: int) -> Loader:
    os.environ["LOADERS_KERNEL"] = routines
    return loader(folder, size)


def fill_cache(folder: Path, size: int, cache: Path) -> None:
    loader(folder, size, cache=cache).prepare()


def of_kind(kind: str, source: Path, size: int, cache: Path) -> Any:
    """Returns the loader for one of `benchmarks.release`'s cases."""
    if kind == "get_data":
        configs = {"input_folder": source, "batch_size": BATCH_SIZE, "text_seq_len": TEXT_LEN, "byteio": True}
        configs.update(truncate_captions=True, dataloader_workers=WORKERS, device="cpu")
        return get_data(configs, None, size)
    if kind == "filling":
        return FirstEpochs(source, size, cache)
    if kind == "first cached epoch":
        return FirstEpochs(source, size, cache, keep_cache=True)
    if kind == "pairs":
        return loader(Source(source, images={"image": "target", "source": "source"}), size)
    changes = {
        "plain": {},
        "random crops": {"crop": Crop(scale=(0.08, 1), ratio=(3 / 4, 4 / 3), flip=0.5)},
        "buckets": {"buckets": True, "crop": Crop(jitter=20, flip=0.5)},
        "float32": {"dtype": "float32", "value_range": (-1, 1)},
        "processes": {"processes": True},
        "cached": {"cache": cache},
        "cached crops": {"cache": cache, "crop": Crop(scale=(0.5, 1), flip=0.5)},
    }
    return loader(source, size, **changes[kind])


class FirstEpochs:
    """A loader whose every epoch is a new loader's first. Without `keep_cache`, each fills an empty cache."""

    def __init__(self, folder: Path, size: int, cache: Path, keep_cache: bool = False) -> None:
        self.folder = folder
        self.size = size
        self.cache = cache
        self.keep_cache = keep_cache
        self.after_epoch()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)

    def after_epoch(self) -> None:
        self.loader: Any = None  # This stops its workers.
        if not self.keep_cache:
            shutil.rmtree(self.cache, ignore_errors=True)
        self.loader = loader(self.folder, self.size, cache=self.cache)


class ColdEpochs:
    """A loader whose every epoch has a new loader and seed, so that none finds anything in the spool."""

    def __init__(self, path: Path, size: int) -> None:
        self.path = path
        self.size = size
        self.seeds = itertools.count()
        self.after_epoch()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)

    def after_epoch(self) -> None:
        self.loader = loader(self.path, self.size, seed=next(self.seeds))
