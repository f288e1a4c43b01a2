"""The settings of a measuring run. One table serves the flags and the config files."""

from __future__ import annotations

import argparse
import re
from functools import partial
from typing import Any, NamedTuple

from loaders.checks import byte_count, one_of
from loaders.cli.flags import Parse, at_least, boolean, flag, path, share
from loaders.devices.select import torch_device
from loaders.errors import SettingError
from loaders.running.budget import ErrorBudget
from loaders.sources.source import LAYOUTS

_DEFAULT_BUDGET = f"{ErrorBudget.share}, once that is over {ErrorBudget.count} samples or half of all"


class Setting(NamedTuple):
    parse: Parse
    default: Any
    help: str


def _seconds(name: str, text: str) -> float:
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(ms|s|)", text.lower())
    if not found or not 0 < float(found[1]) <= 86_400:
        raise SettingError(f"{name} must be a time above 0, such as 0.25 or 250ms, not {text!r}")
    return float(found[1]) / (1000 if found[2] == "ms" else 1)


def _word(name: str, text: str) -> str:
    return text.strip()


def _device(name: str, text: str) -> str:
    chosen = text.lower()
    return chosen if torch_device(chosen) else one_of(name, chosen, ("ipu", "cuda", "cpu", "auto"))


SETTINGS = {
    "device": Setting(
        _device, "auto", "ipu, cuda, cpu, or auto: the first of these that is present; or any of torch's, as mps"
    ),
    "input_folder": Setting(path, None, "a dataset: a folder, a manifest, or shards (default: a demo set)"),
    "layout": Setting(partial(one_of, choices=LAYOUTS), None, f"{', '.join(LAYOUTS)} (default: detected)"),
    "encoding": Setting(_word, None, "of captions and tables that are not UTF-8 or UTF-16, such as gbk or cp1252"),
    "error_budget": Setting(share, None, f"stop once more than this share is lost (default: {_DEFAULT_BUDGET})"),
    "generated_data": Setting(boolean, False, "random samples, made on the host and delivered at every step"),
    "synthetic_data": Setting(boolean, False, "one batch again and again, with no loading; see --model"),
    "batch_size": Setting(at_least(1), 32, "samples a step; on an IPU, the micro-batch"),
    "image_size": Setting(at_least(1), 256, "side of the square images"),
    "steps": Setting(at_least(1), None, "steps to measure, over as many epochs as it takes (beats --epochs)"),
    "epochs": Setting(at_least(1), 1, "epochs to measure; with --model, the default is a few seconds"),
    "text_seq_len": Setting(at_least(1), 80, "tokens a caption"),
    "truncate_captions": Setting(boolean, True, "cut longer captions instead of refusing them"),
    "bpe_path": Setting(path, None, "a YouTokenToMe model (default: CLIP's BPE)"),
    "byteio": Setting(boolean, False, "uint8 images (beats --fp16)"),
    "fp16": Setting(boolean, False, "float16 images"),
    "dataloader_workers": Setting(at_least(0), None, "workers (default: one for each usable CPU)"),
    "worker_processes": Setting(boolean, False, "workers are processes, not threads"),
    "cache": Setting(path, None, "a folder that keeps prepared pixels, so that nothing is decoded twice"),
    "cache_budget": Setting(byte_count, None, "the most that it may hold, such as 200GB (default: half the room)"),
    "step_time": Setting(_seconds, None, "imitate a model with steps this long, such as 0.25 or 250ms"),
    "step_python": Setting(share, 0.0, "the share of each such step that runs Python; the rest sleeps"),
    "random_seed": Setting(at_least(0), 42, "seed of the order and the choice of captions"),
    "gradient_accumulation": Setting(at_least(1), 1, "IPU only: a factor of the combined batch"),
    "device_iterations": Setting(at_least(1), 1, "IPU only: a factor of the combined batch"),
    "replication_factor": Setting(at_least(1), 1, "IPU only: a factor of the combined batch"),
    "async_dataloader": Setting(boolean, True, "IPU only: load in poptorch's fetcher process"),
}


def add_settings(parser: argparse.ArgumentParser) -> None:
    for name, setting in SETTINGS.items():
        shown = "" if setting.default in (None, False) else f" (default: {str(setting.default).lower()})"
        switch: dict[str, Any] = {"nargs": "?", "const": "true", "metavar": "BOOL"} if setting.parse is boolean else {}
        parser.add_argument(flag(name), help=setting.help + shown, **switch)


def given_settings(parsed: argparse.Namespace) -> dict[str, Any]:
    texts = {name: getattr(parsed, name) for name in SETTINGS}
    return {name: SETTINGS[name].parse(flag(name), text) for name, text in texts.items() if text is not None}
