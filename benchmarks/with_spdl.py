"""Meta's SPDL, in the shape of its image example: batches of paths, each loaded by one call on a thread."""

from __future__ import annotations

import random
from pathlib import Path
from typing import Iterator

import spdl.io
import torch
from spdl.pipeline import PipelineBuilder

from benchmarks.harness import BATCH_SIZE, WORKERS
from benchmarks.stock import caption_tokens
from loaders.tokenizers import SimpleTokenizer


class SpdlLoader:
    def __init__(self, folder: Path, size: int) -> None:
        self.photos = sorted(folder.glob("*.jpg"))
        self.tokenizer = SimpleTokenizer()
        # Cropping first and scaling in YUV takes a quarter less time on COCO than get_video_filter_desc's filters.
        side = r"min(iw\,ih)"
        self.filters = f"crop={side}:{side},scale={size}:{size}:flags=bilinear,format=yuvj444p,format=rgb24"

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        pipeline = (
            PipelineBuilder()
            .add_source(random.sample(self.photos, len(self.photos)))
            .aggregate(BATCH_SIZE)
            .pipe(self._load, concurrency=WORKERS)
            .add_sink(2)
            .build(num_threads=WORKERS)
        )
        with pipeline.auto_stop():
            yield from pipeline.get_iterator(timeout=60)

    def _load(self, photos: list[Path]) -> tuple[torch.Tensor, torch.Tensor]:
        buffer = spdl.io.load_image_batch(list(map(str, photos)), width=None, height=None, filter_desc=self.filters)
        tokens = torch.stack([caption_tokens(self.tokenizer, photo) for photo in photos])
        return tokens, spdl.io.to_torch(buffer).permute(0, 3, 1, 2)  # a view: it is spared the turn to planes
