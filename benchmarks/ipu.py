"""The IPU's host path: `get_data` beside the stock dataset, both in poptorch's asynchronous loader.

It exits with 1 if a bound is missed. It needs poptorch, but no IPU. PYTHONPATH=tests/double runs it on the tests'
double instead.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from benchmarks import command
from benchmarks.command import at_least, at_most, median_rate
from benchmarks.harness import TEXT_LEN, WORKERS, Call, peak_megabytes, take_turns

SIZE = 256
MICRO_BATCH = 4
ACCUMULATION = 256
COMBINED_BATCH = MICRO_BATCH * ACCUMULATION
CHUNK_ROWS = ACCUMULATION // 4  # as DALL-E sets it
BATCHES_IN_RING = 3
MOST_FURTHER_CHUNKS = 6
ROW_MEGABYTES = (3 * SIZE * SIZE + 8 * TEXT_LEN) / 1e6


def _options(accumulation: int) -> Any:
    import poptorch

    options = poptorch.Options()
    options.Training.gradientAccumulation(accumulation)
    return options


def stock(folder: Path) -> Any:
    import poptorch

    from benchmarks.stock import StockDataset

    return poptorch.DataLoader(
        _options(ACCUMULATION),
        StockDataset(folder, SIZE),
        batch_size=MICRO_BATCH,
        shuffle=True,
        num_workers=WORKERS,
        persistent_workers=True,
        mode=poptorch.DataLoaderMode.AsyncRebatched,
        rebatched_worker_size=CHUNK_ROWS,
        async_options={"load_indefinitely": True},
    )


def ours(folder: Path, accumulation: int = ACCUMULATION) -> Any:
    from loaders import get_data

    configs = {"input_folder": folder, "batch_size": MICRO_BATCH, "text_seq_len": TEXT_LEN, "byteio": True}
    configs.update(truncate_captions=True, dataloader_workers=WORKERS)
    return get_data(configs, _options(accumulation), SIZE, async_dataloader=True)


def check_speed(loaders: dict[str, Call], rounds: int) -> bool:
    turns = take_turns(loaders, rounds)
    command.print_rates(f"coco -> {SIZE} px, combined batches of {COMBINED_BATCH:,}", turns)
    return at_least("get_data over stock", median_rate(turns["get_data"]) / median_rate(turns["stock"]), 2)


def check_memory(loaders: dict[str, Call]) -> bool:
    """Prints and returns whether combining batches costs no more than poptorch's ring and a few chunks."""
    peaks = {name: peak_megabytes(loader, epochs=2) for name, loader in loaders.items()}
    print("\npeak PSS, MB:", ", ".join(f"{name} {peak:,.0f}" for name, peak in peaks.items()))
    growth = peaks["get_data"] - peaks["get_data at the micro-batch"]
    ring = BATCHES_IN_RING * COMBINED_BATCH * ROW_MEGABYTES
    chunk = CHUNK_ROWS * ROW_MEGABYTES
    return at_most("chunks beyond the ring", (growth - ring) / chunk, MOST_FURTHER_CHUNKS)


def main() -> int:
    parser = command.make_parser(__doc__, ("speed", "memory"), rounds=5)
    command.add_folders(parser, "coco")
    args = parser.parse_args()
    command.print_setup(args.rounds)
    loaders = {"stock": Call("benchmarks.ipu:stock", args.coco), "get_data": Call("benchmarks.ipu:ours", args.coco)}
    bounds_met = []
    if "speed" in args.only:
        bounds_met.append(check_speed(loaders, args.rounds))
    if "memory" in args.only:
        loaders["get_data at the micro-batch"] = Call("benchmarks.ipu:ours", args.coco, accumulation=1)
        bounds_met.append(check_memory(loaders))
    return command.exit_code(bounds_met)


if __name__ == "__main__":
    sys.exit(main())
