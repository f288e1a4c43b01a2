"""`build()`: sources and settings -> a feed. Settings that cannot go together are refused before any file is read."""

from __future__ import annotations

import dataclasses
import logging
from typing import Any, Mapping, Sequence

import numpy as np
import torch

from loaders import native
from loaders.building.arrange import Arranger
from loaders.building.opening import open_source
from loaders.cache.settings import Cache
from loaders.cache.wrap import check_cache, with_cache
from loaders.checks import whole_number
from loaders.devices.cpu import HostDevice
from loaders.errors import SettingError
from loaders.fields.array import Array, ArrayFiles
from loaders.fields.field import Field
from loaders.fields.generated import Generated, RandomText
from loaders.fields.picture import Picture
from loaders.fields.text import Text
from loaders.fields.value import Value
from loaders.images.crop import Crop, Size
from loaders.images.decoding import Decoding
from loaders.images.format import UNIT_RANGE, PixelFormat
from loaders.images.transform import Transform
from loaders.plan.arrangement import Arrangement
from loaders.plan.buckets import Buckets
from loaders.plan.packs import Packs
from loaders.plan.split import Split
from loaders.running.budget import DamageLedger, ErrorBudget
from loaders.running.builder import RESERVED_NAMES, Builder
from loaders.running.feed import Feed, Ranks
from loaders.sources.captions import Captions
from loaders.sources.index import Catalog, Index, Skipped
from loaders.sources.reasons import FAULTS, kind_of
from loaders.sources.source import Source
from loaders.sources.synthetic import RandomData
from loaders.tokenizers.encoder import TextEncoder

log = logging.getLogger("loaders")


@dataclasses.dataclass(frozen=True)
class Recipe:
    """`Loader`'s arguments, checked. The defaults suit a dataset that is read item by item."""

    size: Size
    pixels: PixelFormat
    buckets: Buckets | None = None
    packs: Packs | None = None
    split: Split | None = None
    crop: Crop = Crop()
    transform: Transform | None = None
    decoding: Decoding = Decoding()
    errors: ErrorBudget = ErrorBudget(share=1)
    captions: Captions | None = None
    encoders: Mapping[str, TextEncoder] = dataclasses.field(default_factory=dict)
    text_len: Any = None  # of random tokens, if there is no tokenizer
    cache: Cache | None = None
    batch_size: int = 1
    shuffle: bool = True
    drop_last: bool = False
    workers: int = 0
    processes: bool = False
    ranks: Ranks | None = None
    device: HostDevice = HostDevice()
    # The rest is for the drop-ins.
    details: bool = True  # attention masks, dropout flags, source numbers and size conditioning
    substitute: str = "hashed"  # See `Builder`.
    arrangement: Arrangement | None = None  # where the caller's files state each sample's number and shape


def build(given: Any, recipe: Recipe) -> Feed:
    """`given` is what `Loader` takes as its source, or an index that is open already."""
    native.load()
    builder = _random_builder(given, recipe) if isinstance(given, RandomData) else _file_builder(given, recipe)
    feed = Feed(
        builder,
        DamageLedger(recipe.errors),
        recipe.batch_size,
        recipe.shuffle,
        recipe.drop_last,
        recipe.workers,
        recipe.processes,
        recipe.ranks,
        repeats_one_batch=getattr(given, "repeats_one_batch", False),
    )
    return recipe.device.adapt(feed)


def _file_builder(given: Any, recipe: Recipe) -> Builder:
    is_open = isinstance(given, Index)
    sources = [Source(given.root)] if is_open else _sources(given)
    holds_latents = sources[0].latents is not None
    _check_content(sources[0].kinds, holds_latents, recipe)
    # Latents often come without text, unless the user has said where it is or what to do with it.
    wants_text = [not holds_latents or bool(each.text or recipe.encoders) for each in sources]
    rules = [
        each.captions or recipe.captions or Captions(missing="skip" if wanted else "empty")
        for each, wanted in zip(sources, wants_text)
    ]
    catalog = Catalog([given] if is_open else list(map(open_source, sources, rules)))
    # A layout may have found more images in a sample than were named.
    kinds = [
        {name: each.kinds.get(name, "image") for name in index.files} for each, index in zip(sources, catalog.indexes)
    ]
    _check_entries(sources, kinds)
    _check_content(kinds[0], holds_latents, recipe)

    arranger = Arranger(
        sources, catalog, recipe.size, recipe.buckets, recipe.packs, recipe.split, recipe.decoding, recipe.workers
    )
    arrangement = recipe.arrangement or arranger.arrange()
    skipped = [
        Skipped(catalog.label(number, path), reason)
        for number, index in enumerate(catalog.indexes)
        for path, reason in index.skipped
    ]
    skipped += arranger.skipped
    faults = {path: f"{path}: {reason}" for path, reason in skipped if kind_of(reason) in FAULTS}
    recipe.errors.enforce(faults, len(faults), max(len(faults), catalog.starts[-1]))

    fields = [
        _arrays(sources, catalog, arrangement, recipe) if holds_latents else _pictures(kinds[0], recipe),
        Text([each.for_index(index) for each, index in zip(rules, catalog.indexes)], recipe.encoders, recipe.details),
        *(
            Value(name, [each.columns_by_name[name] for each in sources], catalog)
            for name in sources[0].columns_by_name
        ),
    ]
    builder = Builder(fields, catalog.without_records(), arrangement, recipe.substitute, recipe.details, skipped)
    return with_cache(builder, recipe.cache, recipe.device.name) if recipe.cache else builder


