"""`Shards`: which samples of a sharded dataset to use, and how to reach them."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass, field
from typing import Any, Mapping

import numpy as np

from loaders.checks import byte_count, instance, number, whole_number
from loaders.errors import SettingError

CHOICES = (list, set, frozenset)  # the types of a condition that lists the allowed values
_BOUNDS = (int, float, np.number, type(None))


def check_conditions(name: str, conditions: Any) -> None:
    """Checks a `where` dict, whose conditions are each a range, a list of allowed values, or one value."""
    instance(name, conditions, Mapping, "a dict")
    for column, rule in conditions.items():
        if not (isinstance(column, str) and _is_valid(rule)):
            raise SettingError(
                f"{name}[{column!r}] must be (low, high), a list of allowed values or one value, not {rule!r}"
            )


def values_in(rule: Any) -> list[Any]:
    """Returns the two bounds of a condition's range, or the values that it allows."""
    return list(rule) if isinstance(rule, (*CHOICES, tuple)) else [rule]


def _is_valid(rule: Any) -> bool:
    if isinstance(rule, tuple):
        return len(rule) == 2 and all(isinstance(bound, _BOUNDS) for bound in rule)
    return all(isinstance(value, (*_BOUNDS, str)) for value in values_in(rule))


@dataclass(frozen=True)
class Shards:
    """Which samples of tar or Parquet shards to use and how to reach them, for `Source(shards=...)`.

    The first four arguments choose samples and captions before training starts, so `len(loader)` is exact. The rest
    change no sample, though `window` changes their order.

    Args:
        min_side: Keeps pictures whose shorter side has at least this many pixels.
        max_aspect: Keeps pictures whose longer side is at most this many times the shorter.
        where: The samples to keep, as a dict of metadata column -> condition. A condition is a (low, high) tuple with
            None for no bound, a list of allowed values, or one value.
        captions: The path of a table with a `key` column and captions, which replace the shards' own. Samples that it
            lacks keep theirs.
        window: The number of samples that are being shuffled together at any time, over all ranks. Raise it for small
            batches from shards that are sorted by content.
        index: The folder for the list of the shards' samples, which is made once, by reading every shard. The default
            is in the user's cache folder. On several hosts, choose a shared one.
        storage: Options for fsspec, such as an endpoint or keys.
        spool: The folder of each rank's temporary copy of what it fetches from remote or Parquet shards. The default is
            the system's temporary folder.
        spool_size: The most that this copy holds, in bytes or as text.
        ray: The address of a Ray cluster to make the index on, or "auto".

    Example:
        ```python
        from loaders import Loader, Shards, Source

        source = Source("shards/*.tar", shards=Shards(min_side=256, max_aspect=2))
        for batch in Loader(source, 8):
            assert batch["original_size"].min() >= 256
        ```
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
        store = functools.partial(object.__setattr__, self)  # The class is frozen.
        store("min_side", whole_number("Shards.min_side", self.min_side, 0))
        if self.max_aspect is not None:
            store("max_aspect", number("Shards.max_aspect", self.max_aspect, 1))
        store("window", whole_number("Shards.window", self.window))
        store("spool_size", byte_count("Shards.spool_size", self.spool_size))
        for name in ("captions", "index", "spool", "ray"):
            instance(f"Shards.{name}", getattr(self, name), (str, os.PathLike, type(None)), "a path or a name")
        instance("Shards.storage", self.storage, Mapping, "a dict")
        check_conditions("Shards.where", self.where)

    @property
    def chooses_samples(self) -> bool:
        """Whether any of the settings that choose samples and captions is set."""
        return bool(self.min_side or self.max_aspect or self.where or self.captions)
