"""Puts a `Cache` between a producer and its files."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

from loaders.cache.folder import Folder
from loaders.cache.settings import Cache
from loaders.engine.batch import RESERVED_NAMES
from loaders.engine.cache_size import SizeNotice
from loaders.engine.cached import CachedContent
from loaders.engine.cached_latents import CachedLatents
from loaders.engine.cached_pixels import CachedPixels
from loaders.engine.content import Content
from loaders.engine.embeddings import Embeddings
from loaders.engine.files import FileProducer
from loaders.engine.pictures import Pictures
from loaders.engine.remembered import MOST_SAMPLES, Remembered
from loaders.errors import CacheError, SettingError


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
    folder, content = Folder(cache.folder, budget), producer.content
    sizes = json.dumps([producer.arrangement.settings.get(name) or None for name in ("image_size", "buckets")])
    if isinstance(content, Pictures) and cache.latents:
        content = CachedLatents(content, sizes, folder, cache.latents, device)
    elif isinstance(content, Pictures) and cache.pixels:
        content = CachedPixels(content, sizes, folder)
    embeddings = Embeddings(folder, cache.embeddings, producer.encoders, device) if cache.embeddings else None
    cached = CachedProducer(producer, folder, content=content, embeddings=embeddings)
    tags_stay = not any(rules.shuffle_tags for rules in producer.captions)
    if isinstance(content, CachedPixels) and tags_stay and producer.catalog.starts[-1] <= MOST_SAMPLES:
        cached.remembered = Remembered()
    if not (cache.latents or cache.embeddings):  # encoders wait until they are needed: models often move first
        cached.begin()
    return cached


class CachedProducer(FileProducer):
    def __init__(self, plain: FileProducer, folder: Folder, **changes: Any) -> None:
        super().__init__(
            **{**{field.name: getattr(plain, field.name) for field in dataclasses.fields(plain)}, **changes}
        )
        self.folder, self.size_notice = folder, SizeNotice(folder)

    def begin(self) -> None:
        content, embeddings = self.content, self.embeddings
        if isinstance(content, CachedLatents):
            content.open(bucket.shape for bucket in self.arrangement.buckets)
        if embeddings is not None:
            embeddings.open()
        shelves = [content.shelf] if isinstance(content, CachedContent) else []
        shelves += [embeddings.results.shelf] if embeddings else []
        for shelf in shelves:
            shelf.records.refresh()
        if not self.size_notice.is_given:
            _check_names(self)
            self.size_notice.give(self, shelves)


def _check_names(producer: FileProducer) -> None:
    content, embeddings = producer.content, producer.embeddings
    shape = producer.arrangement.buckets[0].shape
    names = [*RESERVED_NAMES, *content.entries(shape, False), *(embeddings.entries() if embeddings else ())]
    for name in names[len(RESERVED_NAMES) :]:
        if names.count(name) > 1:
            raise CacheError(f"an encoder returns {name!r}, but batches already have an entry of that name")
