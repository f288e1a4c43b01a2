"""`prepare`: fills a cache ahead of training."""

from __future__ import annotations

import json
import logging
from time import perf_counter
from typing import Any, Sequence

from loaders import Cache, Loader, Shards, Source, get_data
from loaders.cache.wrap import log as cache_log
from loaders.cli import flags
from loaders.cli.config import add_config_flags, chosen_settings
from loaders.cli.imports import users_loader
from loaders.cli.output import only_the_report_on_stdout
from loaders.cli.terminal import printable
from loaders.devices.cuda import use_local_gpu
from loaders.errors import SettingError
from loaders.running.budget import budget_of_share
from loaders.sources.demo import demo_folder

_LISTED = 10


def main(arguments: Sequence[str]) -> int:
    parser = flags.Parser(
        prog="loaders prepare",
        description="Fills a cache, and can be stopped and run again. Under torchrun the ranks share the work. "
        "It takes the flags of a measuring run, and ignores those that do not change pixels. "
        "Exits with 1 if not everything fits.",
    )
    parser.add_argument("dataset", nargs="?", help="the same as --input-folder")
    parser.add_argument("--buckets", nargs="?", const="true", default="false", metavar="BOOL", help="aspect buckets")
    flags.add_loader_flag(parser, "for any crops or encoders")
    parser.add_argument("--ray", metavar="ADDRESS", help=flags.RAY_HELP)
    add_config_flags(parser)
    parsed = parser.parse_all(arguments)
    if parsed.loader is not None:
        flags.refuse_beside_loader(parser.given(parsed), ("loader", "json", "ray"))
        use_local_gpu()
    start = perf_counter()
    level = cache_log.level
    cache_log.setLevel(logging.INFO)  # so that the size is stated even if little is missing
    try:
        with only_the_report_on_stdout():
            loader = _loader(parsed) if parsed.loader is None else users_loader(parsed.loader)
            done = loader.prepare(parsed.ray)
    finally:
        cache_log.setLevel(level)
    rank, world_size = loader._cursor.feed.ranks
    report = {"rank": rank, "world_size": world_size, **done._asdict(), "seconds": perf_counter() - start}
    print(json.dumps(report) if parsed.json else _format(report))
    return int(done.left_out > 0)


def _loader(parsed: Any) -> Any:
    if parsed.dataset is not None:
        if parsed.input_folder is not None:
            raise SettingError("DATASET and --input-folder both name the dataset; give one")
        parsed.input_folder = parsed.dataset
    settings = chosen_settings(parsed)
    if not settings["cache"]:
        raise SettingError("prepare needs --cache DIR")
    if settings["generated_data"] or settings["synthetic_data"]:
        raise SettingError("generated and synthetic data have no files, so there is nothing to prepare")
    source = Source(
        settings["input_folder"] or demo_folder(),
        layout=settings["layout"],
        encoding=settings["encoding"],
        shards=Shards(ray=parsed.ray),
    )
    if not flags.boolean("--buckets", parsed.buckets):
        plain = {"input_folder": source, "layout": None, "device": "cpu", "batch_size": 1, "truncate_captions": True}
        return get_data({**settings, **plain}, None, settings["image_size"])
    return Loader(
        source,
        1,
        image_size=settings["image_size"],
        buckets=True,
        errors=budget_of_share(settings["error_budget"]),
        workers=settings["dataloader_workers"],
        processes=settings["worker_processes"],
        cache=Cache(settings["cache"], settings["cache_budget"]),
    )


def _format(report: dict[str, Any]) -> str:
    rank = f"rank {report['rank']}: " * (report["world_size"] > 1)
    lines = [f"{rank}{report['made']:,} entries made and {report['reused']:,} reused in {report['seconds']:.1f} s"]
    if report["left_out"]:
        lines.append(f"{rank}{report['left_out']:,} left out for lack of room")
    if damaged := list(report["damaged"].values()):
        lines.append(f"{rank}{len(damaged):,} damaged, which training will replace:")
        lines += [f"  {printable(problem)}" for problem in damaged[:_LISTED]]
        lines += ["  ... (--json lists them all)"] * (len(damaged) > _LISTED)
    return "\n".join(lines)
