"""`Traits`: the facts about a loader that advice depends on."""

from __future__ import annotations

from typing import NamedTuple


class Traits(NamedTuple):
    """What a loader has and could have, so that the report's advice fits it."""

    has_files: bool = False  # Its data is neither generated nor synthetic.
    has_transform: bool = False
    has_collate_fn: bool = False
    has_cache: bool = False
    picture_cache: str | None = None  # the folder that keeps its pixels or latents
    could_cache_pictures: bool = False  # It decodes them in every epoch, and would take a cache for them.
    could_send_bytes: bool = False  # Its workers write floats, and would write a quarter as much as uint8.
    fetches_ahead: bool = False  # Remote shards are fetched by threads that are not its workers.
