"""Writes the settings that arrange a set as JSON for saved state, and reads them back.

A setting that has its default is left out.
"""

from __future__ import annotations

import dataclasses
import json
from typing import Any, Mapping, Sequence

import numpy as np
import xxhash

from loaders.building.recipe import Recipe
from loaders.errors import StateError
from loaders.images.crop import Size
from loaders.plan.buckets import Buckets
from loaders.plan.packs import Packs
from loaders.plan.split import Split
from loaders.sources.source import Source

Saved = Mapping[str, Any]

_FUNCTION = "a function"
_LISTED = "listed"
_LONGEST_CONDITION = 256  # characters; state holds only a digest of a longer one
_DIGEST = "digest "
_FILTERS = "where", "min_side", "max_aspect", "shards_where"


def save_settings(sources: Sequence[Source], recipe: Recipe) -> dict[str, Any]:
    """Returns the settings as plain JSON values."""
    are_listed = recipe.packs and recipe.packs.batches is not None
    settings = {
        "image_size": recipe.size,
        "buckets": _changed_fields(recipe.buckets),
        "split": _changed_fields(recipe.split),
        "packs": _LISTED if are_listed else _changed_fields(recipe.packs),
        "sources": list(map(_save_source, sources)),
    }
    plain: dict[str, Any] = json.loads(_to_json(_without_none(settings)))
    return plain


def recipe_as_saved(saved: Saved, recipe: Recipe) -> Recipe:
    """Returns today's recipe with the saved size, buckets, packs and split."""
    packs = saved.get("packs")
    split = saved.get("split")
    return dataclasses.replace(
        recipe,
        size=Size(*saved["image_size"]) if "image_size" in saved else None,
        buckets=_load_buckets(saved.get("buckets"), recipe.buckets) or None,
        packs=recipe.packs if packs == _LISTED else packs and Packs(**packs),
        split=split and Split(**split),
    )


def filters_as_saved(saved: Saved, today: Saved) -> bool:
    """Whether today's table of a source holds every sample that the saved filters let through."""
    return "limit" not in today and all(saved.get(name) == today.get(name) for name in _FILTERS)


def source_filtered_as_saved(saved: Saved, source: Source) -> Source:
    """Returns today's source with the saved filters, and no limit."""
    if saved.get("where") != _FUNCTION:
        where: Any = _load_conditions(saved.get("where"), source.where) or None
    elif callable(source.where):
        where = source.where
    else:
        raise StateError("the earlier filter was a function")
    shards = dataclasses.replace(
        source.shards,
        min_side=saved.get("min_side", 0),
        max_aspect=saved.get("max_aspect"),
        where=_load_conditions(saved.get("shards_where"), source.shards.where),
    )
    return dataclasses.replace(source, where=where, limit=None, shards=shards)


def source_mixed_as_saved(saved: Saved, source: Source) -> Source:
    """Returns today's source with the saved share, sizes and limit."""
    size = saved.get("image_size")
    return dataclasses.replace(
        source,
        weight=saved.get("weight"),
        repeats=saved.get("repeats", 1),
        image_size=tuple(size) if isinstance(size, list) else size,
        buckets=_load_buckets(saved.get("buckets"), Buckets.parse(source.buckets)),
        limit=saved.get("limit"),
        rows=None,
    )


def _save_source(source: Source) -> dict[str, Any]:
    settings = {
        "weight": source.weight,
        "repeats": None if source.repeats == 1 else source.repeats,
        "image_size": source.image_size,
        "buckets": source.buckets and _changed_fields(Buckets.parse(source.buckets)),
        "where": _FUNCTION if callable(source.where) else _save_conditions(source.where),
        "limit": source.limit,
        "min_side": source.shards.min_side or None,
        "max_aspect": source.shards.max_aspect,
        "shards_where": _save_conditions(source.shards.where),
    }
    return _without_none(settings)


def _load_buckets(saved: Any, today: Buckets | None) -> Any:
    """Returns saved buckets. Today's own object is taken where it fits, since that may be of a subclass."""
    if not isinstance(saved, Mapping):
        return saved
    if _to_json(saved) == _to_json(_changed_fields(today)):
        return today
    return Buckets(**saved)


def _save_conditions(where: Mapping[str, Any] | None) -> dict[str, str] | None:
    if not where:
        return None
    return {column: _save_condition(condition) for column, condition in where.items()}


def _save_condition(condition: Any) -> str:
    """Returns a condition as text that tells its kind, since JSON has no tuples, and no infinity or NaN."""
    if isinstance(condition, (list, set, frozenset)):
        condition = sorted(condition, key=repr)
    elif isinstance(condition, tuple):
        condition = {"range": condition}
    text = _to_json(condition)
    if len(text) > _LONGEST_CONDITION:
        return _DIGEST + xxhash.xxh3_64_hexdigest(text.encode())
    return text


def _load_conditions(saved: Mapping[str, str] | None, today: Any) -> dict[str, Any]:
    """Reads saved conditions. One that was too long to be saved must still be among today's."""
    conditions = {}
    for column, text in (saved or {}).items():
        if not text.startswith(_DIGEST):
            condition = json.loads(text)
            conditions[column] = tuple(condition["range"]) if isinstance(condition, dict) else condition
        elif isinstance(today, Mapping) and _save_condition(today.get(column)) == text:
            conditions[column] = today[column]
        else:
            raise StateError(f"the earlier filter's list for {column!r} was too long to be saved")
    return conditions


def _changed_fields(settings: Any) -> dict[str, Any] | None:
    """Returns those of a dataclass's fields that differ from their defaults."""
    if settings is None:
        return None
    values = ((field, getattr(settings, field.name)) for field in dataclasses.fields(settings))
    return {field.name: value for field, value in values if value != field.default}


def _without_none(settings: Saved) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _to_json(value: Any) -> str:
    return json.dumps(value, default=_as_plain_value)


def _as_plain_value(value: Any) -> Any:
    """Returns NumPy's values as Python's, and for anything else the name of its type."""
    return value.tolist() if isinstance(value, (np.generic, np.ndarray)) else type(value).__name__
