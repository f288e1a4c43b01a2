"""One pass over many files, on threads, with a progress bar."""

from __future__ import annotations

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, Sequence, TypeVar

import torch
from threadpoolctl import ThreadpoolController
from tqdm import tqdm

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_in_threads(
    work: Callable[[Item], Result],
    items: Sequence[Item],
    threads: int,
    label: str,
    per_task: int = 64,
    delay: float = 1,
) -> list[Result]:
    """The bar appears after `delay` seconds, on a terminal."""
    results: list[Result] = []
    pool = ThreadPoolExecutor(max(1, threads), initializer=use_one_core, initargs=(openmp(),))
    with pool, tqdm(desc=label, total=len(items), leave=False, disable=None, delay=delay) as progress:
        tasks = range(0, len(items), per_task)
        parts: Any = pool.map(lambda start: list(map(work, items[start : start + per_task])), tasks)
        with contextlib.closing(parts):  # cancels the waiting tasks on an error or Ctrl-C
            for part in parts:
                results += part
                progress.update(len(part))
    return results


@functools.lru_cache(maxsize=None)
def openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


def use_one_core(controller: ThreadpoolController) -> None:
    """For a worker thread, which would otherwise start a whole team of OpenMP threads."""
    # torch.set_num_threads() is process-wide, but OpenMP's own limit is per thread. torch overwrites it at a thread's
    # first call, so make that call first.
    torch.get_num_threads()
    controller.limit(limits=1)
