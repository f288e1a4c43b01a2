"""`Loader(fixed=True)`: epochs are counted as usual, but each repeats the first."""

from __future__ import annotations

import dataclasses
from typing import Any, Iterator

from loaders.plan.steps import Position, Slots
from loaders.running.feed import Feed


class FixedFeed(Feed):
    def fingerprint(self) -> dict[str, Any]:
        return {**super().fingerprint(), "fixed": True}

    def slots(self, start: Position) -> Iterator[Slots]:
        # Prefetch still needs to know where one pass ends and the next begins.
        return (dataclasses.replace(slots, epoch=start.epoch) for slots in super().slots(start._replace(epoch=0)))
