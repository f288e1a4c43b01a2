"""Runs loaders of every kind for a long time, over damaged files, abandoning iterators at random.

Memory, threads, open files and processes must stay flat, and a step must give the same bytes whenever it comes up.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import logging
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any, Callable

import psutil
import torch
import xxhash

from benchmarks import shard_data
from benchmarks.harness import WORKERS, verdict
from loaders import Crop, Loader, LoaderError, get_data

PHOTOS, DAMAGED_EVERY, EPOCHS = 400, 25, 2
LOOK_SECONDS = 10
HEAP, BLOCKS = "heap in use, MB", "Python's blocks, thousands"  # of the main process
MEMORY, MEMORY_GROWTH = "anonymous PSS, MB", 1.03  # mapped libraries are shared with whatever else is running


def write_datasets(coco: Path, scratch: Path) -> None:
    (scratch / "folder").mkdir()
    for number, photo in enumerate(sorted(coco.glob("*.jpg"))[:PHOTOS]):
        data = photo.read_bytes()
        spoiled = [data[: len(data) // 2], b"", b"<html>", data[:-300]][number // DAMAGED_EVERY % 4]
        (scratch / "folder" / photo.name).write_bytes(data if number % DAMAGED_EVERY else spoiled)
        shutil.copy(photo.with_suffix(".txt"), scratch / "folder")
    shard_data.pack_photos(scratch / "folder", scratch / "tars", scratch / "parquet", per_shard=100)


def heap_in_use() -> int:
    """By glibc's own count. What it has freed but not given back is resident, and is not in here."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = type("Fields", (ctypes.Structure,), {"_fields_": [("values", ctypes.c_size_t * 10)]})
    fields = mallinfo()
    return fields.values[4] + fields.values[7]  # in mapped blocks, and in the heaps


def sometimes_failing(image: Any) -> Any:
    if torch.rand(()) < 0.005:
        raise ValueError("a user's bug")
    return image.reduce(2)


def builders(scratch: Path) -> dict[str, Callable[[], Any]]:
    def loader(name: str, **more: Any) -> Callable[[], Any]:
        return lambda: Loader(
            scratch / name, 8, **{"image_size": 128, "tokenizer": "simple", "workers": WORKERS, **more}
        )

    configs = {"input_folder": scratch / "folder", "batch_size": 8, "text_seq_len": 80, "device": "cpu"}
    return {
        "threads": loader("folder", buckets=True, crop=Crop(scale=(0.5, 1), flip=0.5)),
        "no workers": loader("folder", workers=0),
        "transform": loader("folder", transform=sometimes_failing),
        "processes": loader("folder", transform=sometimes_failing, processes=True),
        "cache": loader("folder", cache=scratch / "cache"),
        "tars": loader("tars", buckets=True),
        "parquet": loader("parquet"),
        "get_data": lambda: get_data(configs, None, 128),
    }


class Soak:
    def __init__(self, scratch: Path) -> None:
        self.counts: Counter[str] = Counter()
        self._random, self._builders = random.Random(0), builders(scratch)
        self._loaders = {name: build() for name, build in self._builders.items()}
        self._digests: dict[tuple[str, int, int], int] = {}
        self._kept: dict[str, Any] = {}

    def one_pass(self) -> None:
        name = self._random.choice(list(self._loaders))
        loader = self._loaders[name]  # it lasts for the whole run, so whatever it leaks adds up
        if self._random.random() < 0.05:
            loader = self._builders[name]()
            self.counts["loaders built and dropped"] += 1
        epoch, first = self._random.randrange(EPOCHS), self._random.randrange(len(loader))
        loader.load_state_dict({**loader.state_dict(), "epoch": epoch, "step": first})
        batches = iter(loader)
        try:
            for step, batch in zip(range(first, first + self._random.randrange(12)), batches):
                digest = xxhash.xxh3_64_intdigest((batch["image"] if isinstance(batch, dict) else batch[1]).numpy())
                self.counts["steps"] += 1
                self.counts["steps that changed"] += self._digests.setdefault((name, epoch, step), digest) != digest
        except LoaderError as error:
            if not isinstance(error.__cause__, ValueError):
                raise
            self.counts["errors in a transform"] += 1
        fate = self._random.choice(("closed", "dropped", "kept until the next"))
        self.counts[f"iterators {fate}"] += 1
        if fate == "closed":
            batches.close()
        self._kept[name] = batches if fate == "kept until the next" else None

    def look(self) -> dict[str, float]:
        """With no iterator open. The garbage collector is not asked to help."""
        self._kept.clear()
        time.sleep(1.5)  # threads that fetch leave after a second
        totals: Counter[str] = Counter()
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess, OSError):
                rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
                totals[MEMORY] += int(rollup.partition("Pss_Anon:")[2].split()[0]) * 1024 // 10**6
                totals.update({"threads": process.num_threads(), "open files": process.num_fds(), "processes": 1})
        return {**totals, HEAP: heap_in_use() // 10**6, BLOCKS: sys.getallocatedblocks() // 1000}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coco", type=Path, required=True, help="pairs of .jpg and .txt")
    parser.add_argument("--minutes", type=float, default=20)
    args = parser.parse_args()
    if args.minutes < 1:
        parser.error("--minutes must be at least 1")
    logging.getLogger("loaders").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        write_datasets(args.coco, Path(scratch))
        soak, looks, start = Soak(Path(scratch)), [], time.monotonic()
        for number in range(1, int(args.minutes * 60 / LOOK_SECONDS) + 1):
            while time.monotonic() < start + number * LOOK_SECONDS:
                soak.one_pass()
            looks.append(soak.look())
    print(", ".join(f"{count:,} {what}" for what, count in sorted(soak.counts.items())))
    met = [verdict("steps that changed", soak.counts["steps that changed"], 0, at_most=True)]
    print("medians of each quarter of the run; the first warms up, so the last is held against the second")
    for name in looks[0]:
        quarters = [looks[len(looks) * part // 4 : len(looks) * (part + 1) // 4] for part in range(4)]
        medians = [statistics.median(look[name] for look in quarter) for quarter in quarters]
        limit = (
            medians[1] * MEMORY_GROWTH if name in (MEMORY, HEAP, BLOCKS) else max(look[name] for look in quarters[1])
        )
        met.append(verdict(f"{name} {medians}", medians[3], limit, at_most=True))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
