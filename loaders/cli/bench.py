"""The default subcommand: measures a loader, by itself or with a training step."""

from __future__ import annotations

import argparse
import contextlib
import json
import logging
import multiprocessing.forkserver
import signal
import threading
from time import perf_counter
from typing import Any, Sequence

import numpy as np

from loaders import native
from loaders.cli.batches import describe
from loaders.cli.comparison import Comparison
from loaders.cli.config import CONFIG, with_config
from loaders.cli.flags import Flag, parse_flags, refuse_beside_loader
from loaders.cli.imports import users_step
from loaders.cli.measure import PeakMemory, Timing, first_batch, measure
from loaders.cli.opening import open_loader
from loaders.cli.output import only_the_report_on_stdout
from loaders.cli.report import SYNTHETIC_CAVEAT, format_report
from loaders.cli.settings import FUNCTION, JSON, LOADER, SETTINGS
from loaders.devices.cuda import use_local_gpu
from loaders.devices.ipu.device import IpuDevice, combined_batch, import_poptorch, ipu_hardware_is_available
from loaders.errors import BatchTooLarge, DeviceError, SettingError
from loaders.fields.stats import STAGES
from loaders.running.advice import Spelling
from loaders.running.feed import Feed
from loaders.running.report import KEEPS_UP, NEGLIGIBLE, make_report
from loaders.sources.demo import demo_folder
from loaders.storage.urls import without_secrets

log = logging.getLogger("loaders")

_MODEL = Flag(
    "a step that takes a batch, or a function that returns one, to time on real and synthetic data", options=FUNCTION
)
_FLAGS = dict(loader=LOADER, model=_MODEL, config=CONFIG, json=JSON, **SETTINGS)
_GO_WITH_LOADER = ("loader", "model", "json", "steps", "epochs", "step_time", "step_python", "synthetic_data")
_SPELLING = Spelling(
    "--dataloader-workers ",
    "--worker-processes",
    "--cache DIR",
    "--cache-budget",
    "`prepare`",
    "--byteio",
    "--batch-size",
)
_USAGE = """loaders [flags]
       loaders check DATASET [flags]
       loaders prepare DATASET [flags]
       loaders cache [flags]
       loaders train-tokenizer [flags]"""


def main(arguments: Sequence[str]) -> None:
    given = parse_flags(
        arguments,
        _FLAGS,
        usage=_USAGE,
        description="Loads text-image batches for a device and reports how fast they arrive. With --model, it says "
        "how much training time is lost to loading, and what to change.",
    )
    refuse_beside_loader(given, _GO_WITH_LOADER)
    if "model" in given:  # It gets synthetic data anyway, and needs the real data too.
        given["synthetic_data"] = False
        use_local_gpu()
    settings = with_config(given, _FLAGS)
    if "model" in given and (settings.step_time or settings.step_python):
        raise SettingError("--step-time and --step-python imitate a model, so they cannot go with --model")
    if settings.step_python and not settings.step_time:
        raise SettingError("--step-python is a share of each step, so it needs --step-time")
    with only_the_report_on_stdout():
        report = _run(settings)
    print(json.dumps(report) if settings.json else format_report(report))


def _run(settings: argparse.Namespace) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        memory = stack.enter_context(PeakMemory())
        loader, report = _open(settings)
        if hasattr(loader, "terminate"):  # poptorch's fetcher
            stack.callback(loader.terminate)
        step = None if settings.model is None else users_step(settings.model)
        batch, report["first_batch_seconds"] = first_batch(loader)
        report.update(describe(batch), model=None, step_time=settings.step_time)
        if not (settings.loader and settings.synthetic_data):
            batch = None  # Only then is it needed again, and it may be large.
        steps = settings.steps or (settings.epochs or 0) * len(loader)
        if step:
            comparison = Comparison(loader, step)
            timing = comparison.run(steps)
            report["model"] = {"name": settings.model, **comparison.figures()}
        else:
            timing = measure(loader, steps or len(loader), settings.step_time, settings.step_python, batch)
        report["peak_memory_mb"] = memory.megabytes()
    spelling = loader._spelling if settings.loader else _SPELLING
    return {**report, **_figures(timing), **_verdict(report, timing, loader._cursor.feed, spelling)}


