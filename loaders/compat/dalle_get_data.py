"""DALL-E's `get_data`."""

from __future__ import annotations

import dataclasses
import functools
import logging
from typing import Any

import torch

from loaders.building.build import build
from loaders.cache.settings import Cache
from loaders.checks import number, truth, whole_number
from loaders.compat.configs import read_setting
from loaders.compat.dalle_dataset import TextImageDataset
from loaders.compat.torch_loader import TorchDataLoader
from loaders.devices.cuda import cuda_is_available
from loaders.devices.ipu.device import IpuDevice, is_options, make_options
from loaders.devices.select import select_device
from loaders.errors import SettingError
from loaders.parallel.cpus import checked_workers
from loaders.plan.split import Split
from loaders.running.budget import ErrorBudget
from loaders.running.cursor import Cursor
from loaders.sources.index import Index
from loaders.sources.source import Source
from loaders.sources.synthetic import SyntheticData

log = logging.getLogger("loaders")


def get_data(
    configs: Any, model_opts: Any, image_size: int, train: bool = True, async_dataloader: bool = False
) -> torch.utils.data.DataLoader:
    """A loader of [tokens, images]: a poptorch.DataLoader for poptorch Options, else a torch DataLoader.

    `configs` is a namespace or a mapping; docs/moving.md lists what is read from it.
    """
    setting = functools.partial(read_setting, configs)

    def is_set(name: str) -> bool:
        return truth(name, setting(name))

    train = truth("train", train)
    if model_opts is not None and not is_options(model_opts):
        raise SettingError(f"model_opts must be a poptorch.Options or None, not {type(model_opts).__name__}")
    if is_set("generated_data") and is_set("synthetic_data"):
        raise SettingError("generated_data and synthetic_data are both set; choose one")
    batch_size = whole_number("batch_size", setting("batch_size"))
    text_len = whole_number("text_seq_len", setting("text_seq_len"))
    processes = is_set("worker_processes")
    workers = checked_workers("dataloader_workers", setting("dataloader_workers"), processes)
    cache = _cache(setting("cache") or None, setting("cache_budget"))
    held_out = number("validation_share", setting("validation_share", 0), 0, 1)
    split = Split("train" if train else "validation", held_out) if held_out else None
    name = setting("device", "auto")
    if model_opts is not None:
        device = select_device(model_opts)
    elif name == "ipu":
        factors = (setting(key, 1) for key in ("device_iterations", "replication_factor", "gradient_accumulation"))
        device = select_device(make_options(*factors))
    else:
        device = select_device(name if name != "auto" else "cuda" if cuda_is_available() else "cpu")

    folder = setting("input_folder")
    dataset = TextImageDataset(
        Source(folder, layout=setting("layout")) if folder and setting("layout") else folder,
        text_len,
        image_size,
        truncate_captions=is_set("truncate_captions"),
        resize_ratio=1.0,
        bpe_path=setting("bpe_path"),
        shuffle=True,
        not_real_data=is_set("generated_data") or is_set("synthetic_data"),
        image_dtype=torch.uint8 if is_set("byteio") else torch.float16 if is_set("fp16") else torch.float32,
    )
    errors = ErrorBudget(setting("error_count", ErrorBudget.count), setting("error_budget", ErrorBudget.share))
    recipe = dataclasses.replace(
        dataset._recipe, batch_size=batch_size, shuffle=train, drop_last=True, workers=workers, processes=processes
    )
    _settle_repeats(dataset, setting("round_repeats"))
    source: Any = SyntheticData() if is_set("synthetic_data") else dataset._source
    if isinstance(source, Index):
        source = _leniently(source, errors) if setting("error_count") is None else source
        recipe = dataclasses.replace(recipe, errors=errors, cache=cache, split=split)
    feed = build(source, dataclasses.replace(recipe, device=device))
    if recipe.split:
        feed.builder.arrangement.settings["split"] = str(split)  # Saved state spells it this way.
    dataset._builder, dataset._feeds_a_loader = feed.builder, True
    seed = setting("random_seed", 0)
    if not isinstance(device, IpuDevice):
        return TorchDataLoader(device, dataset, Cursor(feed, seed))

    from loaders.devices.ipu.loader import IpuDataLoader

    options = device.options
    cursor = Cursor(feed, options.random_seed if options.exists("random_seed") else seed)
    chunk_rows = max(setting("gradient_accumulation", options.Training.gradient_accumulation) // 4, batch_size)
    return IpuDataLoader(device, dataset, cursor, batch_size, chunk_rows, truth("async_dataloader", async_dataloader))


def _settle_repeats(dataset: TextImageDataset, rounded: Any) -> None:
    """The dataset lists a sample once for each repeat, rounded up. The plan can take the fractions instead."""
    index = dataset._repeated
    if index is None or index.repeats is None:
        return
    if rounded is None and (index.repeats % 1).any():
        log.warning(
            "%s has fractional repeats, which get_data rounds up: an epoch holds %d samples where a Loader's holds "
            "about %d. Set round_repeats=False to take them as they are, or True to keep this",
            index.root, len(dataset), round(index.repeats[index.usable()].sum()),
        )  # fmt: skip
    if rounded is not None and not truth("round_repeats", rounded):
        dataset._source = index.flattened(round_repeats=False)


def _leniently(index: Index, errors: ErrorBudget) -> Index:
    """Without `error_count`, the default count applies, and files that are absent at the start cost nothing."""
    if errors.share < ErrorBudget.share:
        log.warning(
            "error_budget=%g stops a run only once more than %d samples are damaged as well. Set error_count=0 to "
            "stop by the share alone, or error_count=%d to keep this",
            errors.share, errors.count, errors.count,
        )  # fmt: skip
    return dataclasses.replace(index, skipped=())


def _cache(given: Any, budget: Any) -> Cache | None:
    cache = Cache.parse(given)
    if cache and (cache.latents or cache.embeddings):
        raise SettingError("get_data yields tokens and images, so its cache takes no encoder; use loaders.Loader")
    return dataclasses.replace(cache, budget=budget) if cache and budget is not None else cache
