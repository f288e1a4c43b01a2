"""`Loader`: a source, settings and a device, put together."""

from __future__ import annotations

import os
from typing import Any, Iterator

import torch

from loaders.checks import whole_number
from loaders.devices.select import select_device
from loaders.engine.batch import Batch
from loaders.engine.cpus import default_workers
from loaders.engine.cursor import Cursor, Resumable
from loaders.engine.feed import Feed
from loaders.engine.files import FileProducer
from loaders.engine.generated import RandomProducer
from loaders.engine.producer import Producer
from loaders.engine.ranks import given_ranks
from loaders.errors import SettingError
from loaders.images.crop import Crop
from loaders.images.format import UNIT_RANGE, PixelFormat
from loaders.images.transform import Transform, warn_of_global_draws
from loaders.sources.captions import Captions
from loaders.sources.folder import open_folder
from loaders.sources.index import Skipped
from loaders.sources.synthetic import RandomData
from loaders.tokenizers.encoder import TextEncoder


class Loader(Resumable):
    """Iterates one epoch of batches: dicts of "image", "caption", "key", "valid" and, with a tokenizer, "tokens".

    It is not a torch DataLoader, because accelerate would shard one a second time. See docs/loader.md.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | RandomData,
        batch_size: int,
        *,
        image_size: int | tuple[int, int] = 256,
        dtype: str | torch.dtype = "float32",
        value_range: tuple[float, float] = UNIT_RANGE,
        crop: Crop = Crop(),
        transform: Transform | None = None,
        tokenizer: Any = None,
        text_len: int = 77,
        captions: Captions = Captions(),
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        workers: int | None = None,
        device: Any = "cpu",
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        for name, value, kind in (("crop", crop, Crop), ("captions", captions, Captions)):
            if not isinstance(value, kind):
                raise SettingError(f"{name} must be a loaders.{kind.__name__}, not {value!r}")
        if transform is not None and not callable(transform):
            raise SettingError(f"transform must be callable, not {transform!r}")
        batch_size = whole_number("batch_size", batch_size)
        workers = default_workers() if workers is None else whole_number("workers", workers, 0)
        ranks = given_ranks(rank, world_size)
        pixels = PixelFormat.parse(image_size, dtype, value_range)
        self._device = select_device(device)
        self._unchecked_transform = transform is not None
        text = None if tokenizer is None else TextEncoder(tokenizer, text_len, captions.truncate)

        producer: Producer
        if isinstance(source, RandomData):
            vocab_size = source.vocab_size or (text.vocab_size if text else None)
            if text and not vocab_size:
                raise SettingError(f"the tokenizer has no vocab_size; pass one to {type(source).__name__}")
            tokens = whole_number("text_len", text_len) if vocab_size else None
            producer = RandomProducer(source, pixels, tokens, vocab_size or 0)
        elif isinstance(source, (str, os.PathLike)):
            producer = FileProducer(open_folder(source), pixels, text, crop, captions, transform)
        else:
            raise SettingError(f"source must be a folder, GeneratedData() or SyntheticData(), not {source!r}")
        feed = Feed(producer, batch_size, bool(shuffle), bool(drop_last), workers, ranks)
        self._cursor = Cursor(self._device.adapt(feed), seed)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        batches = self._cursor.deliver(self._device.epoch)
        if self._unchecked_transform:
            self._unchecked_transform = False
            batches = warn_of_global_draws(batches)
        return (_as_dict(batch) for batch in batches)

    @property
    def sampler(self) -> Resumable:
        """For trainers that call `loader.sampler.set_epoch`."""
        return self

    @property
    def skipped(self) -> tuple[Skipped, ...]:
        """(path, reason) for each file that was found but belongs to no sample."""
        producer = self._cursor.feed.producer
        return producer.index.skipped if isinstance(producer, FileProducer) else ()

    @property
    def damaged(self) -> dict[str, str]:
        """Key -> the file and the cause, for each damaged sample that this rank has met so far."""
        producer = self._cursor.feed.producer
        return dict(producer.damaged) if isinstance(producer, FileProducer) else {}


def _as_dict(batch: Batch) -> dict[str, Any]:
    fields = {"image": batch.image, "caption": batch.captions, "key": batch.keys, "valid": batch.valid}
    return fields if batch.tokens is None else {**fields, "tokens": batch.tokens}
