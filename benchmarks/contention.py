"""How long a sample holds the GIL, and what a training loop that runs Python does to each loader.

python -m benchmarks.contention --coco DIR --photos DIR

It needs the `bench` extra. py-spy must be allowed to read its child's memory.
"""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from time import thread_time
from typing import Any, Iterator

from benchmarks.harness import BATCH_SIZE, Build, compare, spread, start_run, verdict
from benchmarks.release import CHECKOUT, unpack_release

GIL_TARGET_MICROSECONDS = 25
THREADS_TARGET = 0.95  # of the rate of processes
STEP_SECONDS = 0.02
_BATCH_SIZES = BATCH_SIZE, 64, 256
_LOOKS_PER_SECOND = 500
_MEASURED = """
import sys
from pathlib import Path
from benchmarks.workloads import loader
def counted_epoch(batches):
    return sum(len(batch["key"]) for batch in batches)
folder, batch_size, code, epochs = sys.argv[1:]
batches = loader(Path(code), "plain", folder, 256, int(batch_size))
{preparation}
print("samples", sum(counted_epoch(batches) for _ in range(int(epochs))))
"""
# Two workers never reach the pace at which tasks grow to their largest size. A dozen would.
_AS_ON_MANY_CORES = "from loaders.running import task_size; task_size._QUICK_PACE *= 1000"
_LONG_RUN_EPOCHS = 5


class BusyLoop:
    """Between batches, runs Python for a fixed CPU time without ever giving up the GIL of its own accord."""

    def __init__(self, build: Build) -> None:
        self.loader = build()

    def __iter__(self) -> Iterator[Any]:
        for batch in self.loader:
            yield batch
            end = thread_time() + STEP_SECONDS
            while thread_time() < end:
                sum(range(1000))


def gil_microseconds(code: Path, folder: Path, batch_size: int, epochs: int = 1, preparation: str = "") -> float:
    """py-spy looks at fixed intervals, and counts the looks that find a worker or the iterator holding the GIL."""
    with tempfile.NamedTemporaryFile("r", errors="replace") as stacks:
        spy = [str(Path(sys.executable).with_name("py-spy")), "record", "--gil", "--nonblocking", "--format", "raw"]
        spy += ["--rate", str(_LOOKS_PER_SECOND), "--output", stacks.name, "--"]
        measured = [sys.executable, "-c", _MEASURED.format(preparation=preparation), folder, batch_size, code, epochs]
        done = subprocess.run([*spy, *map(str, measured)], capture_output=True, text=True)
        if "samples " not in done.stdout:
            raise SystemExit(f"py-spy failed: {done.stderr}")
        looks = sum(
            int(line.rpartition(" ")[2]) for line in stacks if "counted_epoch" in line or "threading.py" in line
        )
    return looks / _LOOKS_PER_SECOND / int(done.stdout.partition("samples ")[2].split()[0]) * 1e6


def compare_gil(release: Path, folder: Path, batch_size: int, rounds: int) -> bool:
    turns = [[gil_microseconds(code, folder, batch_size) for code in (release, CHECKOUT)] for _ in range(rounds)]
    before, now = map(list, zip(*turns))
    what = f"batches of {batch_size}: the release {spread(before, 0)}, now {spread(now, 0)}"
    return verdict(what, statistics.median(now), GIL_TARGET_MICROSECONDS, at_most=True)


def print_gil_as_on_many_cores(folder: Path, batch_size: int, rounds: int) -> None:
    turns = [gil_microseconds(CHECKOUT, folder, batch_size, _LONG_RUN_EPOCHS, _AS_ON_MANY_CORES) for _ in range(rounds)]
    print(
        f"  batches of {batch_size}, {_LONG_RUN_EPOCHS} epochs, with the largest tasks: {spread(turns, 0)}", flush=True
    )


def main() -> int:
    args = start_run(__doc__, ("gil", "busy"))
    results = []
    if "gil" in args.only:
        print("\nmicroseconds with the GIL for each sample of coco -> 256 px")
        with tempfile.TemporaryDirectory() as scratch:
            release = unpack_release(Path(scratch))
            results += [compare_gil(release, args.coco, size, args.rounds) for size in _BATCH_SIZES]
        for size in _BATCH_SIZES:
            print_gil_as_on_many_cores(args.coco, size, args.rounds)
    if "busy" in args.only:
        loaders = {
            "stock": Build("benchmarks.stock:stock_loader", args.coco, 256),
            "SPDL": Build("benchmarks.with_spdl:SpdlLoader", args.coco, 256),
            "DALI, CPU": Build("benchmarks.with_dali:DaliLoader", args.coco, 256),
            "Loader": Build("benchmarks.ours:loader", args.coco, 256),
            "Loader, processes": Build("benchmarks.ours:loader", args.coco, 256, processes=True),
        }
        busy = {name: Build("benchmarks.contention:BusyLoop", build) for name, build in loaders.items()}
        title = f"coco -> 256 px, {1000 * STEP_SECONDS:.0f} ms of Python after every {BATCH_SIZE}"
        rates = compare(title, busy, args.rounds)
        results.append(verdict("threads over processes", rates["Loader"] / rates["Loader, processes"], THREADS_TARGET))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
