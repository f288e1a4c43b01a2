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

from loaders import demo_folder
from loaders.cli.config import CONFIG, with_config
from loaders.cli.flags import Flag, parse_flags, refuse_beside_loader
from loaders.cli.imports import users_step
from loaders.cli.memory import PeakMemory
from loaders.cli.opening import open_loader
from loaders.cli.output import only_the_report_on_stdout
from loaders.cli.report import format_report
from loaders.cli.settings import FUNCTION, JSON, LOADER, SETTINGS
from loaders.devices.cuda import use_local_gpu
from loaders.devices.ipu.device import combined_batch, import_poptorch, ipu_hardware_is_available
from loaders.diagnostics import describe, measure
from loaders.errors import BatchTooLarge, DeviceError, SettingError
from loaders.storage.urls import without_secrets

log = logging.getLogger("loaders")

_MODEL = Flag(
    "a step that takes a batch, or a function that returns one, to time on real and synthetic data", options=FUNCTION
)
_FLAGS = dict(loader=LOADER, model=_MODEL, config=CONFIG, json=JSON, **SETTINGS)
_GO_WITH_LOADER = ("loader", "model", "json", "steps", "epochs", "step_time", "step_python", "synthetic_data")
# What the advice calls the settings of a loader that the flags describe.
_LOADER_SPELLING = {
    "workers": "--dataloader-workers ",
    "processes": "--worker-processes",
    "cache": "--cache DIR",
    "budget": "--cache-budget",
    "prepare": "`prepare`",
    "uint8": "--byteio",
    "batch_size": "--batch-size",
}
_USAGE = """loaders [flags]
       loaders check DATASET [flags]
       loaders prepare DATASET [flags]
       loaders cache [flags]
       loaders train-tokenizer [flags]"""
_SYNTHETIC_CAVEAT = (
    "No model ran and nothing was loaded, so this is only the speed of a loop that hands out one batch. It says "
    "nothing of how fast your data loads or your model trains. Add --model MODULE:FUNCTION to time your training "
    "step on real and on synthetic data."
)


def main(arguments: Sequence[str]) -> None:
    settings = _parse(arguments)
    with only_the_report_on_stdout(), PeakMemory() as memory, contextlib.ExitStack() as stack:
        loader, report = _open(settings)
        if hasattr(loader, "terminate"):  # It has poptorch's fetcher process.
            stack.callback(loader.terminate)
        report.update(_measure(loader, settings), peak_memory_mb=memory.megabytes())
    print(json.dumps(report) if settings.json else format_report(report))


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    given = parse_flags(
        arguments,
        _FLAGS,
        usage=_USAGE,
        description="Loads text-image batches for a device and reports how fast they arrive. With --model, it says "
        "how much training time is lost to loading, and what to change.",
    )
    refuse_beside_loader(given, _GO_WITH_LOADER)
    if "model" in given:
        given["synthetic_data"] = False  # A model gets synthetic data anyway, and needs the real data too.
        use_local_gpu()
    settings = with_config(given, _FLAGS)
    if "model" in given and (settings.step_time or settings.step_python):
        raise SettingError("--step-time and --step-python imitate a model, so they cannot go with --model")
    if settings.step_python and not settings.step_time:
        raise SettingError("--step-python is a share of each step, so it needs --step-time")
    return settings


def _open(settings: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    """Returns the loader, and the report's fields on it. It settles the device and the data in `settings`."""
    data = _choose_data(settings)
    fallback = {}  # the report's fields on the device, if the host stands in for an IPU
    too_large_hint = ""
    if missing_sdk := _set_up_ipu(settings):
        note = f"no IPU was used. The same combined batches were loaded on the host (poptorch: {missing_sdk.__cause__})"
        fallback = {"device": "ipu", "backend": "host", "note": " ".join(note.split())}
        settings.device = "cpu"
        settings.batch_size, arithmetic = combined_batch(
            settings.batch_size, settings.device_iterations, settings.replication_factor, settings.gradient_accumulation
        )
        too_large_hint = f". The combined batch is {arithmetic}"
    if data == "demo":
        too_large_hint += ". This is the demo set: pass --input-folder or --generated-data"

    started = perf_counter()
    try:
        loader = open_loader(settings, through_get_data=True)
    except BatchTooLarge as error:
        raise BatchTooLarge(f"{error}{too_large_hint}") from error
    setup_seconds = perf_counter() - started
    return loader, {**_describe(loader, data, settings), **fallback, "setup_seconds": setup_seconds}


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


def _set_up_ipu(settings: argparse.Namespace) -> DeviceError | None:
    """Gets ready for an IPU, if one is asked for or found. Returns the error if poptorch cannot be imported."""
    if settings.loader is None and settings.device == "auto" and ipu_hardware_is_available():
        settings.device = "ipu"
    if settings.device != "ipu":
        return None
    try:
        import_poptorch()
    except DeviceError as error:
        return error
    if settings.async_dataloader and threading.current_thread() is threading.main_thread():
        # The fork server is the parent of poptorch's fetcher, which so ignores Ctrl-C instead of printing a traceback.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            multiprocessing.forkserver.ensure_running()
        finally:
            signal.signal(signal.SIGINT, handler)
    return None


def _describe(loader: Any, data: str, settings: argparse.Namespace) -> dict[str, Any]:
    """Returns the report's fields on the device and the data. `data` is the kind that the flags ask for."""
    description = describe(loader)
    if data == "loader" and description.data != "files":
        data = description.data
    fields = {
        **description._asdict(),
        "backend": description.device.partition(":")[0],
        "note": None,
        "data": data,
        "caveat": _SYNTHETIC_CAVEAT if data == "synthetic" else None,
        "loader": settings.loader,
        "input_folder": without_secrets(settings.input_folder or "") or None,
    }
    del fields["rank"], fields["world_size"]
    if description.device == "ipu":
        fields["backend"] = "poptorch"
        if settings.model is None:
            fields["note"] = "batches were loaded through poptorch; no model ran, so none went to an IPU"
    if data in ("generated", "synthetic"):
        fields.update(layout=None, cache=None, kernel=None, kernel_advice=None)
    return fields


def _measure(loader: Any, settings: argparse.Namespace) -> dict[str, Any]:
    """Times the loader, and returns the report's fields on that."""
    step = None if settings.model is None else users_step(settings.model)
    spelling = {"step": "--model", "steps": "--steps"}
    if not settings.loader:
        spelling.update(_LOADER_SPELLING)
    steps = settings.steps
    if settings.epochs and not steps:
        steps = settings.epochs * len(loader)
    measurement = measure(
        loader,
        step,
        steps=steps,
        step_time=settings.step_time,
        step_python=settings.step_python,
        synthetic=bool(settings.loader and settings.synthetic_data),  # The flags' own loader is synthetic itself.
        spelling=spelling,
    )
    image = measurement.entries.get("image", {})
    token_shape = measurement.entries.get("tokens", {}).get("shape")
    fields = {
        **measurement._asdict(),
        "image_shape": image.get("shape"),
        "dtype": image.get("dtype"),
        "text_len": token_shape[0] if token_shape else None,
        "step_time": settings.step_time,
    }
    if measurement.model:
        fields["model"] = {"name": settings.model, **measurement.model}
    return fields
