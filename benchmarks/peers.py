"""Our loader beside the stock one, torchvision.io, DALI and SPDL. Exits with 1 if a bound is missed.

It needs the `bench` extra, and FFmpeg's libraries for SPDL.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

from benchmarks import command
from benchmarks.command import at_most, check_ratio, median_rate, rates, spread
from benchmarks.harness import TURN_SECONDS, Call, first_batch_seconds, in_fresh_process, peak_megabytes, take_turns

SIZES = {"coco": 256, "photos": 512}
PEERS = ("stock", "torchvision.io", "SPDL", "DALI, CPU")
_ALSO_RUN_ALONE = (*PEERS, "Loader", "Loader, processes", "cached")  # for their first batch and their memory


def contenders(folder: Path, size: int, scratch: Path) -> dict[str, Call]:
    """Returns the loaders, after filling the cache that some of them read."""

    def ours(**changes: object) -> Call:
        return Call("benchmarks.ours:loader", folder, size, **changes)

    cache = scratch / "cache"
    in_fresh_process(Call("benchmarks.ours:fill_cache", folder, size, cache))
    return {
        "stock": Call("benchmarks.stock:stock_loader", folder, size),
        "torchvision.io": Call("benchmarks.with_torchvision:torchvision_loader", folder, size),
        "SPDL": Call("benchmarks.with_spdl:SpdlLoader", folder, size),
        "DALI, CPU": Call("benchmarks.with_dali:DaliLoader", folder, size),
        "Loader": ours(),
        "Loader, processes": ours(processes=True),
        "Loader, float32": ours(dtype="float32"),
        "Loader, portable C": Call("benchmarks.ours:with_kernel", "portable", folder, size),
        "Loader, no kernel": Call("benchmarks.ours:with_kernel", "off", folder, size),
        "Loader, filling a cache": Call("benchmarks.ours:FirstEpochs", folder, size, scratch / "filling"),
        "cached": ours(cache=cache),
        "cached, batches of 16": ours(cache=cache, batch_size=16),
        "cached, a run's first epoch": Call("benchmarks.ours:FirstEpochs", folder, size, cache, keep_cache=True),
    }


def compare(dataset: str, loaders: dict[str, Call], rounds: int) -> list[bool]:
    """Prints a dataset's table, and returns whether each bound is met."""
    turns = take_turns(loaders, rounds, TURN_SECONDS)
    memory = {}
    command.print_header(f"{dataset} -> {SIZES[dataset]} px", "Images/s", "First batch, s", "Memory, MB")
    for name, loader in loaders.items():
        rate = spread(rates(turns[name]))
        if name in _ALSO_RUN_ALONE:
            memory[name] = peak_megabytes(loader)
            first_batch = spread(first_batch_seconds(loader, rounds), 2)
            command.print_row(name, rate, first_batch, f"{memory[name]:,.0f}")
        else:
            command.print_row(name, rate, "", "")

    fastest_peer = max(PEERS, key=lambda name: median_rate(turns[name]))
    bounds_met = [
        check_ratio(turns, "Loader", fastest_peer, 2.5),
        check_ratio(turns, "Loader, no kernel", "torchvision.io", 1),
        check_ratio(turns, "Loader, float32", "Loader", 0.9),
        check_ratio(turns, "Loader, filling a cache", "Loader", 0.8),
        at_most("memory over stock", memory["Loader"] / memory["stock"], 1),
    ]
    if dataset == "coco":
        bounds_met.append(check_ratio(turns, "cached", "stock", 130))
        bounds_met.append(check_ratio(turns, "cached, batches of 16", "stock", 130))
    return bounds_met


def main() -> int:
    parser = command.make_parser(__doc__, SIZES, rounds=7)
    command.add_folders(parser, *SIZES)
    args = parser.parse_args()
    command.print_setup(args.rounds)
    bounds_met = []
    for dataset in args.only:
        with tempfile.TemporaryDirectory() as scratch:
            loaders = contenders(getattr(args, dataset), SIZES[dataset], Path(scratch))
            bounds_met += compare(dataset, loaders, args.rounds)
    return command.exit_code(bounds_met)


if __name__ == "__main__":
    sys.exit(main())
