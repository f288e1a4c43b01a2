"""A `datasets.Dataset`, further columns, and filters and joins at a million rows. Exits with 1 if a target is missed.

python -m benchmarks.records --coco DIR --photos DIR

It needs the `bench` extra, and temporary space for a copy of coco.
"""

from __future__ import annotations

import os
import statistics
import sys
import tempfile
from pathlib import Path
from time import perf_counter
from typing import Any

import datasets
import numpy as np
import pyarrow.parquet

from benchmarks import ours, shard_data
from benchmarks.harness import TURN_SECONDS, Build, in_fresh_process, interleaved, ratios, spread, start_run, verdict
from loaders import Shards, Source

SIZE = 256
EXTRA_COLUMNS = {
    "label": lambda n: n % 1000,
    "year": lambda n: 1990 + n % 35,
    "views": lambda n: n * n,
    "aesthetic": lambda n: n % 100 / 10,
    "similarity": lambda n: n % 7 / 7,
    "watermark": lambda n: n % 3 / 3,
    "is_safe": lambda n: n % 9 > 0,
    "box": lambda n: [n, n, 2.5 * n, 3.5 * n],
    "url": lambda n: f"https://example.com/{n}.jpg",
    "tags": lambda n: ["photo", "outdoors", "colour"][: n % 4],
}
SHARDS = 10  # in the large set; the small one is its first shard
SMALL_RUNS = 3

datasets.disable_progress_bars()


def save_photos(photos: Path, folder: Path) -> None:
    """With all of each photo's captions, as the folder has them."""
    paths = sorted(photos.glob("*.jpg"))
    cells = {name: list(map(value, range(len(paths)))) for name, value in EXTRA_COLUMNS.items()}
    cells["image"] = [{"bytes": path.read_bytes(), "path": path.name} for path in paths]
    cells["caption"] = [path.with_suffix(".txt").read_text().splitlines() for path in paths]
    datasets.Dataset.from_dict(cells).cast_column("image", datasets.Image()).save_to_disk(folder)


def from_dataset(folder: Path, columns: list[str]) -> Any:
    return ours.loader(Source(datasets.load_from_disk(folder), columns=columns), SIZE)


def compare_rates(coco: Path, folder: Path, rounds: int) -> list[bool]:
    save_photos(coco, folder)
    builders = {
        "with_transform": Build("benchmarks.with_datasets:transformed_loader", folder, SIZE),
        "Loader, folder": Build("benchmarks.ours:loader", coco, SIZE),
        "Loader, Dataset": Build("benchmarks.records:from_dataset", folder, []),
        "with ten columns": Build("benchmarks.records:from_dataset", folder, list(EXTRA_COLUMNS)),
    }
    turns = interleaved(builders, rounds, TURN_SECONDS, warm_up=2 * TURN_SECONDS)
    print(f"\ncoco -> {SIZE} px")
    for name, own in turns.items():
        print(f"  {name:<24}{spread([turn.rate for turn in own]):>32} samples/s")

    def ratio(name: str, other: str) -> float:
        return statistics.median(ratios(turns[name], turns[other]))

    return [
        verdict("Dataset over our folder", ratio("Loader, Dataset", "Loader, folder"), 0.9),
        verdict("Dataset over with_transform", ratio("Loader, Dataset", "with_transform"), 3),
        verdict("ten columns' cost in %", 100 * (1 - ratio("with ten columns", "Loader, Dataset")), 5, at_most=True),
    ]


def write_large_set(folder: Path, per_shard: int) -> None:
    """The same rows as shards and as a `Dataset`, whole and a tenth, with their scores in another order."""
    shard_data.tiny_parquet(folder, 1, per_shard)
    rows, tables = pyarrow.parquet.read_table(folder / "00000.parquet"), []
    for shard in range(SHARDS):
        tables.append(rows.append_column("id", [[f"{shard:02d}{row:09d}" for row in range(per_shard)]]))
        pyarrow.parquet.write_table(tables[-1], folder / f"{shard:05d}.parquet", 1000)
    for count in (1, SHARDS):
        table, order = pyarrow.concat_tables(tables[:count]), np.random.default_rng(0).permutation(count * per_shard)
        datasets.Dataset(table, fingerprint="tiny").save_to_disk(folder / f"dataset-{count}")
        scores = pyarrow.table({"id": table["id"].take(order), "score": order % 10 + 0.5})
        pyarrow.parquet.write_table(scores, folder / f"scores-{count}.parquet")


def opening_seconds(kind: str, folder: Path, count: int, per_shard: int) -> float:
    """Shards are indexed anew each time."""
    with tempfile.TemporaryDirectory(dir=folder) as index:
        settings = {"key": "id", "join": folder / f"scores-{count}.parquet", "where": {"score": (5, None)}}
        start = perf_counter()
        if kind == "shards":
            rows, settings["shards"] = f"{folder}/0000[0-{count - 1}].parquet", Shards(index=index)
        else:
            rows = datasets.load_from_disk(folder / f"dataset-{count}")
        loader = ours.loader(Source(rows, columns=["score"], **settings), 8, 1, tokenizer=None)
        seconds = perf_counter() - start
    if len(loader) != count * per_shard // 2:
        raise SystemExit(f"the filter should keep half of {count * per_shard:,} rows, and kept {len(loader):,}")
    return seconds


def small_then_large(kind: str, folder: Path, per_shard: int) -> tuple[list[float], float]:
    """The small set's first opening pays for the imports, and its median leaves that out."""
    small = [opening_seconds(kind, folder, 1, per_shard) for _ in range(SMALL_RUNS)]
    return small, opening_seconds(kind, folder, SHARDS, per_shard)


def compare_sizes(folder: Path, rows: int) -> list[bool]:
    per_shard, met = rows // SHARDS // 10 * 10, []
    write_large_set(folder, per_shard)
    print(f"\nopening, joining and filtering {per_shard:,} rows, and then {SHARDS * per_shard:,}")
    for kind in ("Dataset", "shards"):
        small, large = in_fresh_process(Build("benchmarks.records:small_then_large", kind, folder, per_shard))
        print(f"  {kind}: {spread(small, 2)} s, then {large:.2f} s")
        met.append(verdict("the large over the small", large / statistics.median(small), 12, at_most=True))
    return met


def main() -> int:
    args = start_run(__doc__, ("rates", "sizes"), 7, rows={"type": int, "default": 1_000_000, "help": "the large size"})
    results = []
    with tempfile.TemporaryDirectory() as name:
        os.environ["XDG_CACHE_HOME"] = name
        if "rates" in args.only:
            results += compare_rates(args.coco, Path(name, "coco"), args.rounds)
        if "sizes" in args.only:
            results += compare_sizes(Path(name, "large"), args.rows)
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
