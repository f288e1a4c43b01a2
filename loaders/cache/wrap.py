"""Puts a `Cache` around a builder's fields. Nothing is opened or written before the first epoch or `prepare()`."""

from __future__ import annotations

import dataclasses
import json
import logging
from typing import Any, Collection, Sequence

from loaders.cache.by_files import ResultsByFiles
from loaders.cache.by_text import ResultsByText
from loaders.cache.copies import CachedCopies
from loaders.cache.encoder import Encoder
from loaders.cache.field import CacheField, spread_over, with_buckets
from loaders.cache.folder import Folder
from loaders.cache.model import Model
from loaders.cache.picture_inputs import PictureFields, PictureInputs
from loaders.cache.pixels import CachedPixels
from loaders.cache.results import Results
from loaders.cache.settings import Cache
from loaders.cache.text import RememberedText
from loaders.cache.text_inputs import TextInputs, refusing_draws, usual_inputs
from loaders.cache.user_files import CachedUserArrays
from loaders.cache.variants import FixedDraws
from loaders.cache.whole import CachedWhole
from loaders.errors import CacheError, SettingError
from loaders.fields.details import Presence
from loaders.fields.field import Field
from loaders.fields.text import Text
from loaders.fields.user_files import UserFiles
from loaders.formatting import format_bytes
from loaders.images.crop import Crop
from loaders.running.builder import RESERVED_NAMES, Builder
from loaders.sources.captions import Captions
from loaders.sources.privacy import readers_of_tables

log = logging.getLogger("loaders.cache")

_SAMPLES_TO_TRY = 16
_ROWS_TO_JUDGE = 64  # for who may read them. Any other file is judged when it is stored.


def check_cache(
    cache: Cache,
    pictures: Collection[str],
    crops: Sequence[Crop],
    rules: Sequence[Captions],
    has_transform: bool,
    has_file_types: bool,
) -> None:
    """Refuses what cannot be cached. `pictures` are the entries that hold images or masks."""
    if cache.embeddings and not cache.variants and any(rule.varies for rule in rules):
        raise SettingError(
            "Captions.shuffle_tags, tag_dropout and wildcards make a new caption every time, so its embeddings cannot "
            "be cached; Cache(variants=n) keeps n draws of each"
        )
    if has_file_types and not pictures:
        if cache.latents:
            raise SettingError("Cache.latents encodes pictures, and this source has none")
    elif not pictures:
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
    """Whether either encoder gets any of these pictures."""
    return bool(cache.latents or any(name in pictures for name in _named_inputs(cache.embeddings)))


def _named_inputs(encoder: Encoder | None) -> Sequence[str]:
    """Returns the inputs that the user has named, if any."""
    if encoder and encoder.inputs:
        return encoder.inputs
    return ()


def with_cache(builder: Builder, cache: Cache, device: str, needs_one_shape: bool) -> Builder:
    """Returns a builder of the same batches that keeps their parts. `device` is where encoders get their inputs."""
    settings = {field.name: getattr(builder, field.name) for field in dataclasses.fields(builder)}
    return CachingBuilder(**settings, caching=Caching(builder, cache, device, needs_one_shape))


@dataclasses.dataclass
class CachingBuilder(Builder):
    """A builder that has the plain fields until it first begins, and from then on those that `caching` gives."""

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
        for model in self.caching.models:
            model.check_weights(thoroughly=False)

    def for_transfer(self) -> Builder:
        self.begin()
        return super().for_transfer()


