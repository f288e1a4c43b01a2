"""Opening large datasets, beside release ec51e6a. Exits with 1 if a target is missed.

python -m benchmarks.tables [--only dataset parquet folder indexed] [--rounds 3]

Each opening runs in a fresh process, and the two versions take turns. It needs the `bench` extra, and about 6 GB of
temporary space.
"""

from __future__ import annotations

import argparse
import importlib
import os
import statistics
import sys
import tempfile
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from benchmarks.harness import Build, in_fresh_process, library_versions, private_peak, spread, verdict
from benchmarks.release import CHECKOUT, NOISE, unpack_release
from benchmarks.workloads import package

SHARDS = 10
ROWS = 1_000_000
PAIRS = 200_000
INDEXED = 10_000_000


class Work(NamedTuple):
    title: str
    write: Build  # It takes a folder before its own arguments.
    samples: int
    target: float


WORK = {
    "dataset": Work(
        "a million rows of a Dataset, joined and filtered", Build("benchmarks.tables:write_rows"), ROWS // 2, 4
    ),
    "parquet": Work("the same as Parquet, indexing included", Build("benchmarks.tables:write_rows"), ROWS // 2, 4),
    "folder": Work("a folder of 200,000 pairs", Build("benchmarks.opening:write_pairs", PAIRS), PAIRS, 1 - NOISE),
    "indexed": Work(
        "ten million indexed samples, to the first batch",
        Build("benchmarks.changes:write_shards", INDEXED),
        INDEXED,
        1 - NOISE,
    ),
}


def write_rows(folder: Path) -> None:
    """Writes the same rows as shards and as a `Dataset`, and their scores in another order."""
    import datasets
    import numpy as np
    import pyarrow.parquet

    from benchmarks import shard_data

    datasets.disable_progress_bars()
    shard_data.tiny_parquet(folder / "shards", 1, ROWS // SHARDS)
    rows = pyarrow.parquet.read_table(folder / "shards/00000.parquet")
    shards = [rows.append_column("id", [[f"{n:02d}{row:09d}" for row in range(len(rows))]]) for n in range(SHARDS)]
    for number, shard in enumerate(shards):
        pyarrow.parquet.write_table(shard, folder / f"shards/{number:05d}.parquet", 1000)
    whole = pyarrow.concat_tables(shards)
    datasets.Dataset(whole, fingerprint="tiny").save_to_disk(folder / "dataset")
    order = np.random.default_rng(0).permutation(ROWS)
    scores = pyarrow.table({"id": whole["id"].take(order), "score": order % 10 + 0.5})
    pyarrow.parquet.write_table(scores, folder / "scores.parquet")


def open_loader(loaders: Any, name: str, folder: Path, scratch: str) -> Any:
    joined = {"key": "id", "join": folder / "scores.parquet", "where": {"score": (5, None)}, "columns": ["score"]}
    if name == "dataset":
        return loaders.Loader(loaders.Source(sys.modules["datasets"].load_from_disk(folder / "dataset"), **joined), 1)
    if name == "parquet":
        return loaders.Loader(loaders.Source(folder / "shards", shards=loaders.Shards(index=scratch), **joined), 1)
    if name == "folder":
        return loaders.Loader(folder, 1)
    loader = loaders.Loader(f"{folder}/{{000..099}}/00000.parquet", 256, image_size=64, buckets=True, dtype="uint8")
    next(iter(loader))
    return loader


def opening(code: Path, name: str, folder: Path) -> tuple[float, float]:
    """Returns the seconds after the imports, and the most private megabytes that the process gained."""
    loaders = package(code)
    for module in ("loaders.loader", "datasets"):
        importlib.import_module(module)
    with tempfile.TemporaryDirectory() as scratch, private_peak() as peak:
        start = perf_counter()
        loader = open_loader(loaders, name, folder, scratch)
        seconds = perf_counter() - start
    if loader.samples != WORK[name].samples:
        raise RuntimeError(f"{code} found {loader.samples:,} of {WORK[name].samples:,} samples")
    return seconds, peak[0] / 1e6


def compare(name: str, folder: Path, release: Path, rounds: int) -> list[bool]:
    work = WORK[name]
    in_fresh_process(Build(work.write.function, folder, *work.write.arguments))
    calls = [Build("benchmarks.tables:opening", code, name, folder) for code in (release, CHECKOUT)]
    for call in calls if name == "indexed" else ():  # Each version makes its index.
        in_fresh_process(call)
    runs = [list(map(in_fresh_process, calls)) for _ in range(rounds)]
    print(f"\n{work.title}")
    for label, own in zip(("release", "now"), zip(*runs)):
        seconds, megabytes = map(list, zip(*own))
        print(f"  {label:<8}{spread(seconds, 2)} s, {spread(megabytes, 0)} MB")
    speed = statistics.median(before[0] / now[0] for before, now in runs)
    memory = statistics.median(now[1] / before[1] for before, now in runs)
    return [
        verdict("speed over the release", speed, work.target),
        verdict("memory over the release", memory, 1 + NOISE, at_most=True),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=WORK, nargs="+", default=WORK)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(f"{os.cpu_count()} CPUs, median of {args.rounds} rounds\n{library_versions()}")
    results = []
    with tempfile.TemporaryDirectory() as code:
        release = unpack_release(Path(code))
        for name in args.only:
            with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
                os.environ["XDG_CACHE_HOME"] = cache
                results += compare(name, Path(folder), release, args.rounds)
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
