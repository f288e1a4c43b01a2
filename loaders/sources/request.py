"""What the user has said about a source, in the form that layouts take."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Callable, Collection, Mapping, Sequence

from loaders.sources.file_type import FileType
from loaders.sources.listing import ARRAY_EXTENSIONS, IMAGE_EXTENSIONS, LATENT_EXTENSIONS


@dataclass(frozen=True)
class Request:
    """The entries, captions and columns that a layout is to find.

    Without `file_types` it holds nothing of the user's own, so it can go to other processes.
    """

    places: Mapping[str, str] = field(default_factory=lambda: {"image": ""})  # entry -> column; "" is to be inferred
    patterns: Mapping[str, str] = field(default_factory=dict)  # entry -> a name that follows from the first file's
    optional: Collection[str] = ()  # entries that a sample may lack
    unaligned: Collection[str] = ()  # entries that may be lists
    arrays: Collection[str] = ()  # entries that are not pictures
    file_types: Mapping[str, FileType] = field(default_factory=dict)  # of the arrays that are not latents
    text: str | None = None
    reads_text: bool = True  # With False, `select` makes the captions from columns.
    keep_uncaptioned: bool = False
    columns: tuple[str, ...] = ()  # further ones that will be asked for
    root: str | None = None
    encoding: str | None = None
    held_out: bool = False  # keeps the validation and test splits
    prefers_caption_files: bool = False  # as DALL-E does, which knows of no other layout
    # Shards are measured while they are indexed, so that they are read only once.
    measure: Callable[[bytes], Sequence[Any]] | None = None  # -> upright height and width, and whether it is turned
    measure_array: Callable[[bytes, str, str], Sequence[int]] | None = None  # It also gets the entry, and a label.

    @property
    def first(self) -> str:
        """The entry that decides a sample's key and bucket."""
        return next(iter(self.places))

    @property
    def keeps_sizes(self) -> bool:
        """Whether each picture keeps its own size. Then any entry may be a list, and a list may be empty."""
        return self.first in self.unaligned

    def extensions(self, entry: str) -> Collection[str]:
        """Returns those that an entry's files may have."""
        if entry in self.file_types:
            return self.file_types[entry].extensions
        if entry not in self.arrays:
            return IMAGE_EXTENSIONS
        return ARRAY_EXTENSIONS if entry in self.patterns else LATENT_EXTENSIONS
