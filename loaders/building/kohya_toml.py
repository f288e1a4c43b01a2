"""Reads a kohya dataset TOML, and checks its keys."""

from __future__ import annotations

import functools
import logging
import sys
from typing import Any, Callable, Mapping

from loaders.checks import share, string, suggestion, switch, whole_number
from loaders.errors import DamagedContent, DatasetError
from loaders.sources.caption_reading import read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

log = logging.getLogger("loaders")

# Each key, with the argument of `Captions` that it sets, and the check of its value.
CAPTION_KEYS: dict[str, tuple[str, Callable[[str, Any], Any]]] = {
    "shuffle_caption": ("shuffle_tags", switch),
    "keep_tokens": ("keep_tags", functools.partial(whole_number, minimum=0)),
    "caption_prefix": ("prefix", string),
    "caption_suffix": ("suffix", string),
    "caption_dropout_rate": ("dropout", share),
    "caption_tag_dropout_rate": ("tag_dropout", share),
    "enable_wildcard": ("wildcards", switch),
    "caption_separator": ("separator", string),
    "keep_tokens_separator": ("keep_separator", string),
    "secondary_separator": ("group_separator", string),
}
_APPLIED = (
    *CAPTION_KEYS,
    *("image_dir", "metadata_file", "conditioning_data_dir", "num_repeats", "class_tokens", "caption_extension"),
    *("is_reg", "alpha_mask", "flip_aug", "random_crop", "resize_interpolation", "resolution", "enable_bucket"),
    *("min_bucket_reso", "max_bucket_reso", "bucket_reso_steps", "bucket_no_upscale"),
    *("validation_split", "validation_seed"),
)
# These are the trainer's business, or have no effect alone.
_HARMLESS = (
    *("batch_size", "cache_info", "custom_attributes", "debug_dataset", "max_token_length", "network_multiplier"),
    *("prior_loss_weight", "token_warmup_min"),
)
_NOT_APPLIED = {  # -> what to use instead
    "color_aug": "Loader(transform=)",
    "face_crop_aug_range": "Loader(transform=)",
    "token_warmup_step": "Captions(function=)",
    "caption_dropout_every_n_epochs": "caption_dropout_rate",
}
_OTHER_TRAINERS = {"image_directory": "musubi-tuner", "video_directory": "musubi-tuner", "directory": "diffusion-pipe"}


def read_datasets(path: str, encoding: str | None, batch_size: int) -> list[dict[str, dict[str, Any]]]:
    """Returns each dataset's subsets: their places in the file, and their settings with those that they inherit."""
    content = _parsed(path, encoding)
    general = content.pop("general", {})
    if not isinstance(general, Mapping):
        raise DatasetError(f"{path}: general must be a [general] table")
    datasets = []
    for number, dataset in enumerate(_tables(path, content, "datasets"), 1):
        subsets = enumerate(_tables(path, dataset, "datasets.subsets"), 1)
        datasets.append({f"{path}, dataset {number}, subset {n}": {**general, **dataset, **own} for n, own in subsets})
    if content:
        raise DatasetError(f"{path}: {next(iter(content))} stands outside every table; put it under [general]")
    every = [each for subsets in datasets for each in subsets.items()]
    for where, settings in every:
        _check_keys(where, settings)
    if any(settings.get("batch_size", batch_size) != batch_size for _, settings in every):
        log.warning(
            "%s has another batch_size than the loader, whose own %d counts; make them equal, or remove the key",
            path,
            batch_size,
        )
    return datasets


def _parsed(path: str, encoding: str | None) -> dict[str, Any]:
    text = ""
    try:
        text = read_text(path, encoding)
        return dict(tomllib.loads(text))
    except (ValueError, RecursionError, DamagedContent) as error:
        hints = {"\xa0": "It holds a no-break space; retype that", "\\": "Put Windows paths in single quotes"}
        hint = "".join(f". {hint}" for mark, hint in hints.items() if mark in text)
        raise DatasetError(f"{path} is not valid TOML: {error}{hint}") from error


def _tables(path: str, outer: dict[str, Any], header: str) -> list[dict[str, Any]]:
    tables = outer.pop(header.rpartition(".")[2], None)
    if isinstance(tables, list) and all(isinstance(each, dict) for each in tables):
        return tables
    message = f"{path} is no kohya dataset file: it needs [[{header}]] tables, and has {list(outer)}"
    for key in outer.keys() & _OTHER_TRAINERS:
        message += f". It looks like {_OTHER_TRAINERS[key]}'s, so give its folders as a list of Source(...) instead"
    raise DatasetError(message)


def _check_keys(where: str, settings: Mapping[str, Any]) -> None:
    for key, value in settings.items():
        if key in _NOT_APPLIED:
            if value:
                raise DatasetError(f"{where}: {key} cannot be applied. Remove it, and use {_NOT_APPLIED[key]} instead")
        elif key not in (*_APPLIED, *_HARMLESS):
            raise DatasetError(f"{where}: {key!r} is no key of kohya's{suggestion(key, _APPLIED)}")
