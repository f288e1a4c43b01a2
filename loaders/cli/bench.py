"""The default subcommand: builds the DALL-E loader and measures it."""

from __future__ import annotations

import json
import logging
import multiprocessing.forkserver
import signal
import threading
import time
from typing import Any, NamedTuple, Sequence

from loaders import native
from loaders.cli import flags
from loaders.cli.advice import advise
from loaders.cli.config import add_config_flags, chosen_settings
from loaders.cli.measure import measure
from loaders.cli.report import format_report
from loaders.compat.dalle_get_data import get_data
from loaders.devices.cuda import cuda_is_available
from loaders.devices.ipu.device import combined_batch, import_poptorch, ipu_hardware_is_available
from loaders.devices.select import select_device
from loaders.errors import BatchTooLarge, DeviceError, SettingError
from loaders.sources.demo import demo_folder
from loaders.storage.urls import without_secrets

log = logging.getLogger("loaders")

_IPU_FACTORS = ("batch_size", "device_iterations", "replication_factor", "gradient_accumulation")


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
        description="Loads text-image batches for a device and reports how fast they arrive. No model runs.",
    )
    add_config_flags(parser)
    parsed = parser.parse_all(arguments)
    settings = chosen_settings(parsed)
    if settings["device"] == "auto":
        settings["device"] = "ipu" if ipu_hardware_is_available() else "cuda" if cuda_is_available() else "cpu"
    if settings["step_python"] and not settings["step_time"]:
        raise SettingError("--step-python is a share of each step, so it needs --step-time")
    report = _run(settings)
    report["advice"] = advise(report, settings) if settings["step_time"] else None
    print(json.dumps(report) if parsed.json else format_report(report))


def _run(settings: dict[str, Any]) -> dict[str, Any]:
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
    setup_seconds = time.perf_counter() - started
    try:
        figures = measure(
            loader,
            settings["steps"] or settings["epochs"] * len(loader),
            settings["step_time"],
            settings["step_python"],
        )
    finally:
        if backend.name == "poptorch":
            loader.terminate()
    return {
        "device": settings["device"],
        "backend": backend.name,
        "note": backend.note,
        "data": data,
        "input_folder": folder and without_secrets(folder),
        "layout": loader.dataset.layout,
        "dataset_size": len(loader.dataset),
        "workers": settings["dataloader_workers"],
        "worker_processes": settings["worker_processes"],
        "cache": folder and settings["cache"],
        "kernel": folder and native.routines,
        "kernel_advice": folder and native.advice,
        "setup_seconds": setup_seconds,
        **figures,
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
    return _Backend("poptorch", {}, "batches were loaded through poptorch; no model ran, so none went to an IPU")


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
