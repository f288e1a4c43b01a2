"""DALL-E's `get_data`."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from loaders.building.build import build
from loaders.cache.settings import Cache
from loaders.checks import MAX_ROWS, MAX_TEXT_LEN, number, truth, whole_number
from loaders.compat.configs import read_setting, read_switch
from loaders.compat.dalle_dataset import TextImageDataset
from loaders.compat.torch_loader import TorchDataLoader
from loaders.devices.cpu import HostDevice
from loaders.devices.cuda import cuda_is_available, local_rank
from loaders.devices.ipu.device import IpuDevice, is_options, make_options
from loaders.devices.select import select_device
from loaders.errors import SettingError
from loaders.parallel.cpus import checked_workers
from loaders.plan.split import Split
from loaders.resume.cursor import Cursor
from loaders.running.budget import budget_of_share
from loaders.sources.source import Source
from loaders.sources.synthetic import SyntheticData

_IPU_BATCH_FACTORS = ("device_iterations", "replication_factor", "gradient_accumulation")


def get_data(
    configs: Any, model_opts: Any, image_size: int, train: bool = True, async_dataloader: bool = False
) -> torch.utils.data.DataLoader:
    """Builds a loader of `[tokens, images]`, as the function of this name in Graphcore's mini DALL-E does.

    Tokens are int64 (rows, `text_seq_len`), and images are (rows, 3, size, size) centre crops. The loader takes this
    rank's share and drops the last partial batch. It has `state_dict`, `load_state_dict`, `set_epoch`, `prepare`,
    `epoch` and `stats`, as `Loader` does.

    These settings are read from `configs`. A switch may be a word, such as "false".

    | Setting | If absent | Meaning |
    |---|---|---|
    | `batch_size`, `text_seq_len` | An error | The rows of a batch, or an IPU's micro-batch; the tokens in a row |
    | `input_folder` | An error, unless the data is random | A folder, a manifest or shards |
    | `layout` | "sidecar" if most images have a caption file, or else detected | A layout's name, as in `Source` |
    | `encoding` | UTF-8 or UTF-16 | The encoding of captions and tables, as in `Source` |
    | `error_budget` | The default `ErrorBudget` | The share of the samples that may be lost, however few they are |
    | `generated_data`, `synthetic_data` | False | Gives `GeneratedData` or `SyntheticData` instead of files |
    | `bpe_path` | CLIP's BPE | A YouTokenToMe model |
    | `truncate_captions` | False | If false, a caption that is too long is an error at the start |
    | `byteio`, `fp16` | float32 in 0 to 1 | Gives uint8 or float16 pixels; `byteio` wins |
    | `dataloader_workers` | This rank's share of the CPUs | The number of workers |
    | `worker_processes` | False | Makes the workers processes instead of threads |
    | `cache`, `cache_budget` | None | A folder in which to keep resized pictures, and its limit |
    | `validation_share` | 0 | The share that is held out, as by a `Split`, and that `train=False` gives |
    | `random_seed` | 0 | The seed, unless `model_opts` has one |
    | `device` | This local rank's GPU if there is one, else the CPU | The device, if `model_opts` is None |
    | `device_iterations`, `replication_factor` | 1 | They make the Options, if `device` is "ipu" |
    | `gradient_accumulation` | The Options', or 1 | The same. It also sets the size of asynchronous chunks |

    Args:
        configs: A namespace or a mapping with the settings above.
        model_opts: A `poptorch.Options` for an IPU, or None.
        image_size: The side of the square images.
        train: Whether to shuffle. With `validation_share`, it also chooses the part.
        async_dataloader: Whether an IPU's batches are made in a process of poptorch's. Each is then valid only until
            the next is taken, and the script needs an `if __name__ == "__main__":` guard.

    Returns:
        A `poptorch.DataLoader` of combined batches for an IPU, and otherwise a torch `DataLoader`.

    Example:
        ```python
        from loaders import demo_folder, get_data

        configs = {"input_folder": demo_folder(), "batch_size": 4, "text_seq_len": 80, "byteio": True}
        tokens, images = next(iter(get_data(configs, None, 256)))
        assert tokens.shape == (4, 80) and images.shape == (4, 3, 256, 256)
        ```
    """
    train = truth("train", train)
    if model_opts is not None and not is_options(model_opts):
        raise SettingError(f"model_opts must be a poptorch.Options or None, not {type(model_opts).__name__}")
    is_generated = read_switch(configs, "generated_data")
    is_synthetic = read_switch(configs, "synthetic_data")
    if is_generated and is_synthetic:
        raise SettingError("generated_data and synthetic_data are both set; choose one")
    batch_size = whole_number("batch_size", read_setting(configs, "batch_size"), limit=MAX_ROWS)
    text_len = whole_number("text_seq_len", read_setting(configs, "text_seq_len"), limit=MAX_TEXT_LEN)
    processes = read_switch(configs, "worker_processes")
    workers = checked_workers("dataloader_workers", read_setting(configs, "dataloader_workers"), processes)
    cache = _cache(configs)
    split = _split(configs, train)
    device = _device(configs, model_opts)

    dataset = TextImageDataset(
        _source(configs),
        text_len,
        image_size,
        truncate_captions=read_switch(configs, "truncate_captions"),
        resize_ratio=1.0,
        bpe_path=read_setting(configs, "bpe_path"),
        shuffle=True,
        not_real_data=is_generated or is_synthetic,
        image_dtype=_dtype(configs),
        errors=budget_of_share(read_setting(configs, "error_budget")),
    )
    recipe = dataclasses.replace(
        dataset._recipe,
        batch_size=batch_size,
        shuffle=train,
        drop_last=True,
        workers=workers,
        processes=processes,
        device=device,
    )
    if not dataset.not_real_data:
        recipe = dataclasses.replace(recipe, cache=cache, split=split)
    feed = build(SyntheticData() if is_synthetic else dataset._source, recipe)
    dataset._feed = feed  # A framework that rebuilds the loader gets its items from the same feed.
    dataset._feeds_a_loader = True

    seed = read_setting(configs, "random_seed", 0)
    if not isinstance(device, IpuDevice):
        return TorchDataLoader(device, dataset, Cursor(feed, seed))

    from loaders.devices.ipu.loader import IpuDataLoader  # It imports poptorch.

    options = device.options
    if options.exists("random_seed"):
        seed = options.random_seed
    accumulation = read_setting(configs, "gradient_accumulation", options.Training.gradient_accumulation)
    chunk_rows = max(accumulation // 4, batch_size)
    is_async = truth("async_dataloader", async_dataloader)
    return IpuDataLoader(device, dataset, Cursor(feed, seed), batch_size, chunk_rows, is_async)


def _source(configs: Any) -> Source | None:
    """Returns the input folder with its layout and encoding, if one is set."""
    folder = read_setting(configs, "input_folder")
    if not folder:
        return None
    options = {name: read_setting(configs, name) for name in ("layout", "encoding") if read_setting(configs, name)}
    if isinstance(folder, Source):
        return dataclasses.replace(folder, **options)
    return Source(folder, **options)


def _dtype(configs: Any) -> torch.dtype:
    if read_switch(configs, "byteio"):
        return torch.uint8
    return torch.float16 if read_switch(configs, "fp16") else torch.float32


def _split(configs: Any, train: bool) -> Split | None:
    """Returns the part to read, if a share is held out for validation."""
    share = number("validation_share", read_setting(configs, "validation_share", 0), 0, 1)
    if not share:
        return None
    return Split("train" if train else "validation", share)


def _device(configs: Any, model_opts: Any) -> HostDevice:
    """Returns the IPU that `model_opts` describes, or else the device that the settings name."""
    if model_opts is not None:
        return select_device(model_opts)
    name = read_setting(configs, "device", "auto")
    if name == "ipu":
        factors = [read_setting(configs, factor, 1) for factor in _IPU_BATCH_FACTORS]
        return select_device(make_options(*factors))
    return select_device(_default_device() if name == "auto" else name)


def _default_device() -> str:
    """Returns the local rank's GPU, since a launcher numbers the ranks but selects no device."""
    if not cuda_is_available():
        return "cpu"
    rank = local_rank()
    if rank is None:
        return "cuda"
    return f"cuda:{rank % torch.cuda.device_count()}"  # noqa: TID251


def _cache(configs: Any) -> Cache | None:
    """Returns the cache with its budget, if one is set."""
    cache = Cache.parse(read_setting(configs, "cache") or None)
    if cache is None:
        return None
    if cache.latents or cache.embeddings:
        raise SettingError("get_data yields tokens and images, so its cache takes no encoder; use loaders.Loader")
    return dataclasses.replace(cache, budget=read_setting(configs, "cache_budget", cache.budget))
