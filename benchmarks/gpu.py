"""On a CUDA GPU: overlap with training, scaling over cores, and the rate into its memory beside DALI and nvJPEG.

python -m benchmarks.gpu [--coco DIR] [--photos DIR]

Without a folder, it uses the demo set. It needs torchvision. DALI is measured too if it is installed.
"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness import Build, in_fresh_process, interleaved, library_versions, ratios, spread

PARTS = ("rate", "scaling", "overlap")
TURN_SECONDS = 1.0
_STEPS_FOR_EACH_CORE = 24  # In shorter epochs, a DataLoader's workers would be idle for much of the time.
_CORES = len(os.sched_getaffinity(0))
_OURS, _TORCH = "benchmarks.on_gpu:our_loader", "benchmarks.on_gpu:PinnedTorchLoader"


class Work(NamedTuple):
    name: str
    files: Path
    linked: Path  # It lists the files again and again.
    size: int
    batch_size: int

    def by(self, function: str, workers: int = _CORES, **changes: Any) -> Build:
        return Build(function, self.linked, self.size, self.batch_size, workers, **changes)


def lengthened(name: str, folder: Path, size: int, batch_size: int, scratch: Path) -> Work:
    photos, linked = sorted(folder.resolve().glob("*.jpg")), scratch / name
    if not photos:
        raise SystemExit(f"{folder} holds no .jpg files")
    for photo in photos:
        photo.read_bytes()  # This warms the page cache.
    linked.mkdir()
    for n in range(_STEPS_FOR_EACH_CORE * _CORES * batch_size):
        for suffix in (".jpg", ".txt"):
            (linked / f"{n:07d}{suffix}").symlink_to(photos[n % len(photos)].with_suffix(suffix))
    return Work(name, folder, linked, size, batch_size)


def has_dali() -> bool:
    return find_spec("nvidia") is not None and find_spec("nvidia.dali") is not None


def on_all_cores(work: Work) -> dict[str, Build]:
    engine_shares = (0.5, 0.7, 0.9) if has_dali() else ()
    return {
        "torchvision.io": work.by(_TORCH),
        "stock": work.by(_TORCH, stock=True),
        "torchvision's nvJPEG": work.by("benchmarks.with_torchvision:NvJpegLoader", min(4, _CORES)),
        **{
            f"DALI, {share:.0%} on the JPEG engines": work.by("benchmarks.with_dali:DaliOnGpu", engines=share)
            for share in engine_shares
        },
        "Loader": work.by(_OURS),
        "Loader, processes": work.by(_OURS, processes=True),
    }


def rate(work: Work, scratch: Path) -> dict[str, Build]:
    cached = work._replace(linked=work.files).by("benchmarks.on_gpu:our_cached_loader", cache=scratch / "cache")
    return {**on_all_cores(work), "Loader, cached": cached}


def scaling(work: Work, _: Path) -> dict[str, Build]:
    counts = sorted({min(1 << power, _CORES) for power in range(_CORES.bit_length() + 1)})
    kinds = {"threads": {}, "processes": {"processes": True}}
    return {f"{kind}: {count}": work.by(_OURS, count, **kinds[kind]) for kind in kinds for count in counts}


def overlap(work: Work, _: Path) -> dict[str, Build]:
    loaders = {name: build for name, build in on_all_cores(work).items() if "50%" not in name and "70%" not in name}
    return {"a batch that stays on the GPU": work.by("benchmarks.on_gpu:Resident"), **loaders}


def report(part: str, work: Work, scratch: Path, rounds: int) -> None:
    loop = "benchmarks.on_gpu:" + ("Training" if part == "overlap" else "Arrival")
    loaders = {"rate": rate, "scaling": scaling, "overlap": overlap}[part](work, scratch)
    turns = interleaved({name: Build(loop, build) for name, build in loaders.items()}, rounds, TURN_SECONDS, 1.0)
    print(f"\n| {part}: {work.name} -> {work.size} px, batches of {work.batch_size} | Images/s | Ratio | Busy cores |")
    print("|---|---|---|---|")
    for name, runs in turns.items():
        gain = statistics.median(ratios(runs, next(iter(turns.values()))))
        cores = statistics.median(run.rate / run.per_cpu_second for run in runs)
        print(f"| {name} | {spread([run.rate for run in runs], 0)} | {gain:.2f} | {cores:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--coco", type=Path, help="pairs of .jpg and .txt, about 640x480")
    parser.add_argument("--photos", type=Path, help="pairs of .jpg and .txt, about 3000x2000")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=PARTS, nargs="+", default=PARTS)
    args = parser.parse_args()
    print(f"{in_fresh_process(Build('benchmarks.on_gpu:describe_gpu'))}, {_CORES} CPUs, median of {args.rounds} rounds")
    print(library_versions(), flush=True)
    if not has_dali():
        print("DALI is not installed, so it is left out")
    sets = [each for each in (("coco", args.coco, 256, 128), ("photos", args.photos, 512, 32)) if each[1]]
    sets = sets or [("demo", in_fresh_process(Build("loaders:demo_folder")), 256, 128)]
    with tempfile.TemporaryDirectory() as scratch:
        works = [lengthened(*each, Path(scratch)) for each in sets]
        for part in filter(args.only.__contains__, PARTS):
            for work in works if part == "rate" else works[:1]:
                report(part, work, Path(scratch), args.rounds)


if __name__ == "__main__":
    main()
