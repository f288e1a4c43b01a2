"""Times loaders in turns, each in a fresh process of its own.

Sharing a process skews the result: how often the stock loader's workers fault in memory depends on what the process
had allocated before it forked them. This module imports no loader and no torch, whose pages would count as shared.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor, wait
from time import perf_counter
from typing import Any, Callable, Iterator, NamedTuple

import psutil

WORKERS = 2
BATCH_SIZE = 20  # divides both folders into an even number of batches, so neither stock worker idles at the end
TEXT_LEN = 80
TURN_SECONDS = 1.5  # shared machines change speed within seconds, and all loaders should meet the same changes

# In a measuring process: its loader, and what is left of that loader's epoch.
_loader: Any = None
_batches: Iterator[Any] = iter(())


class Call:
    """A call for a measuring process to make. `function` is "module:name", so that only that process imports it.

    If it returns a loader, that may have an untimed `after_epoch()`, and a number of `batches_at_once`.
    """

    def __init__(self, function: str, *arguments: Any, **keywords: Any) -> None:
        self.function = function
        self.arguments = arguments
        self.keywords = keywords

    def __call__(self) -> Any:
        return self.import_function()(*self.arguments, **self.keywords)

    def import_function(self) -> Callable[..., Any]:
        module, _, name = self.function.partition(":")
        return getattr(importlib.import_module(module), name)


class Turn(NamedTuple):
    """The samples that a loader gave in each second of wall time, and of CPU time."""

    rate: float
    per_cpu_second: float


def take_turns(
    loaders: dict[str, Call], rounds: int, seconds: float | None = None, warm_up: float | None = None
) -> dict[str, list[Turn]]:
    """Returns each loader's turn in each round. A turn lasts `seconds`, or else one epoch.

    An untimed epoch, or `warm_up` seconds, first start the workers. A loader is frozen between its turns, so one that
    works ahead gains nothing from the pause and disturbs no other.
    """
    names = list(loaders)
    turns: dict[str, list[Turn]] = {name: [] for name in names}
    with contextlib.ExitStack() as stack:
        hosts = {name: stack.enter_context(_start_host()) for name in names}
        builds = [hosts[name].pool.submit(_build_loader, loaders[name]) for name in names]
        for build in builds:
            build.result()
        for host in hosts.values():
            host.take_turn(warm_up)
            if seconds:  # Then it is as far ahead at the start of its first turn as at the end.
                host.take_turn(seconds / 3)
        for round_index in range(rounds):
            first = round_index % len(names)
            for name in names[first:] + names[:first]:
                turns[name].append(hosts[name].take_turn(seconds))
    return turns


def in_fresh_process(call: Call) -> Any:
    """Returns the call's result."""
    with _start_host() as host:
        return host.run(call)


def first_batch_seconds(loader: Call, rounds: int) -> list[float]:
    """Returns each round's time from the start of construction, after the imports, to the first batch."""
    with _start_host() as host:
        return [host.run(_time_first_batch, loader) for _ in range(rounds)]


def peak_megabytes(loader: Call, epochs: int = 1) -> float:
    """Returns the highest PSS in so many epochs, summed over the loader's processes, with no other loader running."""
    peak = 0
    with _start_host() as host:
        host.run(_build_loader, loader)
        for _ in range(epochs):
            epoch = host.pool.submit(_time_epoch)
            while True:
                peak = max(peak, host.pss_bytes())
                if wait([epoch], 0.1).done:
                    break
            epoch.result()
    return peak / 1e6


class _Host:
    """A measuring process, which holds one loader."""

    def __init__(self, pool: ProcessPoolExecutor) -> None:
        self.pool = pool
        self._process = psutil.Process(self.run(os.getpid))

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.pool.submit(function, *arguments).result()

    def take_turn(self, seconds: float | None) -> Turn:
        self.resume()
        turn = self.run(_time_for, seconds) if seconds else self.run(_time_epoch)
        _map_living(psutil.Process.suspend, self._family())
        return turn

    def resume(self) -> None:
        _map_living(psutil.Process.resume, self._family())

    def pss_bytes(self) -> int:
        return sum(_map_living(lambda process: process.memory_full_info().pss, self._family()))

    def _family(self) -> list[psutil.Process]:
        return [self._process, *self._process.children(recursive=True)]


@contextlib.contextmanager
def _start_host() -> Iterator[_Host]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        host = _Host(pool)
        try:
            yield host
        finally:
            host.resume()
            host.run(_drop_loader)


def _map_living(action: Callable[[psutil.Process], Any], processes: list[psutil.Process]) -> list[Any]:
    """Returns the action's result for each process that has not ended."""
    results = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            results.append(action(process))
    return results


# The rest runs in a measuring process.


def _build_loader(loader: Call) -> None:
    global _loader
    multiprocessing.set_start_method(None, force=True)  # Workers start as they would in a user's script.
    _loader = loader()


def _drop_loader() -> None:
    global _loader, _batches
    _batches = iter(())
    if hasattr(_loader, "terminate"):
        _loader.terminate()
    _loader = None


def _cpu_seconds() -> float:
    """Returns the CPU time of this process and its workers."""

    def seconds_of(process: psutil.Process) -> float:
        times = process.cpu_times()
        return times.user + times.system

    children = psutil.Process().children(recursive=True)
    return time.process_time() + sum(_map_living(seconds_of, children))


def images_of(batch: Any) -> Any:
    """Returns the images of a dict, or of a pair of tokens and images."""
    return batch["image"] if isinstance(batch, dict) else batch[1]


class _Stopwatch:
    """Measures wall time and CPU time from its creation."""

    def __init__(self) -> None:
        self._cpu_start = _cpu_seconds()
        self._start = perf_counter()

    def seconds(self) -> float:
        return perf_counter() - self._start

    def run_untimed(self, function: Callable[[], None]) -> None:
        cpu_paused = _cpu_seconds()
        paused = perf_counter()
        function()
        self._cpu_start += _cpu_seconds() - cpu_paused
        self._start += perf_counter() - paused

    def turn(self, samples: int) -> Turn:
        return Turn(samples / self.seconds(), samples / (_cpu_seconds() - self._cpu_start))


def _time_first_batch(loader: Call) -> float:
    _drop_loader()
    loader.import_function()
    gc.collect()
    start = perf_counter()
    _build_loader(loader)
    batches = iter(_loader)  # It is kept, so that stopping its workers is not timed.
    next(batches)
    return perf_counter() - start


def _time_epoch() -> Turn:
    stopwatch = _Stopwatch()
    samples = sum(map(len, map(images_of, _loader)))
    turn = stopwatch.turn(samples)
    if hasattr(_loader, "after_epoch"):
        _loader.after_epoch()
    return turn


def _time_for(seconds: float) -> Turn:
    """Takes batches for this long, from where the last turn stopped. Starting an epoch is timed."""
    global _batches
    # Workers finish their batches at about the same time, so a turn takes the same number from each.
    batches_at_once = getattr(_loader, "batches_at_once", WORKERS)
    samples = 0
    batches = 0
    stopwatch = _Stopwatch()
    while stopwatch.seconds() < seconds or batches % batches_at_once:
        batch = next(_batches, None)
        if batch is None:
            if hasattr(_loader, "after_epoch"):
                stopwatch.run_untimed(_loader.after_epoch)
            _batches = iter(_loader)
        else:
            samples += len(images_of(batch))
            batches += 1
    return stopwatch.turn(samples)
