"""Two waits, beside release 3695c95: after an epoch's end, and for a large manifest. Exits with 1 at a missed target.

python -m benchmarks.waits --coco DIR --photos DIR
"""

from __future__ import annotations

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from time import perf_counter

from benchmarks import workloads
from benchmarks.harness import Build, in_fresh_process, spread, start_run, verdict
from benchmarks.release import CHECKOUT, unpack_release

EPOCH_SAMPLES, EPOCHS, STEP_SECONDS = 400, 6, 0.04
MANIFEST_LINES = 200_000


def waits(code: Path, manifest: Path) -> tuple[float, float, float]:
    """Milliseconds: the median wait for an epoch's first step, and the median and 95th percentile for the others."""
    loader, first, others = workloads.loader(code, "plain", manifest, 256), [], []
    list(loader)
    for _ in range(EPOCHS):
        time.sleep(STEP_SECONDS)
        asked, epoch = perf_counter(), []
        for _ in loader:
            epoch.append(1000 * (perf_counter() - asked))
            time.sleep(STEP_SECONDS * (len(epoch) < len(loader)))
            asked = perf_counter()
        first.append(epoch[0])
        others += epoch[1:]
    return statistics.median(first), statistics.median(others), statistics.quantiles(others, n=20)[-1]


def opening_seconds(code: Path, manifest: Path, home: Path) -> float:
    os.environ["XDG_CACHE_HOME"] = str(home)
    loader = workloads.package(code).Loader
    start = perf_counter()
    loader(manifest, 20, buckets=True)
    return perf_counter() - start


def repeating_manifest(coco: Path, path: Path, lines: int, distinct: bool = False) -> Path:
    """It goes through the photos again and again. With `distinct`, each line has a link of its own."""
    photos = sorted(coco.resolve().glob("*.jpg"))
    captions = [photo.with_suffix(".txt").read_text().splitlines()[0] for photo in photos]
    with path.open("w") as manifest:
        for line in range(lines):
            image = photos[line % len(photos)]
            if distinct:
                (path.parent / str(line // 1000)).mkdir(exist_ok=True)
                os.link(image, path.parent / (image := Path(f"{line // 1000}/{line}.jpg")))
            print(json.dumps({"image": str(image), "caption": captions[line % len(photos)]}), file=manifest)
    return path


def compare_waits(codes: dict[str, Path], manifest: Path, rounds: int) -> bool:
    print(
        f"\nms of waiting, with steps of {1000 * STEP_SECONDS:.0f} ms: an epoch's first; the others' median; their p95"
    )
    turns = [
        [in_fresh_process(Build("benchmarks.waits:waits", code, manifest)) for code in codes.values()]
        for _ in range(rounds)
    ]
    for name, runs in zip(codes, zip(*turns)):
        print(f"  {name:<10}{'; '.join(spread(list(column), 2) for column in zip(*runs))}")
    return verdict("the first over the others' p95", statistics.median(now[0] / now[2] for _, now in turns), 1, True)


def compare_opening(codes: dict[str, Path], manifest: Path, rounds: int) -> bool:
    def turn() -> list[float]:
        homes = (manifest.with_name(f"{manifest.stem} {name}") for name in codes)
        builds = (
            Build("benchmarks.waits:opening_seconds", code, manifest, home) for code, home in zip(codes.values(), homes)
        )
        return list(map(in_fresh_process, builds))

    print(f"\nseconds to open {MANIFEST_LINES:,} lines of {manifest.stem}, with buckets")
    cold, *turns = (turn() for _ in range(1 + rounds))
    for name, first, runs in zip(codes, cold, zip(*turns)):
        print(f"  {name:<10}{spread(list(runs), 2)}; {first:.1f} before its headers were remembered")
    return verdict("over the release", statistics.median(now / then for then, now in turns), 1 / 3, at_most=True)


def main() -> int:
    args, results = start_run(__doc__, ("epochs", "manifest"), rounds=3), []
    # It lies beside the photos, since links cannot cross file systems.
    with tempfile.TemporaryDirectory(dir=args.coco.parent) as name:
        scratch = Path(name)
        codes = {"release": unpack_release(scratch), "now": CHECKOUT}
        if "epochs" in args.only:
            results.append(
                compare_waits(codes, repeating_manifest(args.coco, scratch / "few.jsonl", EPOCH_SAMPLES), args.rounds)
            )
        for files in ("repeated files", "distinct files") if "manifest" in args.only else ():
            manifest = repeating_manifest(
                args.coco, scratch / f"{files}.jsonl", MANIFEST_LINES, files == "distinct files"
            )
            results.append(compare_opening(codes, manifest, args.rounds))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
