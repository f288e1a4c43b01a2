"""The default subcommand: measures a loader, by itself or with a training step."""

from __future__ import annotations

import argparse
import contextlib
import json
import logging
import multiprocessing.forkserver
import signal
import threading
import time
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from loaders import native
from loaders.cli import flags
from loaders.cli.batches import describe
from loaders.cli.comparison import Comparison
from loaders.cli.config import add_config_flags, chosen_settings
from loaders.cli.imports import users_loader, users_step
from loaders.cli.measure import PeakMemory, Timing, first_batch, measure
from loaders.cli.output import only_the_report_on_stdout
from loaders.cli.report import SYNTHETIC_CAVEAT, format_report
from loaders.compat.dalle_get_data import get_data
from loaders.devices.cuda import cuda_is_available, use_local_gpu
from loaders.devices.ipu.device import IpuDevice, combined_batch, import_poptorch, ipu_hardware_is_available
from loaders.devices.select import select_device
from loaders.errors import BatchTooLarge, DeviceError, SettingError
from loaders.fields.generated import Generated
from loaders.fields.stats import STAGES
from loaders.running.advice import Spelling
from loaders.running.report import KEEPS_UP, NEGLIGIBLE, make_report
from loaders.sources.demo import demo_folder
from loaders.storage.urls import without_secrets

log = logging.getLogger("loaders")

_IPU_FACTORS = ("batch_size", "device_iterations", "replication_factor", "gradient_accumulation")
_GO_WITH_LOADER = ("loader", "model", "json", "steps", "epochs", "step_time", "step_python", "synthetic_data")
_FLAGS = Spelling(
    "--dataloader-workers ",
    "--worker-processes",
    "--cache DIR",
    "--cache-budget",
    "`prepare`",
    "--byteio",
    "--batch-size",
)
_NO_IPU_MODEL = "batches were loaded through poptorch; no model ran, so none went to an IPU"


class _Backend(NamedTuple):
    name: str
    overrides: dict[str, Any]
    note: str | None = None


def main(arguments: Sequence[str]) -> None:
    parser = flags.Parser(
        prog="loaders",
        usage="\n       ".join(
            f"%(prog)s{command} [flags]"
            for command in ("", " check DATASET", " prepare DATASET", " cache", " train-tokenizer")
        ),
        description="Loads text-image batches for a device and reports how fast they arrive. With --model, it says "
        "how much training time is lost to loading, and what to change.",
    )
    flags.add_loader_flag(parser, "to measure in place of the one that these flags describe")
    parser.add_argument(
        "--model",
        metavar="MODULE:FUNCTION",
        help="a training step that takes a batch, or a function that returns one; it is timed on real and on "
        "synthetic batches",
    )
    add_config_flags(parser)
    parsed = parser.parse_all(arguments)
    if parsed.loader is not None:
        flags.refuse_beside_loader(parser.given(parsed), _GO_WITH_LOADER)
    settings = _checked_settings(parsed)
    with only_the_report_on_stdout():
        report = _run(parsed, settings)
    print(json.dumps(report) if parsed.json else format_report(report))


def _checked_settings(parsed: argparse.Namespace) -> dict[str, Any]:
    if parsed.model is not None:  # It gets synthetic data anyway, and needs the real data too.
        flags.boolean("--synthetic-data", parsed.synthetic_data or "false")
        parsed.synthetic_data = "false"
    settings = chosen_settings(parsed)
    if parsed.model is not None and (settings["step_time"] or settings["step_python"]):
        raise SettingError("--step-time and --step-python imitate a model, so they cannot go with --model")
    if settings["step_python"] and not settings["step_time"]:
        raise SettingError("--step-python is a share of each step, so it needs --step-time")
    return settings


def _run(parsed: argparse.Namespace, settings: dict[str, Any]) -> dict[str, Any]:
    if parsed.loader is not None or parsed.model is not None:
        use_local_gpu()
    with contextlib.ExitStack() as stack:
        memory = stack.enter_context(PeakMemory())
        loader, report = _from_flags(settings) if parsed.loader is None else _own(parsed.loader, settings)
        stack.callback(getattr(loader, "terminate", lambda: None))
        step = None if parsed.model is None else users_step(parsed.model)
        batch, report["first_batch_seconds"] = first_batch(loader)
        report.update(describe(batch), loader=parsed.loader, model=None, step_time=settings["step_time"])
        steps = settings["steps"] or settings["epochs"] * len(loader)
        if step:
            del batch
            is_chosen = settings["steps"] or parsed.epochs or settings["epochs"] > 1
            timing, report["model"] = _compare(loader, step, parsed.model, steps if is_chosen else None)
            report["note"] = None if report["backend"] == "poptorch" else report["note"]
        else:
            batch = batch if parsed.loader and settings["synthetic_data"] else None
            timing = measure(loader, steps, settings["step_time"], settings["step_python"], batch)
        report["peak_memory_mb"] = memory.megabytes()
    spelling = loader._spelling if parsed.loader else _FLAGS
    return {**report, **_figures(timing), **_verdict(report, timing, loader._cursor.feed, spelling)}


def _compare(loader: Any, step: Callable[[Any], object], name: str, steps: int | None) -> tuple[Timing, dict[str, Any]]:
    if loader._cursor.feed.repeats_one_batch:
        raise SettingError("--model compares real data with synthetic, so the loader must not be on SyntheticData")
    comparison = Comparison(loader, step)
    return comparison.run(steps), {"name": name, **comparison.figures()}


