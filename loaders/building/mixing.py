"""Sorts all sources' samples into buckets, each with how often an epoch repeats it."""

from __future__ import annotations

import logging
from fractions import Fraction
from typing import NamedTuple, Sequence

import numpy as np

from loaders.building.placing import Placed, Placer
from loaders.errors import DatasetError
from loaders.plan.arrangement import Bucket, sort_into_buckets
from loaders.sources.source import Source

log = logging.getLogger("loaders")


class _Groups(NamedTuple):
    """One source's items, grouped by how often their dataset repeats them."""

    of_item: np.ndarray
    repeats: list[Fraction]  # of each group
    total: Fraction  # how many items that makes

    @classmethod
    def of(cls, count: int, repeats: np.ndarray | None) -> _Groups:
        if repeats is None:
            return cls(np.zeros(count, np.int32), [Fraction(1)], Fraction(count))
        distinct, of_item, sizes = np.unique(repeats, return_inverse=True, return_counts=True)
        factors = list(map(_as_typed, distinct.tolist()))
        return cls(of_item, factors, Fraction(sum(factor * size for factor, size in zip(factors, sizes.tolist()))))


def mix(placer: Placer, placed: Sequence[Placed], are_packs: bool = False) -> Sequence[Bucket]:
    """Returns the buckets of these items. A dataset's own repeats apply to samples, and not to listed packs."""
    _check_none_is_empty(placer, placed)
    by_source = []
    for table, start, (items, _) in zip(placer.catalog.tables, placer.catalog.starts, placed):
        repeats = None if are_packs or table.repeats is None else table.repeats[items - start]
        by_source.append(_Groups.of(len(items), repeats))

    group_ids = []
    group_repeats: list[Fraction] = []
    for groups, scale in zip(by_source, _scales(placer.sources, by_source)):
        group_ids.append(groups.of_item + len(group_repeats))
        group_repeats += [scale * factor for factor in groups.repeats]

    # The buckets' order must not depend on which shape was met first.
    shapes = sorted(placer.shape_ids, key=placer.buckets.sort_key if placer.buckets else None)
    bucket_of_id = np.argsort([placer.shape_ids[shape] for shape in shapes]).astype(np.int32)
    items = np.concatenate([part.items for part in placed])
    shape_ids = np.concatenate([part.shape_ids for part in placed])
    return sort_into_buckets(items, bucket_of_id[shape_ids], shapes, np.concatenate(group_ids), group_repeats)


def _check_none_is_empty(placer: Placer, placed: Sequence[Placed]) -> None:
    """Warns of each source that the split has left empty, and stops if all are."""
    empty = [source for source, part in zip(placer.sources, placed) if not len(part.items)]
    if len(empty) == len(placed):
        raise DatasetError(f"no sample of any source falls in {placer.recipe.split}")
    if not placer.is_quiet:
        for source in empty:
            log.warning("no sample of %s falls in %s", source.name, placer.recipe.split)


def _scales(sources: Sequence[Source], by_source: Sequence[_Groups]) -> list[Fraction]:
    """Returns what each source's repeats are multiplied by. Weights share out an epoch, and keep its length."""
    if not sources[0].weight:
        return [_as_typed(source.repeats) for source in sources]
    weights = [_as_typed(source.weight if len(groups.of_item) else 0) for source, groups in zip(sources, by_source)]
    items_per_weight = sum(groups.total for groups in by_source) / Fraction(sum(weights))
    return [items_per_weight * weight / (groups.total or 1) for weight, groups in zip(weights, by_source)]


def _as_typed(number: float | None) -> Fraction:
    """Returns a number as its decimals show it, so that 0.1 is exactly a tenth."""
    return Fraction(str(number))
