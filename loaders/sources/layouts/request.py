"""What the user has said about a source, in the form that layouts take."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Mapping


@dataclass(frozen=True)
class Request:
    places: Mapping[str, str] = field(default_factory=lambda: {"image": ""})  # entry -> column; "" is to be inferred
    text: str | None = None
    root: str | None = None
    keep_uncaptioned: bool = False

    @property
    def names_places(self) -> bool:
        return self.places != {"image": ""} or self.text is not None
