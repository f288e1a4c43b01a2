"""Reads a kohya dataset TOML as the settings of each subset, and checks their keys."""

from __future__ import annotations

import functools
import itertools
import logging
import os
import sys
from dataclasses import dataclass
from typing import Any, Callable, Mapping

from loaders.checks import share, string, suggestion, switch, whole_number
from loaders.errors import DamagedContent, DatasetError
from loaders.sources.caption_reading import read_text
from loaders.storage.paths import exists, full_path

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
_SYNTAX_HINTS = {"\xa0": "It holds a no-break space; retype that", "\\": "Put Windows paths in single quotes"}


@dataclass
class Settings:
    """One subset's settings, with those that it inherits. The methods check a value as they return it."""

    file: str  # the TOML's path
    where: str  # names the subset in a message
    values: dict[str, Any]

    def is_on(self, key: str) -> bool:
        return switch(key, self.values.get(key, False))

    def text(self, key: str) -> str:
        return string(key, self.values.get(key, ""))

    def whole_number(self, key: str, default: int, *limits: int) -> int:
        return whole_number(key, self.values.get(key, default), *limits)

    def path(self, key: str) -> str | None:
        """Returns a full path, or None if the key is not set.

        As in kohya, a relative one starts from the working folder. If nothing is there, the file's folder is tried.
        """
        path = os.path.expanduser(self.text(key).replace("\\", "/"))
        if not path:
            return None
        beside_file = os.path.join(os.path.dirname(self.file), path)
        if exists(beside_file) and not exists(path):
            return full_path(beside_file)
        return full_path(path)


def read_datasets(path: str, encoding: str | None, batch_size: int) -> list[list[Settings]]:
    """Returns the subsets of each of a file's datasets. It warns if the file has another `batch_size`."""
    content = _parse(path, encoding)
    general = content.pop("general", {})
    if not isinstance(general, Mapping):
        raise DatasetError(f"{path}: general must be a [general] table")
    datasets = []
    for dataset_number, dataset in enumerate(_pop_tables(path, content, "datasets"), 1):
        subsets = []
        for subset_number, subset in enumerate(_pop_tables(path, dataset, "datasets.subsets"), 1):
            where = f"{path}, dataset {dataset_number}, subset {subset_number}"
            subsets.append(Settings(path, where, {**general, **dataset, **subset}))
        datasets.append(subsets)
    if content:
        raise DatasetError(f"{path}: {next(iter(content))} stands outside every table; put it under [general]")

    all_subsets = list(itertools.chain.from_iterable(datasets))
    for settings in all_subsets:
        _check_keys(settings)
    if any(settings.values.get("batch_size", batch_size) != batch_size for settings in all_subsets):
        log.warning(
            "%s has another batch_size than the loader, whose own %d counts; make them equal, or remove the key",
            path,
            batch_size,
        )
    return datasets


def _parse(path: str, encoding: str | None) -> dict[str, Any]:
    """Returns a TOML file's content. An error names the usual mistakes that the file may hold."""
    text = ""
    try:
        text = read_text(path, encoding)
        return dict(tomllib.loads(text))
    except (ValueError, RecursionError, DamagedContent) as error:
        hints = "".join(f". {hint}" for character, hint in _SYNTAX_HINTS.items() if character in text)
        raise DatasetError(f"{path} is not valid TOML: {error}{hints}") from error


def _pop_tables(path: str, outer: dict[str, Any], header: str) -> list[dict[str, Any]]:
    """Takes the `[[header]]` tables out of the table that holds them, and returns them."""
    tables = outer.pop(header.rpartition(".")[2], None)
    if isinstance(tables, list) and all(isinstance(table, dict) for table in tables):
        return tables
    message = f"{path} is no kohya dataset file: it needs [[{header}]] tables, and has {list(outer)}"
    for key in outer.keys() & _OTHER_TRAINERS:
        message += f". It looks like {_OTHER_TRAINERS[key]}'s, so give its folders as a list of Source(...) instead"
    raise DatasetError(message)


def _check_keys(settings: Settings) -> None:
    """Refuses a key that is unknown, or that is set but cannot be applied."""
    where = settings.where
    for key, value in settings.values.items():
        if key in _NOT_APPLIED:
            if value:
                raise DatasetError(f"{where}: {key} cannot be applied. Remove it, and use {_NOT_APPLIED[key]} instead")
        elif key not in _APPLIED + _HARMLESS:
            raise DatasetError(f"{where}: {key!r} is no key of kohya's{suggestion(key, _APPLIED)}")
