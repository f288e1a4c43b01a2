"""NVIDIA DALI, with its file reader, and its decoder fused with the crop as its documentation advises."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Iterator

import torch
from nvidia.dali import fn, math, pipeline_def, types

from benchmarks.harness import BATCH_SIZE, WORKERS
from benchmarks.stock import caption_tokens
from loaders.tokenizers import SimpleTokenizer


@pipeline_def
def _squares(files: list[str], size: int, decoder: dict[str, Any]) -> Any:
    jpegs, indexes = fn.readers.file(files=files, shuffle_after_epoch=True)
    shape = fn.peek_image_shape(jpegs)
    side = fn.cast(math.min(shape[0], shape[1]), dtype=types.FLOAT)
    images = fn.decoders.image_crop(jpegs, crop_h=side, crop_w=side, **decoder)
    images = fn.resize(images, size=(size, size), interp_type=types.INTERP_LINEAR, antialias=True)
    return fn.transpose(images, perm=(2, 0, 1)), indexes


class DaliLoader:
    def __init__(self, folder: Path, size: int) -> None:
        self.photos = sorted(folder.glob("*.jpg"))
        self.tokenizer = SimpleTokenizer()
        files = list(map(str, self.photos))
        self.pipeline = _squares(files, size, {}, batch_size=BATCH_SIZE, num_threads=WORKERS, device_id=None)
        self.pipeline.build()

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for _ in range(len(self.photos) // BATCH_SIZE):
            images, indexes = self.pipeline.run()
            tokens = [caption_tokens(self.tokenizer, self.photos[index]) for index in indexes.as_array().ravel()]
            yield torch.stack(tokens), torch.from_dlpack(images.as_tensor())


class DaliOnGpu:
    """DALI decoding on the GPU, with no captions. `engines` is the share of pictures for any JPEG engines there."""

    def __init__(self, folder: Path, size: int, batch_size: int, workers: int, engines: float) -> None:
        files = sorted(map(str, folder.glob("*.jpg")))
        settings = {"batch_size": batch_size, "num_threads": workers, "device_id": 0}
        self.pipeline = _squares(files, size, {"device": "mixed", "hw_decoder_load": engines}, **settings)
        self.pipeline.build()

    def __iter__(self) -> Iterator[tuple[None, torch.Tensor]]:
        while True:
            yield None, torch.from_dlpack(self.pipeline.run()[0].as_tensor())
