"""`build()`: sources and settings -> a feed. Settings that cannot go together are refused before any file is read."""

from __future__ import annotations

import dataclasses
from typing import Any, Mapping, Sequence

from loaders import native
from loaders.building.arrange import Arranger
from loaders.building.entries import FieldMaker, check_content, check_entries, kinds_of
from loaders.building.exclusion import check_substitutes, find_excluded
from loaders.building.kohya_config import is_config, read_config
from loaders.building.opening import open_labelled, open_source
from loaders.building.portions import rows_of
from loaders.building.recipe import Recipe
from loaders.cache.wrap import check_cache, with_cache
from loaders.checks import whole_number
from loaders.errors import SettingError
from loaders.fields.generated import Generated, RandomText
from loaders.plan.arrangement import Arrangement
from loaders.running.budget import DamageLedger
from loaders.running.builder import Builder
from loaders.running.feed import Feed
from loaders.running.fixed import FixedFeed
from loaders.sources.captions import Captions, warn_of_misread_captions
from loaders.sources.index import Catalog, Index, Skipped
from loaders.sources.reasons import FAULTS, MISSING_SHARD, kind_of
from loaders.sources.source import Source
from loaders.sources.synthetic import RandomData


def build(given: Any, recipe: Recipe, described: Source | None = None) -> Feed:
    """`given` is what `Loader` takes as its source, or an index that is open already, as `described`."""
    native.load()
    builder = (
        _random_builder(given, recipe) if isinstance(given, RandomData) else _file_builder(given, recipe, described)
    )
    feed = (FixedFeed if recipe.fixed else Feed)(
        builder,
        DamageLedger(recipe.errors, builder.damaged_share, recipe.stops_if_mostly_damaged),
        recipe.batch_size,
        recipe.shuffle,
        recipe.drop_last,
        recipe.workers,
        recipe.processes,
        recipe.ranks,
        repeats_one_batch=getattr(given, "repeats_one_batch", False),
    )
    return recipe.device.adapt(feed)


def _file_builder(given: Any, recipe: Recipe, described: Source | None) -> Builder:
    listed = [(described or Source(given.root), given)] if isinstance(given, Index) else _listed(given, recipe)
    sources = [source for source, _ in listed]
    rows = rows_of(sources, recipe.batch_size, recipe.packs is not None)
    check_entries(sources, [each.kinds for each in sources])
    _check_settings(sources, sources[0].kinds, recipe)
    opened = (
        [(given, recipe.captions or Captions())]
        if isinstance(given, Index)
        else [_opened(*each, recipe) for each in listed]
    )
    catalog, rules = Catalog([index for index, _ in opened]), [own for _, own in opened]
    kinds = list(map(kinds_of, sources, catalog.indexes))
    check_entries(sources, kinds)
    _check_settings(sources, kinds[0], recipe)

    for index, own in opened:
        warn_of_misread_captions(index, own.for_index(index))

    arranger = Arranger(sources, catalog, recipe, rows)
    arrangement = recipe.arrangement or arranger.arrange()
    skipped = [
        Skipped(catalog.label(number, path), reason)
        for number, index in enumerate(catalog.indexes)
        for path, reason in index.skipped
    ]
    skipped += arranger.skipped
    excluded, labels = find_excluded(catalog, recipe.exclude)
    _check_faults(catalog, [each for each in skipped if each.path not in labels], recipe)

    fields = FieldMaker(sources, rules, catalog, arrangement, arranger.array_headers, recipe).fields()
    builder = Builder(fields, catalog.without_records(), arrangement, recipe.substitute, recipe.details, skipped)
    if excluded:
        builder = dataclasses.replace(builder, excluded=excluded)
        check_substitutes(builder)
    recipe.device.check_batches(builder)
    return with_cache(builder, recipe.cache, recipe.device.name) if recipe.cache else builder


def _check_faults(catalog: Catalog, skipped: Sequence[Skipped], recipe: Recipe) -> None:
    """A named shard that is absent counts as an average one's samples. A folder's gap may be meant, so it is one."""
    faults = {path: f"{path}: {reason}" for path, reason in skipped if kind_of(reason) in (*FAULTS, MISSING_SHARD)}
    gaps = absent = 0
    for number, index in enumerate(catalog.indexes):
        paths = (catalog.label(number, path) for path, reason in index.skipped if reason == MISSING_SHARD)
        if count := sum(path in faults for path in paths):
            present = len(index.fetcher.reader.shards)
            gaps, absent = gaps + count, absent + count * -(-len(index) // present)
    bad = len(faults) - gaps + absent
    recipe.errors.enforce(faults, bad, max(bad, catalog.starts[-1] + absent), bad)


def _listed(given: Any, recipe: Recipe) -> list[tuple[Source, Index | None]]:
    """Each source, with its index if that came with it."""
    is_mix = isinstance(given, (list, tuple)) and not (given and isinstance(given[0], Mapping))
    sources = [each if isinstance(each, Source) else Source(each) for each in (given if is_mix else [given])]
    if not sources:
        raise SettingError("the list of sources is empty")
    if len({each.weight is None for each in sources}) > 1:
        raise SettingError("give every source a weight, or none of them")
    listed: list[tuple[Source, Index | None]] = []
    for source in sources:
        if is_config(source):
            listed += read_config(source, recipe.captions or Captions(), recipe.crop, recipe.batch_size)
        else:
            listed.append((source, None))
    return listed


def _opened(source: Source, found: Index | None, recipe: Recipe) -> tuple[Index, Captions]:
    # Latents often come without text, unless the user has said where it is or what to do with it.
    wants_text = bool(source.pictures or source.text or source.caption or recipe.encoders)
    rules = source.captions or recipe.captions or Captions(missing="skip" if wants_text else "empty")
    if source.caption == "":
        rules = dataclasses.replace(rules, missing="empty")
    if found is not None:
        return open_source(source, rules, found=found), rules
    return open_labelled(source, rules, bool(recipe.encoders))


def _check_settings(sources: Sequence[Source], kinds: Mapping[str, str], recipe: Recipe) -> None:
    check_content(sources, kinds, recipe)
    if recipe.cache:
        crops = [each.crop or recipe.crop for each in sources]
        rules = [each.captions or recipe.captions or Captions() for each in sources]
        check_cache(recipe.cache, not sources[0].pictures, crops, rules, recipe.transform is not None)


def _random_builder(source: RandomData, recipe: Recipe) -> Builder:
    for name in ("buckets", "packs", "split", "cache", "exclude"):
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
