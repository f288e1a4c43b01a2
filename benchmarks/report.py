"""What `loader.report()` costs, and whether following its advice helps. Exits with 1 if a target is missed.

python -m benchmarks.report --coco DIR --photos DIR

cost: the same steps with the loop's clocks and a call to it, and without them. Turns are short and come in pairs,
since a difference of 1% is far less than a machine drifts by.
advice: makes the disk, decoding and a caption function in Python the bottleneck in turn, and applies the first setting
that is advised.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Iterator
from unittest import mock

from benchmarks.harness import (
    TURN_SECONDS,
    Build,
    in_fresh_process,
    interleaved,
    ratios,
    spread,
    start_run,
    verdict,
)

COST_TARGET_PERCENT, GAIN_TARGET = 1, 1.3
COST_TURN_SECONDS, PAIRS_PER_ROUND = 0.4, 20
STEP_SECONDS, READ_SECONDS, PYTHON_SECONDS = 0.01, 0.01, 0.005
SAMPLES = 200


def cost_percent(folder: Path, cache: str | None, pairs: int) -> list[float]:
    """The extra CPU time, for each pair of turns."""
    from benchmarks.ours import loader
    from loaders.running import meter

    batches = loader(folder, 256, cache=cache)
    if cache:
        batches.prepare()
    start = batches.state_dict()

    def turn(steps: int, reports: bool) -> float:
        batches.load_state_dict(start)
        with contextlib.ExitStack() as stack:
            if not reports:  # `float` stands in for a clock: it returns 0 at almost no cost.
                stack.enter_context(mock.patch.multiple(meter, perf_counter=float, process_time=float))
            began = time.process_time()
            for _ in itertools.islice(batches.forever(), steps):
                pass
            if reports:
                str(batches.report())
            return time.process_time() - began

    turn(len(batches), True)
    steps, costs = round(COST_TURN_SECONDS * len(batches) / turn(len(batches), True)), []
    for pair in range(pairs):
        seconds = {reports: turn(steps, reports) for reports in (bool(pair % 2), not pair % 2)}
        costs.append(100 * (seconds[True] / seconds[False] - 1))
    return costs


def rewrite_in_python(caption: str, *_: Any) -> str:
    end = time.thread_time() + PYTHON_SECONDS
    while time.thread_time() < end:
        sum(range(1000))
    return caption


class Training:
    """A loader with one bottleneck, and a step that sleeps as if a GPU did the work."""

    def __init__(self, bottleneck: str, folder: Path, **changes: Any) -> None:
        from benchmarks.ours import loader
        from loaders import Captions, Source
        from loaders.sources import table

        if bottleneck == "storage":  # Each file takes as long as on a hard disk or a network mount.
            read = table.try_reading
            table.try_reading = lambda paths, limit: (time.sleep(READ_SECONDS * len(paths)), read(paths, limit))[1]
        elif bottleneck == "transform":
            changes["captions"] = Captions(function=rewrite_in_python)
        self.loader = loader(Source(folder, limit=SAMPLES), 256, **changes)

    def __iter__(self) -> Iterator[Any]:
        for batch in self.loader:
            yield batch
            time.sleep(STEP_SECONDS)


def report_of(bottleneck: str, folder: Path) -> tuple[str | None, list[str], str]:
    training = Training(bottleneck, folder)
    for _ in itertools.chain(training, training):
        pass
    report = training.loader.report()
    return report.bottleneck, report.advice, str(report)


def advice_helps(bottleneck: str, folder: Path, scratch: str, rounds: int) -> bool:
    named, advice, text = in_fresh_process(Build("benchmarks.report:report_of", bottleneck, folder))
    print(f"\nwith {bottleneck} as the bottleneck\n{text}")
    setting = re.match(r"(workers|processes|cache)=([^:]+):", advice[0]) if named == bottleneck else None
    if not setting:
        print("  MISSED: it was not named, or no setting was advised")
        return False
    name, value = setting.groups()
    followed = {name: scratch if name == "cache" else value == "True" or int(value)}
    builders = {
        label: Build("benchmarks.report:Training", bottleneck, folder, **changes)
        for label, changes in (("before", {}), ("after", followed))
    }
    turns = interleaved(builders, rounds, TURN_SECONDS)
    gains = ratios(turns["after"], turns["before"])
    return verdict(f"{name}={value} gives {spread(gains, 2)} times the rate", statistics.median(gains), GAIN_TARGET)


def main() -> int:
    args = start_run(__doc__, ("cost", "advice"))
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        for what, cache in (("decoded", None), ("cached", f"{scratch}/cost")) if "cost" in args.only else ():
            pairs = PAIRS_PER_ROUND * args.rounds
            costs = in_fresh_process(Build("benchmarks.report:cost_percent", args.coco, cache, pairs))
            low, middle, high = statistics.quantiles(costs)
            what = f"coco -> 256 px, {what}: % more CPU time, quartiles {low:.2f} to {high:.2f} of {pairs} pairs"
            results.append(verdict(what, middle, COST_TARGET_PERCENT, at_most=True))
        folders = {"storage": args.coco, "decoding": args.photos, "transform": args.coco}
        for bottleneck, folder in folders.items() if "advice" in args.only else ():
            results.append(advice_helps(bottleneck, folder, f"{scratch}/advice", args.rounds))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
