"""Which samples stand in for a damaged one, in the order that they are tried."""

from __future__ import annotations

import itertools
from typing import Iterator

from loaders.engine.content import Content
from loaders.plan.arrangement import Arrangement
from loaders.plan.randomness import substitutes
from loaders.plan.steps import Slots

MAX_SUBSTITUTES = 200


def substitutes_for(
    slots: Slots, row: int, arrangement: Arrangement, content: Content, following: bool
) -> Iterator[int]:
    """With `following`, the samples after this one. Else hashed choices: its bucket's, then other buckets'."""
    sample, buckets = slots.samples.item(row), arrangement.buckets
    own = buckets[slots.bucket]

    def candidates() -> Iterator[int]:
        if following:
            after = int(own.samples.searchsorted(sample, "right"))
            yield from map(int, itertools.chain(own.samples[after:], own.samples[:after]))
            return
        others = [n for n in content.stand_ins(own.shape, [each.shape for each in buckets]) if n != slots.bucket]
        for bucket in (own, *map(buckets.__getitem__, others)):
            yield from map(bucket.samples.item, substitutes(slots.seeds.item(row), len(bucket.samples)))

    return itertools.islice((other for other in candidates() if other != sample), MAX_SUBSTITUTES)
