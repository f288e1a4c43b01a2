"""Puts a `Cache` between a producer and its files, and says how large it will be."""

from __future__ import annotations

import dataclasses
import json
import logging
import shutil
from typing import TYPE_CHECKING, Iterator

import numpy as np

from loaders.cache.folder import Folder
from loaders.cache.settings import Cache, format_bytes
from loaders.cache.shelf import Shelf
from loaders.engine.batch import RESERVED_NAMES
from loaders.engine.cached import CachedContent
from loaders.engine.cached_latents import CachedLatents
from loaders.engine.cached_pixels import CachedPixels
from loaders.engine.content import Content
from loaders.engine.embeddings import Embeddings
from loaders.engine.pictures import Pictures
from loaders.engine.remembered import MOST_SAMPLES, Remembered
from loaders.engine.survey import survey_images
from loaders.errors import CacheError, SettingError
from loaders.images.crop import Size

if TYPE_CHECKING:
    from loaders.engine.files import FileProducer

log = logging.getLogger("loaders.cache")

_SAMPLES_TO_ESTIMATE = 64


def check_cache(cache: Cache, content: Content) -> None:
    """Refuses what cannot be cached."""
    if not isinstance(content, Pictures):
        if cache.latents or not cache.embeddings:
            raise SettingError("this source holds latents already, so a cache can keep only its captions' embeddings")
    elif content.transform is not None and (cache.pixels or cache.latents):
        raise SettingError(
            "a transform sees the full picture anew each time, so its results cannot be cached; use Crop for crops "
            "and flips, or Cache(pixels=False) to keep embeddings alone"
        )
    elif cache.latents and content.crop.varies:
        raise SettingError(
            "a latent belongs to one crop, so Crop.scale and Crop.jitter cannot go with Cache.latents; Crop.flip can"
        )


def with_cache(producer: FileProducer, cache: Cache, device: str) -> FileProducer:
    """`device` is where encoders get their inputs."""
    check_cache(cache, producer.content)
    if cache.embeddings and any(rules.shuffle_tags for rules in producer.captions):
        raise SettingError("Captions.shuffle_tags makes a new caption every time, so its embeddings cannot be cached")
    budget = None if cache.budget is None else int(cache.budget)
    caching, content = Caching(Folder(cache.folder, budget)), producer.content
    sizes = json.dumps([producer.arrangement.settings.get(name) or None for name in ("image_size", "buckets")])
    if isinstance(content, Pictures) and cache.latents:
        content = CachedLatents(content, sizes, caching.folder, cache.latents, device)
    elif isinstance(content, Pictures) and cache.pixels:
        content = CachedPixels(content, sizes, caching.folder)
    embeddings = Embeddings(caching.folder, cache.embeddings, producer.encoders, device) if cache.embeddings else None
    cached = dataclasses.replace(producer, content=content, embeddings=embeddings, caching=caching)
    tags_stay = not any(rules.shuffle_tags for rules in producer.captions)
    if isinstance(content, CachedPixels) and tags_stay and producer.catalog.starts[-1] <= MOST_SAMPLES:
        cached.remembered = Remembered()
    if not (cache.latents or cache.embeddings):  # encoders wait until they are needed: models often move first
        cached.begin()
    return cached


@dataclasses.dataclass
class Caching:
    folder: Folder
    needed: int | None = None  # bytes, for the whole dataset

    def begin(self, producer: FileProducer) -> None:
        content, embeddings = producer.content, producer.embeddings
        if isinstance(content, CachedLatents):
            content.open(bucket.shape for bucket in producer.arrangement.buckets)
        if embeddings is not None:
            embeddings.open()
        shelves = [content.shelf] if isinstance(content, CachedContent) else []
        shelves += [embeddings.results.shelf] if embeddings else []
        for shelf in shelves:
            shelf.records.refresh()
        if self.needed is None:
            _check_names(producer)
            self.needed = _picture_bytes(producer) + _embedding_bytes(producer)
            self._state_size(self.needed, shelves)

    def _state_size(self, needed: int, shelves: list[Shelf]) -> None:
        held = sum(shelf.records.end for shelf in shelves)
        budget, used = self.folder.budget, self.folder.used()
        room = held + max(0, min(budget - used, shutil.disk_usage(self.folder.path).free))
        message = (
            f"the cache in {self.folder.path} needs about {format_bytes(needed)} for this dataset, and holds "
            f"{format_bytes(held)} under these settings; the folder's budget is {format_bytes(budget)}"
        )
        if room < needed:
            message += f". There is room for about {100 * room // needed}%; the rest is prepared each time"
        # Shown by default only when much is about to be written.
        log.log(logging.WARNING if room < needed or 2 * held < needed else logging.INFO, "%s", message)


def _check_names(producer: FileProducer) -> None:
    content, embeddings = producer.content, producer.embeddings
    shape = producer.arrangement.buckets[0].shape
    names = [*RESERVED_NAMES, *content.entries(shape, False), *(embeddings.entries() if embeddings else ())]
    for name in names[len(RESERVED_NAMES) :]:
        if names.count(name) > 1:
            raise CacheError(f"an encoder returns {name!r}, but batches already have an entry of that name")


def _picture_bytes(producer: FileProducer) -> int:
    content, total = producer.content, 0.0
    if not isinstance(content, CachedContent):
        return 0
    buckets = producer.arrangement.buckets
    for bucket in buckets:
        pictures = list(_sizes(producer, bucket.samples, len(buckets))) if content.needs_sizes else []
        sizes = [content.disk_bytes(picture, Size(*bucket.shape)) for picture in pictures or [None]]
        total += len(bucket.samples) * sum(sizes) / len(sizes)
    return int(total)


def _sizes(producer: FileProducer, samples: np.ndarray, buckets: int) -> Iterator[Size | None]:
    found = list(map(producer.catalog.find, _some(samples, max(4, _SAMPLES_TO_ESTIMATE // buckets))))
    for number, index in enumerate(producer.catalog.indexes):
        rows = np.array([row for source, _, row in found if source == number], np.int64)
        yield from (Size(*shape) for shape in survey_images(index, rows, 0).each_shape())


def _embedding_bytes(producer: FileProducer) -> int:
    """As if no two samples shared a caption."""
    if producer.embeddings is None:
        return 0
    samples = producer.arrangement.samples()
    counts = [len(producer.possible_captions(sample)) for sample in _some(samples, _SAMPLES_TO_ESTIMATE)]
    return int(producer.embeddings.disk_bytes() * (1 + len(samples) * sum(counts) / len(counts)))


def _some(samples: np.ndarray, count: int) -> list[int]:
    chosen: list[int] = samples[np.linspace(0, len(samples) - 1, min(count, len(samples))).astype(int)].tolist()
    return chosen
