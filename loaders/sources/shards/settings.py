"""`Shards`: which samples of a sharded dataset to use, and how to reach them."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any, Mapping

from loaders.checks import byte_count, instance, number, whole_number
from loaders.sources.conditions import check_conditions


@dataclass(frozen=True)
class Shards:
    """The first four choose samples and captions. The rest change no sample, though `window` changes their order.

    min_side, max_aspect: the shorter side in pixels, and the longer side over the shorter.
    where: metadata column -> (low, high) with None for no bound, a list of allowed values, or one value.
    captions: a table of keys and captions, which replace the shards' own.
    window: how many samples are being mixed at any time, over all ranks.
    index: the folder for the index. The default is in the user's cache.
    storage: options for fsspec, such as an endpoint or keys.
    spool, spool_size: the folder and the size of each rank's disk cache, for remote and Parquet shards.
    ray: the address of a Ray cluster to build the index on, or "auto".
    """

    min_side: int = 0
    max_aspect: float | None = None
    where: Mapping[str, Any] = field(default_factory=dict, hash=False)
    captions: str | os.PathLike[str] | None = None
    window: int = 4096
    index: str | os.PathLike[str] | None = None
    storage: Mapping[str, Any] = field(default_factory=dict, repr=False, hash=False)
    spool: str | os.PathLike[str] | None = None
    spool_size: int | str = "4GB"
    ray: str | None = None

    def __post_init__(self) -> None:
        checked = {
            "min_side": whole_number("Shards.min_side", self.min_side, 0),
            "max_aspect": None if self.max_aspect is None else number("Shards.max_aspect", self.max_aspect, 1),
            "window": whole_number("Shards.window", self.window),
            "spool_size": byte_count("Shards.spool_size", self.spool_size),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        for name in ("captions", "index", "spool", "ray"):
            instance(f"Shards.{name}", getattr(self, name), (str, os.PathLike, type(None)), "a path or a name")
        instance("Shards.storage", self.storage, Mapping, "a dict")
        check_conditions("Shards.where", self.where)

    @property
    def chooses_samples(self) -> bool:
        return bool(self.min_side or self.max_aspect or self.where or self.captions)
