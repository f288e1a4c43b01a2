"""A `datasets.Dataset` beside a folder, and the cost of further columns. Exits with 1 if a target is missed.

python -m benchmarks.records --coco DIR --photos DIR

It needs the `bench` extra, and temporary space for a copy of coco.
"""

from __future__ import annotations

import os
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import datasets

from benchmarks import ours
from benchmarks.harness import TURN_SECONDS, Build, interleaved, ratios, spread, start_run, verdict
from loaders import Source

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


def main() -> int:
    args = start_run(__doc__, ("rates",), 7)
    with tempfile.TemporaryDirectory() as name:
        os.environ["XDG_CACHE_HOME"] = name
        results = compare_rates(args.coco, Path(name, "coco"), args.rounds)
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
