"""Puts a `Cache` around a builder's fields. Nothing is opened or written before the first epoch or `prepare()`."""

from __future__ import annotations

import dataclasses
import functools
import json
import logging
import random
from typing import Any, Callable, Collection, Sequence

from loaders.cache.by_files import ResultsByFiles
from loaders.cache.by_text import ResultsByText
from loaders.cache.copies import CachedCopies
from loaders.cache.encoder import Encoder
from loaders.cache.folder import Folder, format_bytes
from loaders.cache.given_pictures import GivenPictures, with_fixed_draws
from loaders.cache.given_text import GivenText, text_inputs
from loaders.cache.kept import KeptField, spread_over, with_buckets
from loaders.cache.model import Model
from loaders.cache.pixels import CachedPixels
from loaders.cache.results import Results
from loaders.cache.settings import Cache
from loaders.cache.text import RememberedText
from loaders.cache.variants import FixedDraws
from loaders.cache.whole import CachedWhole
from loaders.errors import CacheError, SettingError
from loaders.fields.cropping import Cropping
from loaders.fields.details import Presence
from loaders.fields.field import Field
from loaders.fields.picture import Pictures
from loaders.fields.text import Text
from loaders.fields.unaligned import Unaligned
from loaders.images.crop import Crop
from loaders.running.builder import RESERVED_NAMES, Builder
from loaders.sources.captions import Captions
from loaders.sources.privacy import readers_of_tables

log = logging.getLogger("loaders.cache")

_SAMPLES_TO_TRY = 16
_ROWS_TO_JUDGE = 64  # for who may read them. Any other file is judged when it is stored.


def check_cache(
    cache: Cache, pictures: Collection[str], crops: Sequence[Crop], rules: Sequence[Captions], has_transform: bool
) -> None:
    """Refuses what cannot be cached. `pictures` are the entries that hold images or masks."""
    if cache.embeddings and not cache.variants and any(each.varies for each in rules):
        raise SettingError(
            "Captions.shuffle_tags, tag_dropout and wildcards make a new caption every time, so its embeddings cannot "
            "be cached; Cache(variants=n) keeps n draws of each"
        )
    if not pictures:
        if cache.latents or not cache.embeddings:
            raise SettingError("this source holds latents already, so a cache can keep only its captions' embeddings")
    elif has_transform and (cache.pixels or _encodes_pictures(cache, pictures)):
        raise SettingError(
            "a transform sees the full picture anew each time, so its results cannot be cached; use Crop for crops "
            "and flips, or Cache(pixels=False) to keep captions' embeddings alone"
        )
    elif _encodes_pictures(cache, pictures) and not cache.variants and any(crop.varies for crop in crops):
        raise SettingError(
            "a latent belongs to one crop, so Crop.scale, Crop.jitter and Crop.random cannot go with Cache.latents, or "
            "with embeddings of pictures; Crop.flip can. Cache(variants=n) keeps n crops of each picture"
        )


def _encodes_pictures(cache: Cache, pictures: Collection[str]) -> bool:
    return bool(cache.latents or any(name in pictures for name in _named_inputs(cache.embeddings)))


def _named_inputs(encoder: Encoder | None) -> Sequence[str]:
    return (encoder.inputs or ()) if encoder else ()


