"""This checkout's time and memory to open large datasets, beside a baseline's. Exits with 1 if a bound is missed.

Each opening runs in a fresh process, and the two versions take turns. It needs the `bench` extra, and about 6 GB of
temporary space.
"""

from __future__ import annotations

import argparse
import importlib
import logging
import os
import statistics
import sys
import tempfile
import threading
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from benchmarks import command, versions
from benchmarks.command import at_least, at_most, spread
from benchmarks.harness import Call, in_fresh_process

ROWS = 1_000_000
PAIRS = 200_000
PAIRS_PER_FOLDER = 1000


class Case(NamedTuple):
    """One dataset, and the number of samples that a loader must find in it."""

    title: str
    samples: int
    gain_over_release: float | None = None


CASES = {
    "dataset": Case("a million rows of a Dataset, joined and filtered", ROWS // 2, 4),
    "parquet": Case("the same as Parquet, indexing included", ROWS // 2, 4),
    "folder": Case("a folder of 200,000 pairs", PAIRS),
}


class Opening(NamedTuple):
    """The time after the imports, and the most private memory that the process gained."""

    seconds: float
    megabytes: float


class MemoryWatch:
    """Reads this process's private memory every 5 ms, from its creation until `stop`."""

    def __init__(self) -> None:
        self._readings = [self._private_bytes()]
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def stop(self) -> float:
        """Returns the most megabytes that the process has gained."""
        self._stopped.set()
        peak = max(*self._readings, self._private_bytes())
        return (peak - self._readings[0]) / 1e6

    def _watch(self) -> None:
        while not self._stopped.wait(0.005):
            self._readings.append(self._private_bytes())

    @staticmethod
    def _private_bytes() -> int:
        _, _, rest = Path("/proc/self/status").read_text().partition("RssAnon:")
        return 1024 * int(rest.split()[0])


def write_pairs(folder: Path) -> None:
    """Writes empty files, since opening reads none."""
    for index in range(PAIRS):
        part = folder / f"part{index // PAIRS_PER_FOLDER:04d}"
        part.mkdir(exist_ok=True)
        for suffix in (".jpg", ".txt"):
            (part / f"{index:08d}{suffix}").touch()


def open_loader(name: str, folder: Path, index_folder: str) -> Any:
    from datasets import load_from_disk

    from loaders import Loader, Shards, Source

    joined = {"key": "id", "join": folder / "scores.parquet", "where": {"score": (5, None)}, "columns": ["score"]}
    if name == "dataset":
        return Loader(Source(load_from_disk(folder / "dataset"), **joined), 1)
    if name == "parquet":
        return Loader(Source(folder / "shards", shards=Shards(index=index_folder), **joined), 1)
    return Loader(folder, 1)


def measure(name: str, folder: Path) -> Opening:
    """Opens one case's dataset in this process."""
    logging.getLogger("loaders").setLevel(logging.ERROR)
    for module in ("loaders.loader", "datasets"):
        importlib.import_module(module)
    with tempfile.TemporaryDirectory() as index_folder:
        watch = MemoryWatch()
        start = perf_counter()
        loader = open_loader(name, folder, index_folder)
        opening = Opening(perf_counter() - start, watch.stop())
    if loader.samples != CASES[name].samples:
        raise RuntimeError(f"the loader found {loader.samples:,} of {CASES[name].samples:,} samples")
    return opening


def compare(name: str, folder: Path, base: Path, args: argparse.Namespace) -> list[bool]:
    """Prints one case's figures, and returns whether each bound is met."""
    if name == "folder":
        write_pairs(folder)
    else:
        in_fresh_process(Call("benchmarks.shard_data:write_scored_rows", folder, ROWS))
    call = Call("benchmarks.opening:measure", name, folder)
    openings: dict[str, list[Opening]] = {"base": [], "this": []}
    for _ in range(args.rounds):
        for label, checkout in (("base", base), ("this", versions.CHECKOUT)):
            openings[label].append(in_fresh_process(versions.with_code_of(checkout, call)))

    print(f"\n{CASES[name].title}")
    for label, runs in openings.items():
        seconds = spread([run.seconds for run in runs], 2)
        megabytes = spread([run.megabytes for run in runs], 0)
        print(f"  {label}: {seconds} s, {megabytes} MB")
    rounds = list(zip(openings["base"], openings["this"]))
    speed = statistics.median(old.seconds / new.seconds for old, new in rounds)
    memory = statistics.median(new.megabytes / old.megabytes for old, new in rounds)
    return [
        at_least("speed over base", speed, versions.speed_bound(args.base, CASES[name].gain_over_release)),
        at_most("memory over base", memory, 1 + versions.NOISE),
    ]


def main() -> int:
    parser = command.make_parser(__doc__, CASES, rounds=3)
    versions.add_base_flag(parser)
    args = parser.parse_args()
    command.print_setup(args.rounds)
    bounds_met = []
    with versions.baseline(args.base) as base:
        for name in args.only:
            with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
                os.environ["XDG_CACHE_HOME"] = cache
                bounds_met += compare(name, Path(folder), base, args)
    return command.exit_code(bounds_met)


if __name__ == "__main__":
    sys.exit(main())
