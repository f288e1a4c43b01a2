"""The loaders that are compared with the release. They use public names only, so that any version can build them."""

from __future__ import annotations

import importlib
import logging
import sys
from pathlib import Path
from typing import Any

from benchmarks.harness import BATCH_SIZE, TEXT_LEN, WORKERS


def package(code: Path) -> Any:
    """`code` is the folder to import the package from."""
    sys.path.insert(0, str(code))
    loaders = importlib.import_module("loaders")
    if code not in Path(loaders.__file__).parents:
        raise SystemExit(f"loaders came from {loaders.__file__}, not from {code}")
    logging.getLogger("loaders").setLevel(logging.ERROR)  # The release names every manifest's columns.
    return loaders


def loader(code: Path, kind: str, source: Any, size: int, batch_size: int = BATCH_SIZE, cache: Any = None) -> Any:
    loaders = package(code)
    if kind == "get_data":
        return importlib.import_module("benchmarks.dalle").dalle_loader(size, input_folder=source, byteio=True)
    if kind in ("filling", "first cached epoch"):
        return importlib.import_module("benchmarks.ours").FirstEpochs(source, size, cache, kept=kind != "filling")
    if kind == "pairs":
        source = loaders.Source(source, images={"image": "target", "source": "source"})
    changes = {
        "random crops": {"crop": loaders.Crop(scale=(0.08, 1), ratio=(3 / 4, 4 / 3), flip=0.5)},
        "buckets": {"buckets": True, "crop": loaders.Crop(jitter=20, flip=0.5)},
        "float32": {"dtype": "float32", "value_range": (-1, 1)},
        "processes": {"processes": True},
        "cached": {"cache": cache},
        "cached crops": {"cache": cache, "crop": loaders.Crop(scale=(0.5, 1), flip=0.5)},
    }
    settings = {"image_size": size, "dtype": "uint8", "tokenizer": "simple", "text_len": TEXT_LEN, "workers": WORKERS}
    return loaders.Loader(source, batch_size, **{**settings, **changes.get(kind, {})})
