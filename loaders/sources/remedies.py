"""Spells out the `Source(...)` lines that a refusal offers."""

from __future__ import annotations

import dataclasses
import os
from typing import Any, Mapping

from loaders.errors import Unclear
from loaders.sources.captions import Captions
from loaders.sources.file_type import FileType
from loaders.sources.picture import Picture
from loaders.sources.shard_settings import Shards
from loaders.sources.source import Source
from loaders.storage.urls import without_secrets

# A list or a dict is shown only if it stays below both limits.
_ITEMS_SHOWN = 20
_CHARACTERS_SHOWN = 1000


def add_lines(error: Unclear, source: Source) -> Unclear:
    """Adds a line for each of an error's choices to its message, and returns the error."""
    lines = dict.fromkeys(f"\n    {_line(source, choice)}" for choice in error.choices)
    if lines:
        error.args = (f"{error.args[0]}. Say what you mean, with one of:{''.join(lines)}",)
    return error


def _line(source: Source, choice: Mapping[str, Any]) -> str:
    """Returns the call of `Source` that makes a choice, and keeps the source's other settings."""
    settings = {**_changed_fields(source, Source(".")), **choice}
    path = settings.pop("path", ".")
    first_argument = "records" if source.holds_records else _code(path)
    arguments = ", ".join([first_argument, *_keyword_arguments(settings)])
    return without_secrets(f"Source({arguments})")


def _changed_fields(settings: Source | Captions | Shards, defaults: object) -> dict[str, Any]:
    """Returns the fields that differ from their defaults. Those that may hold secrets are left out."""
    changed = {}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if field.repr and _code(value) != _code(getattr(defaults, field.name)):
            changed[field.name] = value
    return changed


def _keyword_arguments(settings: Mapping[str, Any]) -> list[str]:
    return [f"{name}={_code(value)}" for name, value in settings.items()]


def _code(value: Any) -> str:
    """Returns a value as it would be typed, or "..." for a function, records or anything else of the user's own."""
    if isinstance(value, os.PathLike):
        return repr(os.fspath(value))
    if isinstance(value, (Captions, Shards)):
        changed = _changed_fields(value, type(value)())
        return f"{type(value).__name__}({', '.join(_keyword_arguments(changed))})"
    if isinstance(value, dict) and any(isinstance(item, FileType) for item in value.values()):
        return "..."
    is_plain = isinstance(value, (str, int, float, tuple, Picture, type(None)))
    is_short = isinstance(value, (list, dict)) and len(value) < _ITEMS_SHOWN and len(repr(value)) < _CHARACTERS_SHOWN
    return repr(value) if is_plain or is_short else "..."
