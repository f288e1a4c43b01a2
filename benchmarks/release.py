"""This checkout's steady rate and memory, beside a baseline's. Exits with 1 if a bound is missed.

A case is left out if its folder is not given.
"""

from __future__ import annotations

import argparse
import json
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Callable, NamedTuple

from PIL import Image

from benchmarks import command, versions
from benchmarks.command import at_most, check_ratio, median_rate
from benchmarks.harness import TURN_SECONDS, Call, peak_megabytes, take_turns

_CACHED_EPOCHS = 5  # Tasks grow only once a loader is at its steady rate.
_PHOTOS_PER_TAR = 500
_DISTINCT_PHOTOS = 80
_WEBP_FILES = 800


def as_tars(folder: Path, scratch: Path) -> Path:
    photos = sorted(folder.glob("*.jpg"))
    for shard, start in enumerate(range(0, len(photos), _PHOTOS_PER_TAR)):
        with tarfile.open(scratch / f"{shard:05d}.tar", "w") as archive:
            for photo in photos[start : start + _PHOTOS_PER_TAR]:
                for path in (photo, photo.with_suffix(".txt")):
                    archive.add(path, path.name)
    return scratch


def as_parquet(folder: Path, scratch: Path) -> Path:
    from benchmarks.shard_data import pack_photos  # Only this case needs the `bench` extra.

    pack_photos(folder, scratch / "tars", scratch / "parquet")
    return scratch / "parquet"


def as_pairs(folder: Path, scratch: Path) -> Path:
    """Returns a manifest that pairs each photo with the next one of its size."""
    by_size: dict[tuple[int, int], list[Path]] = {}
    for photo in sorted(folder.resolve().glob("*.jpg")):
        with Image.open(photo) as image:
            by_size.setdefault(image.size, []).append(photo)
    manifest = scratch / "pairs.jsonl"
    with manifest.open("w") as file:
        for photos in by_size.values():
            for target, source in zip(photos[::2], photos[1::2]):
                captions = target.with_suffix(".txt").read_text().splitlines()
                print(json.dumps({"target": str(target), "source": str(source), "caption": captions}), file=file)
    return manifest


def as_webp(folder: Path, scratch: Path) -> Path:
    for index, photo in enumerate(sorted(folder.glob("*.jpg"))[:_WEBP_FILES]):
        copy = scratch / f"{index}.webp"
        if index < _DISTINCT_PHOTOS:
            with Image.open(photo) as image:
                image.save(copy, quality=90)
        else:
            copy.write_bytes((scratch / f"{index % _DISTINCT_PHOTOS}.webp").read_bytes())
        copy.with_suffix(".txt").write_bytes(photo.with_suffix(".txt").read_bytes())
    return scratch


class Case(NamedTuple):
    """One dataset and one kind of loader."""

    folder: str  # the flag that gives it
    size: int
    kind: str = "plain"  # as `ours.of_kind` takes it
    convert: Callable[[Path, Path], Path] | None = None  # (folder, scratch) -> the source
    gain_over_release: float | None = None


CASES = {
    "coco": Case("coco", 256, gain_over_release=1.1),
    "web": Case("web", 256, gain_over_release=1.2),
    "photos": Case("photos", 512),
    "png": Case("png", 512),
    "tiny": Case("tiny", 8, "random crops", gain_over_release=3),
    "progressive": Case("progressive", 256, gain_over_release=2),
    "webp": Case("coco", 256, convert=as_webp),
    "tars": Case("coco", 256, convert=as_tars),
    "parquet": Case("coco", 256, convert=as_parquet),
    "pairs": Case("coco", 256, "pairs", as_pairs),
    "random-crops": Case("coco", 256, "random crops"),
    "buckets": Case("photos", 512, "buckets"),
    "float32": Case("coco", 256, "float32"),
    "processes": Case("coco", 256, "processes"),
    "get_data": Case("coco", 256, "get_data"),
    "cached": Case("coco", 256, "cached"),
    "cached-crops": Case("coco", 256, "cached crops"),
    "filling": Case("coco", 256, "filling"),
    "first-cached-epoch": Case("coco", 256, "first cached epoch", gain_over_release=3),
}


def compare(name: str, base: Path, scratch: Path, args: argparse.Namespace) -> list[bool]:
    """Prints one case's figures, and returns whether each bound is met."""
    case = CASES[name]
    source = getattr(args, case.folder)
    if case.convert:
        source = case.convert(source, scratch)
    loaders = {}
    for label, checkout in (("base", base), ("this", versions.CHECKOUT)):
        loader = Call("benchmarks.ours:of_kind", case.kind, source, case.size, cache=scratch / label)
        loaders[label] = versions.with_code_of(checkout, loader)

    turns = take_turns(loaders, args.rounds, TURN_SECONDS)
    epochs = _CACHED_EPOCHS if case.kind == "cached" else 1
    memory = {label: peak_megabytes(loader, epochs) for label, loader in loaders.items()}
    print(f"\n{name}")
    for label in loaders:
        print(f"  {label}: {median_rate(turns[label]):,.0f} samples/s, {memory[label]:,.0f} MB")
    return [
        check_ratio(turns, "this", "base", versions.speed_bound(args.base, case.gain_over_release)),
        at_most("memory over base", memory["this"] / memory["base"], 1 + versions.NOISE),
    ]


def main() -> int:
    parser = command.make_parser(__doc__, CASES, rounds=7)
    versions.add_base_flag(parser)
    command.add_folders(parser, *command.FOLDERS, required=False)
    args = parser.parse_args()
    names = [name for name in args.only if getattr(args, CASES[name].folder)]
    if not names:
        parser.error("give the folder of at least one case")
    command.print_setup(args.rounds)
    bounds_met = []
    with versions.baseline(args.base) as base:
        for name in names:
            with tempfile.TemporaryDirectory() as scratch:
                bounds_met += compare(name, base, Path(scratch), args)
    return command.exit_code(bounds_met)


if __name__ == "__main__":
    sys.exit(main())
