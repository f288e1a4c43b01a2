"""Our loader in each of the states that is measured."""

from __future__ import annotations

import json
import logging
import os
import shutil
from pathlib import Path
from typing import Any, Iterator

from benchmarks.harness import BATCH_SIZE, TEXT_LEN, WORKERS
from loaders import Loader, Source

LARGE_SET = 200_000

logging.getLogger("loaders").setLevel(logging.ERROR)  # every new cache would state its size


def loader(folder: Any, size: int, batch_size: int = BATCH_SIZE, **changes: Any) -> Loader:
    settings = {"image_size": size, "dtype": "uint8", "tokenizer": "simple", "text_len": TEXT_LEN, "workers": WORKERS}
    return Loader(folder, batch_size, **{**settings, **changes})


def with_kernel(routines: str, folder: Path, size: int) -> Loader:
    os.environ["LOADERS_KERNEL"] = routines
    return loader(folder, size)


def fill_cache(folder: Path, size: int, cache: Path) -> None:
    loader(folder, size, cache=cache).prepare()


def large_set(folder: Path, size: int, cache: Path) -> Loader:
    """The folder's pairs again and again. Its cache stays small enough for memory, but each record is a sample."""
    pairs = [(photo.name, photo.with_suffix(".txt").read_text().splitlines()) for photo in sorted(folder.glob("*.jpg"))]
    lines = [json.dumps({"image": name, "caption": captions}) + "\n" for name, captions in pairs]
    manifest = cache.with_name("large.jsonl")
    manifest.write_text("".join(lines * (LARGE_SET // len(lines))))
    return loader(Source(manifest, root=folder), size, 16, cache=cache)


class FirstEpochs:
    """Every epoch is a new loader's first. Unless the cache is `kept`, it fills an empty one."""

    def __init__(self, folder: Path, size: int, cache: Path, kept: bool = False) -> None:
        self.arguments, self.cache, self.kept = (folder, size), cache, kept
        self.after_epoch()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)

    def after_epoch(self) -> None:
        self.loader: Any = None  # This stops its workers.
        if not self.kept:
            shutil.rmtree(self.cache, ignore_errors=True)
        self.loader = loader(*self.arguments, cache=self.cache)