class Caching:
    """Chooses the fields that take the place of a `plain` builder's pictures and text. They fill a batch in this order:

    1. `FixedDraws`, which sets the seeds for the others.
    2. The arrays of any `FileType`, and the pictures that no latent replaces, each from its cache where one applies.
    3. The latents. The last cache decides whether a row counts as cached.
    4. The text, and the plain builder's other fields.
    5. The embeddings, whose inputs are in the batch by then.

    The constructor refuses wrong settings, and runs no encoder. `open` does the rest.
    """

    def __init__(self, plain: Builder, cache: Cache, device: str, needs_one_shape: bool) -> None:
        self.plain = plain
        self.folder = Folder(cache.folder, None if cache.budget is None else int(cache.budget))
        self.caches: list[CacheField] = []  # once it is open
        self._needs_one_shape = needs_one_shape
        self._sizes = json.dumps([plain.arrangement.settings.get(name) or None for name in ("image_size", "buckets")])
        self._text = plain.field(Text)
        named_inputs = {*_named_inputs(cache.latents), *_named_inputs(cache.embeddings)}
        self._pictures = PictureFields.among(plain.fields, with_fixed_draws=named_inputs)
        self._draws = self._fixed_draws(cache)
        self._keeps_pixels = cache.pixels
        self._keeps_copies = cache.pixels and self._draws.cropping.varies and not cache.latents

        self._user_files = [field for field in plain.fields if isinstance(field, UserFiles)]
        self._user_arrays = {
            field.name: CachedUserArrays(field.uncached, self.folder) for field in self._user_files if cache.pixels
        }
        self._latents: Results | None = None
        self._embeddings: Results | None = None
        self._staying = self._pictures.names  # the pictures that batches still have
        if cache.latents:
            self._add_latents(Model("latent", cache.latents, device))
        else:  # Their stores count as in use from the moment that they are named, so that is done early.
            self._picture_fields = self._fields_of_pictures(self._staying)
        if cache.embeddings:
            self._add_embeddings(Model("embedding", cache.embeddings, device))
        self._results: list[Results] = list(filter(None, [self._latents, self._embeddings]))
        self.models = [results.model for results in self._results]

    def fingerprint(self) -> dict[str, Any]:
        return {**self._draws.fingerprint(), "crops from cached copies": self._keeps_copies or None}

    def open(self) -> list[Field]:
        """Opens the stores, and returns the fields."""
        to_cache = with_buckets(self.plain, self.plain.arrangement.buckets)
        readers = readers_of_tables(self.plain.catalog.tables, _ROWS_TO_JUDGE)
        for results in self._results:
            results.open(to_cache, readers)
        if self._needs_one_shape and any(results.is_ragged for results in self._results):
            raise CacheError("an IPU compiles for one shape, so an encoder must return tensors, and not lists of them")
        if self._latents:  # A result also replaces the picture of its name, which shows only once it has been tried.
            staying = [name for name in self._staying if name not in self._latents.names]
            self._picture_fields = self._fields_of_pictures(staying)
        pixel_caches = [field for field in self._picture_fields if isinstance(field, CacheField)]
        pixel_caches += self._user_arrays.values()
        for cache in pixel_caches:
            cache.open(to_cache, readers)
        self.caches = [*self._results, *pixel_caches]

        files = [dataclasses.replace(field, cached=self._user_arrays.get(field.name)) for field in self._user_files]
        in_order = [self._draws, *files, *self._picture_fields, self._latents, *self._other_fields(), self._embeddings]
        fields = [field for field in in_order if field]
        self._check_names(fields)
        self._log_size(to_cache)
        return fields

    def _fixed_draws(self, cache: Cache) -> FixedDraws:
        """Returns the field that limits the crops and the captions that an encoder gets, as far as those vary."""
        draws = FixedDraws(self._pictures.cropping)
        if cache.variants and _encodes_pictures(cache, self._pictures.names) and draws.cropping.varies:
            draws.crops = cache.variants
        if cache.variants and cache.embeddings and self._text.varies:
            draws.captions = cache.variants
        return draws

    def _add_latents(self, model: Model) -> None:
        """Makes the field of the latents, and takes the images that they replace from those that stay."""
        names = self._pictures.names
        aligned_names = [layer.name for layer in self._pictures.aligned_layers]
        inputs = model.encoder.chosen_inputs(model.kind, names, usual=aligned_names or names)
        replaced = inputs if model.encoder.inputs else inputs[:1]
        # A loss needs its mask, even if the encoder reads that too.
        masks = [layer.name for layer in self._pictures.layers if layer.is_mask]
        self._staying = [name for name in names if name in masks or name not in replaced]
        self._latents = self._results_by_files(model, inputs, None)

    def _add_embeddings(self, model: Model) -> None:
        """Makes the field of the embeddings. Without variants, it has caption functions refuse to draw."""
        tried = spread_over(self.plain.arrangement.samples(), _SAMPLES_TO_TRY).tolist()
        if self._text.runs_user_code and not self._draws.captions:
            self._text = refusing_draws(self._text)
            for sample in tried:  # A function that draws is refused at construction, if these samples show it.
                self._text.possible_captions(self.plain.catalog, sample)
        usual = usual_inputs(self._text)
        inputs = model.encoder.chosen_inputs(model.kind, [*usual, *self._pictures.names, *self._text.values], usual)
        text = TextInputs(self._text, inputs, self._draws, tried)
        if set(inputs).isdisjoint(self._pictures.names):
            self._embeddings = ResultsByText(text, self.folder, model)
        else:
            self._embeddings = self._results_by_files(model, inputs, text)

    def _results_by_files(self, model: Model, inputs: Collection[str], text: TextInputs | None) -> Results:
        pictures = PictureInputs(self._pictures.only(inputs), self._sizes)
        shapes = [bucket.shape for bucket in self.plain.arrangement.buckets]
        return ResultsByFiles(pictures, text, self.folder, self._draws, model, shapes)

    def _fields_of_pictures(self, names: Collection[str]) -> list[Field]:
        """Returns the fields that deliver these pictures. An unaligned one is cached only if it keeps its own size."""
        pictures = self._pictures.only(names)
        if not self._keeps_pixels:
            return list(pictures.fields)
        fields: list[Field] = []
        if pictures.aligned:
            kind = CachedCopies if self._keeps_copies else CachedPixels
            fields.append(kind(pictures.aligned, self.folder, self._sizes, self._draws))
        for field in pictures.unaligned:
            fields.append(CachedWhole(field, self.folder, self._draws) if field.keeps_sizes else field)
        return fields

    def _other_fields(self) -> list[Field]:
        """Returns the plain builder's fields apart from pictures and files, with a text field that remembers."""
        delivered = {name for field in self._picture_fields for name in field.pixel_formats}
        pictures = set(self._pictures.names)
        fields: list[Field] = []
        for field in self.plain.fields:
            if isinstance(field, Text):
                fields.append(RememberedText.of(self._text))
            elif isinstance(field, UserFiles):
                continue
            elif pictures.isdisjoint(field.pixel_formats) and not _needs_absent_pixels(field, delivered):
                fields.append(field)
        return fields

    def _check_names(self, fields: Sequence[Field]) -> None:
        """Refuses a result that has the name of another entry."""
        shape = self.plain.arrangement.buckets[0].shape
        taken: set[Any] = set(RESERVED_NAMES)
        for field in fields:
            if not isinstance(field, Results):
                taken.update(field.entries(shape))
        for results in self._results:
            for name in results.names:
                if name in taken:
                    raise CacheError(f"an encoder returns {name!r}, but batches already have an entry of that name")
                taken.add(name)

    def _log_size(self, to_cache: Builder) -> None:
        """Says how much room the cache needs. That is a warning if it has less."""
        folder = self.folder
        needed = sum(cache.disk_bytes(to_cache) for cache in self.caches)
        held = sum(cache.store.nbytes for cache in self.caches)
        unused = min(folder.budget - folder.used(), folder.free())
        room = held + max(0, unused)
        message = (
            f"the cache in {folder.path} needs about {format_bytes(needed)} for this dataset, and holds "
            f"{format_bytes(held)} under these settings; the folder's budget is {format_bytes(folder.budget)}"
        )
        if room < needed:
            log.warning("%s. There is room for about %d%%; the rest is made each time", message, 100 * room // needed)
        else:
            log.info("%s", message)


def _needs_absent_pixels(field: Field, delivered: Collection[str]) -> bool:
    """Whether a field tells if an alpha channel hides anything, while the pixels that show this are not delivered."""
    if not isinstance(field, Presence):
        return False
    return bool(field.layer.options.channel) and field.layer.name not in delivered
