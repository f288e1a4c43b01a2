"""DALL-E's `get_data`."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch

from loaders.building.build import build
from loaders.cache.settings import Cache
from loaders.checks import MAX_ROWS, MAX_TEXT_LEN, number, truth, whole_number
from loaders.compat.configs import read_setting
from loaders.compat.dalle_dataset import TextImageDataset
from loaders.compat.torch_loader import TorchDataLoader
from loaders.devices.cuda import cuda_is_available, local_rank
from loaders.devices.ipu.device import IpuDevice, is_options, make_options
from loaders.devices.select import select_device
from loaders.errors import SettingError
from loaders.parallel.cpus import checked_workers
from loaders.plan.split import Split
from loaders.resume.loops import Cursor
from loaders.running.budget import budget_of_share
from loaders.sources.source import Source
from loaders.sources.synthetic import SyntheticData
from loaders.sources.table import SampleTable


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
    setting = functools.partial(read_setting, configs)

    def is_set(name: str) -> bool:
        return truth(name, setting(name))

    train = truth("train", train)
    if model_opts is not None and not is_options(model_opts):
        raise SettingError(f"model_opts must be a poptorch.Options or None, not {type(model_opts).__name__}")
    if is_set("generated_data") and is_set("synthetic_data"):
        raise SettingError("generated_data and synthetic_data are both set; choose one")
    batch_size = whole_number("batch_size", setting("batch_size"), limit=MAX_ROWS)
    text_len = whole_number("text_seq_len", setting("text_seq_len"), limit=MAX_TEXT_LEN)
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
    elif name == "auto":
        device = select_device(_default_device())
    else:
        device = select_device(name)

    folder = setting("input_folder") or None
    named = {name: setting(name) for name in ("layout", "encoding") if setting(name)}
    dataset = TextImageDataset(
        dataclasses.replace(folder, **named) if isinstance(folder, Source) else folder and Source(folder, **named),
        text_len,
        image_size,
        truncate_captions=is_set("truncate_captions"),
        resize_ratio=1.0,
        bpe_path=setting("bpe_path"),
        shuffle=True,
        not_real_data=is_set("generated_data") or is_set("synthetic_data"),
        image_dtype=torch.uint8 if is_set("byteio") else torch.float16 if is_set("fp16") else torch.float32,
        errors=budget_of_share(setting("error_budget")),
    )
    recipe = dataclasses.replace(
        dataset._recipe, batch_size=batch_size, shuffle=train, drop_last=True, workers=workers, processes=processes
    )
    source: Any = SyntheticData() if is_set("synthetic_data") else dataset._source
    if isinstance(source, SampleTable):
        recipe = dataclasses.replace(recipe, cache=cache, split=split)
    feed = build(source, dataclasses.replace(recipe, device=device))
    dataset._feed = feed
    dataset._feeds_a_loader = True
    seed = setting("random_seed", 0)
    if not isinstance(device, IpuDevice):
        return TorchDataLoader(device, dataset, Cursor(feed, seed))

    from loaders.devices.ipu.loader import IpuDataLoader

    options = device.options
    cursor = Cursor(feed, options.random_seed if options.exists("random_seed") else seed)
    chunk_rows = max(setting("gradient_accumulation", options.Training.gradient_accumulation) // 4, batch_size)
    return IpuDataLoader(device, dataset, cursor, batch_size, chunk_rows, truth("async_dataloader", async_dataloader))


def _default_device() -> str:
    """Returns the local rank's GPU, since a launcher numbers the ranks but selects no device."""
    if not cuda_is_available():
        return "cpu"
    rank = local_rank()
    if rank is None:
        return "cuda"
    return f"cuda:{rank % torch.cuda.device_count()}"  # noqa: TID251


def _cache(given: Any, budget: Any) -> Cache | None:
    cache = Cache.parse(given)
    if cache and (cache.latents or cache.embeddings):
        raise SettingError("get_data yields tokens and images, so its cache takes no encoder; use loaders.Loader")
    return dataclasses.replace(cache, budget=budget) if cache and budget is not None else cache
