"""open_clip's own data pipeline for WebDataset tars, as its training script builds it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import open_clip
from open_clip_train import data
from open_clip_train.params import parse_args

from benchmarks.harness import BATCH_SIZE, WORKERS

# WebDataset 1.0 marks a shard's end with an empty dict, which open_clip does not expect.
_group = data.group_by_keys_nothrow
data.group_by_keys_nothrow = lambda files, **options: _group(filter(None, files), **options)


def loader(tars: Path, samples: int, size: int) -> Any:
    shards = "::".join(map(str, sorted(tars.glob("*.tar"))))
    flags = f"--train-num-samples={samples}", f"--batch-size={BATCH_SIZE}", f"--workers={WORKERS}"
    args = parse_args([f"--train-data={shards}", *flags])
    args.world_size = 1
    model, transform, _ = open_clip.create_model_and_transforms("ViT-S-32-alt", force_image_size=size)
    traits = open_clip.get_model_traits(model)
    tokenizer = open_clip.SimpleTokenizer()
    return data.get_wds_dataset(args, transform, is_train=True, tokenizer=tokenizer, model_traits=traits).dataloader
