"""The immutable list of a dataset's samples."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Mapping, NamedTuple

import numpy as np

from loaders.sources.path_column import PathColumn
from loaders.storage.files import MAX_IMAGE_BYTES, read_file


class Skipped(NamedTuple):
    """A file that was found but is not used."""

    path: str
    reason: str


@dataclass(frozen=True)
class Index:
    """Paths have forward slashes, and are relative to `root` unless a manifest made them absolute."""

    root: str
    files: Mapping[str, PathColumn]  # by batch entry; a sample's first file is its key
    captions: PathColumn  # caption files; "" where there is none
    skipped: tuple[Skipped, ...] = ()
    texts: PathColumn | None = None  # for samples with no caption file: a JSON list of variants
    unusable: Mapping[int, Skipped] = field(default_factory=dict)  # kept, because pack lists count every record
    repeats: np.ndarray | None = None
    orientations: Mapping[int, int] = field(default_factory=dict)  # EXIF values that were kept apart from the images
    layout: str = "sidecar"
    lines: str = "random"  # what the layout's own tool does with a caption file of several lines
    notes: tuple[str, ...] = ()  # what was inferred
    metadata: tuple[str, ...] = ()  # files that were read, but belong to no one sample

    def __len__(self) -> int:
        return len(self.captions)

    @cached_property
    def keys(self) -> PathColumn:
        return next(iter(self.files.values()))

    def locate(self, path: str) -> str:
        return path if path.startswith("/") else f"{self.root}/{path}"

    def paths(self, sample: int) -> dict[str, str]:
        return {name: self.locate(column[sample]) for name, column in self.files.items()}

    def read(self, sample: int, name: str, path: str) -> bytes:
        """One of `paths(sample)`."""
        return read_file(path, MAX_IMAGE_BYTES)

    def version(self, sample: int) -> str | None:
        """What tells its pictures' content apart, if that is known without looking at files."""
        return None

    def key_path(self, sample: int) -> str:
        return self.locate(self.keys[sample])

    def caption_path(self, sample: int) -> str:
        """The file to name in a message about the caption."""
        return self.locate(self.captions[sample] or self.keys[sample])

    def usable(self) -> np.ndarray:
        rows = np.arange(len(self))
        return np.delete(rows, list(self.unusable)) if self.unusable else rows

    def flattened(self) -> Index:
        """For map-style datasets: the first image of each usable sample, listed as often as it is repeated."""
        if not self.unusable and self.repeats is None and list(self.files) == ["image"]:
            return self
        rows = self.usable()
        if self.repeats is not None:
            rows = rows.repeat(np.ceil(self.repeats[rows]).astype(int))
        keys, captions, texts = (
            column and PathColumn(map(column.__getitem__, rows.tolist()))
            for column in (self.keys, self.captions, self.texts)
        )
        assert keys and captions
        turned = {place: self.orientations[row] for place, row in enumerate(rows.tolist()) if row in self.orientations}
        changes: dict[str, Any] = {"unusable": {}, "repeats": None, "orientations": turned}
        return dataclasses.replace(self, files={"image": keys}, captions=captions, texts=texts, **changes)