def _sources(given: Any) -> list[Source]:
    listed = given if isinstance(given, (list, tuple)) else [given]
    sources = [each if isinstance(each, Source) else Source(each) for each in listed]
    if not sources:
        raise SettingError("the list of sources is empty")
    if len({each.weight is None for each in sources}) > 1:
        raise SettingError("give every source a weight, or none of them")
    _check_entries(sources, [each.kinds for each in sources])
    return sources


def _check_entries(sources: list[Source], kinds: list[dict[str, str]]) -> None:
    entries = []
    for source, own in zip(sources, kinds):
        entries.append({**own, **dict.fromkeys(sorted(source.columns_by_name), "column")})
        if list(entries[-1].items()) != list(entries[0].items()):
            raise SettingError(
                f"mixed sources must give the same entries, but {sources[0].name} gives {entries[0]} "
                f"and {source.name} gives {entries[-1]}"
            )
    for name in entries[0]:
        if name in RESERVED_NAMES or (name in kinds[0] and name in sources[0].columns_by_name):
            raise SettingError(
                f"batches already have an entry {name!r}; choose another name with a dict of name -> place"
            )


def _check_content(kinds: Mapping[str, str], holds_latents: bool, recipe: Recipe) -> None:
    for_pixels = {
        "crop": recipe.crop != Crop(),
        "decoding": recipe.decoding != Decoding(),
        "transform": recipe.transform is not None,
        "value_range": recipe.pixels.value_range != UNIT_RANGE,
        'dtype="uint8"': recipe.pixels.dtype == torch.uint8,
        "any buckets but buckets=True": recipe.buckets not in (None, Buckets()),
    }
    for name, is_given in for_pixels.items():
        if is_given and holds_latents:
            raise SettingError(f"latents are delivered as they were encoded, so {name} cannot apply to them")
    if recipe.transform is not None and len(kinds) > 1:
        raise SettingError("a transform takes one image, so a sample's others would not line up with it; use Crop")
    if recipe.cache:
        check_cache(recipe.cache, holds_latents, recipe.crop, recipe.transform is not None)


def _pictures(kinds: Mapping[str, str], recipe: Recipe) -> Field:
    formats = {name: recipe.pixels.for_masks() if kind == "mask" else recipe.pixels for name, kind in kinds.items()}
    enlarge = recipe.buckets is None or recipe.buckets.enlarge
    return Picture(formats, recipe.crop, recipe.transform, enlarge, recipe.decoding, recipe.details)


def _arrays(sources: Sequence[Source], catalog: Catalog, arrangement: Arrangement, recipe: Recipe) -> Field:
    files = ArrayFiles()
    if any(each.preload for each in sources):
        used = catalog.find_all(np.concatenate([bucket.samples for bucket in arrangement.buckets]))
        wanted = ((index.path(row, name), name) for n, index, row in used if sources[n].preload for name in index.files)
        if damage := files.preload(wanted, recipe.workers):
            log.warning("%d damaged latents will be replaced, such as %s", len(damage), damage[0])
    return Array(list(catalog.indexes[0].files), recipe.pixels.dtype, files)


def _random_builder(source: RandomData, recipe: Recipe) -> Builder:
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
    field = Generated(source, recipe.size, recipe.pixels, texts, recipe.details)
    arrangement = Arrangement.plain(len(source), recipe.size)
    return Builder([field], Catalog([source.index()]), arrangement, details=recipe.details)
