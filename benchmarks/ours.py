"""Our loader in each of the states that is measured."""

from __future__ import annotations

import logging
import os
import shutil
from pathlib import Path
from typing import Any, Iterator

from benchmarks.harness import BATCH_SIZE, TEXT_LEN, WORKERS
from loaders import Loader

logging.getLogger("loaders").setLevel(logging.ERROR)  # every new cache would state its size


def loader(folder: Path, size: int, batch_size: int = BATCH_SIZE, **changes: Any) -> Loader:
    settings = {"image_size": size, "dtype": "uint8", "tokenizer": "simple", "text_len": TEXT_LEN, "workers": WORKERS}
    return Loader(folder, batch_size, **{**settings, **changes})


def with_kernel(routines: str, folder: Path, size: int) -> Loader:
    os.environ["LOADERS_KERNEL"] = routines
    return loader(folder, size)


def fill_cache(folder: Path, size: int, cache: Path) -> None:
    loader(folder, size, cache=cache).prepare()


class FirstEpochs:
    """Every epoch fills an empty cache."""

    def __init__(self, folder: Path, size: int, cache: Path) -> None:
        self.arguments, self.cache = (folder, size), cache
        self.after_epoch()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)

    def after_epoch(self) -> None:
        shutil.rmtree(self.cache, ignore_errors=True)
        self.loader = loader(*self.arguments, cache=self.cache)
