"""`build()`: sources and settings -> a feed. Settings that cannot go together are refused before any file is read."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from loaders import native
from loaders.building.arrange import Arranger
from loaders.building.entries import check_content, check_entries, kinds_of
from loaders.building.exclusion import check_substitutes, find_excluded
from loaders.building.fields import FieldMaker
from loaders.building.kohya_config import is_config, read_config
from loaders.building.losses import checked_loss
from loaders.building.opening import open_for_loader
from loaders.building.portions import rows_of
from loaders.building.recipe import Recipe
from loaders.building.traits import traits_of
from loaders.cache.wrap import check_cache, with_cache
from loaders.checks import MAX_TEXT_LEN, whole_number
from loaders.errors import SettingError
from loaders.fields.generated import Generated, RandomText
from loaders.plan.arrangement import Arrangement
from loaders.running.budget import DamageLedger, Loss
from loaders.running.builder import Builder
from loaders.running.feed import Feed
from loaders.running.fixed import FixedFeed
from loaders.sources.account import Skipped
from loaders.sources.captions import Captions
from loaders.sources.catalog import Catalog
from loaders.sources.source import Source
from loaders.sources.synthetic import RandomData
from loaders.sources.table import SampleTable
from loaders.tokenizers.encoder import USUAL_LENGTH


def build(given: Any, recipe: Recipe, described: Source | None = None) -> Feed:
    """`given` is what `Loader` takes as its source, or a sample table that is open already, as `described`."""
    native.load()
    if isinstance(given, RandomData):
        builder, loss = _random_builder(given, recipe), Loss()
    else:
        builder, loss = _file_builder(given, recipe, described)
    feed = (FixedFeed if recipe.fixed else Feed)(
        builder,
        DamageLedger(recipe.errors, loss, builder.damaged_share),
        recipe.batch_size,
        recipe.shuffle,
        recipe.drop_last,
        recipe.workers,
        recipe.processes,
        recipe.ranks,
        repeats_one_batch=getattr(given, "repeats_one_batch", False),
        traits=traits_of(recipe, builder, not isinstance(given, RandomData)),
        collate=recipe.collate,
    )
    return recipe.device.adapt(feed)


def _file_builder(given: Any, recipe: Recipe, described: Source | None) -> tuple[Builder, Loss]:
    """Also returns what was lost before the first batch."""
    is_open = isinstance(given, SampleTable)
    listed = [(described or Source(given.root), given)] if is_open else _listed(given, recipe)
    sources = [source for source, _ in listed]
    rows = rows_of(sources, recipe.batch_size, recipe.packs is not None)
    check_entries(sources, [each.kinds for each in sources])
    _check_settings(sources, sources[0].kinds, recipe)

    if is_open:
        opened = [(given, recipe.captions or Captions())]
    else:
        needs = recipe.captions, bool(recipe.encoders), recipe.size is None
        opened = [open_for_loader(source, *needs, table) for source, table in listed]
    catalog = Catalog([table for table, _ in opened])
    kinds = list(map(kinds_of, sources, catalog.tables))
    check_entries(sources, kinds)
    _check_settings(sources, kinds[0], recipe)

    arranger = Arranger(sources, catalog, recipe, rows)
    arrangement = recipe.arrangement or arranger.arrange()
    excluded, labels = find_excluded(catalog, recipe.exclude)
    loss = checked_loss(sources, catalog, arranger.stages, labels, recipe.errors)
    skipped = [
        Skipped(catalog.label(number, path), reason)
        for number, table in enumerate(catalog.tables)
        for skipped in (table.account.skipped, *(stage.skipped for stage in arranger.stages[number]))
        for path, reason in skipped
    ]

    fields = FieldMaker(arranger, arrangement).fields([own for _, own in opened])
    builder = Builder(
        fields,
        catalog.without_columns(),
        arrangement,
        recipe.substitute,
        recipe.details,
        skipped,
        excluded=excluded,
        substitutes_are_valid=not recipe.fixed,
        dimensions=arranger.bucketing.dimensions,
    )
    if excluded:
        check_substitutes(builder)
    recipe.device.check_batches(builder)
    if recipe.cache:
        builder = with_cache(builder, recipe.cache, recipe.device.name, recipe.device.needs_one_shape)
    return builder, loss


def _listed(given: Any, recipe: Recipe) -> list[tuple[Source, SampleTable | None]]:
    """Each source, with its table if that came with it."""
    is_mix = isinstance(given, (list, tuple)) and not (given and isinstance(given[0], Mapping))
    sources = [each if isinstance(each, Source) else Source(each) for each in (given if is_mix else [given])]
    if not sources:
        raise SettingError("the list of sources is empty")
    if len({each.weight is None for each in sources}) > 1:
        raise SettingError("give every source a weight, or none of them")
    listed: list[tuple[Source, SampleTable | None]] = []
    for source in sources:
        if is_config(source):
            listed += read_config(source, recipe.captions or Captions(), recipe.crop, recipe.batch_size)
        else:
            listed.append((source, None))
    return listed


def _check_settings(sources: Sequence[Source], kinds: Mapping[str, str], recipe: Recipe) -> None:
    check_content(sources, kinds, recipe)
    if recipe.cache:
        crops = [each.crop or recipe.crop for each in sources]
        rules = [each.captions or recipe.captions or Captions() for each in sources]
        check_cache(
            recipe.cache,
            [name for name, kind in kinds.items() if kind != "latent"],
            crops,
            rules,
            recipe.transform is not None,
        )


def _random_builder(source: RandomData, recipe: Recipe) -> Builder:
    for name in ("buckets", "packs", "split", "cache", "exclude"):
        if getattr(recipe, name):
            raise SettingError(f"{source.label} data has no files and one shape, so {name} cannot apply to it")
    if recipe.size is None or recipe.pads_to_longest:
        name = "image_size=None" if recipe.size is None else 'text_len="longest"'
        raise SettingError(f"{source.label} data has one shape, so {name} cannot apply to it")
    texts = {}
    if source.vocab_size and not recipe.encoders:
        length = USUAL_LENGTH if recipe.text_len is None else recipe.text_len
        texts[""] = RandomText(whole_number("text_len", length, limit=MAX_TEXT_LEN), source.vocab_size)
    for name, encoder in recipe.encoders.items():
        vocab_size = source.vocab_size or encoder.vocab_size
        if not vocab_size:
            raise SettingError(f"the tokenizer has no vocab_size; pass one to {type(source).__name__}")
        texts[name] = RandomText(encoder.length, vocab_size)
    field = Generated(source, recipe.size, recipe.pixels, texts, recipe.details)
    arrangement = Arrangement.plain(len(source), recipe.size)
    return Builder([field], Catalog([source.table()]), arrangement, details=recipe.details)
