"""The most that a loader can get from a cache."""

from __future__ import annotations

import mmap
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Iterator

import numpy as np

from benchmarks.harness import BATCH_SIZE, WORKERS


class GatherOnly:
    """Copies shuffled batches of prepared pixels out of a memory map."""

    def __init__(self, folder: Path, size: int) -> None:
        count, row_bytes = len(list(folder.glob("*.jpg"))), 3 * size * size
        with tempfile.TemporaryFile() as file:
            for _ in range(count):
                file.write(np.random.bytes(row_bytes))
            file.flush()
            self.pixels = np.memmap(file, np.uint8, "r", shape=(count, row_bytes))
        # On page boundaries: at malloc's offset of 16 bytes, memcpy is six times slower on some AMD processors.
        pages = (mmap.mmap(-1, BATCH_SIZE * row_bytes) for _ in range(WORKERS))
        self.batches = [np.frombuffer(each, np.uint8).reshape(BATCH_SIZE, -1) for each in pages]

    def __iter__(self) -> Iterator[tuple[None, np.ndarray]]:
        order = np.random.permutation(len(self.pixels) // BATCH_SIZE * BATCH_SIZE)
        with ThreadPoolExecutor(WORKERS) as pool:
            list(pool.map(self._gather, [iter(order.reshape(-1, BATCH_SIZE))] * WORKERS, self.batches))
        yield None, order

    def _gather(self, steps: Iterator[np.ndarray], batch: np.ndarray) -> None:
        for samples in steps:
            np.take(self.pixels, samples, 0, batch, "clip")  # "raise" would copy twice
