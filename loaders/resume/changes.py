"""Works out the rest of an epoch that was changed, by planning each earlier stretch of it again."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np

from loaders.errors import StateError
from loaders.plan.rest import Rest, Seen, rest_of, shape_name
from loaders.plan.steps import Plan, Position
from loaders.resume.earlier_sets import EarlierSets
from loaders.resume.matching import Numbering, check_keys_last
from loaders.resume.sets import Sketch
from loaders.sources.catalog import Catalog


class Stretch(NamedTuple):
    """The steps of an epoch between two changes."""

    set: Sketch
    global_batch: int
    shuffle: bool
    drop_last: bool
    steps: int


def rest_after(
    earlier: Sequence[Stretch], now: Sketch, whole: Plan, at: Position, catalog: Catalog, sets: EarlierSets
) -> tuple[Rest, int]:
    """Also returns how many of the rows that were delivered hold samples that are gone."""
    sketches = [*(stretch.set for stretch in earlier), now]
    check_keys_last(sketches)
    if any(sketch.listed_packs for sketch in sketches) and len(set(map(_packed_samples, sketches))) > 1:
        raise StateError(
            "Packs.batches fixes which samples come together, so the list and its dataset must stay as they were"
        )
    packs = len(whole.arrangement.packs or ())
    numbering = Numbering(now, catalog)
    seen: Seen = {}
    for changes, stretch in enumerate(earlier):
        if not changes or stretch.set != earlier[changes - 1].set:
            known = sets.recover(stretch.set, now)
            numbers = np.arange(packs) if packs else numbering.of(stretch.set, known)
        plan = Plan(
            known.arrangement, stretch.global_batch, stretch.shuffle, stretch.drop_last, False, whole.order_version
        )
        _add_delivered(seen, plan, at._replace(step=stretch.steps), numbers, max(packs, numbering.count), changes)
    del known, numbers, plan, numbering
    units, gone = packs or catalog.starts[-1], 0
    for parts in seen.values():
        gone += sum(int(np.count_nonzero(part >= units)) for part in parts)
        parts[:] = [part[part < units] for part in parts]
    return rest_of(whole, at, seen, units, len(earlier)), gone


def _add_delivered(seen: Seen, plan: Plan, at: Position, numbers: np.ndarray, count: int, changes: int) -> None:
    """Adds a stretch of `at.step` steps. `plan` is its whole epoch, and `numbers` translates its samples."""
    rest = rest_of(plan, at, _renumbered(seen, numbers, count), len(numbers), changes) if changes else None
    if at.step + (rest.start.step if rest else 0) >= len(plan):
        raise StateError("the state is damaged: it counts more steps than its epoch had")
    for bucket, samples in rest.plan(plan).delivered(at._replace(seed=rest.seed)) if rest else plan.delivered(at):
        seen.setdefault(shape_name(bucket.shape), []).append(numbers[samples])


def _packed_samples(sketch: Sketch) -> tuple[str, str, int]:
    return sketch.listed_packs, sketch.sources[0].blocks, sketch.sources[0].id


def _renumbered(seen: Seen, numbers: np.ndarray, count: int) -> Seen:
    """What was seen of a set, in its own numbers."""
    own = np.full(count, -1, numbers.dtype)
    own[numbers] = np.arange(len(numbers), dtype=numbers.dtype)
    return {shape: [part[part >= 0] for part in map(own.__getitem__, parts)] for shape, parts in seen.items()}
