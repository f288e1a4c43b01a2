"""For `Source(rows=n)`: gives every bucket samples of every source."""

from __future__ import annotations

import dataclasses
import logging
from typing import Any, Sequence

import numpy as np

from loaders.building.placing import Placed
from loaders.errors import DatasetError, SettingError
from loaders.plan.arrangement import Bucket
from loaders.plan.buckets import misfit
from loaders.plan.shares import count_extras
from loaders.sources.catalog import Catalog
from loaders.sources.source import Source

log = logging.getLogger("loaders")


def rows_of(sources: Sequence[Source], batch_size: int, has_packs: bool) -> tuple[int, ...]:
    """Returns each source's rows of a batch, or nothing if no source has any."""
    rows = tuple(source.rows for source in sources if source.rows)
    if not rows:
        return ()
    if len(rows) < len(sources) or sum(rows) != batch_size:
        given = [source.rows for source in sources]
        raise SettingError(f"give every source its rows, adding up to the batch size of {batch_size}; they are {given}")
    if has_packs:
        raise SettingError("Source.rows fixes a batch's rows, and packs vary them; leave one out")
    if len({repr((source.image_size, source.buckets)) for source in sources}) > 1:
        raise SettingError("with Source.rows, sources share each batch, so they need the same image_size and buckets")
    return rows


def in_first_sources_shapes(placed: list[Placed], shapes: Sequence[Any]) -> list[Placed]:
    """Moves every picture to the nearest bucket that the first source has, since each batch needs rows from that."""
    first_ids = np.unique(placed[0].shape_ids)
    if not len(first_ids):
        return placed
    first_shapes = [shapes[shape_id] for shape_id in first_ids]
    new_ids = first_ids[[_nearest(shape, first_shapes) for shape in shapes]]
    return [Placed(samples, new_ids[shape_ids]) for samples, shape_ids in placed]


def with_parts(buckets: Sequence[Bucket], catalog: Catalog, can_crop: bool) -> list[Bucket]:
    """Returns the buckets, each with a part for every source.

    A bucket that lacks a source borrows its pictures from the nearest bucket that has some.
    """
    by_source = [_parts(buckets, start, stop) for start, stop in zip(catalog.starts, catalog.starts[1:])]
    complete = []
    for index, bucket in enumerate(buckets):
        parts = []
        for table, available in zip(catalog.tables, by_source):
            if index in available:
                parts.append(available[index])
            elif can_crop and available:
                parts.append(_borrowed(list(available.values()), bucket.shape))
            else:
                lack = "sample" if can_crop else f"latent of the shape {bucket.shape[0][1:]}, and none can be cropped"
                raise DatasetError(f"every batch needs rows from {table.root}, but it has no {lack}")
        samples = np.unique(np.concatenate([part.samples for part in parts]))
        complete.append(dataclasses.replace(bucket, samples=samples, parts=tuple(parts)))
    borrowers = [tuple(bucket.shape) for bucket in complete if any(part.is_borrowed for part in bucket.parts)]
    if borrowers:
        log.info("some source has no picture for the buckets %s, so its nearest ones are cropped to fit", borrowers)
    return complete


def _parts(buckets: Sequence[Bucket], start: int, stop: int) -> dict[int, Bucket]:
    """Returns what each bucket holds of the samples from `start` to `stop`, by its index. Empty parts are left out."""
    shares_by_bucket = {}
    for index, bucket in enumerate(buckets):
        shares = tuple(share for share in bucket.shares if start <= share.samples[0] < stop)
        if shares:
            shares_by_bucket[index] = shares
    parts = {}
    for (index, shares), extras in zip(shares_by_bucket.items(), count_extras(list(shares_by_bucket.values()))):
        samples = np.unique(np.concatenate([share.samples for share in shares]))
        parts[index] = Bucket(buckets[index].shape, samples, shares, extras)
    return parts


def _borrowed(parts: Sequence[Bucket], shape: Any) -> Bucket:
    nearest = parts[_nearest(shape, [part.shape for part in parts])]
    return dataclasses.replace(nearest, is_borrowed=True)


def _nearest(shape: Any, shapes: Sequence[Any]) -> int:
    """Returns the index of the shape that is nearest by aspect, and then by area."""
    sizes = np.array(shapes, np.int64)
    target = np.array(shape, np.int64)
    area_gaps = np.abs(sizes.prod(axis=1) - target.prod())
    return int(np.lexsort((area_gaps, misfit(sizes, target)))[0])
