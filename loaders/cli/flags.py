"""The settings of a measuring run. One table serves the flags and the config files."""

from __future__ import annotations

import argparse
import re
from functools import partial
from typing import Any, Callable, NamedTuple, NoReturn, Sequence

from loaders.checks import byte_count, number, one_of, suggestion, whole_number
from loaders.engine.budget import ErrorBudget
from loaders.errors import SettingError
from loaders.sources.layouts.detect import LAYOUTS

_BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0"), False),
}

RAY_HELP = "work on this Ray cluster, or `auto` for the one that is running"

Parse = Callable[[str, str], Any]  # (name, text) -> value


class Setting(NamedTuple):
    parse: Parse
    default: Any
    help: str


def boolean(name: str, text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise SettingError(f"{name} must be true or false, not {text!r}")
    return _BOOLEANS[text.lower()]


def path(name: str, text: str) -> str:
    if not text:
        raise SettingError(f"{name} is empty; it must be a path")
    return text


def at_least(minimum: int) -> Parse:
    return lambda name, text: whole_number(name, int(text) if text.isdecimal() else text, minimum)


def share(name: str, text: str) -> float:
    try:
        return number(name, float(text), 0, 1)
    except ValueError:
        raise SettingError(f"{name} must be a number from 0 to 1, not {text!r}") from None


def _seconds(name: str, text: str) -> float:
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(ms|s|)", text.lower())
    if not found or not 0 < float(found[1]) <= 86_400:
        raise SettingError(f"{name} must be a time above 0, such as 0.25 or 250ms, not {text!r}")
    return float(found[1]) / (1000 if found[2] == "ms" else 1)


def _device(name: str, text: str) -> str:
    return one_of(name, text.lower(), ("ipu", "cuda", "cpu", "auto"))


SETTINGS = {
    "device": Setting(_device, "auto", "ipu, cuda, cpu, or auto: the first of these that is present"),
    "input_folder": Setting(path, None, "a dataset: a folder, a manifest, or shards (default: a demo set)"),
    "layout": Setting(partial(one_of, choices=LAYOUTS), None, f"{', '.join(LAYOUTS)} (default: detected)"),
    "error_budget": Setting(share, ErrorBudget.share, "stop once more than this share of the samples is damaged"),
    "generated_data": Setting(boolean, False, "random samples, made on the host and delivered at every step"),
    "synthetic_data": Setting(boolean, False, "one batch handed out again and again: no host work per step"),
    "batch_size": Setting(at_least(1), 32, "samples a step; on an IPU, the micro-batch"),
    "image_size": Setting(at_least(1), 256, "side of the square images"),
    "steps": Setting(at_least(1), None, "steps to measure, over as many epochs as it takes (beats --epochs)"),
    "epochs": Setting(at_least(1), 1, "epochs to measure"),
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


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class Parser(argparse.ArgumentParser):
    """Fails with one line, and suggests the nearest flag or command."""

    def __init__(self, **details: Any) -> None:
        super().__init__(allow_abbrev=False, **details)

    def error(self, message: str) -> NoReturn:
        raise SettingError(message)

    def parse_all(self, arguments: Sequence[str]) -> argparse.Namespace:
        parsed, unknown = self.parse_known_args(arguments)
        if unknown:
            known = [*map(flag, vars(parsed)), "check", "prepare", "train-tokenizer"]
            self.error(f"unknown argument {unknown[0]!r}{suggestion(unknown[0].partition('=')[0], known)}")
        return parsed


def add_settings(parser: argparse.ArgumentParser) -> None:
    for name, setting in SETTINGS.items():
        shown = "" if setting.default in (None, False) else f" (default: {str(setting.default).lower()})"
        switch: dict[str, Any] = {"nargs": "?", "const": "true", "metavar": "BOOL"} if setting.parse is boolean else {}
        parser.add_argument(flag(name), help=setting.help + shown, **switch)


def given_settings(parsed: argparse.Namespace) -> dict[str, Any]:
    texts = {name: getattr(parsed, name) for name in SETTINGS}
    return {name: SETTINGS[name].parse(flag(name), text) for name, text in texts.items() if text is not None}
