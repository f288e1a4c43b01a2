"""Makes the arrangement that plans are drawn from: the split, then buckets, then repeats."""

from __future__ import annotations

import dataclasses
from typing import Any, Sequence

import numpy as np

from loaders.building.listed_packs import arrange_listed
from loaders.building.mixing import mix
from loaders.building.placing import Placer
from loaders.building.portions import in_first_sources_shapes, with_parts
from loaders.checks import non_defaults
from loaders.errors import DatasetError
from loaders.plan.arrangement import Arrangement, Bucket
from loaders.plan.locality import Locality, joined_runs
from loaders.plan.portions import describe_rows
from loaders.sources.catalog import Catalog

_MOST_REPEATED = 100_000_000  # Shuffling so many takes gigabytes.
_MOST_TIMES_REPEATED = 100  # for a dataset that is itself that large


def arrange(placer: Placer, rows: tuple[int, ...] = ()) -> Arrangement:
    """Returns the arrangement of the placer's sources. `rows` are each source's rows of a batch, if those are fixed."""
    packs = placer.recipe.packs
    buckets: Sequence[Bucket]
    if packs and packs.batches is not None:
        buckets, pack_list = arrange_listed(placer, packs.batches)
        locality = None
    else:
        buckets = _buckets_of_samples(placer, rows)
        pack_list = None
        locality = _locality_of(placer.catalog)
    _check_shapes_were_expected(placer, buckets)
    if rows:
        buckets = with_parts(buckets, placer.catalog, placer.bucketing.can_crop)
    arrangement = Arrangement(tuple(buckets), pack_list, _settings(placer, rows), locality, rows)
    if arrangement.size > max(_MOST_REPEATED, _MOST_TIMES_REPEATED * placer.catalog.starts[-1]):
        raise DatasetError(f"with these repeats an epoch would hold {arrangement.size:,} samples; lower them")
    return arrangement


def _buckets_of_samples(placer: Placer, rows: tuple[int, ...]) -> Sequence[Bucket]:
    placed = placer.place_all()
    if rows and placer.bucketing.can_crop:
        placed = in_first_sources_shapes(placed, list(placer.shape_ids))
    buckets = mix(placer, placed)
    packs = placer.recipe.packs
    if not packs:
        return buckets
    packed = []
    for bucket in buckets:
        *_, height, width = 1, *placer.bucketing.dimensions(bucket.shape)  # A sequence counts as one line.
        packed.append(dataclasses.replace(bucket, pack_rows=packs.rows(height, width)))
    return packed


def _check_shapes_were_expected(placer: Placer, buckets: Sequence[Bucket]) -> None:
    """Stops if arrays differ in shape, and the user has not asked for buckets."""
    if len(buckets) < 2 or placer.bucketing.can_crop or placer.buckets:
        return
    examples = []
    for bucket in buckets[:2]:
        _, table, row = placer.catalog.find(int(bucket.samples[0]))
        examples.append(f"{table.first_path(row)}, {placer.bucketing.describe(bucket.shape)},")
    noun = "arrays" if placer.sources[0].files else "latents"
    raise DatasetError(
        f"the {noun} differ in shape, such as {' and '.join(examples)}; buckets=True batches them by shape"
    )


def _settings(placer: Placer, rows: tuple[int, ...]) -> dict[str, Any]:
    """Returns the settings that saved state must match, with None for those that have their defaults."""
    sources = placer.sources
    recipe = placer.recipe
    shares = [source.weight or source.repeats for source in sources]
    sizes = [recipe.size_of(source) for source in sources]
    are_listed = recipe.packs and recipe.packs.batches is not None
    return {
        "image_size": placer.bucketing.size,
        "buckets": placer.buckets and (non_defaults(placer.buckets) or True),
        "packs": "listed" if are_listed else recipe.packs and non_defaults(recipe.packs),
        "split": recipe.split and f"{recipe.split.part} {recipe.split.validation}",
        "weights" if sources[0].weight else "repeats": shares if set(shares) != {1} else None,
        "rows": describe_rows(rows),
        "sources' sizes": sizes if len(set(sizes)) > 1 else None,
    }


def _locality_of(catalog: Catalog) -> Locality | None:
    """Returns which samples lie together in shards, or None if there are no shards."""
    window = max(table.reader.window for table in catalog.tables)
    if not window:
        return None
    # A loose file is a run of its own.
    runs = [table.reader.runs if table.reader.window else np.arange(len(table)) for table in catalog.tables]
    return Locality(joined_runs(runs), window)
