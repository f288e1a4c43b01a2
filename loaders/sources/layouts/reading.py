"""`Reading`: what one layout makes of a folder, with its evidence."""

from __future__ import annotations

import enum
from typing import Any, Mapping, NamedTuple

from loaders.errors import DatasetError
from loaders.sources.table import SampleTable


class Sureness(enum.IntEnum):
    """How surely a reading's captions are captions. A higher value is surer."""

    NONE = 0  # It is a table that has none.
    BARE_PICTURES = 1
    FEW_FILES = 2  # Most of the pictures have no caption file.
    STRAY_TABLE = 3  # A table that is named for scores, credits or the like.
    STRAY_COLUMN = 4  # A field such as "title", in JSON files or in a table whose name says nothing of captions.
    NAMES = 5  # They are the names of files or folders.
    RARE_COLUMN = 6  # A column such as "title" or with no name, in a table that is named for captions or data.
    USUAL = 7  # Caption files, or a column with a usual name.


class Reading(NamedTuple):
    """What one layout makes of a folder. With neither a table nor a refusal, it does not apply."""

    table: SampleTable | None  # None if it cannot be read
    sureness: Sureness
    choice: Mapping[str, Any]  # the arguments of `Source` that ask for this reading
    refusal: DatasetError | None = None  # why it will not do
    is_declared: bool = False  # Its table is meant to say which pictures are the dataset, as Hugging Face's is.
    is_held_out: bool = False  # Its table is a validation or test split's.

    @property
    def name(self) -> str:
        """What a message calls it."""
        return str(self.choice.get("path") or f"the {self.choice['layout']} layout")
