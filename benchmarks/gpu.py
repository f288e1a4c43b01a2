"""On a CUDA GPU: images a second into its memory by the number of workers, and how long a ViT-B/32 waits for them.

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

from benchmarks import command
from benchmarks.command import print_header, print_row, rates, round_ratios, spread
from benchmarks.harness import Call, in_fresh_process, take_turns

_STEPS_FOR_EACH_CORE = 24  # In shorter epochs, a DataLoader's workers would be idle for much of the time.
_CORES = len(os.sched_getaffinity(0))


class Workload(NamedTuple):
    """A dataset, and the batches that are made of it."""

    name: str
    folder: Path
    links: Path  # It lists the folder's files again and again.
    size: int
    batch_size: int

    def title(self) -> str:
        return f"{self.name} -> {self.size} px, batches of {self.batch_size}"

    def loader(self, function: str, workers: int = _CORES, **options: Any) -> Call:
        return Call(f"benchmarks.{function}", self.links, self.size, self.batch_size, workers, **options)


class Result(NamedTuple):
    """One loader's medians over the rounds."""

    rate: str  # with its range
    ratio: float  # to the first loader's rate
    busy_cores: float


def write_links(workload: Workload) -> None:
    photos = sorted(workload.folder.resolve().glob("*.jpg"))
    if not photos:
        raise SystemExit(f"{workload.folder} holds no .jpg files")
    for photo in photos:
        photo.read_bytes()  # This warms the page cache.
    workload.links.mkdir()
    for index in range(_STEPS_FOR_EACH_CORE * _CORES * workload.batch_size):
        photo = photos[index % len(photos)]
        for suffix in (".jpg", ".txt"):
            (workload.links / f"{index:07d}{suffix}").symlink_to(photo.with_suffix(suffix))


def absent_peers(device: str) -> dict[str, str]:
    """Returns the peers that cannot run, with the reasons."""
    if device == "cpu":
        return dict.fromkeys(("nvJPEG", "DALI"), "it needs a GPU")
    reasons = {}
    if reason := in_fresh_process(Call("benchmarks.with_torchvision:why_no_nvjpeg")):
        reasons["nvJPEG"] = reason
    if find_spec("nvidia") is None or find_spec("nvidia.dali") is None:
        reasons["DALI"] = "it is not installed"
    return reasons


class Comparison:
    """Measures the loaders that can run here, and prints their tables."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.device = args.device
        self.rounds = args.rounds
        self.turn_seconds = args.turn
        self.absent = absent_peers(args.device)

    def print_rates(self, workload: Workload) -> None:
        loaders = self._on_all_cores(workload, engine_shares=(0.5, 0.7, 0.9))
        cache = workload.links.with_name(f"{workload.name}-cache")
        unrepeated = workload._replace(links=workload.folder)
        loaders["Loader, cached"] = unrepeated.loader("on_gpu:our_cached_loader", cache=cache, device=self.device)
        results = self._measure(loaders, "Arrival")
        print_header(workload.title(), "Images/s", "Ratio", "Busy cores")
        for name, result in results.items():
            print_row(name, result.rate, f"{result.ratio:.2f}", f"{result.busy_cores:.1f}")

    def print_rates_by_workers(self, workload: Workload) -> None:
        powers_of_two = [2**power for power in range(1, _CORES.bit_length())]
        print_header(workload.title(), *self._with_workers(workload, _CORES))
        for workers in sorted({*powers_of_two, _CORES}):
            results = self._measure(self._with_workers(workload, workers), "Arrival")
            print_row(f"{workers} workers", *[result.rate for result in results.values()])

    def print_training(self, workload: Workload) -> None:
        loaders = {"a batch that stays on the device": workload.loader("on_gpu:Resident", device=self.device)}
        loaders.update(self._on_all_cores(workload, engine_shares=(0.9,)))
        results = self._measure(loaders, "Training")
        print_header(workload.title(), "Images/s in ViT-B/32's training", "Share of the time lost to loading")
        for name, result in results.items():
            print_row(name, result.rate, f"{1 - result.ratio:.0%}")

    def _with_workers(self, workload: Workload, workers: int) -> dict[str, Call]:
        loaders = {"torchvision.io": workload.loader("on_gpu:PinnedTorchLoader", workers, device=self.device)}
        if "nvJPEG" not in self.absent:
            loaders["nvJPEG"] = workload.loader("with_torchvision:NvJpegLoader", workers)
        loaders["Loader"] = workload.loader("on_gpu:our_loader", workers, device=self.device)
        loaders["Loader, processes"] = workload.loader("on_gpu:our_loader", workers, device=self.device, processes=True)
        return loaders

    def _on_all_cores(self, workload: Workload, engine_shares: tuple[float, ...]) -> dict[str, Call]:
        loaders = self._with_workers(workload, _CORES)
        loaders["stock"] = workload.loader("on_gpu:PinnedTorchLoader", device=self.device, stock=True)
        if "DALI" not in self.absent:
            for share in engine_shares:
                name = f"DALI, {share:.0%} on the JPEG engines"
                loaders[name] = workload.loader("with_dali:DaliOnGpu", engines=share)
        return loaders

    def _measure(self, loaders: dict[str, Call], loop: str) -> dict[str, Result]:
        """Returns each loader's result in one of `on_gpu`'s loops."""
        loops = {name: Call(f"benchmarks.on_gpu:{loop}", loader, self.device) for name, loader in loaders.items()}
        all_turns = take_turns(loops, self.rounds, self.turn_seconds, warm_up=self.turn_seconds)
        first_turns = next(iter(all_turns.values()))
        results = {}
        for name, turns in all_turns.items():
            ratio = statistics.median(round_ratios(turns, first_turns))
            busy_cores = statistics.median(turn.rate / turn.per_cpu_second for turn in turns)
            results[name] = Result(spread(rates(turns), 0), ratio, busy_cores)
        return results


def choose_workloads(args: argparse.Namespace, scratch: Path) -> list[Workload]:
    workloads = []
    if args.coco:
        workloads.append(Workload("coco", args.coco, scratch / "coco", 256, args.batch_size))
    if args.photos:
        workloads.append(Workload("photos", args.photos, scratch / "photos", 512, max(1, args.batch_size // 8)))
    if not workloads:
        demo = in_fresh_process(Call("loaders:demo_folder"))
        workloads.append(Workload("demo", demo, scratch / "demo", 256, args.batch_size))
    return workloads


def main() -> None:
    parser = command.make_parser(__doc__, ("rate", "workers", "training"), rounds=3)
    command.add_folders(parser, "coco", "photos", required=False)
    parser.add_argument("--batch-size", type=int, default=256, help="for coco; photos get an eighth of it")
    parser.add_argument("--turn", type=float, default=1.0, help="its length in seconds")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu only tries out this script")
    args = parser.parse_args()
    device_name = in_fresh_process(Call("benchmarks.on_gpu:describe", args.device))
    print(f"{device_name}, {_CORES} usable CPUs")
    command.print_setup(args.rounds)
    comparison = Comparison(args)
    for peer, reason in comparison.absent.items():
        print(f"{peer} is left out: {reason}")

    with tempfile.TemporaryDirectory() as scratch:
        workloads = choose_workloads(args, Path(scratch))
        for workload in workloads:
            write_links(workload)
        if "rate" in args.only:
            for workload in workloads:
                comparison.print_rates(workload)
        if "workers" in args.only:
            comparison.print_rates_by_workers(workloads[0])
        if "training" in args.only:
            comparison.print_training(workloads[0])


if __name__ == "__main__":
    main()
