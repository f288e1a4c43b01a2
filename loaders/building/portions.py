"""For `Source(rows=n)`: gives every bucket samples of every source."""

from __future__ import annotations

import dataclasses
import logging
from typing import Any, Sequence

import numpy as np

from loaders.errors import DatasetError, SettingError
from loaders.plan.arrangement import Bucket
from loaders.plan.buckets import misfit
from loaders.plan.shares import count_extras
from loaders.sources.catalog import Catalog
from loaders.sources.source import Source

log = logging.getLogger("loaders")


def rows_of(sources: Sequence[Source], batch_size: int, has_packs: bool) -> tuple[int, ...]:
    rows = tuple(each.rows for each in sources if each.rows)
    if rows and (len(rows) < len(sources) or sum(rows) != batch_size):
        given = [each.rows for each in sources]
        raise SettingError(f"give every source its rows, adding up to the batch size of {batch_size}; they are {given}")
    if rows and has_packs:
        raise SettingError("Source.rows fixes a batch's rows, and packs vary them; leave one out")
    if rows and len({repr((each.image_size, each.buckets)) for each in sources}) > 1:
        raise SettingError("with Source.rows, sources share each batch, so they need the same image_size and buckets")
    return rows


def nearest_shape(shape: Any, shapes: Sequence[Any]) -> int:
    """By aspect, and then by area."""
    sizes, wanted = np.array(shapes, np.int64), np.array(shape, np.int64)
    return int(np.lexsort((np.abs(sizes.prod(axis=1) - wanted.prod()), misfit(sizes, wanted)))[0])


def with_parts(buckets: Sequence[Bucket], catalog: Catalog, can_crop: bool) -> list[Bucket]:
    """A bucket that lacks a source borrows its pictures from the nearest that has some."""
    by_source = [_parts(buckets, start, stop) for start, stop in zip(catalog.starts, catalog.starts[1:])]
    complete = []
    for number, bucket in enumerate(buckets):
        parts = []
        for source, own in enumerate(by_source):
            if not own or not (can_crop or number in own):
                cause = (
                    "no sample"
                    if can_crop
                    else f"no latent of the shape {bucket.shape[0][1:]}, and none can be cropped"
                )
                raise DatasetError(f"every batch needs rows from {catalog.tables[source].root}, but it has {cause}")
            lender = (
                number
                if number in own
                else list(own)[nearest_shape(bucket.shape, [each.shape for each in own.values()])]
            )
            parts.append(dataclasses.replace(own[lender], is_borrowed=lender != number))
        samples = np.unique(np.concatenate([part.samples for part in parts]))
        complete.append(dataclasses.replace(bucket, samples=samples, parts=tuple(parts)))
    if short := [bucket.shape for bucket in complete if any(part.is_borrowed for part in bucket.parts)]:
        log.info(
            "some source has no picture for the buckets %s, so its nearest ones are cropped to fit",
            list(map(tuple, short)),
        )
    return complete


def _parts(buckets: Sequence[Bucket], start: int, stop: int) -> dict[int, Bucket]:
    """Bucket number -> what it holds of one source."""
    shares = {
        number: own
        for number, bucket in enumerate(buckets)
        if (own := tuple(share for share in bucket.shares if start <= share.samples[0] < stop))
    }
    return {
        number: Bucket(buckets[number].shape, np.unique(np.concatenate([each.samples for each in own])), own, extras)
        for (number, own), extras in zip(shares.items(), count_extras(list(shares.values())))
    }
