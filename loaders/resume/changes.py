"""Works out the rest of an epoch that was changed, by planning each earlier stretch of it again."""

from __future__ import annotations

from typing import Callable, Sequence

import numpy as np

from loaders.errors import StateError
from loaders.plan.rest import Rest, Seen, rest_of, shape_name
from loaders.plan.steps import Plan, Position
from loaders.resume.numbering import Numbering
from loaders.resume.sets import KnownSet, SetDescription
from loaders.resume.state import Stretch
from loaders.sources.catalog import Catalog

Obtain = Callable[[SetDescription], KnownSet]


def rest_after(
    earlier: Sequence[Stretch], now: SetDescription, whole: Plan, at: Position, catalog: Catalog, obtain: Obtain
) -> Rest:
    """Returns today's `whole` epoch, less what the `earlier` stretches delivered."""
    sets = [*(stretch.set for stretch in earlier), now]
    has_listed_packs = any(description.listed_packs for description in sets)
    if has_listed_packs and len(set(map(_packed_samples, sets))) > 1:
        raise StateError(
            "Packs.batches fixes which samples come together, so the list and its dataset must stay as they were"
        )
    packs = len(whole.arrangement.packs or ())  # With listed packs, it is these that are seen, and not samples.
    seen = _seen_in(earlier, at, Numbering(now, catalog), packs, obtain)
    units = packs or catalog.starts[-1]
    for parts in seen.values():
        parts[:] = [part[part < units] for part in parts]  # The others are gone.
    return rest_of(whole, at, seen, units, len(earlier))


def _seen_in(earlier: Sequence[Stretch], at: Position, numbering: Numbering, packs: int, obtain: Obtain) -> Seen:
    """Returns what these stretches delivered, by `numbering`. Listed packs keep their indices."""
    seen: Seen = {}
    last_set = None
    for changes, stretch in enumerate(earlier):
        if stretch.set != last_set:
            last_set = stretch.set
            known = obtain(stretch.set)
            numbers = np.arange(packs) if packs else numbering.of(stretch.set, known)
        plan = Plan(known.arrangement, stretch.global_batch, stretch.shuffle, stretch.drop_last, fill_last=False)
        end = at._replace(step=stretch.steps)
        if changes:  # This stretch was itself the rest after the ones before.
            seen_of_set = _within_set(seen, numbers, max(packs, numbering.count))
            rest = rest_of(plan, at, seen_of_set, len(numbers), changes)
            plan = rest.plan(plan)
            end = end._replace(seed=rest.seed)
        if stretch.steps >= len(plan):
            raise StateError("the state is damaged: it counts more steps than its epoch had")
        for bucket, samples in plan.delivered(end):
            seen.setdefault(shape_name(bucket.shape), []).append(numbers[samples])
    return seen


def _packed_samples(description: SetDescription) -> tuple[str, str, int]:
    """Returns what is the same for two sets if their listed packs hold the same samples."""
    source = description.sources[0]  # A list of packs needs a lone source.
    return description.listed_packs, source.blocks, source.id


def _within_set(seen: Seen, numbers: np.ndarray, count: int) -> Seen:
    """Returns what was seen of one set, by its samples' indices in that set.

    `numbers` has the number of each of those samples, and `count` is above all numbers.
    """
    index_of_number = np.full(count, -1, numbers.dtype)
    index_of_number[numbers] = np.arange(len(numbers), dtype=numbers.dtype)
    within: Seen = {}
    for shape, parts in seen.items():
        as_indices = (index_of_number[part] for part in parts)
        within[shape] = [indices[indices >= 0] for indices in as_indices]
    return within
