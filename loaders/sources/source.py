"""`Source`: where one dataset is, which files make a sample, and its part in a mix."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Mapping, Sequence, Union

from loaders.checks import instance, number, one_of, switch
from loaders.errors import SettingError
from loaders.sources.captions import Captions
from loaders.sources.detect import LAYOUTS
from loaders.sources.layouts.custom import ReadRecords
from loaders.sources.shards.settings import Shards
from loaders.storage.urls import without_secrets

Places = Union[str, Sequence[str], Mapping[str, str], None]


@dataclass(frozen=True)
class Source:
    """`path` is a folder, a manifest, or shards' glob or URL. A place, below, is a subfolder, column or tar ending.

    images, masks, latents: one place, delivered as "image", "mask" or "latent"; a list of places, delivered under
        their own names; or a dict of name -> place. The first image decides a sample's key, bucket and crop.
    text: the captions' place.
    layout: the name of one, instead of detecting it; or your own function from `path` to records.
    root: where a manifest's relative paths start. The default is the file's folder.
    captions: rules for this source, instead of the loader's.
    repeats: how often an epoch holds each sample. 2.5 is everything twice, and a fresh half.
    weight: this source's share of a mix, relative to the others' weights.
    preload: read and check all latents at construction, and keep them in memory.
    shards: filters and storage settings, for tar and Parquet shards.
    columns: further entries from a table's columns: a list, or a dict of name -> column. Dots name nested ones.
    """

    path: str | os.PathLike[str]
    images: Places = None
    masks: Places = None
    latents: Places = None
    text: str | None = None
    layout: str | ReadRecords | None = None
    root: str | os.PathLike[str] | None = None
    captions: Captions | None = None
    repeats: float = 1.0
    weight: float | None = None
    preload: bool = False
    shards: Shards = Shards()
    columns: Places = None

    def __post_init__(self) -> None:
        if not isinstance(self.path, (str, os.PathLike)) or not os.fspath(self.path):
            raise SettingError(f"a source must be the path of a folder or a manifest, not {self.path!r}")
        for name in ("repeats", "weight") if self.weight is not None else ("repeats",):
            object.__setattr__(self, name, number(f"Source.{name}", getattr(self, name), 0))
            if not getattr(self, name):
                raise SettingError(f"Source.{name} must be above 0; to leave {self.name} out, remove it")
        if self.weight is not None and self.repeats != 1:
            raise SettingError("Source.weight and Source.repeats both say how often samples come; set only one")
        if self.layout is not None and not callable(self.layout):
            one_of("layout", self.layout, LAYOUTS)
        instance("Source.shards", self.shards, Shards)
        if self.captions is not None:
            instance("Source.captions", self.captions, Captions)
        if self.text is not None and not isinstance(self.text, str):
            raise SettingError(f"Source.text must name a subfolder or column, not {self.text!r}")
        if self.latents is not None and (self.images, self.masks) != (None, None):
            raise SettingError("a Source holds either latents, or images and masks")
        if switch("Source.preload", self.preload) and self.latents is None:
            raise SettingError("Source.preload applies to latents only")
        self.columns_by_name  # noqa: B018 (it refuses a bad value)
        if len(self.kinds) < sum(map(len, self.places_by_kind.values())):
            raise SettingError("Source.images and Source.masks use the same name twice")

    def __repr__(self) -> str:
        return f"Source({self.name!r}, ...)"

    @property
    def name(self) -> str:
        """The path, fit to be shown."""
        return without_secrets(os.fspath(self.path))

    @cached_property
    def kinds(self) -> dict[str, str]:
        """Batch entry -> "image", "mask" or "latent"."""
        return {name: kind for kind, places in self.places_by_kind.items() for name in places}

    @cached_property
    def columns_by_name(self) -> dict[str, str]:
        columns = [self.columns] if isinstance(self.columns, str) else self.columns
        return _named("column", columns) if columns else {}

    @property
    def places_by_kind(self) -> dict[str, dict[str, str]]:
        """The place "" is to be inferred."""
        if self.latents is not None:
            return {"latent": _named("latent", self.latents)}
        images = {"image": ""} if self.images is None else _named("image", self.images)
        return {"image": images, "mask": {} if self.masks is None else _named("mask", self.masks)}


def _named(kind: str, places: Any) -> dict[str, str]:
    pairs: Any = [(kind, places)]
    if isinstance(places, Mapping):
        pairs = list(places.items())
    elif isinstance(places, (list, tuple)):
        pairs = [(place, place) for place in places]
    texts = all(
        name and isinstance(name, str) and place and isinstance(place, (str, os.PathLike)) for name, place in pairs
    )
    if not pairs or not texts or len(dict(pairs)) < len(pairs):
        raise SettingError(
            f"Source.{kind}s must be a subfolder or column, a list of different ones, or a dict of name -> one of "
            f"them, not {places!r}"
        )
    return {name: os.fspath(place) for name, place in pairs}
