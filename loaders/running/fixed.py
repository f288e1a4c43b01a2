"""The feed of `Loader(fixed=True)`."""

from __future__ import annotations

import dataclasses

from loaders.running.feed import Feed


@dataclasses.dataclass(frozen=True)
class FixedFeed(Feed):
    """A feed whose epochs all repeat the first."""

    repeats_first_epoch: bool = True