def with_cache(builder: Builder, cache: Cache, device: str, needs_one_shape: bool) -> Builder:
    """Returns a builder of the same batches that keeps their parts. `device` is where encoders get their inputs."""
    settings = {field.name: getattr(builder, field.name) for field in dataclasses.fields(builder)}
    return CachingBuilder(**settings, caching=Caching(builder, cache, device, needs_one_shape))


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

    def __init__(self, plain: Builder, cache: Cache, device: str, needs_one_shape: bool) -> None:
        self.plain = plain
        self.folder = Folder(cache.folder, None if cache.budget is None else int(cache.budget))
        self.caches: list[KeptField] = []
        self._latents: ResultsByFiles | None = None
        self._needs_one_shape = needs_one_shape
        self._keeps_pixels = cache.pixels
        self._sizes = json.dumps([plain.arrangement.settings.get(name) or None for name in ("image_size", "buckets")])
        self._shapes = [bucket.shape for bucket in plain.arrangement.buckets]
        self._text = plain.field(Text)
        self._aligned: Any = next((field for field in plain.fields if isinstance(field, Pictures)), None)
        self._unaligned = {
            field.name: field for field in plain.fields if isinstance(field, Unaligned) and not field.view
        }
        for name in {*_named_inputs(cache.latents), *_named_inputs(cache.embeddings)}.intersection(self._unaligned):
            self._unaligned[name] = with_fixed_draws(self._unaligned[name])
        self._aligned_names = list(self._aligned.pixel_formats) if self._aligned else []
        self._pictures = [*self._aligned_names, *self._unaligned]  # those that an encoder can get
        self._staying = self._pictures  # those that batches have

        cropping = next((field.cropping for field in (self._aligned, *self._unaligned.values()) if field), Cropping([]))
        crops = cache.variants if _encodes_pictures(cache, self._pictures) and cropping.varies else None
        captions = cache.variants if cache.embeddings and self._text.varies else None
        self._draws = FixedDraws(cropping, crops or 0, captions or 0)
        self._keeps_copies = cache.pixels and cropping.varies and not cache.latents
        if cache.latents:
            self._add_latents(Model("latent", cache.latents, device))
        else:  # A store that has its name counts as in use from now on.
            self._picture_fields = self._fields_of(self._staying)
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
        if self._needs_one_shape and any(results.is_ragged for results in self.results):
            raise CacheError("an IPU compiles for one shape, so an encoder must return tensors, and not lists of them")
        if self._latents:
            names = self._latents.results.names
            self._picture_fields = self._fields_of([name for name in self._staying if name not in names])
        pixels = [field for field in self._picture_fields if isinstance(field, KeptField)]
        for cache in pixels:
            cache.open(wanted, readers)
            cache.store.refresh()
        self.caches = [*encoded, *pixels]

        fields: list[Field] = [self._draws, *self._picture_fields]
        if self._latents:  # They come after the pixels, so that they decide whether a row counts as cached.
            fields.append(self._latents)
        delivered = {name for field in fields for name in field.pixel_formats}
        for field in self.plain.fields:
            if isinstance(field, Text):
                fields.append(RememberedText.of(self._text))
            elif not (set(field.pixel_formats).intersection(self._pictures) or _needs_absent_pixels(field, delivered)):
                fields.append(field)
        fields += [cache for cache in encoded if cache is not self._latents]
        self._check_names([field for field in fields if field not in encoded])
        self._state_size(wanted)
        return fields

    def _add_latents(self, model: Model) -> None:
        inputs = model.encoder.chosen_inputs(model.kind, self._pictures, self._aligned_names or self._pictures)
        replaced = inputs if model.encoder.inputs else inputs[:1]
        formats = self.plain.pixel_formats
        # A loss needs its mask, even if the encoder reads that too.
        self._staying = [name for name in self._pictures if formats[name].channels == 1 or name not in replaced]
        pictures = self._given_pictures(inputs)
        self._latents = ResultsByFiles(pictures, None, self.folder, self._draws, model, self._shapes)
        self.caches.append(self._latents)

    def _add_embeddings(self, model: Model) -> None:
        tried = spread_over(self.plain.arrangement.samples(), _SAMPLES_TO_TRY).tolist()
        if self._text.runs_user_code and not self._draws.captions:
            rules = [dataclasses.replace(each, function=_without_draws(each.function)) for each in self._text.rules]
            self._text = dataclasses.replace(self._text, rules=rules)
            for sample in tried:
                self._text.possible_captions(self.plain.catalog, sample)  # One that draws is refused now.
        usual = text_inputs(self._text)
        inputs = model.encoder.chosen_inputs(model.kind, [*usual, *self._pictures, *self._text.values], usual)
        text = GivenText(self._text, inputs, self._draws, tried)
        if set(inputs).isdisjoint(self._pictures):
            self.caches.append(ResultsByText(text, self.folder, model))
        else:
            pictures = self._given_pictures(inputs)
            self.caches.append(ResultsByFiles(pictures, text, self.folder, self._draws, model, self._shapes))

    def _given_pictures(self, names: Collection[str]) -> GivenPictures:
        unaligned = [field for name, field in self._unaligned.items() if name in names]
        return GivenPictures(self._only_aligned(names), unaligned, self._sizes)

    def _only_aligned(self, names: Collection[str]) -> Pictures | None:
        """Returns the field of the aligned ones among these pictures, if there are any."""
        return None if set(names).isdisjoint(self._aligned_names) else self._aligned.only(names)

    def _fields_of(self, names: Collection[str]) -> list[Field]:
        """Returns the fields that deliver these pictures. An unaligned one is kept only if it keeps its own size."""
        fields: list[Field] = []
        if aligned := self._only_aligned(names):
            kind = CachedCopies if self._keeps_copies else CachedPixels
            fields.append(kind(aligned, self.folder, self._sizes, self._draws) if self._keeps_pixels else aligned)
        for field in (field for name, field in self._unaligned.items() if name in names):
            is_kept = self._keeps_pixels and field.keeps_sizes
            fields.append(CachedWhole(field, self.folder, self._draws) if is_kept else field)
        return fields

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


def _needs_absent_pixels(field: Field, delivered: set[str]) -> bool:
    """Whether an alpha channel hides anything shows only in its pixels."""
    if not isinstance(field, Presence):
        return False
    options = field.layer.options
    return bool(options.channel) and field.layer.name not in delivered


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
