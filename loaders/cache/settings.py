"""`Cache`: where prepared data is kept, how much of it, and what is prepared."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from loaders.cache.encoder import Encoder
from loaders.checks import byte_count, instance, switch, whole_number
from loaders.errors import SettingError

_MOST_VARIANTS = 10_000


@dataclass(frozen=True)
class Cache:
    """Loaders with any settings or datasets can share a folder.

    budget: the most that the whole folder may hold, in bytes or as text such as "200GB". The default is half of the
        disk's room. What does not fit is prepared each time, as without a cache.
    latents: its results are kept and delivered instead of the pixels.
    embeddings: its results for each caption are kept and delivered too.
    pixels: False keeps embeddings alone, as a loader with a transform must.
    variants: lets encoders go with random crops or varying captions, by keeping so many fixed draws of each.
    """

    folder: str | os.PathLike[str]
    budget: int | str | None = None
    latents: Encoder | None = None
    embeddings: Encoder | None = None
    pixels: bool = True
    variants: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.folder, (str, os.PathLike)) or not os.fspath(self.folder):
            raise SettingError(f"cache must be the path of a folder or a loaders.Cache, not {self.folder!r}")
        if self.budget is not None:
            object.__setattr__(self, "budget", byte_count("Cache.budget", self.budget))
        for name in ("latents", "embeddings"):
            if getattr(self, name) is not None:
                instance(f"Cache.{name}", getattr(self, name), Encoder)
        if self.variants is not None:
            object.__setattr__(self, "variants", whole_number("Cache.variants", self.variants, 1, _MOST_VARIANTS))
            if not (self.latents or self.embeddings):
                raise SettingError("Cache.variants is for latents and embeddings; cached pixels serve any crop")
        if not (switch("Cache.pixels", self.pixels) or self.latents or self.embeddings):
            raise SettingError("with pixels=False and no encoder, the cache would keep nothing")

    @classmethod
    def parse(cls, value: Any) -> Cache | None:
        return value if value is None or isinstance(value, Cache) else cls(value)
