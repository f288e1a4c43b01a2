"""DALL-E's `get_data`."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch

from loaders.cache.settings import Cache
from loaders.checks import number, whole_number
from loaders.compat.configs import read_setting
from loaders.compat.dalle_dataset import TextImageDataset
from loaders.compat.torch_loader import TorchDataLoader
from loaders.devices.cuda import cuda_is_available
from loaders.devices.ipu.device import IpuDevice, is_options, make_options
from loaders.devices.select import select_device
from loaders.engine.budget import ErrorBudget
from loaders.engine.cursor import Cursor
from loaders.engine.feed import Feed
from loaders.errors import SettingError
from loaders.parallel.cpus import checked_workers
from loaders.plan.split import Split
from loaders.sources.source import Source


def get_data(
    configs: Any, model_opts: Any, image_size: int, train: bool = True, async_dataloader: bool = False
) -> torch.utils.data.DataLoader:
    """A loader of [tokens, images]: a poptorch.DataLoader for poptorch Options, else a torch DataLoader.

    `configs` is a namespace or a mapping; docs/moving.md lists what is read from it.
    """
    setting = functools.partial(read_setting, configs)
    if model_opts is not None and not is_options(model_opts):
        raise SettingError(f"model_opts must be a poptorch.Options or None, not {type(model_opts).__name__}")
    if setting("generated_data") and setting("synthetic_data"):
        raise SettingError("generated_data and synthetic_data are both set; choose one")
    batch_size = whole_number("batch_size", setting("batch_size"))
    text_len = whole_number("text_seq_len", setting("text_seq_len"))
    processes = bool(setting("worker_processes"))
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
        truncate_captions=bool(setting("truncate_captions")),
        resize_ratio=1.0,
        bpe_path=setting("bpe_path"),
        shuffle=True,
        not_real_data=bool(setting("generated_data") or setting("synthetic_data")),
        image_dtype=torch.uint8 if setting("byteio") else torch.float16 if setting("fp16") else torch.float32,
    )
    producer = dataset._hand_over(
        bool(setting("synthetic_data")), ErrorBudget(share=setting("error_budget", ErrorBudget.share)), cache, split
    )
    feed = device.adapt(
        Feed(producer, batch_size, shuffle=bool(train), drop_last=True, workers=workers, processes=processes)
    )
    seed = setting("random_seed", 0)
    if not isinstance(device, IpuDevice):
        return TorchDataLoader(device, dataset, Cursor(feed, seed))

    from loaders.devices.ipu.loader import IpuDataLoader

    options = device.options
    cursor = Cursor(feed, options.random_seed if options.exists("random_seed") else seed)
    chunk_rows = max(setting("gradient_accumulation", options.Training.gradient_accumulation) // 4, batch_size)
    return IpuDataLoader(device, dataset, cursor, batch_size, chunk_rows, bool(async_dataloader))


def _cache(given: Any, budget: Any) -> Cache | None:
    cache = Cache.parse(given)
    if cache and (cache.latents or cache.embeddings):
        raise SettingError("get_data yields tokens and images, so its cache takes no encoder; use loaders.Loader")
    return dataclasses.replace(cache, budget=budget) if cache and budget is not None else cache
