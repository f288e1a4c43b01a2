"""Works out the rest of an epoch that was changed, by planning each earlier stretch of it again."""

from __future__ import annotations

from typing import Callable, Sequence

import numpy as np

from loaders.errors import StateError
from loaders.plan.rest import Rest, Seen, rest_of, shape_name
from loaders.plan.steps import Plan, Position
from loaders.resume.numbering import Numbering
from loaders.resume.sets import KnownSet, Sketch
from loaders.resume.state import Stretch
from loaders.sources.catalog import Catalog

Obtain = Callable[[Sketch], KnownSet]


def rest_after(
    earlier: Sequence[Stretch], now: Sketch, whole: Plan, at: Position, catalog: Catalog, obtain: Obtain
) -> Rest:
    """Returns today's `whole` epoch, less what the `earlier` stretches delivered."""
    sketches = [*(stretch.set for stretch in earlier), now]
    if any(sketch.listed_packs for sketch in sketches) and len(set(map(_packed_samples, sketches))) > 1:
        raise StateError(
            "Packs.batches fixes which samples come together, so the list and its dataset must stay as they were"
        )
    packs = len(whole.arrangement.packs or ())
    seen = _seen_in(earlier, at, Numbering(now, catalog), packs, obtain)
    units = packs or catalog.starts[-1]
    for parts in seen.values():
        parts[:] = [part[part < units] for part in parts]  # The others are gone.
    return rest_of(whole, at, seen, units, len(earlier))


def _seen_in(earlier: Sequence[Stretch], at: Position, numbering: Numbering, packs: int, obtain: Obtain) -> Seen:
    """Returns what these stretches delivered, by `numbering`. Listed packs keep their own numbers."""
    seen: Seen = {}
    for changes, stretch in enumerate(earlier):
        if not changes or stretch.set != earlier[changes - 1].set:
            known = obtain(stretch.set)
            numbers = np.arange(packs) if packs else numbering.of(stretch.set, known)
        plan = Plan(known.arrangement, stretch.global_batch, stretch.shuffle, stretch.drop_last, fill_last=False)
        end = at._replace(step=stretch.steps)
        if changes:  # This stretch was itself the rest after the ones before.
            rest = rest_of(plan, at, _renumbered(seen, numbers, max(packs, numbering.count)), len(numbers), changes)
            plan = rest.plan(plan)
            end = end._replace(seed=rest.seed)
        if stretch.steps >= len(plan):
            raise StateError("the state is damaged: it counts more steps than its epoch had")
        for bucket, samples in plan.delivered(end):
            seen.setdefault(shape_name(bucket.shape), []).append(numbers[samples])
    return seen


def _packed_samples(sketch: Sketch) -> tuple[str, str, int]:
    return sketch.listed_packs, sketch.sources[0].blocks, sketch.sources[0].id


def _renumbered(seen: Seen, numbers: np.ndarray, count: int) -> Seen:
    """Returns what was seen of a set, in its own numbers."""
    own = np.full(count, -1, numbers.dtype)
    own[numbers] = np.arange(len(numbers), dtype=numbers.dtype)
    return {shape: [part[part >= 0] for part in map(own.__getitem__, parts)] for shape, parts in seen.items()}
