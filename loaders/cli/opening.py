"""The one way from flags to a loader. A flag that is not given is left to the loader's own default."""

from __future__ import annotations

import argparse
from typing import Any

from loaders import Cache, ErrorBudget, Loader, Shards, Source, get_data
from loaders.cli.imports import users_loader
from loaders.devices.cuda import use_local_gpu

# These settings are named as the arguments that they become.
_OF_SOURCE = (
    *("images", "masks", "latents", "text", "caption", "columns"),
    *("layout", "root", "encoding", "key", "join", "limit"),
)
_OF_LOADER = (
    *("batch_size", "image_size", "buckets", "decoding", "tokenizer", "text_len", "captions"),
    *("seed", "workers", "world_size"),
)
_RENAMED = {"dataloader_workers": "workers", "worker_processes": "processes"}  # `get_data`'s names -> `Loader`'s


def open_loader(settings: argparse.Namespace, through_get_data: bool) -> Any:
    """Returns the loader that `--loader` names, or else the one that the other flags describe.

    Args:
        settings: A subcommand's flags. It need not have them all.
        through_get_data: Whether the flags describe `get_data`'s loader, and not a `Loader`.
    """
    if settings.loader is not None:
        use_local_gpu()
        return users_loader(settings.loader)
    chosen = {name: value for name, value in vars(settings).items() if value is not None}
    source: Any = None
    if settings.input_folder:
        options = {name: chosen[name] for name in _OF_SOURCE if name in chosen}
        source = Source(settings.input_folder, shards=Shards(ray=chosen.get("ray")), **options)
    if through_get_data:
        configs = {**chosen, "input_folder": source}
        return get_data(configs, None, settings.image_size, async_dataloader=settings.async_dataloader)
    options = {_RENAMED.get(name, name): chosen[name] for name in (*_OF_LOADER, *_RENAMED) if name in chosen}
    if "cache" in chosen:
        options["cache"] = Cache(settings.cache, settings.cache_budget)
    if "error_budget" in chosen:  # The share decides alone, as it does in `get_data`.
        options["errors"] = ErrorBudget(0, settings.error_budget)
    return Loader(source, **options)
