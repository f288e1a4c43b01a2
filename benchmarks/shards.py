"""Shards beside WebDataset, from S3, and at ten million samples. Exits with 1 if a target is missed.

python -m benchmarks.shards --coco DIR --photos DIR

It needs the `bench` extra, SeaweedFS's weed on the PATH, and 6 GB of temporary space.
"""

from __future__ import annotations

import itertools
import os
import statistics
import sys
import tempfile
from pathlib import Path
from time import perf_counter
from typing import Any, Iterator

from benchmarks import ours, shard_data
from benchmarks.harness import Build, compare, in_fresh_process, spread, start_run, verdict
from loaders import Shards, Source
from tests.servers import OneEpoch, Proxy, SeaweedFs, storage_options

DELAY = 0.03
RANKS = 4
LARGE_SHARD = 100_000


def from_store(url: str | Path, port: int, **changes: Any) -> Any:
    """A local path ignores the port."""
    return ours.loader(Source(url, shards=Shards(storage=storage_options(port))), 256, **changes)


class ColdEpochs:
    """Every epoch has a new loader, so none finds anything in the disk cache."""

    def __init__(self, url: str | Path, port: int) -> None:
        self.arguments, self.seeds = (url, port), itertools.count()
        self.after_epoch()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)

    def after_epoch(self) -> None:
        self.loader = from_store(*self.arguments, seed=next(self.seeds))


def compare_local(coco: Path, tars: Path, parquet: Path, rounds: int) -> list[bool]:
    builders = {"WebDataset": Build("benchmarks.with_webdataset:webdataset_loader", tars, 256)}
    for name, path in {"tars": tars, "Parquet": parquet, "folder": coco}.items():
        builders[f"Loader, {name}"] = Build("benchmarks.shards:ColdEpochs", path, 0)
    ratios = compare("coco -> 256 px", builders, rounds)
    return [
        verdict("tars over WebDataset", ratios["Loader, tars"], 2),
        verdict("tars over our folder", ratios["Loader, tars"] / ratios["Loader, folder"], 0.95),
    ]


def compare_remote(server: SeaweedFs, url: str, rounds: int) -> bool:
    with Proxy(server.port) as quick, Proxy(server.port, DELAY) as slow:
        proxies = {"no delay": quick, f"{1000 * DELAY:.0f} ms a request": slow}
        builders = {name: Build("benchmarks.shards:ColdEpochs", url, proxy.port) for name, proxy in proxies.items()}
        return verdict("with the delay", list(compare("coco tars from S3", builders, rounds).values())[1], 0.8)


def count_bytes(server: SeaweedFs, url: str, folder: Path) -> list[bool]:
    print(f"\nbytes that {RANKS} ranks fetch from {url} in an epoch, over the dataset's")
    met = []
    for buckets, target in ((False, 1.2), (True, 1.5)):
        with Proxy(server.port) as proxy:
            settings = {"buckets": buckets, "world_size": RANKS, "device": OneEpoch()}
            ranks = [from_store(url, proxy.port, rank=n, **settings) for n in range(RANKS)]
            proxy.sent.clear()
            samples = sum(len(batch["key"]) for rank in ranks for batch in rank)
            share = sum(proxy.sent) / sum(path.stat().st_size for path in folder.iterdir())
            what = f"buckets={buckets}, {samples:,} rows in {len(proxy.sent):,} requests"
            met.append(verdict(what, share, target, at_most=True))
    return met


def start_up(pattern: str, buckets: bool, resume: bool) -> tuple[float, int]:
    """Seconds to the first batch, and the private bytes gained by then."""

    def private() -> int:
        return 1024 * int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0])

    before, start = private(), perf_counter()
    loader = ours.loader(pattern, 64, buckets=buckets, tokenizer=None)
    if resume:
        loader.load_state_dict({**loader.state_dict(), "step": len(loader) - 99})
    batches = iter(loader)
    next(batches)
    return perf_counter() - start, private() - before


def compare_sizes(folder: Path, rounds: int) -> list[bool]:
    shard_data.tiny_parquet(folder, 100, LARGE_SHARD)
    patterns, met = {1: f"{folder}/0000?.parquet", 10: f"{folder}/*.parquet"}, []
    for millions in (10, 1):
        seconds, _ = in_fresh_process(Build("benchmarks.shards:start_up", patterns[millions], False, False))
        print(f"\nfirst opening of {millions} million samples: {seconds:.0f} s", flush=True)
    for buckets, resume in itertools.product((False, True), repeat=2):
        runs: dict[int, list[tuple[float, int]]] = {millions: [] for millions in patterns}
        for _, (millions, pattern) in itertools.product(range(rounds), patterns.items()):
            runs[millions].append(in_fresh_process(Build("benchmarks.shards:start_up", pattern, buckets, resume)))
        small, large = ([seconds for seconds, _ in each] for each in runs.values())
        print(f"buckets={buckets}, resume={resume}: {spread(small, 2)} s, then {spread(large, 2)} s")
        met.append(verdict("ten million over one", statistics.median(large) / statistics.median(small), 12, True))
        met.append(verdict("private bytes a sample", max(gained for _, gained in runs[10]) / 1e7, 100, True))
    return met


def compare_shuffles(folder: Path, batch_size: int = 64) -> bool:
    shard_data.tiny_tars(folder, 40, 2000)
    theirs = in_fresh_process(Build("benchmarks.with_webdataset:shards_in_batches", folder, batch_size, Shards.window))
    own = [len({key.partition("/")[0] for key in batch["key"]}) for batch in ours.loader(folder, 8, batch_size)]
    uniform = 40 * (1 - (39 / 40) ** batch_size)
    print(f"\ndistinct shards, of 40, in a batch of {batch_size}, with {Shards.window:,} samples being mixed")
    print(f"  WebDataset {spread(theirs, 0)}, Loader {spread(own, 0)}; a uniform shuffle averages {uniform:.0f}")
    return verdict("mean over WebDataset's", statistics.mean(own) / statistics.mean(theirs), 1)


def main() -> int:
    args = start_run(__doc__, ("local", "s3", "index", "shuffle"))
    results = []
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ.update(XDG_CACHE_HOME=name, AWS_EC2_METADATA_DISABLED="true")
        tars, parquet = scratch / "tars", scratch / "parquet"
        if {"local", "s3"} & set(args.only):
            shard_data.pack_photos(args.coco, tars, parquet)
        if "local" in args.only:
            results += compare_local(args.coco, tars, parquet, args.rounds)
        if "s3" in args.only:
            (scratch / "server").mkdir()
            server = SeaweedFs(scratch / "server")
            try:
                urls = {folder: server.upload(folder, folder.name) for folder in (tars, parquet)}
                results.append(compare_remote(server, urls[tars], args.rounds))
                results += [met for folder, url in urls.items() for met in count_bytes(server, url, folder)]
            finally:
                server.stop()
        if "shuffle" in args.only:
            results.append(compare_shuffles(scratch / "tiny"))
        if "index" in args.only:
            results += compare_sizes(scratch / "large", args.rounds)
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
