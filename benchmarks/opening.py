"""Opening a large folder, beside DALL-E's five recursive globs. Exits with 1 if a target is missed.

python -m benchmarks.opening
"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import statistics
import sys
import tempfile
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from time import perf_counter
from typing import Callable

from loaders import Loader

SIZES = (20_000, 200_000)
PAIRS_PER_FOLDER = 1000
TARGET = 2.0
LINEAR_WITHIN = 1.3  # per pair, over the smaller size; sorting and the CPU's caches cost a little


def five_globs(folder: Path) -> int:
    """What DALL-E's dataset does at construction."""
    texts = {path.stem: path for path in folder.glob("**/*.txt")}
    images = {path.stem: path for kind in ("png", "jpg", "jpeg", "bmp") for path in folder.glob(f"**/*.{kind}")}
    keys = list(images.keys() & texts.keys())
    return len({key: (images[key], texts[key]) for key in keys})


def ours(folder: Path) -> int:
    """A whole Loader: listing, layout detection, pairing and the plan."""
    return len(Loader(folder, 1))


def measure(opener: Callable[[Path], int], folder: Path, pairs: int, traced: bool) -> float:
    """Seconds, or the peak of bytes allocated."""
    if traced:
        tracemalloc.start()
    start = perf_counter()
    if (found := opener(folder)) != pairs:
        raise RuntimeError(f"{opener.__name__} found {found} of {pairs} pairs")
    return tracemalloc.get_traced_memory()[1] if traced else perf_counter() - start


def in_fresh_process(*arguments: object) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, *arguments).result()


def write_pairs(folder: Path, pairs: int) -> Path:
    """Empty files: neither side reads one."""
    for number in range(pairs):
        part = folder / f"part{number // PAIRS_PER_FOLDER:04d}"
        if number % PAIRS_PER_FOLDER == 0:
            part.mkdir(parents=True)
        for extension in ("jpg", "txt"):
            (part / f"{number:08d}.{extension}").touch()
    return folder


def verdict(words: str, met: bool) -> bool:
    print(f"{words}: {'met' if met else 'MISSED'}")
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    rounds, cases = parser.parse_args().rounds, list(itertools.product(SIZES, (five_globs, ours)))
    with tempfile.TemporaryDirectory() as scratch:
        folders = {pairs: write_pairs(Path(scratch, str(pairs)), pairs) for pairs in SIZES}
        peaks = {(pairs, opener): in_fresh_process(opener, folders[pairs], pairs, True) for pairs, opener in cases}
        runs = [
            [in_fresh_process(opener, folders[pairs], pairs, False) for pairs, opener in cases] for _ in range(rounds)
        ]
    seconds = dict(zip(cases, map(statistics.median, zip(*runs))))
    for (pairs, opener), times in zip(cases, zip(*runs)):
        spread = f"{seconds[pairs, opener]:.3f} s ({min(times):.3f} to {max(times):.3f})"
        print(f"{pairs:>8,} pairs, {opener.__name__:<11}{spread}, peak {peaks[pairs, opener] / 1e6:.1f} MB")
    small, large = SIZES
    ratio = seconds[large, five_globs] / seconds[large, ours]
    results = [verdict(f"{ratio:.2f}x the globs' speed, target {TARGET}x", ratio >= TARGET)]
    for name, figures in (("time", seconds), ("memory", peaks)):
        growth = figures[large, ours] / figures[small, ours]
        limit = LINEAR_WITHIN * large / small
        results.append(verdict(f"{name} grows {growth:.1f}x, target at most {limit:.0f}x", growth <= limit))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
