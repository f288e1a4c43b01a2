"""The flags that several subcommands share. `SETTINGS` are also the keys of a config file."""

from __future__ import annotations

import re
from functools import partial

import torch

from loaders import ErrorBudget
from loaders.checks import byte_count, one_of
from loaders.cli.flags import Flag, boolean, count, count_or_zero, path, share
from loaders.errors import SettingError
from loaders.sources.source import LAYOUTS

_DEFAULT_BUDGET = f"{ErrorBudget.share}, once that is over {ErrorBudget.count} samples or half of all"


def _seconds(name: str, text: str) -> float:
    """Parses a time in seconds or milliseconds, and returns its seconds."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(ms|s|)", text.lower())
    if not match or not 0 < float(match[1]) <= 86_400:
        raise SettingError(f"{name} must be a time above 0, such as 0.25 or 250ms, not {text!r:.80}")
    units_in_second = 1000 if match[2] == "ms" else 1
    return float(match[1]) / units_in_second


def _device(name: str, text: str) -> str:
    """Parses the name of a device: any that torch knows, or one of ours."""
    device = text.lower()
    try:
        torch.device(device)
    except RuntimeError:
        one_of(name, device, ("ipu", "cuda", "cpu", "auto"))
    return device


FUNCTION = {"metavar": "MODULE:FUNCTION"}
LOADER = Flag("a function that returns your Loader, in place of the flags that describe one", options=FUNCTION)
DATASET = Flag("a folder, a manifest, a kohya TOML, or shards (default: a demo set)", path, options={"nargs": "?"})
BUCKETS = Flag("batch pictures of like shape together, as Loader(buckets=True) does", boolean)
RAY = Flag("work on this Ray cluster, or `auto` for the one that is running", options={"metavar": "ADDRESS"})
JSON = Flag("print the report as one JSON object", None)

SETTINGS = {
    "device": Flag(
        "ipu, cuda, cpu, or auto: the first of these that is present; or any of torch's, as mps", _device, "auto"
    ),
    "input_folder": Flag("a dataset: a folder, a manifest, or shards (default: a demo set)", path),
    "layout": Flag(f"{', '.join(LAYOUTS)} (default: detected)", partial(one_of, choices=LAYOUTS)),
    "encoding": Flag("of captions and tables that are not UTF-8 or UTF-16, such as gbk or cp1252"),
    "error_budget": Flag(f"stop once more than this share is lost (default: {_DEFAULT_BUDGET})", share),
    "generated_data": Flag("random samples, made on the host and delivered at every step", boolean),
    "synthetic_data": Flag("one batch again and again, with no loading; see --model", boolean),
    "batch_size": Flag("samples a step; on an IPU, the micro-batch", count, 32),
    "image_size": Flag("side of the square images", count, 256),
    "steps": Flag("steps to measure, over as many epochs as it takes (beats --epochs)", count),
    "epochs": Flag("epochs to measure (default: 1, or with --model a few seconds)", count),
    "text_seq_len": Flag("tokens a caption", count, 80),
    "truncate_captions": Flag("cut longer captions instead of refusing them", boolean, True),
    "bpe_path": Flag("a YouTokenToMe model (default: CLIP's BPE)", path),
    "byteio": Flag("uint8 images (beats --fp16)", boolean),
    "fp16": Flag("float16 images", boolean),
    "dataloader_workers": Flag("workers (default: one for each usable CPU)", count_or_zero),
    "worker_processes": Flag("workers are processes, not threads", boolean),
    "cache": Flag("a folder that keeps prepared pixels, so that nothing is decoded twice", path),
    "cache_budget": Flag("the most that it may hold, such as 200GB (default: half the room)", byte_count),
    "step_time": Flag("imitate a model with steps this long, such as 0.25 or 250ms", _seconds),
    "step_python": Flag("the share of each such step that runs Python; the rest sleeps", share, 0.0),
    "random_seed": Flag("seed of the order and the choice of captions", count_or_zero, 42),
    "gradient_accumulation": Flag("IPU only: a factor of the combined batch", count, 1),
    "device_iterations": Flag("IPU only: a factor of the combined batch", count, 1),
    "replication_factor": Flag("IPU only: a factor of the combined batch", count, 1),
    "async_dataloader": Flag("IPU only: load in poptorch's fetcher process", boolean, True),
}
