"""Puts a `Cache` around a loader's fields, and says how large it will be."""

from __future__ import annotations

import dataclasses
import json
import logging
from typing import Any, Sequence

from loaders.cache.cached_field import CachedField, spread_over, with_buckets
from loaders.cache.embeddings import CachedEmbeddings
from loaders.cache.folder import Folder, format_bytes
from loaders.cache.latents import CachedLatents
from loaders.cache.pixels import FinishedPixels, LargerCopies
from loaders.cache.settings import Cache
from loaders.cache.text import RememberedText
from loaders.errors import CacheError, SettingError
from loaders.fields.field import Entry, Field, Name, Rows
from loaders.images.crop import Crop
from loaders.running.builder import RESERVED_NAMES, Builder
from loaders.sources.captions import Captions

log = logging.getLogger("loaders.cache")

_SAMPLES_TO_TRY = 16


def check_cache(
    cache: Cache, holds_latents: bool, crops: Sequence[Crop], rules: Sequence[Captions], has_transform: bool
) -> None:
    """Refuses what cannot be cached."""
    if cache.embeddings and not cache.variants and any(each.varies for each in rules):
        raise SettingError(
            "Captions.shuffle_tags, tag_dropout and wildcards make a new caption every time, so its embeddings cannot "
            "be cached; Cache(variants=n) keeps n draws of each"
        )
    if holds_latents:
        if cache.latents or not cache.embeddings:
            raise SettingError("this source holds latents already, so a cache can keep only its captions' embeddings")
    elif has_transform and (cache.pixels or cache.latents):
        raise SettingError(
            "a transform sees the full picture anew each time, so its results cannot be cached; use Crop for crops "
            "and flips, or Cache(pixels=False) to keep embeddings alone"
        )
    elif cache.latents and not cache.variants and any(crop.varies for crop in crops):
        raise SettingError(
            "a latent belongs to one crop, so Crop.scale, Crop.jitter and Crop.random cannot go with Cache.latents; "
            "Crop.flip can. Cache(variants=n) keeps n crops of each picture"
        )


def with_cache(builder: Builder, cache: Cache, device: str) -> Builder:
    """Its first two fields are the pictures or latents, and the text. `device` is where encoders get their inputs."""
    fields: list[Any] = list(builder.fields)
    pictures, text = fields[:2]
    folder, arrangement = Folder(cache.folder, None if cache.budget is None else int(cache.budget)), builder.arrangement
    sizes = json.dumps([arrangement.settings.get(name) or None for name in ("image_size", "buckets")])
    wanted = with_buckets(builder, arrangement.buckets)
    if cache.latents:
        shapes = [bucket.shape for bucket in arrangement.buckets]
        fixed_draws = cache.variants if cache.variants and pictures.cropping.varies else 0
        pictures = dataclasses.replace(
            pictures, cropping=dataclasses.replace(pictures.cropping, fixed_draws=fixed_draws)
        )
        fields[0] = CachedLatents(pictures, folder, sizes, shapes, cache, device)
    elif cache.pixels and pictures.pixel_formats:
        fields[0] = (LargerCopies if pictures.cropping.varies else FinishedPixels)(pictures, folder, sizes)
    varies = any(rules.varies or rules.function for rules in text.rules)
    if not (varies or any(table.chances for table in builder.catalog.tables)):
        fields[1] = RememberedText(**vars(text))
    if cache.embeddings:
        text = dataclasses.replace(text, fixed_draws=cache.variants or 0) if varies else fields[1]
        if text.fixed_draws == 0:  # A function that draws is refused now, and not at the first step.
            for sample in spread_over(wanted.arrangement.samples(), _SAMPLES_TO_TRY).tolist():
                text.possible_captions(builder.catalog, sample)
        fields[1] = CachedEmbeddings(text, folder, cache.embeddings, device)
    cached = dataclasses.replace(builder, fields=[*fields, _Overview(dataclasses.replace(wanted, fields=fields))])
    if not (cache.latents or cache.embeddings):  # Encoders wait until they are needed, since models often move first.
        cached.begin()
    return cached


def caches_of(fields: Sequence[Field]) -> list[CachedField]:
    return [field for field in fields if isinstance(field, CachedField)]


class _Overview(Field):
    """It adds no entry. It comes last, to look once at all the caches when they have opened and before they write."""

    def __init__(self, builder: Builder) -> None:
        self._builder, self._is_done = builder, False

    def entries(self, shape: Any) -> dict[Name, Entry]:
        return {}

    def fill(self, rows: Rows) -> None:
        return

    def begin(self) -> None:
        if not self._is_done:
            self._check_names()
            self._state_size(caches_of(self._builder.fields))
            self._is_done = True

    def _check_names(self) -> None:
        taken = {*RESERVED_NAMES, *self._builder.pixel_formats}
        shape, fields = self._builder.arrangement.buckets[0].shape, self._builder.fields
        taken.update(str(name) for field in fields if field not in caches_of(fields) for name in field.entries(shape))
        for results in filter(None, (cache.results for cache in caches_of(fields))):
            for name in next(iter(results.forms.values())):
                if name in taken:
                    raise CacheError(f"an encoder returns {name!r}, but batches already have an entry of that name")
                taken.add(name)

    def _state_size(self, caches: list[CachedField]) -> None:
        needed = sum(cache.disk_bytes(self._builder) for cache in caches)
        folder, held = caches[0].folder, sum(cache.shelf.records.end for cache in caches)
        room = held + max(0, min(folder.budget - folder.used(), folder.free()))
        message = (
            f"the cache in {folder.path} needs about {format_bytes(needed)} for this dataset, and holds "
            f"{format_bytes(held)} under these settings; the folder's budget is {format_bytes(folder.budget)}"
        )
        if room < needed:
            message += f". There is room for about {100 * room // needed}%; the rest is prepared each time"
        log.log(logging.WARNING if room < needed else logging.INFO, "%s", message)
