"""`build()`: puts a pipeline together, from sources and settings."""

from __future__ import annotations

import dataclasses
from typing import Any, Mapping, Sequence

from loaders import native
from loaders.building.arrange import arrange
from loaders.building.entries import check_content, check_entries, kinds_of
from loaders.building.exclusion import check_substitutes, find_excluded
from loaders.building.fields import FieldMaker
from loaders.building.kohya_config import is_config, read_config
from loaders.building.losses import checked_loss
from loaders.building.opening import open_for_loader
from loaders.building.origin import Origin
from loaders.building.placing import Placer
from loaders.building.portions import rows_of
from loaders.building.random_data import random_builder
from loaders.building.recipe import Recipe
from loaders.building.traits import traits_of
from loaders.cache.wrap import check_cache, with_cache
from loaders.errors import SettingError
from loaders.running.budget import DamageLedger, Loss
from loaders.running.builder import Builder
from loaders.running.feed import Feed
from loaders.sources.account import Skipped
from loaders.sources.captions import Captions
from loaders.sources.catalog import Catalog
from loaders.sources.source import PICTURE_KINDS, Source
from loaders.sources.synthetic import RandomData
from loaders.sources.table import SampleTable


def build(data: Any, recipe: Recipe, source: Source | None = None) -> Feed:
    """Returns the feed of a loader's batches.

    `data` is what `Loader` takes as its source. It may also be a sample table that is open already, which `source`
    then describes.
    """
    native.load()
    is_random = isinstance(data, RandomData)
    if is_random:
        builder = random_builder(data, recipe)
        loss = Loss()
    else:
        builder, loss = _file_builder(data, recipe, source)
    feed = Feed(
        builder,
        DamageLedger(recipe.errors, loss, builder.damaged_share),
        recipe.batch_size,
        recipe.shuffle,
        recipe.drop_last,
        recipe.workers,
        recipe.processes,
        recipe.ranks,
        repeats_one_batch=is_random and data.repeats_one_batch,
        traits=traits_of(recipe, builder, has_files=not is_random),
        collate=recipe.collate,
        repeats_first_epoch=recipe.fixed,
    )
    return recipe.device.adapt(feed)


def _file_builder(data: Any, recipe: Recipe, source: Source | None) -> tuple[Builder, Loss]:
    """Returns the builder of a dataset's batches, and what was lost before the first one."""
    # 1. Refuse settings that cannot go together, before any picture is listed.
    is_open = isinstance(data, SampleTable)
    listed = [(source or Source(data.root), data)] if is_open else _list_sources(data, recipe)
    sources = [source for source, _ in listed]
    rows = rows_of(sources, recipe.batch_size, recipe.packs is not None)
    _check_settings(sources, [source.kinds for source in sources], recipe)

    # 2. Open the sources, and check again, since a layout may find more entries than were named.
    if is_open:
        opened = [(data, recipe.captions or Captions())]
    else:
        needs_text = bool(recipe.encoders)
        keeps_sizes = recipe.size is None
        opened = [open_for_loader(source, recipe.captions, needs_text, keeps_sizes, table) for source, table in listed]
    catalog = Catalog([table for table, _ in opened])
    _check_settings(sources, list(map(kinds_of, sources, catalog.tables)), recipe)

    # 3. Arrange their samples, and hold what is lost against the error budget.
    placer = Placer(sources, catalog, recipe)
    arrangement = recipe.arrangement
    if arrangement is None:
        origin = Origin(sources, recipe)
        arrangement = dataclasses.replace(arrange(placer, rows), made_with=origin.settings, origin=origin)
    excluded, excluded_labels = find_excluded(catalog, recipe.exclude)
    loss = checked_loss(sources, catalog, placer.stages, excluded_labels, recipe.errors)

    # 4. Choose the fields, and put the cache around them.
    builder = Builder(
        FieldMaker(placer, arrangement).fields([captions for _, captions in opened]),
        catalog.without_columns(),
        arrangement,
        recipe.substitute,
        recipe.details,
        _skipped_files(placer),
        excluded=excluded,
        substitutes_are_valid=not recipe.fixed,
        dimensions=placer.bucketing.dimensions,
    )
    if excluded:
        check_substitutes(builder)
    recipe.device.check_batches(builder)
    if recipe.cache:
        builder = with_cache(builder, recipe.cache, recipe.device.name, recipe.device.needs_one_shape)
    return builder, loss


def _list_sources(data: Any, recipe: Recipe) -> list[tuple[Source, SampleTable | None]]:
    """Returns each source. Those that a kohya config describes come with their tables."""
    is_list = isinstance(data, (list, tuple))
    holds_records = is_list and len(data) > 0 and isinstance(data[0], Mapping)
    datasets = data if is_list and not holds_records else [data]
    sources = [dataset if isinstance(dataset, Source) else Source(dataset) for dataset in datasets]
    if not sources:
        raise SettingError("the list of sources is empty")
    if len({source.weight is None for source in sources}) > 1:
        raise SettingError("give every source a weight, or none of them")
    listed: list[tuple[Source, SampleTable | None]] = []
    for source in sources:
        if is_config(source):
            listed += read_config(source, recipe.captions or Captions(), recipe.crop, recipe.batch_size)
        else:
            listed.append((source, None))
    return listed


def _check_settings(sources: Sequence[Source], kinds: Sequence[Mapping[str, str]], recipe: Recipe) -> None:
    """Refuses settings that do not suit each other, or the `kinds` of each source's entries."""
    check_entries(sources, kinds)
    check_content(sources, kinds[0], recipe)
    if recipe.cache:
        pictures = [name for name, kind in kinds[0].items() if kind in PICTURE_KINDS]
        crops = list(map(recipe.crop_of, sources))
        captions = [source.captions or recipe.captions or Captions() for source in sources]
        check_cache(recipe.cache, pictures, crops, captions, recipe.transform is not None, bool(sources[0].files))


def _skipped_files(placer: Placer) -> list[Skipped]:
    """Returns the files that were found but are in no bucket, named as reports name them."""
    skipped = []
    for source, table in enumerate(placer.catalog.tables):
        files = [*table.account.skipped, *(file for stage in placer.stages[source] for file in stage.skipped)]
        skipped += [Skipped(placer.catalog.label(source, path), reason) for path, reason in files]
    return skipped
