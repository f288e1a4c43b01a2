"""`Loader`'s arguments -> its producer. Settings that cannot go together are refused before any file is read."""

from __future__ import annotations

import dataclasses
import logging
from typing import Any, Mapping

import numpy as np
import torch

from loaders.cache.settings import Cache
from loaders.checks import whole_number
from loaders.engine.arrange import Arranger
from loaders.engine.batch import RESERVED_NAMES
from loaders.engine.budget import ErrorBudget
from loaders.engine.caching import check_cache, with_cache
from loaders.engine.content import Content
from loaders.engine.files import FileProducer
from loaders.engine.generated import RandomProducer, RandomText
from loaders.engine.latents import Latents
from loaders.engine.opening import open_source
from loaders.engine.pictures import Pictures
from loaders.engine.producer import Producer
from loaders.errors import SettingError
from loaders.images.crop import Crop, Size
from loaders.images.decoding import Decoding
from loaders.images.format import UNIT_RANGE, PixelFormat
from loaders.images.transform import Transform
from loaders.plan.arrangement import Arrangement
from loaders.plan.buckets import Buckets
from loaders.plan.packs import Packs
from loaders.plan.split import Split
from loaders.sources.captions import Captions
from loaders.sources.catalog import Catalog
from loaders.sources.index import Skipped
from loaders.sources.reasons import FAULTS, kind_of
from loaders.sources.source import Source
from loaders.sources.synthetic import RandomData
from loaders.tokenizers.encoder import TextEncoder

log = logging.getLogger("loaders")


@dataclasses.dataclass(frozen=True)
class Recipe:
    size: Size
    pixels: PixelFormat
    buckets: Buckets | None
    packs: Packs | None
    split: Split | None
    crop: Crop
    transform: Transform | None
    decoding: Decoding
    errors: ErrorBudget
    captions: Captions | None
    encoders: Mapping[str, TextEncoder]
    text_len: Any
    workers: int
    cache: Cache | None
    device: str


def assemble(source: Any, recipe: Recipe) -> tuple[Producer, list[Skipped]]:
    """The producer, and the files that were found but are not used."""
    if isinstance(source, RandomData):
        return _random_producer(source, recipe), []
    sources = _sources(source)
    holds_latents = sources[0].latents is not None
    build_content = _latents if holds_latents else _pictures
    trial = build_content(sources[0].kinds, recipe)  # only to refuse bad settings before anything is read
    if recipe.cache:
        check_cache(recipe.cache, trial)
    # Latents often come without text, unless the user has said where it is or what to do with it.
    wants_text = [not holds_latents or bool(each.text or recipe.encoders) for each in sources]
    rules = [
        each.captions or recipe.captions or Captions(missing="skip" if wanted else "empty")
        for each, wanted in zip(sources, wants_text)
    ]
    catalog = Catalog([open_source(each, captions) for each, captions in zip(sources, rules)])
    rules = [captions.for_index(index) for captions, index in zip(rules, catalog.indexes)]
    # A layout may have found more images in a sample than were named.
    kinds = [
        {name: each.kinds.get(name, "image") for name in index.files} for each, index in zip(sources, catalog.indexes)
    ]
    _check_entries(sources, kinds)
    content = build_content(kinds[0], recipe)
    arranger = Arranger(
        sources, catalog, recipe.size, recipe.buckets, recipe.packs, recipe.split, recipe.decoding, recipe.workers
    )
    arrangement = arranger.arrange()
    if isinstance(content, Latents):
        _preload(content, sources, catalog, arrangement, recipe.workers)
    skipped = [
        Skipped(catalog.label(number, path), reason)
        for number, index in enumerate(catalog.indexes)
        for path, reason in index.skipped
    ]
    skipped += arranger.skipped
    faults = {path: f"{path}: {reason}" for path, reason in skipped if kind_of(reason) in FAULTS}
    recipe.errors.enforce(faults, len(faults), max(len(faults), catalog.starts[-1]))
    producer = FileProducer(catalog, arrangement, content, rules, recipe.encoders, details=True, budget=recipe.errors)
    return with_cache(producer, recipe.cache, recipe.device) if recipe.cache else producer, skipped


def _sources(source: Any) -> list[Source]:
    given = source if isinstance(source, (list, tuple)) else [source]
    sources = [each if isinstance(each, Source) else Source(each) for each in given]
    if not sources:
        raise SettingError("the list of sources is empty")
    if len({each.weight is None for each in sources}) > 1:
        raise SettingError("give every source a weight, or none of them")
    _check_entries(sources, [each.kinds for each in sources])
    return sources


def _check_entries(sources: list[Source], kinds: list[dict[str, str]]) -> None:
    for source, own_kinds in zip(sources, kinds):
        if list(own_kinds.items()) != list(kinds[0].items()):
            raise SettingError(
                f"mixed sources must give the same entries, but {sources[0].name} gives {kinds[0]} "
                f"and {source.name} gives {own_kinds}"
            )
    for name in kinds[0]:
        if name in RESERVED_NAMES:
            raise SettingError(
                f"batches already have an entry {name!r}; choose another name with a dict of name -> place"
            )


def _pictures(kinds: Mapping[str, str], recipe: Recipe) -> Content:
    if recipe.transform is not None and len(kinds) > 1:
        raise SettingError("a transform takes one image, so a sample's others would not line up with it; use Crop")
    masks = recipe.pixels.for_masks()
    formats = {name: masks if kind == "mask" else recipe.pixels for name, kind in kinds.items()}
    return Pictures(
        formats, recipe.crop, recipe.transform, recipe.buckets is None or recipe.buckets.enlarge, recipe.decoding
    )


def _latents(kinds: Mapping[str, str], recipe: Recipe) -> Content:
    for_pixels = {
        "crop": recipe.crop != Crop(),
        "decoding": recipe.decoding != Decoding(),
        "transform": recipe.transform is not None,
        "value_range": recipe.pixels.value_range != UNIT_RANGE,
        'dtype="uint8"': recipe.pixels.dtype == torch.uint8,
        "any buckets but buckets=True": recipe.buckets not in (None, Buckets()),
    }
    for name, given in for_pixels.items():
        if given:
            raise SettingError(f"latents are delivered as they were encoded, so {name} cannot apply to them")
    return Latents(list(kinds), recipe.pixels.dtype)


def _preload(content: Latents, sources: list[Source], catalog: Catalog, arrangement: Arrangement, workers: int) -> None:
    if any(each.preload for each in sources):
        used = map(catalog.find, np.concatenate([bucket.samples for bucket in arrangement.buckets]).tolist())
        files = (
            (index.locate(column[row]), name)
            for source, index, row in used
            if sources[source].preload
            for name, column in index.files.items()
        )
        if damage := content.store.preload(files, workers):
            log.warning("%d damaged latents will be replaced, such as %s", len(damage), damage[0])


def _random_producer(source: RandomData, recipe: Recipe) -> Producer:
    for name in ("buckets", "packs", "split", "cache"):
        if getattr(recipe, name):
            raise SettingError(f"{source.label} data has no files and one shape, so {name} cannot apply to it")
    texts = {}
    if source.vocab_size and not recipe.encoders:
        texts[""] = RandomText(whole_number("text_len", recipe.text_len), source.vocab_size)
    for name, encoder in recipe.encoders.items():
        vocab_size = source.vocab_size or encoder.vocab_size
        if not vocab_size:
            raise SettingError(f"the tokenizer has no vocab_size; pass one to {type(source).__name__}")
        texts[name] = RandomText(encoder.length, vocab_size)
    return RandomProducer(source, recipe.size, recipe.pixels, texts, details=True)
