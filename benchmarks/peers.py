"""Our loader beside the stock one, torchvision.io, DALI and SPDL, in one run. Exits with 1 if a target is missed.

python -m benchmarks.peers --coco DIR --photos DIR [--plot FILE]

It needs the `bench` extra, and FFmpeg's libraries for SPDL.
"""

from __future__ import annotations

import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import (
    TURN_SECONDS,
    Build,
    first_batch_seconds,
    in_fresh_process,
    interleaved,
    peak_memory,
    ratios,
    spread,
    start_run,
    verdict,
)

WORK = {"coco": 256, "photos": 512}
PEERS = ("stock", "torchvision.io", "SPDL", "DALI, CPU")
_FLAT_MEMORY = 1.02


def contenders(folder: Path, size: int, scratch: Path) -> dict[str, Build]:
    def ours(**changes: object) -> Build:
        return Build("benchmarks.ours:loader", folder, size, **changes)

    cache = scratch / "cache"
    in_fresh_process(Build("benchmarks.ours:fill_cache", folder, size, cache))
    return {
        "stock": Build("benchmarks.stock:stock_loader", folder, size),
        "torchvision.io": Build("benchmarks.with_torchvision:torchvision_loader", folder, size),
        "SPDL": Build("benchmarks.with_spdl:SpdlLoader", folder, size),
        "DALI, CPU": Build("benchmarks.with_dali:DaliLoader", folder, size),
        "Loader": ours(),
        "Loader, float32": ours(dtype="float32"),
        "Loader, processes": ours(processes=True),
        "Loader, filling a cache": Build("benchmarks.ours:FirstEpochs", folder, size, scratch / "filling"),
        "Loader, portable C": Build("benchmarks.ours:with_kernel", "portable", folder, size),
        "Loader, no kernel": Build("benchmarks.ours:with_kernel", "off", folder, size),
        "cached": ours(cache=cache),
        "cached, batches of 16": ours(cache=cache, batch_size=16),
        "cached, 200,000 samples": Build("benchmarks.ours:large_set", folder, size, cache),
        "cached, a run's first epoch": Build("benchmarks.ours:FirstEpochs", folder, size, cache, kept=True),
        "limit: gather only": Build("benchmarks.limits:GatherOnly", folder, size),
    }


def compare(name: str, builders: dict[str, Build], rounds: int) -> tuple[dict[str, list[float]], bool]:
    epochs = interleaved(builders, rounds, TURN_SECONDS)
    rates = {loader: [epoch.rate for epoch in runs] for loader, runs in epochs.items()}
    rate = {loader: statistics.median(runs) for loader, runs in rates.items()}
    memory = {}
    print(f"\n{name} -> {WORK[name]} px\n")
    print("| | Images/s | Over stock | Per CPU-second | First batch, s | PSS, MB |\n|---|---|---|---|---|---|")
    for loader, runs in epochs.items():
        digits = int(rate[loader] < 100)
        cells = [loader, spread(rates[loader], digits), f"{rate[loader] / rate['stock']:.2f}"]
        cells.append(spread([epoch.per_cpu_second for epoch in runs], digits))
        if loader in (*PEERS, "Loader", "Loader, processes", "cached"):
            memory[loader] = peak_memory(builders[loader])[0]
            cells += [spread(first_batch_seconds(builders[loader], rounds), 2), f"{memory[loader]:,.0f}"]
        print(f"| {' | '.join([*cells, '', ''][:6])} |", flush=True)
    fastest = max(PEERS, key=rate.__getitem__)
    print()

    def over(loader: str, other: str, target: float) -> bool:
        gains = ratios(epochs[loader], epochs[other])
        return verdict(f"{loader} over {other}, {spread(gains, 2)}", statistics.median(gains), target)

    met = [
        over("Loader", fastest, 2.5),
        over("Loader, no kernel", "torchvision.io", 1),
        over("Loader, float32", "Loader", 0.9),
        over("Loader, filling a cache", "Loader", 0.8),
        verdict("memory over stock", memory["Loader"] / memory["stock"], 1, at_most=True),
    ]
    if name == "coco":
        met += [over(f"cached{kind}", "stock", 130) for kind in ("", ", batches of 16", ", 200,000 samples")]
    return rates, all(met)


def check_memory_is_flat(folder: Path) -> bool:
    peaks = peak_memory(Build("benchmarks.ours:loader", folder, WORK["coco"]), 20)
    print(f"\npeak PSS in each of 20 epochs, MB: {' '.join(f'{peak:.0f}' for peak in peaks)}")
    return verdict("last five epochs over first five", max(peaks[-5:]) / max(peaks[:5]), _FLAT_MEMORY, at_most=True)


def main() -> int:
    args = start_run(__doc__, (*WORK, "memory"), 7, plot={"type": Path, "help": "a .png or .svg to write"})
    rates, results = {}, []
    with tempfile.TemporaryDirectory() as scratch:
        for name in filter(args.only.__contains__, WORK):
            builders = contenders(getattr(args, name), WORK[name], Path(scratch, name))
            rates[f"{name} → {WORK[name]} px"], met = compare(name, builders, args.rounds)
            results.append(met)
            shutil.rmtree(Path(scratch, name))
    if "memory" in args.only:
        results.append(check_memory_is_flat(args.coco))
    if args.plot and rates:
        Build("benchmarks.plot:plot_rates", rates, args.plot)()
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