def _open(settings: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    """Returns the loader, and the report's fields on it. It settles the device and the data in `settings`."""
    data = _choose_data(settings)
    arithmetic = ""
    device: dict[str, Any] = {}
    if settings.loader is None and settings.device == "auto" and ipu_hardware_is_available():
        settings.device = "ipu"
    if settings.device == "ipu":
        try:
            import_poptorch()
            _start_fork_server(settings)
        except DeviceError as error:
            note = f"no IPU was used. The same combined batches were loaded on the host (poptorch: {error.__cause__})"
            device = {"device": "ipu", "backend": "host", "note": " ".join(note.split())}
            settings.device = "cpu"
            settings.batch_size, arithmetic = combined_batch(
                settings.batch_size,
                settings.device_iterations,
                settings.replication_factor,
                settings.gradient_accumulation,
            )
    started = perf_counter()
    try:
        loader = open_loader(settings, through_get_data=True)
    except BatchTooLarge as error:
        message = str(error)
        if arithmetic:
            message += f". The combined batch is {arithmetic}"
        if data == "demo":
            message += ". This is the demo set: pass --input-folder or --generated-data"
        raise BatchTooLarge(message) from error
    setup_seconds = perf_counter() - started
    return loader, {
        **(device or _device_of(loader, has_model=settings.model is not None)),
        **_about(loader._cursor.feed, data),
        "loader": settings.loader,
        "input_folder": settings.input_folder and without_secrets(settings.input_folder),
        "setup_seconds": setup_seconds,
    }


def _choose_data(settings: argparse.Namespace) -> str:
    """Returns the kind of data that the flags ask for, and sets `input_folder` to what is then read."""
    if settings.generated_data or settings.synthetic_data:
        data = "synthetic" if settings.synthetic_data else "generated"
        for unused in filter(None, (settings.input_folder, settings.cache)):
            log.warning("--%s-data is set, so %s is not read", data, without_secrets(unused))
        settings.input_folder = settings.cache = None
        return data
    if settings.loader is not None:
        return "loader"
    if settings.input_folder:
        return "folder"
    settings.input_folder = str(demo_folder())
    return "demo"


def _start_fork_server(settings: argparse.Namespace) -> None:
    """Starts the parent of poptorch's fetcher, which then ignores Ctrl-C instead of printing a traceback."""
    if settings.async_dataloader and threading.current_thread() is threading.main_thread():
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            multiprocessing.forkserver.ensure_running()
        finally:
            signal.signal(signal.SIGINT, handler)


def _device_of(loader: Any, has_model: bool) -> dict[str, Any]:
    if isinstance(loader._device, IpuDevice):
        note = None if has_model else "batches were loaded through poptorch; no model ran, so none went to an IPU"
        return {"device": "ipu", "backend": "poptorch", "note": note}
    name = loader._device.name
    return {"device": name, "backend": name.partition(":")[0], "note": None}


def _about(feed: Feed, data: str) -> dict[str, Any]:
    """Returns the report's fields on the data, and on how it is loaded."""
    if not feed.traits.has_files:  # A user's own loader may have no files either.
        data = "synthetic" if data == "synthetic" or feed.repeats_one_batch else "generated"
    about = {
        "data": data,
        "caveat": SYNTHETIC_CAVEAT if data == "synthetic" else None,
        "dataset_size": feed.builder.arrangement.size,
        "buckets": len(feed.builder.arrangement.buckets),
        "workers": feed.workers,
        "worker_processes": feed.processes,
    }
    files = {
        "layout": ", ".join(dict.fromkeys(table.layout for table in feed.builder.catalog.tables)),
        "cache": feed.traits.picture_cache,
        "kernel": native.routines,
        "kernel_advice": native.advice,
    }
    return {**about, **(dict.fromkeys(files) if data in ("generated", "synthetic") else files)}


def _figures(timing: Timing) -> dict[str, Any]:
    totals = timing.totals
    percentiles = np.percentile(timing.latencies, (50, 95, 100)) * 1000
    return {
        **{name: totals[name] for name in ("steps", "samples", "cached", "replaced", "truncated", "seconds")},
        "samples_per_second": totals["samples"] / totals["seconds"],
        "step_latency_ms": dict(zip(("median", "p95", "max"), percentiles.tolist())),
        "stage_seconds": {stage: totals[stage] for stage in STAGES},
    }


def _verdict(report: dict[str, Any], timing: Timing, feed: Feed, spelling: Spelling) -> dict[str, Any]:
    """Returns the bottleneck and the advice. With no step, all of the time is spent waiting, so there is none."""
    model = report["model"]
    if not (model or report["step_time"]):
        return dict.fromkeys(("waiting_share", "bottleneck", "reason", "advice"))
    lost = model and model["lost_share"]
    nothing = KEEPS_UP
    if model and NEGLIGIBLE <= lost < model["lost_share_margin"]:
        lost = 0.0
        nothing = "nothing yet: the loss is within the noise, so measure more --steps"
    found = make_report(timing.waits, feed, spelling, lost)
    return {
        "waiting_share": found["waiting_share"],
        "bottleneck": found.bottleneck,
        "reason": found.reason,
        "advice": found.advice or [nothing],
    }
