"""Forks in mid-epoch, after torch has started its own threads. Each child prints whether it could go on exactly."""

import os
import signal
import sys

import torch

from loaders import Loader, LoaderError


def rows(batch):
    """Without torch, whose own operations hang in such a child."""
    return batch["key"], batch["image"].numpy().tobytes(), batch["tokens"].tolist()


def epochs(loader, count=1):
    return [rows(batch) for _ in range(count) for batch in loader]


folder, parquet, cache = sys.argv[1:]
torch.set_num_threads(2)
torch.rand(2000, 2000).exp().sum()

for source, settings in [
    (folder, {"workers": 2}),
    (folder, {"workers": 0}),
    (folder, {"workers": 2, "processes": True}),
    (folder, {"workers": 2, "cache": cache}),
    (parquet, {"workers": 2}),
]:
    loader, twin = (Loader(source, 4, image_size=256, dtype="float16", tokenizer="simple", **settings) for _ in "ab")
    rest = epochs(twin, 2)[1:]
    batches = iter(loader)
    next(batches)
    if os.fork() == 0:
        signal.alarm(180)
        try:
            next(batches)
        except LoaderError as error:
            del batches
            loader.load_state_dict(loader.state_dict())
            print("before a fork" in str(error) and epochs(loader, 2) == rest, flush=True)
        os._exit(0)
    os.wait()
    print(list(map(rows, batches)) + epochs(loader) == rest, flush=True)
