"""Spreads a one-off job over this machine's threads or processes. Results come in order."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Callable, Generator, Iterable, Sequence

from tqdm import tqdm

from loaders import system
from loaders.errors import LoaderError
from loaders.parallel.ordered import Item, Result, in_order
from loaders.parallel.threads import Pool

_TASKS_AHEAD = 8  # for each thread


def on_threads(work: Callable[[Item], Result], items: Iterable[Item], count: int) -> Generator[Result, None, None]:
    """Yields `work(item)` for each item, from `count` threads, or from one if that is 0."""
    with contextlib.closing(Pool(max(1, count))) as pool:
        start = functools.partial(pool.submit, work)
        yield from in_order(items, start, pool.result, lambda ahead, _: len(ahead) < _TASKS_AHEAD * pool.count)


def with_progress_bar(
    work: Callable[[Item], Result],
    items: Sequence[Item],
    threads: int,
    label: str,
    per_task: int = 64,
    delay: float = 1,
) -> Generator[Result, None, None]:
    """Yields `work(item)` for each of many quick items, which threads take `per_task` at a time.

    On a terminal, a progress bar appears after `delay` seconds.
    """
    tasks = (items[start : start + per_task] for start in range(0, len(items), per_task))
    progress = tqdm(desc=label, total=len(items), leave=False, disable=None, delay=delay)
    results_by_task = on_threads(lambda task: list(map(work, task)), tasks, threads)
    with progress, contextlib.closing(results_by_task):
        for results in results_by_task:
            yield from results
            progress.update(len(results))


def spread_locally(
    work: Callable[[Item], Result], items: Sequence[Item], workers: int, processes: bool
) -> Generator[Result, None, None]:
    """Yields `work(item)` for each item, from threads or from processes.

    Processes are used only where they can be forked, which asks nothing of the user's script.
    """
    can_fork = system.FORKS_SAFELY and not multiprocessing.current_process().daemon
    if not (processes and workers > 1 and can_fork):
        yield from on_threads(work, items, workers)
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _follow_parent, (os.getpid(),))
    results: Any = pool.map(work, items)
    try:
        with pool, contextlib.closing(results):
            yield from results
    except BrokenProcessPool:
        raise LoaderError("a worker process died, perhaps for lack of memory; run again to go on from there") from None


def _follow_parent(parent: int) -> None:
    """Makes this process end at once on Ctrl-C, and when its parent is killed. An orphan would keep its locks."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=watch, daemon=True).start()
