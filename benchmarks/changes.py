"""Continuing an epoch after a change, beside a fresh start. Exits with 1 if a target is missed.

python -m benchmarks.changes [--samples 10000000] [--rounds 3]

Ten million samples need about 4 GB of temporary space. In a small run, the batches' own memory misses the target.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from benchmarks import ours, shard_data
from benchmarks.harness import Build, in_fresh_process, private_peak, spread, verdict
from loaders.storage.user_cache import cache_folder

SHARDS = 100


class Setup(NamedTuple):
    shards: int = SHARDS
    size: int = 64
    batch_size: int = 256
    buckets: bool = True


# Before, after, and whether the old set's record is at hand.
CHANGES = {
    "a new shard, no buckets": (Setup(buckets=False), Setup(SHARDS + 1, buckets=False), True),
    "a new shard, no buckets, from the state alone": (Setup(buckets=False), Setup(SHARDS + 1, buckets=False), False),
    "a new shard": (Setup(), Setup(SHARDS + 1), True),
    "a new shard, from the state alone": (Setup(), Setup(SHARDS + 1), False),
    "a shard less": (Setup(SHARDS + 1), Setup(), True),
    "resolution and batch, from the state alone": (Setup(), Setup(size=96, batch_size=128), False),
}


def write_shards(folder: Path, samples: int) -> None:
    """Links to one file under one name share their part of the index, so only one is scanned."""
    shard_data.tiny_parquet(folder / "000", 1, samples // SHARDS)
    for shard in range(1, SHARDS + 1):
        (folder / f"{shard:03d}").mkdir()
        os.link(folder / "000/00000.parquet", folder / f"{shard:03d}/00000.parquet")


def loader_of(folder: Path, setup: Setup) -> Any:
    pattern = f"{folder}/{{000..{setup.shards - 1:03d}}}/00000.parquet"
    return ours.loader(pattern, setup.size, setup.batch_size, buckets=setup.buckets, tokenizer=None)


def half_way(folder: Path, setup: Setup) -> tuple[dict[str, Any], float]:
    """The state, and the seconds that the first `state_dict()` took."""
    loader = loader_of(folder, setup)
    start = perf_counter()
    return {**loader.state_dict(), "step": len(loader) // 2}, perf_counter() - start


def start_up(folder: Path, setup: Setup, state: dict[str, Any] | None) -> tuple[float, int]:
    """Seconds to the first batch, and the most private bytes gained until then."""
    with private_peak() as peak:
        start = perf_counter()
        loader = loader_of(folder, setup)
        if state:
            loader.load_state_dict(state, on_change="continue")
        batches = iter(loader)
        next(batches)
        seconds = perf_counter() - start
    return seconds, peak[0]


def measure(folder: Path, name: str, samples: int, rounds: int) -> list[bool]:
    before, after, has_record = CHANGES[name]
    records = cache_folder() / "sets"
    shutil.rmtree(records, ignore_errors=True)
    state, saving = in_fresh_process(Build("benchmarks.changes:half_way", folder, before))
    stored = sum(path.stat().st_size for path in records.iterdir())
    print(f"\n{name}\n  state of {len(json.dumps(state)):,} bytes; record of {stored:,}, written in {saving:.2f} s")
    fresh, continued = [], []
    for _ in range(rounds):
        if not has_record:
            shutil.rmtree(records, ignore_errors=True)
        fresh.append(in_fresh_process(Build("benchmarks.changes:start_up", folder, after, None)))
        continued.append(in_fresh_process(Build("benchmarks.changes:start_up", folder, after, state)))
    (base, _), (seconds, gained) = (map(list, zip(*runs)) for runs in (fresh, continued))
    print(f"  fresh start {spread(base, 2)} s, continuing {spread(seconds, 2)} s")
    return [
        verdict("over a fresh start", statistics.median(seconds) / statistics.median(base), 3, at_most=True),
        verdict("private bytes a sample, at the peak", max(gained) / samples, 100, at_most=True),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--samples", type=int, default=10_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        os.environ["XDG_CACHE_HOME"], folder = f"{name}/cache", Path(name, "shards")
        folder.mkdir()
        write_shards(folder, args.samples)
        for shards in (SHARDS, SHARDS + 1):
            seconds, _ = in_fresh_process(Build("benchmarks.changes:start_up", folder, Setup(shards), None))
            print(f"first opening of {shards} shards: {seconds:.0f} s", flush=True)
        results = [met for change in CHANGES for met in measure(folder, change, args.samples, args.rounds)]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
