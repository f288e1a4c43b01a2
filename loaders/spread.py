"""Spreads a one-off job over this machine's workers, or over a Ray cluster."""

from __future__ import annotations

import contextlib
import itertools
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Callable, Generator, Sequence, TypeVar

from loaders.errors import LoaderError, SettingError

Item = TypeVar("Item")
Result = TypeVar("Result")

_RETRIES = 5  # of a task whose worker dies


def spread_locally(
    work: Callable[[Item], Result], items: Sequence[Item], workers: int, processes: bool
) -> Generator[Result, None, None]:
    """Results in order. Processes are used only where they can be forked, which asks nothing of the user's script."""
    pool: Executor
    if processes and workers > 1 and sys.platform == "linux" and not multiprocessing.current_process().daemon:
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _follow_parent, (os.getpid(),))
    else:
        pool = ThreadPoolExecutor(max(1, workers))
    results: Any = pool.map(work, items)
    try:
        with pool, contextlib.closing(results):
            yield from results
    except BrokenProcessPool:
        raise LoaderError("a worker process died, perhaps for lack of memory; run again to go on from there") from None


def spread_on_ray(
    work: Callable[[Any, Item], Result], shared: Any, items: Sequence[Item], address: str, gpus: int = 0
) -> Generator[Result, None, None]:
    """`work(shared, item)` for each item, in order. It may run twice, if its worker dies."""
    ray = _connected(address)
    remote, sent = ray.remote(num_gpus=gpus, max_retries=_RETRIES)(_run), ray.put(shared)
    tasks = (remote.remote(work, sent, item) for item in items)
    running = list(itertools.islice(tasks, 4 * int(ray.cluster_resources().get("CPU", 1)) or 1))
    try:
        while running:
            result, error = ray.get(running[0])
            if error is not None:
                raise error
            running = [*running[1:], *itertools.islice(tasks, 1)]
            yield result
    except ray.exceptions.RayError as error:
        raise LoaderError(f"a task on Ray failed: {str(error).strip().splitlines()[-1]}") from error
    finally:
        for task in running:
            ray.cancel(task)


def _run(work: Callable[[Any, Any], Any], shared: Any, item: Any) -> tuple[Any, LoaderError | None]:
    try:
        return work(shared, item), None
    except LoaderError as error:  # returned, so that it arrives as itself
        return None, error


def _connected(address: str) -> Any:
    try:
        import ray
    except ImportError as error:
        raise SettingError("a Ray cluster needs the 'ray' extra: pip install '.[ray]'") from error
    if not ray.is_initialized():
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise SettingError(f"cannot reach a Ray cluster at {address!r}: {str(error).splitlines()[0]}") from error
    return ray


def _follow_parent(parent: int) -> None:
    """Ends at once on Ctrl-C, and when the parent is killed: an orphan would keep its locks."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=watch, daemon=True).start()
