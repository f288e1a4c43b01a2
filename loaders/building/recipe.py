"""`Recipe`: a loader's settings, checked."""

from __future__ import annotations

import dataclasses
from typing import Any, Mapping

from loaders.cache.settings import Cache
from loaders.checks import image_size
from loaders.devices.cpu import HostDevice
from loaders.images.crop import Crop, Size
from loaders.images.decoding import Decoding
from loaders.images.format import PixelFormat
from loaders.images.transform import Transform
from loaders.plan.arrangement import Arrangement
from loaders.plan.buckets import Buckets
from loaders.plan.packs import Packs
from loaders.plan.split import Split
from loaders.running.budget import ErrorBudget
from loaders.running.collating import Collate
from loaders.running.ranks import Ranks
from loaders.sources.captions import Captions
from loaders.sources.source import Source
from loaders.tokenizers.encoder import LONGEST, TextEncoder


@dataclasses.dataclass(frozen=True)
class Recipe:
    """`Loader`'s arguments, checked. The defaults suit a dataset that is read item by item."""

    size: Size | None  # With None, each picture keeps its own.
    pixels: PixelFormat
    buckets: Buckets | None = None
    packs: Packs | None = None
    split: Split | None = None
    crop: Crop = Crop()
    transform: Transform | None = None
    decoding: Decoding = Decoding()
    errors: ErrorBudget = ErrorBudget()
    exclude: frozenset[str] = frozenset()
    captions: Captions | None = None
    encoders: Mapping[str, TextEncoder] = dataclasses.field(default_factory=dict)
    text_len: Any = None  # as it was given; it also applies to random tokens and stored embeddings
    cache: Cache | None = None
    collate: Collate | None = None
    batch_size: int = 1
    shuffle: bool = True
    drop_last: bool = False
    fixed: bool = False
    workers: int = 0
    processes: bool = False
    ranks: Ranks | None = None
    device: HostDevice = HostDevice()
    # The rest is for the drop-ins.
    details: bool = True  # attention masks, dropout flags, source numbers and size conditioning
    substitute: str = "hashed"  # See `Builder`.
    arrangement: Arrangement | None = None  # where the caller's files state each sample's number and shape

    @property
    def pads_to_longest(self) -> bool:
        """Whether any text's length follows its batch."""
        return self.text_len == LONGEST or any(encoder.pads_to_longest for encoder in self.encoders.values())

    def size_of(self, source: Source) -> Size | None:
        """Returns a source's image size. Here and below, its own setting comes before the loader's."""
        if source.image_size is None:
            return self.size
        return Size(*image_size("Source.image_size", source.image_size))

    def crop_of(self, source: Source) -> Crop:
        return source.crop or self.crop

    def buckets_of(self, source: Source) -> Buckets | None:
        return self.buckets if source.buckets is None else Buckets.parse(source.buckets)
