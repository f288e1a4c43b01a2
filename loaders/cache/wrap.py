"""Puts a `Cache` around a builder's fields. Nothing is opened or written before the first epoch or `prepare()`."""

from __future__ import annotations

import dataclasses
import functools
import json
import logging
import random
from typing import Any, Callable, Iterable, Sequence

from loaders.cache.copies import CachedCopies
from loaders.cache.embeddings import CachedEmbeddings
from loaders.cache.folder import Folder, format_bytes
from loaders.cache.kept import KeptField, spread_over
from loaders.cache.latents import CachedLatents
from loaders.cache.model import Model
from loaders.cache.pixels import CachedPixels
from loaders.cache.results import Results
from loaders.cache.settings import Cache
from loaders.cache.text import RememberedText
from loaders.cache.variants import FixedDraws
from loaders.errors import CacheError, SettingError
from loaders.fields.cropping import Cropping
from loaders.fields.details import Presence
from loaders.fields.field import Field
from loaders.fields.picture import Pictures
from loaders.fields.text import Text
from loaders.images.crop import Crop
from loaders.plan.arrangement import Bucket
from loaders.running.builder import RESERVED_NAMES, Builder
from loaders.sources.captions import Captions
from loaders.sources.privacy import readers_of_tables

log = logging.getLogger("loaders.cache")

_SAMPLES_TO_TRY = 16
_ROWS_TO_JUDGE = 64  # for who may read them. Any other file is judged when it is stored.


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
    """Returns a builder of the same batches that keeps their parts. `device` is where encoders get their inputs."""
    settings = {field.name: getattr(builder, field.name) for field in dataclasses.fields(builder)}
    return CachingBuilder(**settings, caching=Caching(builder, cache, device))


@dataclasses.dataclass
class CachingBuilder(Builder):
    """Until it begins, it has the plain fields."""

    caching: Caching = None  # type: ignore[assignment]
    is_open: bool = False

    def plain(self) -> Builder:
        return self.caching.plain

    def fingerprint(self) -> dict[str, Any]:
        return {**self.caching.plain.fingerprint(), **self.caching.fingerprint()}

    def begin(self) -> None:
        if not self.is_open:
            self.fields = self.caching.open()
            self.is_open = True
            self.__post_init__()
        for cache in self.caching.caches:
            cache.store.refresh()
        for results in self.caching.results:
            results.model.check_weights(thoroughly=False)

    def for_transfer(self) -> Builder:
        self.begin()
        return super().for_transfer()


