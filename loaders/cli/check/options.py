"""`check`'s flags."""

from __future__ import annotations

import argparse
import os
from functools import partial
from typing import Any, Sequence

from loaders import Buckets, Captions, Decoding, demo_folder
from loaders.checks import one_of
from loaders.cli.flags import Flag, count, count_or_zero, parse_flags, path, refuse_beside_loader, share, with_defaults
from loaders.cli.imports import import_function
from loaders.cli.settings import BUCKETS, DATASET, JSON, LOADER, RAY, SETTINGS
from loaders.errors import SettingError
from loaders.extras import import_extra
from loaders.sources.source import LAYOUTS
from loaders.storage.urls import absolute


def _page(name: str, text: str) -> str:
    """Returns the full path of the page to write."""
    if not text.lower().endswith((".html", ".htm")):  # A slip must not overwrite a dataset's file.
        raise SettingError(f"{name} must name a file that ends in .html, not {text!r}")
    if not os.path.isdir(os.path.dirname(text) or "."):
        raise SettingError(f"cannot write {text}: its folder does not exist")
    return os.path.abspath(text)


def _location(name: str, text: str) -> str:
    """Returns a path in full, since a user's module may change the working folder."""
    return absolute(path(name, text))


_REPEATED = {"action": "append", "metavar": "NAME"}
# These say how to check, and so go with --loader.
_OF_CHECK = {
    "loader": LOADER,
    "validation": Flag("look for duplicates across a Split that holds out this share", share),
    "deep": Flag("decode every file", None, False),
    "ray": RAY,
    "strict": Flag("fail on warnings too", None),
    "json": JSON,
    "html": Flag("write a page with plots and real batches to this file", _page),
    "tiny": Flag("images with a side under this are listed", count, 64),
    "workers": Flag("threads (default: one for each usable CPU)", count_or_zero),
}
# These describe a `Loader`. One that is left out has the loader's own default.
_FLAGS = {
    "dataset": DATASET._replace(parse=_location),
    **_OF_CHECK,
    "layout": Flag(f"{', '.join(LAYOUTS)}, or your own as MODULE:FUNCTION (default: detected)"),
    "images": Flag("a column, subfolder or pattern of images; may be repeated", options=_REPEATED),
    "masks": Flag("the same for masks", options=_REPEATED),
    "latents": Flag("the same for latents", options=_REPEATED),
    "text": Flag("the captions' column or subfolder"),
    "columns": Flag("a column to deliver, such as label; may be repeated", options=_REPEATED),
    "key": Flag("the column that identifies a sample"),
    "join": Flag("a table whose columns are added by key", _location),
    "caption": Flag("one caption for all samples; it may hold {column}"),
    "encoding": SETTINGS["encoding"],
    "root": Flag("where a manifest's relative paths start", _location),
    "limit": Flag("keep only the first so many samples", count),
    "lines": Flag(
        "what to take of a caption file: random, first or all (default: the layout's rule)",
        partial(one_of, choices=("random", "first", "all")),
    ),
    "keep_uncaptioned": Flag("use images that have no caption", None),
    "buckets": BUCKETS,
    "no_enlarge": Flag("use buckets, and give small images smaller ones", None),
    "image_size": Flag("side of the square, or of the buckets' area (default: Loader's, 256)", count),
    "batch_size": Flag("samples a step, over all ranks", count, 32),
    "tokenizer": Flag("measure captions with clip, simple, a YouTokenToMe model, or hf:NAME (default: none)"),
    "text_len": Flag("the token limit (default: the tokenizer's own); alone, it implies --tokenizer simple", count),
    "max_pixels": Flag("larger images count as damaged", count, Decoding.max_pixels),
    "seed": Flag("of the page's batches", count_or_zero),
}


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """Returns the settings. `input_folder` is None until `settle_loader_arguments` has chosen it."""
    given = parse_flags(
        arguments,
        _FLAGS,
        prog="loaders check",
        description="Accounts for every file of a dataset, and shows what would be trained on. No model is loaded. "
        "Exits with 0 if it passes, 1 if samples are damaged, missing or unpaired, and 2 if it cannot be opened.",
    )
    refuse_beside_loader(given, _OF_CHECK)
    settings = with_defaults(given, _FLAGS)
    settings.input_folder = None
    return settings


def settle_loader_arguments(settings: argparse.Namespace) -> None:
    """Turns the flags into the arguments that `open_loader` gives to `Source` and `Loader`."""
    settings.input_folder = settings.dataset or str(demo_folder())
    settings.images = _places("image", settings.images)
    settings.masks = _places("mask", settings.masks)
    settings.latents = _places("latent", settings.latents)
    if ":" in (settings.layout or ""):
        settings.layout = import_function("--layout", settings.layout)
    if settings.no_enlarge:
        if settings.buckets is False:
            raise SettingError("--no-enlarge chooses among buckets, so it cannot go with --buckets false")
        settings.buckets = Buckets(enlarge=False)
    if settings.lines or settings.keep_uncaptioned:
        settings.captions = Captions(settings.lines, missing="empty" if settings.keep_uncaptioned else "skip")
    if settings.text_len and not settings.tokenizer:
        settings.tokenizer = "simple"
    settings.tokenizer = _tokenizer(settings.tokenizer)
    settings.decoding = Decoding(max_pixels=settings.max_pixels)
    settings.error_budget = 1  # Losses are reported, and must not stop the check.
    settings.world_size = 1


def _places(kind: str, places: list[str] | None) -> str | dict[str, str] | None:
    """Returns a repeated flag's values as `Source` takes them. Several need a name each for their entries."""
    if not places:
        return None
    if len(places) == 1:
        return places[0]
    return {f"{kind} {place}": place for place in places}


def _tokenizer(name: str | None) -> Any:
    """Returns `--tokenizer` as `Loader` takes it, and loads one from Hugging Face."""
    if name == "none":
        return None
    if name is None or not name.startswith("hf:"):
        return name
    transformers = import_extra("transformers", "hf", "--tokenizer hf:NAME")
    try:
        return transformers.AutoTokenizer.from_pretrained(name[3:])
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise SettingError(f"--tokenizer {name} cannot be loaded: {cause}") from error
