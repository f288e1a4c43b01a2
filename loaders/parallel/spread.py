"""Spreads a one-off job over this machine's workers."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Callable, Generator, Sequence

from loaders.errors import LoaderError
from loaders.parallel.pool import Item, Result, map_in_order


def spread_locally(
    work: Callable[[Item], Result], items: Sequence[Item], workers: int, processes: bool
) -> Generator[Result, None, None]:
    """Results in order. Processes are used only where they can be forked, which asks nothing of the user's script."""
    if not (processes and workers > 1 and sys.platform == "linux" and not multiprocessing.current_process().daemon):
        yield from map_in_order(work, items, workers)
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _follow_parent, (os.getpid(),))
    results: Any = pool.map(work, items)
    try:
        with pool, contextlib.closing(results):
            yield from results
    except BrokenProcessPool:
        raise LoaderError("a worker process died, perhaps for lack of memory; run again to go on from there") from None


def _follow_parent(parent: int) -> None:
    """Ends at once on Ctrl-C, and when the parent is killed: an orphan would keep its locks."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=watch, daemon=True).start()
