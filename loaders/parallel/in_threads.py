"""One pass over many files, on threads, with a progress bar."""

from __future__ import annotations

import contextlib
from typing import Callable, Generator, Sequence

from tqdm import tqdm

from loaders.parallel.pool import Item, Result, map_in_order


def map_in_threads(
    work: Callable[[Item], Result],
    items: Sequence[Item],
    threads: int,
    label: str,
    per_task: int = 64,
    delay: float = 1,
) -> Generator[Result, None, None]:
    """Results in order. The bar appears after `delay` seconds, on a terminal."""
    tasks = (items[start : start + per_task] for start in range(0, len(items), per_task))
    progress = tqdm(desc=label, total=len(items), leave=False, disable=None, delay=delay)
    with progress, contextlib.closing(map_in_order(lambda task: list(map(work, task)), tasks, threads)) as parts:
        for part in parts:
            yield from part
            progress.update(len(part))
