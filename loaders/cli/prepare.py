"""`prepare`: fills a cache ahead of training."""

from __future__ import annotations

import argparse
import json
import logging
from time import perf_counter
from typing import Any, Sequence

from loaders import demo_folder
from loaders.cli.config import CONFIG, with_config
from loaders.cli.flags import parse_flags, refuse_beside_loader
from loaders.cli.opening import open_loader
from loaders.cli.output import only_the_report_on_stdout
from loaders.cli.settings import BUCKETS, DATASET, JSON, LOADER, RAY, SETTINGS
from loaders.diagnostics import describe
from loaders.errors import SettingError
from loaders.printable import printable

cache_log = logging.getLogger("loaders.cache")

_FLAGS = dict(dataset=DATASET, buckets=BUCKETS, loader=LOADER, ray=RAY, config=CONFIG, json=JSON, **SETTINGS)
_DAMAGED_SHOWN = 10


def main(arguments: Sequence[str]) -> int:
    settings = _parse(arguments)
    start = perf_counter()
    level = cache_log.level
    cache_log.setLevel(logging.INFO)  # so that the size is stated even if little is missing
    try:
        with only_the_report_on_stdout():
            loader = open_loader(settings, through_get_data=not settings.buckets)  # Only `Loader` has buckets.
            done = loader.prepare(settings.ray)
    finally:
        cache_log.setLevel(level)
    about = describe(loader)
    report = {"rank": about.rank, "world_size": about.world_size, **done._asdict(), "seconds": perf_counter() - start}
    print(json.dumps(report) if settings.json else _format(report))
    return int(done.left_out > 0)


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    given = parse_flags(
        arguments,
        _FLAGS,
        prog="loaders prepare",
        description="Fills a cache, and can be stopped and run again. Under torchrun the ranks share the work. "
        "It takes the flags of a measuring run, and ignores those that do not change pixels. "
        "Exits with 1 if not everything fits.",
    )
    refuse_beside_loader(given, ("loader", "json", "ray"))
    if "dataset" in given:
        if "input_folder" in given:
            raise SettingError("DATASET and --input-folder both name the dataset; give one")
        given["input_folder"] = given["dataset"]
    # None of these changes the pixels, and each could stop the loader from being built here.
    given.update(device="cpu", batch_size=1, truncate_captions=True)
    settings = with_config(given, _FLAGS)
    if settings.loader is None:
        if not settings.cache:
            raise SettingError("prepare needs --cache DIR")
        if settings.generated_data or settings.synthetic_data:
            raise SettingError("generated and synthetic data have no files, so there is nothing to prepare")
        settings.input_folder = settings.input_folder or demo_folder()
    return settings


def _format(report: dict[str, Any]) -> str:
    """Returns the report as text. Where several ranks print theirs, each line names its rank."""
    lines = ["{made:,} entries made and {reused:,} reused in {seconds:.1f} s".format_map(report)]
    if report["left_out"]:
        lines.append("{left_out:,} left out for lack of room".format_map(report))
    if damaged := list(report["damaged"].values()):
        lines.append(f"{len(damaged):,} damaged, which training will replace (--json lists them all):")
        lines += [f"  {problem}" for problem in damaged[:_DAMAGED_SHOWN]]
    rank = f"rank {report['rank']}: " if report["world_size"] > 1 else ""
    return "\n".join(rank + printable(line) for line in lines)