class Caching:
    """Chooses the fields that take the place of a `plain` builder's pictures and text."""

    def __init__(self, plain: Builder, cache: Cache, device: str) -> None:
        self.plain = plain
        self.folder = Folder(cache.folder, None if cache.budget is None else int(cache.budget))
        self.latents: CachedLatents | None = None
        self.caches: list[KeptField] = []
        self._keeps_pixels = cache.pixels
        self._sizes = json.dumps([plain.arrangement.settings.get(name) or None for name in ("image_size", "buckets")])
        self._pictures: Any = next((field for field in plain.fields if isinstance(field, Pictures)), None)
        self._staying = list(self._pictures.pixel_formats) if self._pictures else []  # the pictures that batches have
        self._text = plain.field(Text)

        cropping = self._pictures.cropping if self._pictures else Cropping([])
        crops = cache.variants if cache.latents and cropping.varies else None
        captions = cache.variants if cache.embeddings and self._text.varies else None
        self._draws = FixedDraws(cropping, crops or 0, captions or 0)
        self._keeps_copies = cache.pixels and cropping.varies and not cache.latents
        if cache.latents:
            self._add_latents(Model("latent", cache.latents, device))
        else:  # A store that has its name counts as in use from now on.
            self._pixels = self._pixel_fields(self._staying)
        if cache.embeddings:
            self._add_embeddings(Model("embedding", cache.embeddings, device))

    @property
    def results(self) -> list[Results]:
        return [cache.results for cache in self.caches if cache.results]

    def fingerprint(self) -> dict[str, Any]:
        return {**self._draws.fingerprint(), "crops from cached copies": self._keeps_copies or None}

    def open(self) -> list[Field]:
        """Opens the stores, and returns the fields. Which pictures stay shows only once the encoder has been tried."""
        wanted = with_buckets(self.plain, self.plain.arrangement.buckets)
        readers = readers_of_tables(self.plain.catalog.tables, _ROWS_TO_JUDGE)
        encoded = [cache for cache in self.caches if cache.results]
        for cache in encoded:
            cache.open(wanted, readers)
        pictures: list[Field] = []
        if self.latents:
            self._pixels = self._pixel_fields(
                [name for name in self._staying if name not in self.latents.results.names]
            )
            pictures = [self.latents]
        pictures = [*self._pixels, *pictures]  # Latents come last, so that they decide whether a row counts as cached.
        pixels = [field for field in pictures if isinstance(field, CachedPixels)]
        for cache in pixels:
            cache.open(wanted, readers)
            cache.store.refresh()
        self.caches = [*encoded, *pixels]

        fields: list[Field] = [self._draws, *pictures]
        delivered = {name for field in pictures for name in field.pixel_formats}
        for field in self.plain.fields:
            if isinstance(field, Text):
                fields.append(RememberedText.of(self._text))
            elif field is not self._pictures and not _needs_absent_pixels(field, delivered):
                fields.append(field)
        fields += [cache for cache in encoded if cache is not self.latents]
        self._check_names([field for field in fields if field not in encoded])
        self._state_size(wanted)
        return fields

    def _add_latents(self, model: Model) -> None:
        inputs = model.encoder.chosen_inputs(model.kind, self._staying)
        replaced = inputs if model.encoder.inputs else inputs[:1]
        # A loss needs its mask, even if the encoder reads that too.
        self._staying = [layer.name for layer in self._pictures.layers if layer.is_mask or layer.name not in replaced]
        shapes = [bucket.shape for bucket in self.plain.arrangement.buckets]
        self.latents = CachedLatents(self._pictures.only(inputs), self.folder, self._sizes, self._draws, model, shapes)
        self.caches.append(self.latents)

    def _add_embeddings(self, model: Model) -> None:
        if self._text.runs_user_code and not self._draws.captions:
            rules = [dataclasses.replace(each, function=_without_draws(each.function)) for each in self._text.rules]
            self._text = dataclasses.replace(self._text, rules=rules)
            for sample in spread_over(self.plain.arrangement.samples(), _SAMPLES_TO_TRY).tolist():
                self._text.possible_captions(self.plain.catalog, sample)  # One that draws is refused now.
        self.caches.append(CachedEmbeddings(self._text, self.folder, self._draws, model))

    def _pixel_fields(self, names: Sequence[str]) -> list[Field]:
        """Returns the field of these pictures, if there are any."""
        if not names:
            return []
        pictures = self._pictures.only(names)
        if not self._keeps_pixels:
            return [pictures]
        kind = CachedCopies if self._keeps_copies else CachedPixels
        return [kind(pictures, self.folder, self._sizes, self._draws)]

    def _check_names(self, others: Sequence[Field]) -> None:
        shape = self.plain.arrangement.buckets[0].shape
        taken = {*RESERVED_NAMES, *(name for field in others for name in field.entries(shape))}
        for name in (name for results in self.results for name in results.names):
            if name in taken:
                raise CacheError(f"an encoder returns {name!r}, but batches already have an entry of that name")
            taken.add(name)

    def _state_size(self, wanted: Builder) -> None:
        folder = self.folder
        needed = sum(cache.disk_bytes(wanted) for cache in self.caches)
        held = sum(cache.store.records.end for cache in self.caches)
        room = held + max(0, min(folder.budget - folder.used(), folder.free()))
        message = (
            f"the cache in {folder.path} needs about {format_bytes(needed)} for this dataset, and holds "
            f"{format_bytes(held)} under these settings; the folder's budget is {format_bytes(folder.budget)}"
        )
        if room < needed:
            log.warning("%s. There is room for about %d%%; the rest is made each time", message, 100 * room // needed)
        else:
            log.info("%s", message)


def with_buckets(builder: Builder, buckets: Iterable[Bucket]) -> Builder:
    """Returns a builder of just what a cache must hold of these. Its arrangement lists samples, and suits no plan."""
    allowed = (dataclasses.replace(bucket, samples=builder.allowed(bucket)) for bucket in buckets)
    arrangement = dataclasses.replace(builder.arrangement, buckets=tuple(each for each in allowed if len(each.samples)))
    return dataclasses.replace(builder, arrangement=arrangement)


def _needs_absent_pixels(field: Field, delivered: set[str]) -> bool:
    """Whether an alpha channel hides anything shows only in its pixels."""
    if not isinstance(field, Presence):
        return False
    options = field.layer.options
    return bool(options.channel) and options.aligned and field.layer.name not in delivered


def _without_draws(function: Any) -> Any:
    return function and functools.partial(_call_without_draws, function)


def _call_without_draws(function: Callable[..., Any], caption: str, record: Any, rng: random.Random) -> Any:
    before = rng.getstate()
    result = function(caption, record, rng)
    if rng.getstate() != before:
        raise SettingError(
            "Captions.function draws from its rng, so its captions' embeddings cannot all be cached; "
            "Cache(variants=n) keeps n draws of each"
        )
    return result
