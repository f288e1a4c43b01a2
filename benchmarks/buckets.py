"""Buckets and image pairs beside plain Pillow loaders, and the cost of restoring. Exits with 1 if a target is missed.

python -m benchmarks.buckets --coco DIR --photos DIR
"""

from __future__ import annotations

import itertools
import json
import os
import shutil
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter

from PIL import Image, ImageOps

from benchmarks.harness import BATCH_SIZE, TEXT_LEN, WORKERS, compare, start_run, verdict
from benchmarks.pillow_peers import JITTER, PillowPairs, pillow_bucket_loader
from benchmarks.stock import in_torch_loader
from benchmarks.waits import repeating_manifest
from loaders import Crop, Loader, Source

SIZE = 512
TARGET = 2.5
RESTORE_TARGET = 2.0
LARGE_SET = 200_000
MIXED_SHAPES = [(3000, 2000), (2000, 3000), (2828, 2121), (2448, 2448), (3264, 1836)]  # 6 megapixels each
SETTINGS = {"image_size": SIZE, "dtype": "uint8", "tokenizer": "simple", "text_len": TEXT_LEN, "workers": WORKERS}
SETTINGS["crop"] = Crop(jitter=JITTER, flip=0.5)


def compare_buckets(name: str, folder: Path, rounds: int) -> bool:
    builders = {
        "Pillow": partial(pillow_bucket_loader, folder, SIZE, BATCH_SIZE, WORKERS),
        "Loader": partial(Loader, folder, BATCH_SIZE, buckets=True, **SETTINGS),
    }
    return verdict("Loader", compare(f"{name}, bucketed at {SIZE} px", builders, rounds)["Loader"], TARGET)


def compare_pairs(photos: Path, scratch: Path, rounds: int) -> bool:
    paths = sorted(photos.resolve().glob("*.jpg"), key=lambda path: (size_of(path), path))
    records = [
        {"source": str(source), "target": str(target), "caption": first_caption(target)}
        for source, target in zip(paths[::2], paths[1::2])
        if size_of(source) == size_of(target)
    ]
    source = Source(write_manifest(scratch / "pairs.jsonl", records), images={"image": "target", "source": "source"})
    builders = {
        "Pillow": partial(in_torch_loader, PillowPairs(records, SIZE), BATCH_SIZE, WORKERS),
        "Loader": partial(Loader, source, BATCH_SIZE, **SETTINGS),
    }
    return verdict("Loader", compare(f"pairs of photos -> {SIZE} px", builders, rounds)["Loader"], TARGET)


def compare_restoring(name: str, source: Path, rounds: int) -> bool:
    """Every step is full, so the last batch is as much work as the first."""
    build = partial(Loader, source, BATCH_SIZE, buckets=True, drop_last=True, **SETTINGS)
    model = build()
    states = {"fresh": None, "restored": {**model.state_dict(), "step": len(model) - 1}}
    times: dict[str, list[tuple[float, float]]] = {kind: [] for kind in states}
    for _, (kind, state) in itertools.product(range(rounds), states.items()):
        start = perf_counter()
        loader = build()
        built = perf_counter()
        if state:
            loader.load_state_dict(state)
        batches = iter(loader)
        next(batches)
        times[kind].append((perf_counter() - start, perf_counter() - built))
        del batches
    print(f"\nrestoring {name} at step {len(model) - 1:,}: seconds to the first batch")
    met = True
    for column, span in enumerate(("with construction", "after construction")):
        fresh, restored = (statistics.median(run[column] for run in times[kind]) for kind in states)
        within = restored / fresh < RESTORE_TARGET
        met &= within
        verdict = f"target under {RESTORE_TARGET}x: {'met' if within else 'MISSED'}"
        print(f"  {span:<20}fresh {fresh:.3f}, restored {restored:.3f}, {restored / fresh:.2f}x, {verdict}")
    return met


def reshaped(photos: Path, folder: Path) -> Path:
    """The same number of photos and about the same pixels, in five shapes."""
    folder.mkdir()
    for path, shape in zip(sorted(photos.glob("*.jpg")), itertools.cycle(MIXED_SHAPES)):
        with Image.open(path) as image:
            upright = image.transpose(Image.Transpose.ROTATE_90) if shape[0] < shape[1] else image
            ImageOps.fit(upright, shape).save(folder / path.name, qtables=image.quantization)
        shutil.copy(path.with_suffix(".txt"), folder)
    return folder


def size_of(photo: Path) -> tuple[int, int]:
    with Image.open(photo) as image:
        return image.size


def first_caption(photo: Path) -> str:
    return photo.with_suffix(".txt").read_text(encoding="utf-8").splitlines()[0]


def write_manifest(path: Path, records: list[dict[str, str]]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def main() -> int:
    args = start_run(__doc__, ("photos", "mixed", "pairs", "restore"))
    results = []
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["XDG_CACHE_HOME"] = name
        if "photos" in args.only:
            results.append(compare_buckets("photos", args.photos, args.rounds))
        if "mixed" in args.only:
            results.append(
                compare_buckets("photos in five shapes", reshaped(args.photos, scratch / "mixed"), args.rounds)
            )
        if "pairs" in args.only:
            results.append(compare_pairs(args.photos, scratch, args.rounds))
        if "restore" in args.only:
            large = repeating_manifest(args.coco, scratch / "large.jsonl", LARGE_SET)
            results.append(compare_restoring("photos", args.photos, args.rounds))
            results.append(compare_restoring(f"{LARGE_SET:,} coco records", large, args.rounds))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
