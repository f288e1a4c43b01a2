"""What the user has said about a source, in the form that layouts take."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Callable, Collection, Mapping, Sequence, Tuple

from loaders.sources.index import SLOT_MARK
from loaders.sources.listing import ARRAY_EXTENSIONS, IMAGE_EXTENSIONS, LATENT_EXTENSIONS

# An image file -> its upright height and width, and whether it has an orientation of its own.
Measure = Callable[[bytes], Tuple[int, int, bool]]
EVERY_COLUMN = "*"
LATEST_RULES = 2


@dataclass(frozen=True)
class Request:
    places: Mapping[str, str] = field(default_factory=lambda: {"image": ""})  # entry -> column; "" is to be inferred
    text: str | None = None
    root: str | None = None
    keep_uncaptioned: bool = False
    measure: Measure | None = None  # Shards are measured while they are indexed, to read them only once.
    columns: tuple[str, ...] = ()  # further ones that will be asked for
    patterns: Mapping[str, str] = field(default_factory=dict)  # entry -> a name that follows from the first file's
    optional: Collection[str] = ()  # entries that a sample may lack
    unaligned: Collection[str] = ()  # entries that may be lists
    arrays: Collection[str] = ()  # entries that are latents
    measure_array: Callable[[bytes, str], Sequence[int]] | None = None
    reads_text: bool = True  # With False, the captions are made from columns afterwards.
    encoding: str | None = None
    held_out: bool = False  # keeps the validation and test splits
    rules: int = LATEST_RULES

    @property
    def names_places(self) -> bool:
        return self.places != {"image": ""} or self.text is not None

    def extensions(self, entry: str | None = None) -> Collection[str]:
        """Of the entry's files. The default is the first entry."""
        if entry in self.patterns and entry in self.arrays:
            return ARRAY_EXTENSIONS
        return LATENT_EXTENSIONS if (entry or next(iter(self.places))) in self.arrays else IMAGE_EXTENSIONS

    def may_lack(self, slot: str) -> bool:
        entry, _, number = slot.partition(SLOT_MARK)
        return entry in self.optional or number not in ("", "0")

    def beyond_places(self) -> list[Any]:
        """What else decides what a shard's samples are."""
        parts = [list(self.patterns.items()), *map(sorted, (self.optional, self.unaligned, self.arrays)), self.encoding]
        return parts if any(parts) else []
