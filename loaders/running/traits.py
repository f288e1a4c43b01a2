"""`Traits`: the facts about a loader that advice depends on."""

from __future__ import annotations

from typing import NamedTuple


class Traits(NamedTuple):
    has_pictures: bool = False
    has_transform: bool = False
    has_cache: bool = False
    caches_pictures: bool = False
    converts_on_device: bool = False
