"""This checkout beside release ec51e6a, in samples a second and in memory. Exits with 1 if a target is missed.

python -m benchmarks.release --coco DIR --photos DIR --web DIR --png DIR --tiny DIR --progressive DIR

The release's code is taken from this checkout's git history, and its kernel is compiled.
"""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Callable, NamedTuple

from PIL import Image

from benchmarks.harness import TURN_SECONDS, Build, interleaved, peak_memory, ratios, spread, start_run, verdict

RELEASE = "ec51e6a"
NOISE = 0.05  # Two runs of the same code differ by this much.
CHECKOUT = Path(__file__).resolve().parent.parent
FOLDERS = {
    "web": "pairs of .jpg and .txt, 256 px on the short side",
    "png": "pairs of .png and .txt, about 1000x1000",
    "tiny": "pairs of .jpg and .txt, with pictures so small that decoding costs next to nothing",
    "progressive": "pairs like --coco's, saved as progressive JPEG",
}
_CACHED_EPOCHS = 5  # Tasks grow once a loader is at its steady rate, which the release is not in its first epoch.
_DISTINCT_PHOTOS = 80
_CONVERTED_FILES = 800


def as_it_is(folder: Path, scratch: Path) -> Path:
    return folder


def as_tars(folder: Path, scratch: Path, per_shard: int = 500) -> Path:
    photos = sorted(folder.glob("*.jpg"))
    for start in range(0, len(photos), per_shard):
        with tarfile.open(scratch / f"{start // per_shard:05d}.tar", "w") as archive:
            for photo in photos[start : start + per_shard]:
                for path in (photo, photo.with_suffix(".txt")):
                    archive.add(path, path.name)
    return scratch


def as_parquet(folder: Path, scratch: Path) -> Path:
    Build("benchmarks.shard_data:pack_photos", folder, scratch / "tars", scratch / "parquet")()
    return scratch / "parquet"


def as_pairs(folder: Path, scratch: Path) -> Path:
    """Each photo with the next one of its size."""
    by_size: dict[tuple[int, int], list[Path]] = {}
    for photo in sorted(folder.resolve().glob("*.jpg")):
        with Image.open(photo) as image:
            by_size.setdefault(image.size, []).append(photo)
    records = [
        {"target": str(target), "source": str(source), "caption": target.with_suffix(".txt").read_text().splitlines()}
        for photos in by_size.values()
        for target, source in zip(photos[::2], photos[1::2])
    ]
    (scratch / "pairs.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return scratch / "pairs.jsonl"


def as_webp(folder: Path, scratch: Path) -> Path:
    for number, photo in enumerate(sorted(folder.glob("*.jpg"))[:_CONVERTED_FILES]):
        copy = scratch / f"{number}.webp"
        if number < _DISTINCT_PHOTOS:
            with Image.open(photo) as image:
                image.save(copy, quality=90)
        else:
            copy.write_bytes((scratch / f"{number % _DISTINCT_PHOTOS}.webp").read_bytes())
        copy.with_suffix(".txt").write_bytes(photo.with_suffix(".txt").read_bytes())
    return scratch


class Work(NamedTuple):
    folder: str
    size: int
    kind: str = "plain"  # see benchmarks.workloads
    prepare: Callable[[Path, Path], Path] = as_it_is
    target: float = 1 - NOISE  # over the release's rate


WORK = {
    "tiny": Work("tiny", 8, "random crops", target=3),
    "coco": Work("coco", 256, target=1.1),
    "web": Work("web", 256, target=1.2),
    "photos": Work("photos", 512),
    "png": Work("png", 512),
    "random-crops": Work("coco", 256, "random crops"),
    "buckets": Work("photos", 512, "buckets"),
    "pairs": Work("coco", 256, "pairs", as_pairs),
    "tars": Work("coco", 256, prepare=as_tars),
    "parquet": Work("coco", 256, prepare=as_parquet),
    "float32": Work("coco", 256, "float32"),
    "processes": Work("coco", 256, "processes"),
    "get_data": Work("coco", 256, "get_data"),
    "cached": Work("coco", 256, "cached"),
    "cached-crops": Work("coco", 256, "cached crops"),
    "filling": Work("coco", 256, "filling"),
    "first-cached-epoch": Work("coco", 256, "first cached epoch", target=3),
    "progressive": Work("progressive", 256, target=2),
    "webp": Work("coco", 256, prepare=as_webp),
}


def unpack_release(folder: Path) -> Path:
    archive = subprocess.run(["git", "archive", RELEASE], cwd=CHECKOUT, check=True, stdout=subprocess.PIPE)
    subprocess.run(["tar", "x"], cwd=folder, check=True, input=archive.stdout)
    subprocess.run([sys.executable, "setup.py", "build_ext", "--inplace"], cwd=folder, check=True, capture_output=True)
    return folder


def compare(name: str, work: Work, source: Path, release: Path, rounds: int, scratch: Path) -> bool:
    builders = {
        label: Build("benchmarks.workloads:loader", code, work.kind, source, work.size, cache=scratch / label)
        for label, code in (("release", release), ("now", CHECKOUT))
    }
    turns = interleaved(builders, rounds, TURN_SECONDS)
    gains = ratios(turns["now"], turns["release"])
    before, now = (statistics.median(turn.rate for turn in turns[label]) for label in builders)
    epochs = _CACHED_EPOCHS if work.kind == "cached" else 1
    memory_before, memory_now = (max(peak_memory(builder, epochs)) for builder in builders.values())
    print(f"\n{name}: {before:,.0f} -> {now:,.0f} samples/s, {memory_before:,.0f} -> {memory_now:,.0f} MB")
    fast = verdict(f"over the release, {spread(gains, 2)}", statistics.median(gains), work.target)
    return verdict("memory over the release", memory_now / memory_before, 1 + NOISE, at_most=True) and fast


def main() -> int:
    folders = {name: {"type": Path, "required": True, "help": holds} for name, holds in FOLDERS.items()}
    args = start_run(__doc__, (*WORK, "quality"), rounds=7, **folders)
    results = []
    with tempfile.TemporaryDirectory() as code:
        release = unpack_release(Path(code))
        for name in filter(args.only.__contains__, WORK):
            with tempfile.TemporaryDirectory() as scratch:
                work = WORK[name]
                source = work.prepare(getattr(args, work.folder), Path(scratch))
                results.append(compare(name, work, source, release, args.rounds, Path(scratch)))
    if "quality" in args.only:
        results.append(Build("benchmarks.quality:check_quality", vars(args))())
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
