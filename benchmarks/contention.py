"""How long a sample holds the GIL, and what a training loop that runs Python does to each loader.

It exits with 1 if a bound is missed. It needs the `bench` extra, and py-spy must be allowed to read its child's memory.
"""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from time import thread_time
from typing import Any, Iterator

from benchmarks import command
from benchmarks.command import at_least, at_most, median_rate, spread
from benchmarks.harness import BATCH_SIZE, Call, take_turns

SIZE = 256
MOST_GIL_MICROSECONDS = 25
STEP_SECONDS = 0.02
_LOOKS_PER_SECOND = 500
_ONE_EPOCH = f"""
import sys
from benchmarks.ours import loader
def counted_epoch(batches):
    return sum(len(batch["key"]) for batch in batches)
print("samples", counted_epoch(loader(sys.argv[1], {SIZE}, int(sys.argv[2]))))
"""


class BusyLoop:
    """A loop that runs Python for a fixed CPU time after each batch, and never gives up the GIL of its own accord."""

    def __init__(self, make_loader: Call) -> None:
        self.loader = make_loader()

    def __iter__(self) -> Iterator[Any]:
        for batch in self.loader:
            yield batch
            end = thread_time() + STEP_SECONDS
            while thread_time() < end:
                sum(range(1000))


def gil_microseconds(folder: Path, batch_size: int) -> float:
    """Returns how long a sample of a run's first epoch holds the GIL.

    py-spy looks at fixed intervals, and counts the looks that find a worker or the iterator holding it.
    """
    with tempfile.NamedTemporaryFile("r", errors="replace") as stacks:
        spy = [str(Path(sys.executable).with_name("py-spy")), "record", "--gil", "--nonblocking", "--format", "raw"]
        spy += ["--rate", str(_LOOKS_PER_SECOND), "--output", stacks.name, "--"]
        epoch = [sys.executable, "-c", _ONE_EPOCH, str(folder), str(batch_size)]
        done = subprocess.run(spy + epoch, capture_output=True, text=True)
        if "samples " not in done.stdout:
            raise SystemExit(f"py-spy failed: {done.stderr}")
        looks = 0
        for line in stacks:
            stack, _, count = line.rpartition(" ")
            if "counted_epoch" in stack or "threading.py" in stack:
                looks += int(count)
    _, _, rest = done.stdout.partition("samples ")
    samples = int(rest.split()[0])
    return looks / _LOOKS_PER_SECOND / samples * 1e6


def check_gil(folder: Path, rounds: int) -> list[bool]:
    print(f"\nmicroseconds with the GIL for each sample of coco -> {SIZE} px")
    bounds_met = []
    for batch_size in (BATCH_SIZE, 64, 256):
        times = [gil_microseconds(folder, batch_size) for _ in range(rounds)]
        what = f"batches of {batch_size}, {spread(times, 0)}"
        bounds_met.append(at_most(what, statistics.median(times), MOST_GIL_MICROSECONDS))
    return bounds_met


def check_busy_loop(folder: Path, rounds: int) -> list[bool]:
    loaders = {
        "stock": Call("benchmarks.stock:stock_loader", folder, SIZE),
        "SPDL": Call("benchmarks.with_spdl:SpdlLoader", folder, SIZE),
        "DALI, CPU": Call("benchmarks.with_dali:DaliLoader", folder, SIZE),
        "threads": Call("benchmarks.ours:loader", folder, SIZE),
        "processes": Call("benchmarks.ours:loader", folder, SIZE, processes=True),
    }
    loops = {name: Call("benchmarks.contention:BusyLoop", loader) for name, loader in loaders.items()}
    turns = take_turns(loops, rounds)
    command.print_rates(f"coco -> {SIZE} px, {1000 * STEP_SECONDS:.0f} ms of Python after every {BATCH_SIZE}", turns)
    return [at_least("threads over processes", median_rate(turns["threads"]) / median_rate(turns["processes"]), 0.95)]


PARTS = {"gil": check_gil, "busy": check_busy_loop}


def main() -> int:
    parser = command.make_parser(__doc__, PARTS, rounds=5)
    command.add_folders(parser, "coco")
    args = parser.parse_args()
    command.print_setup(args.rounds)
    bounds_met = []
    for name in args.only:
        bounds_met += PARTS[name](args.coco, args.rounds)
    return command.exit_code(bounds_met)


if __name__ == "__main__":
    sys.exit(main())
