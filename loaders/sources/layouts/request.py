"""What the user has said about a source, in the form that layouts take."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Callable, Mapping, Tuple

# An image file -> its upright height and width, and whether it has an orientation of its own.
Measure = Callable[[bytes], Tuple[int, int, bool]]


@dataclass(frozen=True)
class Request:
    places: Mapping[str, str] = field(default_factory=lambda: {"image": ""})  # entry -> column; "" is to be inferred
    text: str | None = None
    root: str | None = None
    keep_uncaptioned: bool = False
    measure: Measure | None = None  # shards are measured while they are indexed, to read them only once
    columns: tuple[str, ...] = ()  # further ones that batches are to hold

    @property
    def names_places(self) -> bool:
        return self.places != {"image": ""} or self.text is not None
