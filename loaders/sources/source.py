"""`Source`: where one dataset is, which files make a sample, and its part in a mix."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Mapping, Sequence, Union

from loaders.checks import instance, number, switch
from loaders.errors import DatasetError, SettingError
from loaders.sources.captions import Captions
from loaders.sources.folder import open_folder
from loaders.sources.index import Index
from loaders.sources.listing import IMAGE_EXTENSIONS, LATENT_EXTENSIONS, existing_folder
from loaders.sources.manifest import open_manifest
from loaders.sources.pairing import UNCAPTIONED_HINT
from loaders.sources.parallel import open_parallel
from loaders.sources.table import Table

Places = Union[str, Sequence[str], Mapping[str, str], None]

_MANIFEST_ENDINGS = (".jsonl", ".ndjson", ".json")
_USUAL_FILE_COLUMNS = ("image", "file_name", "image_file", "image_path", "path", "file")
_USUAL_TEXT_COLUMNS = ("caption", "captions", "text", "prompt", "instruction")


@dataclass(frozen=True)
class Source:
    """`path` is a folder or a JSON Lines file. A place, below, is one of its subfolders or columns.

    images, masks, latents: one place, delivered as "image", "mask" or "latent"; a list of places, delivered under
        their own names; or a dict of name -> place. The first image decides a sample's key, bucket and crop.
    text: the captions' place.
    root: where a JSON Lines file's relative paths start. The default is the file's folder.
    captions: rules for this source, instead of the loader's.
    repeats: how often an epoch holds each sample. 2.5 is everything twice, and a fresh half.
    weight: this source's share of a mix, relative to the others' weights.
    preload: read and check all latents at construction, and keep them in memory.
    """

    path: str | os.PathLike[str]
    images: Places = None
    masks: Places = None
    latents: Places = None
    text: str | None = None
    root: str | os.PathLike[str] | None = None
    captions: Captions | None = None
    repeats: float = 1.0
    weight: float | None = None
    preload: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.path, (str, os.PathLike)) or not os.fspath(self.path):
            raise SettingError(f"a source must be the path of a folder or a JSON Lines file, not {self.path!r}")
        for name in ("repeats", "weight") if self.weight is not None else ("repeats",):
            object.__setattr__(self, name, number(f"Source.{name}", getattr(self, name), 0))
            if not getattr(self, name):
                raise SettingError(f"Source.{name} must be above 0; to leave {os.fspath(self.path)} out, remove it")
        if self.weight is not None and self.repeats != 1:
            raise SettingError("Source.weight and Source.repeats both say how often samples come; set only one")
        if self.captions is not None:
            instance("Source.captions", self.captions, Captions)
        if self.text is not None and not isinstance(self.text, str):
            raise SettingError(f"Source.text must name a subfolder or column, not {self.text!r}")
        if self.latents is not None and (self.images, self.masks) != (None, None):
            raise SettingError("a Source holds either latents, or images and masks")
        if switch("Source.preload", self.preload) and self.latents is None:
            raise SettingError("Source.preload applies to latents only")
        if len(self.kinds) < sum(map(len, self._places.values())):
            raise SettingError("Source.images and Source.masks use the same name twice")

    @cached_property
    def kinds(self) -> dict[str, str]:
        """Batch entry -> "image", "mask" or "latent"."""
        return {name: kind for kind, places in self._places.items() for name in places}

    def open(self, captions: Captions) -> Index:
        path = os.path.expanduser(self.path)
        places = {name: place for places in self._places.values() for name, place in places.items()}
        keep_uncaptioned = captions.missing == "empty"
        if not os.path.isdir(path) and path.lower().endswith(_MANIFEST_ENDINGS):
            return self._open_table(Table(path), places, keep_uncaptioned)
        if os.path.isfile(path):
            raise DatasetError(f"{path} is not a folder or a JSON Lines file (.jsonl)")
        if self.root is not None:
            raise SettingError(f"Source.root applies to JSON Lines files, but {path} is a folder")
        if places == {"image": ""} and self.text is None:
            return open_folder(path, keep_uncaptioned)
        subfolders = {name: os.path.normpath(place) for name, place in places.items()}
        extensions = IMAGE_EXTENSIONS if self.latents is None else LATENT_EXTENSIONS
        return open_parallel(path, subfolders, extensions, self.text and os.path.normpath(self.text), keep_uncaptioned)

    def _open_table(self, table: Table, places: dict[str, str], keep_uncaptioned: bool) -> Index:
        columns = {name: place or table.usual_column(_USUAL_FILE_COLUMNS, "images=") for name, place in places.items()}
        text = self.text or table.usual_column(_USUAL_TEXT_COLUMNS, "text=")
        among = f"{table.path}: none of the columns {list(table.columns)} has a usual name for"
        if None in columns.values():
            raise DatasetError(f"{among} images; choose with Source(path, images=...)")
        if text is None and not keep_uncaptioned:
            raise DatasetError(f"{among} captions; choose with Source(path, text=...){UNCAPTIONED_HINT}")
        root = os.path.dirname(table.path) if self.root is None else existing_folder(self.root)
        return open_manifest(
            table, {name: str(column) for name, column in columns.items()}, text, root, keep_uncaptioned
        )

    @property
    def _places(self) -> dict[str, dict[str, str]]:
        """By kind. The place "" is to be inferred."""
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
