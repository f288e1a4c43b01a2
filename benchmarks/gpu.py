"""On a CUDA GPU: images a second into its memory by the number of workers, and how long a ViT-B/32 waits for them.

python -m benchmarks.gpu [--coco DIR] [--photos DIR]

Without a folder, it uses the demo set. Besides this package it needs only torchvision, and it says which peers it has
to leave out.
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

PARTS = ("rate", "workers", "training")
_STEPS_FOR_EACH_CORE = 24  # In shorter epochs, a DataLoader's workers would be idle for much of the time.
_CORES = len(os.sched_getaffinity(0))
_OURS = "benchmarks.on_gpu:our_loader"
_TORCH = "benchmarks.on_gpu:PinnedTorchLoader"
_NVJPEG = "benchmarks.with_torchvision:NvJpegLoader"


class Work(NamedTuple):
    name: str
    files: Path
    linked: Path  # It lists the files again and again.
    size: int
    batch_size: int
    device: str
    absent: dict[str, str]  # the peers that cannot run, with the reasons

    def by(self, function: str, workers: int = _CORES, **changes: Any) -> Build:
        if function != _NVJPEG and "dali" not in function:  # Those have no other device.
            changes["device"] = self.device
        return Build(function, self.linked, self.size, self.batch_size, workers, **changes)


def lengthened(folder: Path, batch_size: int, linked: Path) -> Path:
    photos = sorted(folder.resolve().glob("*.jpg"))
    if not photos:
        raise SystemExit(f"{folder} holds no .jpg files")
    for photo in photos:
        photo.read_bytes()  # This warms the page cache.
    linked.mkdir()
    for n in range(_STEPS_FOR_EACH_CORE * _CORES * batch_size):
        for suffix in (".jpg", ".txt"):
            (linked / f"{n:07d}{suffix}").symlink_to(photos[n % len(photos)].with_suffix(suffix))
    return linked


def absent_peers(device: str) -> dict[str, str]:
    if device == "cpu":
        return dict.fromkeys(("nvJPEG", "DALI"), "it needs a GPU")
    reasons = {"nvJPEG": in_fresh_process(Build("benchmarks.with_torchvision:why_no_nvjpeg"))}
    if find_spec("nvidia") is None or find_spec("nvidia.dali") is None:
        reasons["DALI"] = "it is not installed"
    return {peer: reason for peer, reason in reasons.items() if reason}


def with_workers(work: Work, count: int) -> dict[str, Build]:
    loaders = {"torchvision.io": work.by(_TORCH, count)}
    if "nvJPEG" not in work.absent:
        loaders["nvJPEG"] = work.by(_NVJPEG, count)
    loaders["Loader"] = work.by(_OURS, count)
    loaders["Loader, processes"] = work.by(_OURS, count, processes=True)
    return loaders


def on_all_cores(work: Work, engine_shares: tuple[float, ...]) -> dict[str, Build]:
    loaders = {**with_workers(work, _CORES), "stock": work.by(_TORCH, stock=True)}
    for share in () if "DALI" in work.absent else engine_shares:
        loaders[f"DALI, {share:.0%} on the JPEG engines"] = work.by("benchmarks.with_dali:DaliOnGpu", engines=share)
    return loaders


def measured(loaders: dict[str, Build], loop: str, work: Work, args: argparse.Namespace) -> dict[str, list[str]]:
    """Returns each loader's images/s, its ratio to the first one, its busy cores, and the share that it costs."""
    loops = {name: Build(f"benchmarks.on_gpu:{loop}", build, work.device) for name, build in loaders.items()}
    turns = interleaved(loops, args.rounds, args.turn, args.turn)
    cells = {}
    for name, runs in turns.items():
        ratio = statistics.median(ratios(runs, next(iter(turns.values()))))
        cores = statistics.median(run.rate / run.per_cpu_second for run in runs)
        cells[name] = [spread([run.rate for run in runs], 0), f"{ratio:.2f}", f"{cores:.1f}", f"{1 - ratio:.0%}"]
    return cells


def print_table(work: Work, header: list[str], rows: dict[Any, list[str]]) -> None:
    title = f"{work.name} -> {work.size} px, batches of {work.batch_size}"
    lines = [[title, *header], ["---"] * (1 + len(header)), *([str(name), *cells] for name, cells in rows.items())]
    print("", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


def rate(work: Work, args: argparse.Namespace) -> None:
    cache = work.linked.with_name(f"{work.name}-cache")
    cached = work._replace(linked=work.files).by("benchmarks.on_gpu:our_cached_loader", cache=cache)
    rows = measured({**on_all_cores(work, (0.5, 0.7, 0.9)), "Loader, cached": cached}, "Arrival", work, args)
    print_table(work, ["Images/s", "Ratio", "Busy cores"], {name: cells[:3] for name, cells in rows.items()})


def workers(work: Work, args: argparse.Namespace) -> None:
    counts = sorted({min(1 << power, _CORES) for power in range(1, _CORES.bit_length() + 1)})
    rows = {}
    for count in counts:
        found = measured(with_workers(work, count), "Arrival", work, args)
        rows[f"{count} workers"] = [cells[0] for cells in found.values()]
    print_table(work, list(found), rows)


def training(work: Work, args: argparse.Namespace) -> None:
    loaders = {"a batch that stays on the device": work.by("benchmarks.on_gpu:Resident"), **on_all_cores(work, (0.9,))}
    rows = {name: [cells[0], cells[3]] for name, cells in measured(loaders, "Training", work, args).items()}
    print_table(work, ["Images/s in ViT-B/32's training", "Share of the time lost to loading"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--coco", type=Path, help="pairs of .jpg and .txt, about 640x480")
    parser.add_argument("--photos", type=Path, help="pairs of .jpg and .txt, about 3000x2000")
    parser.add_argument("--batch-size", type=int, default=256, help="for coco; photos get an eighth of it")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--turn", type=float, default=1.0, help="its length in seconds")
    parser.add_argument("--only", choices=PARTS, nargs="+", default=PARTS)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu only tries out this script")
    args = parser.parse_args()
    device = in_fresh_process(Build("benchmarks.on_gpu:describe", args.device))
    print(f"{device}, {_CORES} CPUs, median of {args.rounds} rounds\n{library_versions()}", flush=True)
    absent = absent_peers(args.device)
    for peer, reason in absent.items():
        print(f"{peer} is left out: {reason}")

    sets = [("coco", args.coco, 256, args.batch_size), ("photos", args.photos, 512, max(1, args.batch_size // 8))]
    sets = [each for each in sets if each[1]]
    sets = sets or [("demo", in_fresh_process(Build("loaders:demo_folder")), 256, args.batch_size)]
    with tempfile.TemporaryDirectory() as scratch:
        works = [
            Work(name, folder, lengthened(folder, rows, Path(scratch, name)), size, rows, args.device, absent)
            for name, folder, size, rows in sets
        ]
        for part, chosen in ((rate, works), (workers, works[:1]), (training, works[:1])):
            for work in chosen if part.__name__ in args.only else ():
                part(work, args)


if __name__ == "__main__":
    main()
