"""The IPU's host path: `get_data` beside the stock dataset, both in poptorch's asynchronous loader.

python -m benchmarks.ipu --coco DIR --photos DIR

It needs poptorch, but no IPU. PYTHONPATH=tests/double runs it on the tests' double instead.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from benchmarks.harness import TEXT_LEN, WORKERS, Build, compare, peak_memory, start_run, verdict

SIZE = 256
MICRO_BATCH, ACCUMULATION = 4, 256
CHUNK_ROWS = ACCUMULATION // 4  # as DALL-E sets it
RING_SLOTS, FEW_CHUNKS = 3, 6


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


def main() -> int:
    args = start_run(__doc__, ("speed", "memory"))
    rows, results = MICRO_BATCH * ACCUMULATION, []
    builders = {"stock": Build("benchmarks.ipu:stock", args.coco), "get_data": Build("benchmarks.ipu:ours", args.coco)}
    if "speed" in args.only:
        ratios = compare(f"coco -> {SIZE} px, combined batches of {rows:,}", builders, args.rounds)
        results.append(verdict("get_data over stock", ratios["get_data"], 2))
    if "memory" in args.only:
        builders["get_data at the micro-batch"] = Build("benchmarks.ipu:ours", args.coco, 1)
        peaks = {name: max(peak_memory(build, 2)) for name, build in builders.items()}
        print("\npeak PSS, MB:", ", ".join(f"{name} {peak:,.0f}" for name, peak in peaks.items()))
        row_megabytes = (3 * SIZE * SIZE + 8 * TEXT_LEN) / 1e6
        growth = peaks["get_data"] - peaks["get_data at the micro-batch"] - RING_SLOTS * rows * row_megabytes
        results.append(verdict("chunks beyond the ring", growth / (CHUNK_ROWS * row_megabytes), FEW_CHUNKS, True))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