def _figures(timing: Timing) -> dict[str, Any]:
    percentiles = np.percentile(np.array(timing.latencies) * 1000, (50, 95, 100)).tolist()
    return {
        **{name: timing.totals[name] for name in ("steps", "samples", "cached", "replaced", "truncated")},
        "seconds": timing.seconds,
        "samples_per_second": timing.totals["samples"] / timing.seconds,
        "step_latency_ms": dict(zip(("median", "p95", "max"), percentiles)),
        "stage_seconds": {stage: timing.totals[stage] for stage in STAGES},
    }


def _verdict(report: dict[str, Any], timing: Timing, feed: Any, spelling: Spelling) -> dict[str, Any]:
    """With no step between batches, all of the time is spent waiting, so there is nothing to judge."""
    model = report["model"]
    verdict = dict.fromkeys(("waiting_share", "bottleneck", "reason", "advice"))
    if report["data"] == "synthetic":
        verdict["caveat"] = SYNTHETIC_CAVEAT
    if model or report["step_time"]:
        lost = model and model["lost_share"]
        is_noise = model and NEGLIGIBLE <= lost < model["lost_share_margin"]
        found = make_report(timing.waits, feed, spelling, 0.0 if is_noise else lost)
        nothing = "nothing yet: the loss is within the noise, so measure more --steps" if is_noise else KEEPS_UP
        verdict.update(waiting_share=found["waiting_share"], bottleneck=found.bottleneck, reason=found.reason)
        verdict["advice"] = found.advice or [nothing]
    return {"caveat": None, **verdict}


def _own(name: str, settings: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    started = time.perf_counter()
    loader: Any = users_loader(name)
    setup_seconds, feed = time.perf_counter() - started, loader._cursor.feed
    tables, fields = feed.builder.catalog.tables, feed.builder.fields
    is_ipu, is_random = isinstance(loader._device, IpuDevice), isinstance(fields[0], Generated)
    device = "ipu" if is_ipu else loader._device.name
    data = "synthetic" if settings["synthetic_data"] else tables[0].layout if is_random else "loader"
    caches = (str(field.folder.path) for field in fields if field.counts_as_cached and data == "loader")
    return loader, {
        "device": device,
        "backend": "poptorch" if is_ipu else device.partition(":")[0],
        "note": _NO_IPU_MODEL if is_ipu else None,
        "data": data,
        "input_folder": None,
        "layout": ", ".join(dict.fromkeys(table.layout for table in tables)),
        "dataset_size": feed.builder.arrangement.size,
        "cache": next(caches, None),
        "setup_seconds": setup_seconds,
        **_workings(loader, reads_files=data == "loader"),
    }


def _from_flags(settings: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if settings["device"] == "auto":
        settings["device"] = "ipu" if ipu_hardware_is_available() else "cuda" if cuda_is_available() else "cpu"
    backend = _backend(settings)
    data, folder = _data(settings)
    started = time.perf_counter()
    try:
        loader: Any = get_data(
            {**settings, **backend.overrides, "input_folder": folder},
            None,
            settings["image_size"],
            async_dataloader=settings["async_dataloader"],
        )
    except BatchTooLarge as error:
        arithmetic = f". The combined batch is {_combined_batch(settings)[1]}" if backend.name == "host" else ""
        demo = ". This is the demo set: pass --input-folder or --generated-data" if data == "demo" else ""
        raise BatchTooLarge(f"{error}{arithmetic}{demo}") from error
    return loader, {
        "device": settings["device"],
        "backend": backend.name,
        "note": backend.note,
        "data": data,
        "input_folder": folder and without_secrets(folder),
        "layout": loader.dataset.layout,
        "dataset_size": len(loader.dataset),
        "cache": folder and settings["cache"],
        "setup_seconds": time.perf_counter() - started,
        **_workings(loader, reads_files=bool(folder)),
    }


def _workings(loader: Any, reads_files: bool) -> dict[str, Any]:
    feed = loader._cursor.feed
    return {
        "workers": feed.workers,
        "worker_processes": feed.processes,
        "buckets": len(feed.builder.arrangement.buckets),
        "kernel": native.routines if reads_files else None,
        "kernel_advice": native.advice if reads_files else None,
    }


def _backend(settings: dict[str, Any]) -> _Backend:
    if settings["device"] != "ipu":
        select_device(settings["device"])  # refuses an absent GPU before anything else is printed
        return _Backend(settings["device"], {})
    try:
        import_poptorch()
    except DeviceError as error:
        note = f"no IPU was used. The same combined batches were loaded on the host (poptorch: {error.__cause__})"
        return _Backend("host", {"device": "cpu", "batch_size": _combined_batch(settings)[0]}, " ".join(note.split()))
    if settings["async_dataloader"]:
        _start_fork_server()
    return _Backend("poptorch", {}, _NO_IPU_MODEL)


def _start_fork_server() -> None:
    """poptorch's fetcher comes from it, and so inherits that it ignores Ctrl-C instead of printing a traceback."""
    if threading.current_thread() is threading.main_thread():
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            multiprocessing.forkserver.ensure_running()
        finally:
            signal.signal(signal.SIGINT, handler)


def _combined_batch(settings: dict[str, Any]) -> tuple[int, str]:
    return combined_batch(*[settings[name] for name in _IPU_FACTORS])


def _data(settings: dict[str, Any]) -> tuple[str, str | None]:
    """The label for the report, and the folder if there is one."""
    for kind in ("generated", "synthetic"):
        if settings[f"{kind}_data"]:
            for unused in filter(None, (settings["input_folder"], settings["cache"])):
                log.warning("--%s-data is set, so %s is not read", kind, without_secrets(unused))
            return kind, None
    if settings["input_folder"]:
        return "folder", settings["input_folder"]
    return "demo", str(demo_folder())
