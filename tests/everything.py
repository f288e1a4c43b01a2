"""A loader with everything on: buckets, a weighted mix, random crops, caption rules and damaged files."""

import hashlib

from loaders import Captions, Crop, Loader, Source
from tests.helpers import clip, rows, write_files, write_shapes

GLOBAL_BATCH = 6


def write_everything(folder):
    write_shapes(folder / "a", [(48, 48)] * 9 + [(36, 60)] * 7 + [(96, 32)], damaged={2, 10})
    write_shapes(folder / "b", [(40, 40), (30, 50), (50, 30), (30, 50), (60, 15)], damaged={4})
    return write_files(folder, {"a/005.txt": " ", "a/empty.jpg": "", "a/empty.txt": "no header"})


def everything(folder, world_size=1, rank=None, **changes):
    """Without `rank`, the launcher's."""
    settings = {
        "source": [Source(folder / "a", weight=2), Source(folder / "b", weight=1)],
        "batch_size": GLOBAL_BATCH // world_size,
        "buckets": [(16, 16), (12, 20), (24, 8)],
        "crop": Crop(scale=(0.3, 1), ratio=(0.75, 4 / 3), flip=0.5),
        "captions": Captions(dropout=0.3, shuffle_tags=True, keep_tags=1, trigger="sks"),
        "tokenizer": clip(),
        "workers": 2,
        **({} if rank is None else {"rank": rank, "world_size": world_size}),
    }
    return Loader(**{**settings, **changes})


def digests(batch):
    """Of each row that is not filler: its key, pixels, caption and all the rest."""
    return [hashlib.sha256(repr(row).encode()).hexdigest()[:12] for row in rows(batch) if row["valid"]]


def unbroken_run(folder, epoch_count):
    loader = everything(folder, rank=0)
    return [digests(batch) for _ in range(epoch_count) for batch in loader]
