"""For `Packs(batches=...)`: sorts the batches that the user has listed into buckets."""

from __future__ import annotations

import dataclasses
import logging
from typing import Any, Mapping, Sequence

import numpy as np

from loaders.building.mixing import mix
from loaders.building.placing import TOO_SMALL, Placer
from loaders.errors import DatasetError, SettingError
from loaders.plan.arrangement import Bucket, PackList
from loaders.plan.buckets import misfit
from loaders.sources.account import Skipped
from loaders.sources.pack_list import read_pack_list
from loaders.sources.strings import Strings

log = logging.getLogger("loaders")

_NOTABLE_MISFIT = 1.5


def arrange_listed(placer: Placer, batches: Any) -> tuple[list[Bucket], PackList]:
    """Returns the buckets, whose shares hold packs, and those packs without their unusable samples."""
    has_resolutions = placer.buckets and len(placer.buckets.resolutions or ()) > 1
    if len(placer.sources) > 1 or placer.recipe.split or has_resolutions:
        raise SettingError(
            "Packs.batches fixes the samples of every batch, so it takes one source, one resolution and no split; "
            "Packs(pixels=...) and Packs(tokens=...) work with all of these"
        )
    table = placer.catalog.tables[0]
    listed = read_pack_list(batches, table)
    rows = np.intersect1d(table.usable(), [sample for pack in listed for sample in pack])
    survey = placer.survey(0, rows)
    shapes = dict(zip(survey.rows.tolist(), placer.bucketing.merged(survey.each_shape())))
    readable = ([sample for sample in pack if sample in shapes] for pack in listed)
    packs = list(filter(None, readable))
    placed = placer.assign(0, _pack_shapes(placer, packs, shapes))

    used = {sample for pack in placed.items.tolist() for sample in packs[pack]}
    unlisted = [Skipped(table.names[row], "in no listed pack") for row in np.setdiff1d(table.usable(), rows).tolist()]
    too_small = [Skipped(table.names[row], TOO_SMALL) for row in sorted(shapes.keys() - used)]
    placer.report(0, len(used), survey.skipped + unlisted + too_small)

    pack_list = PackList.of(packs)
    buckets = []
    for bucket in mix(placer, [placed], are_packs=True):
        # Substitutes are drawn from `samples`, which must therefore hold samples and not packs.
        samples = np.unique(np.concatenate([pack_list[pack] for pack in bucket.samples]))
        buckets.append(dataclasses.replace(bucket, samples=samples))
    return buckets, pack_list


def _pack_shapes(placer: Placer, packs: Sequence[list[int]], shapes: Mapping[int, Any]) -> list[Any]:
    """Returns the shape that each pack is bucketed as. For pictures, it is that of the one of median aspect."""
    names = placer.catalog.tables[0].names
    if not placer.bucketing.can_crop:
        _check_one_shape_each(packs, shapes, names)
    if not (placer.bucketing.can_crop and placer.buckets):
        return [shapes[pack[0]] for pack in packs]
    pack_shapes = []
    badly_cropped = []
    for pack in packs:
        sizes = np.array([shapes[sample] for sample in pack])
        by_aspect = np.argsort(sizes[:, 1] / sizes[:, 0], kind="stable")
        median = sizes[by_aspect[len(pack) // 2]]
        misfits = misfit(sizes, median)
        if misfits.max() > _NOTABLE_MISFIT:
            badly_cropped.append(pack[misfits.argmax()])
        pack_shapes.append(median if placer.buckets.enlarge else sizes.min(axis=0))
    if badly_cropped:
        log.warning("Packs.batches mixes shapes, so images such as %s lose much to the crop", names[badly_cropped[0]])
    return pack_shapes


def _check_one_shape_each(packs: Sequence[list[int]], shapes: Mapping[int, Any], names: Strings) -> None:
    for first, *others in packs:
        for other in others:
            if shapes[other] != shapes[first]:
                pair = f"{names[first]} and {names[other]}"
                raise DatasetError(f"Packs.batches puts {pair} in one batch, but they differ in shape")
