"""Times loaders in turns, each in a fresh process of its own.

Sharing a process skews the result: how often the stock loader's workers fault in memory depends on what the process
had allocated before it forked them. This module imports no loader and no torch, whose pages would count as shared.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib
import itertools
import multiprocessing
import os
import platform
import statistics
import threading
import time
from concurrent.futures import ProcessPoolExecutor, wait
from importlib import metadata
from pathlib import Path
from time import perf_counter
from typing import Any, Iterator, NamedTuple

import psutil

WORKERS = 2
BATCH_SIZE = 20  # divides both folders into an even number of batches, so neither stock worker idles at the end
TEXT_LEN = 80
TURN_SECONDS = 1.5  # shared machines change speed within seconds, and all loaders should meet the same changes
_LIBRARIES = (
    "torch",
    "torchvision",
    "pillow",
    "zlib-ng",
    "simplejpeg",
    "spdl",
    "nvidia-dali-cuda130",
    "nvidia-dali-cuda120",
)

_loader: Any = None
_batches: Iterator[Any] = iter(())  # what is left of its epoch


class Build:
    """A call that makes a loader. `function` is "module:name", so that only the measuring process imports it."""

    def __init__(self, function: str, *arguments: Any, **keywords: Any) -> None:
        self.function, self.arguments, self.keywords = function, arguments, keywords

    def __call__(self) -> Any:
        return self.imported()(*self.arguments, **self.keywords)

    def imported(self) -> Any:
        module, _, name = self.function.partition(":")
        return getattr(importlib.import_module(module), name)


class Epoch(NamedTuple):
    rate: float
    per_cpu_second: float


def start_run(
    description: str, parts: tuple[str, ...], rounds: int = 5, **options: dict[str, Any]
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--coco", type=Path, required=True, help="pairs of .jpg and .txt, about 640x480")
    parser.add_argument("--photos", type=Path, required=True, help="pairs of .jpg and .txt, about 3000x2000")
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    for name, details in options.items():
        parser.add_argument(f"--{name}", **details)
    args = parser.parse_args()
    print(f"{os.cpu_count()} CPUs, {WORKERS} workers, batches of {BATCH_SIZE}, median of {args.rounds} rounds")
    print(library_versions())
    return args


def library_versions() -> str:
    versions = [f"Python {platform.python_version()}"]
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    return ", ".join(versions)


def spread(values: list[float], digits: int = 1) -> str:
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def verdict(what: str, value: float, target: float, at_most: bool = False) -> bool:
    met = value <= target if at_most else value >= target
    bound = "at most" if at_most else "at least"
    print(f"  {what}: {value:,.2f}, target {bound} {target:,g}: {'met' if met else 'MISSED'}", flush=True)
    return met


def compare(title: str, builders: dict[str, Any], rounds: int) -> dict[str, float]:
    """Prints each loader's samples/s, and returns its ratio to the first one's."""
    rates = {name: [epoch.rate for epoch in runs] for name, runs in interleaved(builders, rounds).items()}
    first = statistics.median(next(iter(rates.values())))
    ratios = {name: statistics.median(runs) / first for name, runs in rates.items()}
    print(f"\n{title}")
    for name, runs in rates.items():
        print(f"  {name:<24}{spread(runs):>32} samples/s, {ratios[name]:.2f}x", flush=True)
    return ratios


def ratios(turns: list[Epoch], others: list[Epoch]) -> list[float]:
    """Round by round."""
    return [turn.rate / other.rate for turn, other in zip(turns, others)]


def interleaved(
    builders: dict[str, Any], rounds: int, seconds: float | None = None, warm_up: float | None = None
) -> dict[str, list[Epoch]]:
    """A turn lasts `seconds`, or else one epoch. An untimed epoch, or `warm_up` seconds, first start the workers.

    A loader is frozen between its turns, so one that works ahead gains nothing from the pause and disturbs no other.
    """
    names = list(builders)
    epochs: dict[str, list[Epoch]] = {name: [] for name in names}
    with contextlib.ExitStack() as stack:
        hosts = {name: stack.enter_context(_host()) for name in names}
        for building in [hosts[name].pool.submit(_build, builders[name]) for name in names]:
            building.result()
        for name in names:
            hosts[name].turn(warm_up)
            if seconds:  # so that it is as far ahead at the start of its first turn as at the end
                hosts[name].turn(seconds / 3)
        for turn in range(rounds):
            for name in itertools.islice(itertools.cycle(names), turn, turn + len(names)):
                epochs[name].append(hosts[name].turn(seconds))
    return epochs


def in_fresh_process(call: Build) -> Any:
    with _host() as host:
        return host.run(call)


def first_batch_seconds(builder: Build, rounds: int) -> list[float]:
    """From the start of construction, after the imports."""
    with _host() as host:
        return [host.run(_first_batch, builder) for _ in range(rounds)]


def peak_memory(builder: Build, epochs: int = 1) -> list[float]:
    """Each epoch's highest PSS in MB, summed over the loader's processes, with no other loader running."""
    peaks = []
    with _host() as host:
        host.run(_build, builder)
        for _ in range(epochs):
            epoch, peak = host.pool.submit(_epoch), 0
            while True:
                peak = max(peak, sum(_each(host.family(), lambda process: process.memory_full_info().pss)))
                if wait([epoch], 0.1).done:
                    break
            epoch.result()
            peaks.append(peak / 1e6)
    return peaks


@contextlib.contextmanager
def private_peak() -> Iterator[list[int]]:
    """Yields a list that afterwards holds the most private bytes that this process gained meanwhile."""

    def private_bytes() -> int:
        return 1024 * int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0])

    def watch() -> None:
        while not done.wait(0.005):
            readings.append(private_bytes())

    readings, done, peak = [private_bytes()], threading.Event(), []
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peak
    finally:
        done.set()
    peak.append(max(*readings, private_bytes()) - readings[0])


class _Host:
    def __init__(self, pool: ProcessPoolExecutor) -> None:
        self.pool = pool
        self._process = psutil.Process(self.run(os.getpid))

    def run(self, function: Any, *arguments: Any) -> Any:
        return self.pool.submit(function, *arguments).result()

    def family(self) -> list[psutil.Process]:
        return [self._process, *self._process.children(recursive=True)]

    def turn(self, seconds: float | None = None) -> Epoch:
        _each(self.family(), psutil.Process.resume)
        epoch = self.run(_for_seconds, seconds) if seconds else self.run(_epoch)
        _each(self.family(), psutil.Process.suspend)
        return epoch


@contextlib.contextmanager
def _host() -> Iterator[_Host]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        host = _Host(pool)
        try:
            yield host
        finally:
            _each(host.family(), psutil.Process.resume)
            host.run(_drop)


def _each(processes: list[psutil.Process], action: Any) -> list[Any]:
    results = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            results.append(action(process))
    return results


def _build(builder: Any) -> None:
    global _loader
    multiprocessing.set_start_method(None, force=True)  # workers start as they would in a user's script
    _loader = builder()


def _drop() -> None:
    global _loader, _batches
    _batches = iter(())
    getattr(_loader, "terminate", lambda: None)()
    _loader = None


def _first_batch(builder: Build) -> float:
    _drop()
    builder.imported()
    gc.collect()
    start = perf_counter()
    _build(builder)
    batches = iter(_loader)
    next(batches)
    return perf_counter() - start


def _cpu_seconds() -> float:
    children = psutil.Process().children(recursive=True)
    return time.process_time() + sum(_each(children, lambda child: sum(child.cpu_times()[:2])))


def _samples_in(batch: Any) -> int:
    return len(batch["image"] if isinstance(batch, dict) else batch[1])


def _epoch() -> Epoch:
    cpu, start = _cpu_seconds(), perf_counter()
    samples = sum(map(_samples_in, _loader))
    epoch = Epoch(samples / (perf_counter() - start), samples / (_cpu_seconds() - cpu))
    getattr(_loader, "after_epoch", lambda: None)()
    return epoch


def _for_seconds(seconds: float) -> Epoch:
    """Goes on where the last turn stopped. Starting an epoch is timed, and `after_epoch` is not."""
    global _batches
    cpu, start, samples, batches = _cpu_seconds(), perf_counter(), 0, 0
    # Workers finish their batches at about the same time, so a turn takes the same number from each.
    while perf_counter() - start < seconds or batches % getattr(_loader, "batches_at_once", WORKERS):
        batch = next(_batches, None)
        if batch is not None:
            samples, batches = samples + _samples_in(batch), batches + 1
            continue
        if hasattr(_loader, "after_epoch"):
            paused_cpu, paused = _cpu_seconds(), perf_counter()
            _loader.after_epoch()
            cpu, start = cpu + _cpu_seconds() - paused_cpu, start + perf_counter() - paused
        _batches = iter(_loader)
    return Epoch(samples / (perf_counter() - start), samples / (_cpu_seconds() - cpu))
