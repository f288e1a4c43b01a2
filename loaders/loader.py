"""`Loader`: a source, settings and a device, put together."""

from __future__ import annotations

import logging
import os
from collections import Counter
from typing import Any, Iterator, Mapping, NamedTuple, Sequence, Sized, Union

import torch

from loaders import checks
from loaders.building.build import build
from loaders.building.recipe import Recipe
from loaders.cache.prepare import Preparable
from loaders.cache.settings import Cache
from loaders.devices.select import select_device
from loaders.errors import SettingError
from loaders.fields.value import Value
from loaders.images.crop import Crop, Size
from loaders.images.decoding import Decoding
from loaders.images.draws import warn_of_global_draws
from loaders.images.format import UNIT_RANGE, PixelFormat
from loaders.images.transform import Transform
from loaders.parallel.cpus import checked_workers
from loaders.plan.buckets import Buckets
from loaders.plan.packs import Packs
from loaders.plan.split import Split
from loaders.running.budget import ErrorBudget
from loaders.running.cursor import Cursor
from loaders.running.feed import given_ranks
from loaders.sources.captions import Captions
from loaders.sources.index import Skipped
from loaders.sources.reasons import summarize
from loaders.sources.source import Source
from loaders.sources.synthetic import RandomData
from loaders.tokenizers.encoder import text_encoders

log = logging.getLogger("loaders")

_OneSource = Union[str, "os.PathLike[str]", Source, Sized]


class SourceSummary(NamedTuple):
    layout: str
    samples: int
    notes: tuple[str, ...]


class Loader(Preparable):
    """Iterates one epoch of batches: dicts of "image", "caption", "key", "valid", "tokens" and more.

    It is not a torch DataLoader, because accelerate would shard one a second time. See docs/loader.md.
    """

    def __init__(
        self,
        source: _OneSource | Sequence[_OneSource] | RandomData,
        batch_size: int,
        *,
        image_size: int | tuple[int, int] = 256,
        buckets: bool | Sequence[tuple[int, int]] | Buckets = False,
        packs: Packs | None = None,
        split: Split | None = None,
        dtype: str | torch.dtype = "float32",
        value_range: tuple[float, float] = UNIT_RANGE,
        crop: Crop = Crop(),
        transform: Transform | None = None,
        decoding: Decoding = Decoding(),
        errors: ErrorBudget = ErrorBudget(),
        tokenizer: Any = None,
        text_len: int | Mapping[str, int] = 77,
        captions: Captions | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        workers: int | None = None,
        processes: bool = False,
        cache: str | os.PathLike[str] | Cache | None = None,
        device: Any = "cpu",
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        checks.instance("crop", crop, Crop)
        checks.instance("decoding", decoding, Decoding)
        checks.instance("errors", errors, ErrorBudget)
        for name, value, kind in (("captions", captions, Captions), ("packs", packs, Packs), ("split", split, Split)):
            if value is not None:
                checks.instance(name, value, kind)
        if transform is not None and not callable(transform):
            raise SettingError(f"transform must be callable, not {transform!r}")
        recipe = Recipe(
            batch_size=checks.whole_number("batch_size", batch_size),
            workers=checked_workers("workers", workers, checks.switch("processes", processes)),
            processes=processes,
            ranks=given_ranks(rank, world_size),
            shuffle=checks.truth("shuffle", shuffle),
            drop_last=checks.truth("drop_last", drop_last),
            size=Size(*checks.image_size("image_size", image_size)),
            pixels=PixelFormat.parse(dtype, value_range),
            buckets=Buckets.parse(buckets),
            packs=packs,
            split=split,
            crop=crop,
            transform=transform,
            decoding=decoding,
            errors=errors,
            captions=captions,
            device=select_device(device),
            encoders=text_encoders(tokenizer, text_len),
            text_len=text_len,
            cache=Cache.parse(cache),
        )
        self._device, self._has_files = recipe.device, not isinstance(source, RandomData)
        self._device.check_shapes(recipe.buckets, packs)
        self._unchecked_transform = transform is not None and not (processes and recipe.workers)
        self._cursor = Cursor(build(source, recipe), seed)
        self._warned_batch: int | None = None
        self._warn_of_starved_buckets()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._warn_of_starved_buckets()  # the ranks may be known only now
        batches = self._cursor.deliver(self._device.epoch)
        if self._unchecked_transform:
            self._unchecked_transform = False
            batches = warn_of_global_draws(batches)
        return (batch.as_dict() for batch in batches)

    @property
    def sampler(self) -> Preparable:
        """For trainers that call `loader.sampler.set_epoch`."""
        return self

    @property
    def sources(self) -> list[SourceSummary]:
        """For each source: its layout, its usable samples, and what was inferred about it."""
        indexes = self._cursor.feed.builder.catalog.indexes if self._has_files else ()
        return [SourceSummary(index.layout, index.count, index.notes) for index in indexes]

    @property
    def buckets(self) -> dict[tuple[int, ...], int]:
        """(height, width), or a latent's shape -> the samples that it holds, each counted once."""
        counts: Counter[tuple[int, ...]] = Counter()
        for bucket in self._cursor.feed.builder.arrangement.buckets:
            counts[tuple(bucket.shape) if isinstance(bucket.shape, Size) else bucket.shape[0][1:]] += len(
                bucket.samples
            )
        return dict(counts)

    @property
    def classes(self) -> dict[str, list[str]]:
        """Batch entry -> the names of its classes, in the order of their numbers."""
        values = (field for field in self._cursor.feed.builder.fields if isinstance(field, Value))
        return {value.name: list(value.classes) for value in values if value.classes}

    @property
    def skipped(self) -> tuple[Skipped, ...]:
        """(path, reason) for each file that was found but is in no epoch."""
        return (*self._cursor.feed.builder.skipped, *self._starved())

    @property
    def damaged(self) -> dict[str, str]:
        """Key -> the file and the cause, for each damaged sample that this rank has met so far."""
        return dict(self._cursor.feed.builder.damaged)

    def _starved(self) -> list[Skipped]:
        catalog, starved = self._cursor.feed.builder.catalog, self._cursor.feed.plan.starved()
        reason = "its bucket does not fill one step, and drop_last is set"
        return [Skipped(catalog.label(n, index.names[row]), reason) for n, index, row in catalog.find_all(starved)]

    def _warn_of_starved_buckets(self) -> None:
        global_batch = self._cursor.feed.plan.global_batch
        if global_batch != self._warned_batch and (starved := self._starved()):
            log.warning("with a global batch of %d, no epoch holds %s", global_batch, summarize(starved))
        self._warned_batch = global_batch
