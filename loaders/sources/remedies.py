"""Spells out the `Source(...)` lines that a refusal offers."""

from __future__ import annotations

import dataclasses
import os
from typing import Any, Mapping

from loaders.errors import Unclear
from loaders.sources.captions import Captions
from loaders.sources.picture import Picture
from loaders.sources.shard_settings import Shards
from loaders.sources.source import Source
from loaders.storage.urls import without_secrets

_LONGEST_SHOWN = 20  # items of a list or a dict


def add_lines(error: Unclear, source: Source) -> Unclear:
    """Returns the error, to which it has added a line for each choice. A line keeps the source's other settings."""
    lines = "".join(dict.fromkeys(f"\n    {_line(source, choice)}" for choice in error.choices))
    if lines:
        error.args = (f"{error.args[0]}. Say what you mean, with one of:{lines}",)
    return error


def _line(source: Source, choice: Mapping[str, Any]) -> str:
    settings = {**_changed(source, Source(".")), **choice}
    path = settings.pop("path", ".")
    first = "records" if source.holds_records else _code(path)
    return without_secrets(f"Source({', '.join([first, *_arguments(settings)])})")


def _changed(settings: Any, defaults: Any) -> dict[str, Any]:
    """Returns the fields that differ from their defaults. Those that may hold secrets are left out."""
    names = (field.name for field in dataclasses.fields(settings) if field.repr)
    return {name: vars(settings)[name] for name in names if _code(vars(settings)[name]) != _code(vars(defaults)[name])}


def _arguments(settings: Mapping[str, Any]) -> list[str]:
    return [f"{name}={_code(value)}" for name, value in settings.items()]


def _code(value: Any) -> str:
    """Returns a value as it would be typed, or "..." for a function, records or anything else of the user's own."""
    if isinstance(value, os.PathLike):
        return repr(os.fspath(value))
    if isinstance(value, (Captions, Shards)):
        return f"{type(value).__name__}({', '.join(_arguments(_changed(value, type(value)())))})"
    is_plain = isinstance(value, (str, int, float, tuple, Picture, type(None)))
    is_short = (
        isinstance(value, (list, dict)) and len(value) < _LONGEST_SHOWN and len(repr(value)) < 50 * _LONGEST_SHOWN
    )
    return repr(value) if is_plain or is_short else "..."
