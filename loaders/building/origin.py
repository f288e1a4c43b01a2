"""The settings that arranged a set, as JSON for saved state, and how to arrange today's samples by earlier ones."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import json
from typing import Any, Callable, Iterator, Mapping, Sequence

import numpy as np
import xxhash

from loaders.building.opening import open_for_loader
from loaders.building.recipe import Recipe
from loaders.errors import SettingError, StateError
from loaders.images.crop import Size
from loaders.plan.arrangement import Arrangement
from loaders.plan.buckets import Buckets
from loaders.plan.locality import Locality, joined_runs
from loaders.plan.packs import Packs
from loaders.plan.split import Split
from loaders.sources.catalog import Catalog
from loaders.sources.select.apply import limit
from loaders.sources.source import Source
from loaders.sources.table import SampleTable

_FUNCTION = "a function"
_LISTED = "listed"
_LONGEST_RULE = 256  # characters; state holds only a digest of a longer one
_DIGEST = "digest "
_FILTERS = "where", "limit", "min_side", "max_aspect", "shards_where"


class Origin:
    """`places` are those of an earlier set's sources among today's. Callers check each result against a digest."""

    def __init__(self, sources: Sequence[Source], recipe: Recipe, arrange: Callable[..., Arrangement]) -> None:
        self._sources, self._arrange, self._needs_text = sources, arrange, bool(recipe.encoders)
        # The rest of a recipe holds models and devices, which must not be kept alive from here.
        kept = ("size", "pixels", "buckets", "packs", "split", "decoding", "captions", "workers")
        self._recipe = Recipe(**{name: getattr(recipe, name) for name in kept})

    def settings(self) -> dict[str, Any]:
        recipe = self._recipe
        packs = _LISTED if recipe.packs and recipe.packs.batches is not None else _fields(recipe.packs)
        shared = {"image_size": recipe.size, "buckets": _fields(recipe.buckets), "split": _fields(recipe.split)}
        settings = _given({**shared, "packs": packs, "sources": list(map(_source_settings, self._sources))})
        plain: dict[str, Any] = json.loads(json.dumps(settings, default=_plain))
        return plain

    def reopened(self, settings: Mapping[str, Any], places: Sequence[int], catalog: Catalog) -> list[SampleTable]:
        """Each source's table under its earlier filters. A limit comes later, since it depends on the other shards."""
        tables, today = [], self.settings()["sources"]
        with _from_state():
            for place, saved in zip(places, settings["sources"]):
                if all({**saved, "limit": None}.get(name) == today[place].get(name) for name in _FILTERS):
                    tables.append(catalog.tables[place])
                    continue
                source = _filtered_as(saved, self._sources[place])
                tables.append(
                    open_for_loader(source, self._recipe.captions, self._needs_text, self._recipe.size is None)[0]
                )
        return tables

    def arranged(
        self,
        settings: Mapping[str, Any],
        places: Sequence[int],
        tables: Sequence[SampleTable],
        rows: Sequence[Sequence[range]],
        window: int,
    ) -> Arrangement:
        """As if each table held only its `rows`."""
        with _from_state():
            sources = [_weighed_as(saved, self._sources[place]) for place, saved in zip(places, settings["sources"])]
            packs, split = settings.get("packs"), settings.get("split")
            recipe = dataclasses.replace(
                self._recipe,
                size=Size(*settings["image_size"]) if "image_size" in settings else None,
                buckets=_buckets(settings.get("buckets"), self._recipe.buckets) or None,
                packs=self._recipe.packs if packs == _LISTED else packs and Packs(**packs),
                split=split and Split(**split),
            )
        masks = [np.zeros(len(table), bool) for table in tables]
        for mask, own in ((mask, own) for mask, ranges in zip(masks, rows) for own in ranges):
            mask[own.start : own.stop] = True
        narrowed = list(map(_narrowed, tables, masks, sources))
        found = self._arrange(sources, Catalog(narrowed), recipe)
        buckets, locality = found.buckets, found.locality
        if not all(mask.all() for mask in masks):
            numbers: Any = np.cumsum(
                np.concatenate(masks), dtype=np.int32 if sum(map(len, masks)) < 2**31 else np.int64
            )
            numbers -= 1
            buckets = tuple(bucket.renumbered(numbers) for bucket in buckets)
            locality = locality and Locality(joined_runs(list(map(_runs_within, tables, masks))), window)
        locality = locality and Locality(locality.runs, window)
        return Arrangement(buckets, found.packs, locality=locality, made_with=dict(settings))


@contextlib.contextmanager
def _from_state() -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError, SettingError) as error:
        raise StateError(f"the saved settings cannot be used: {error}") from error


def _source_settings(source: Source) -> dict[str, Any]:
    return _given(
        {
            "weight": source.weight,
            "repeats": None if source.repeats == 1 else source.repeats,
            "image_size": source.image_size,
            "buckets": None if source.buckets is None else source.buckets and _fields(Buckets.parse(source.buckets)),
            "where": _FUNCTION if callable(source.where) else _conditions(source.where),
            "limit": source.limit,
            "min_side": source.shards.min_side or None,
            "max_aspect": source.shards.max_aspect,
            "shards_where": _conditions(source.shards.where),
        }
    )


def _filtered_as(saved: Mapping[str, Any], source: Source) -> Source:
    if saved.get("where") == _FUNCTION and not callable(source.where):
        raise StateError("the earlier filter was a function")
    where = source.where if saved.get("where") == _FUNCTION else _rules(saved.get("where"), source.where) or None
    shards = dataclasses.replace(
        source.shards,
        min_side=saved.get("min_side", 0),
        max_aspect=saved.get("max_aspect"),
        where=_rules(saved.get("shards_where"), source.shards.where),
    )
    return dataclasses.replace(source, where=where, limit=None, shards=shards)


def _weighed_as(saved: Mapping[str, Any], source: Source) -> Source:
    size = saved.get("image_size")
    return dataclasses.replace(
        source,
        weight=saved.get("weight"),
        repeats=saved.get("repeats", 1),
        image_size=tuple(size) if isinstance(size, list) else size,
        buckets=_buckets(saved.get("buckets"), Buckets.parse(source.buckets)),
        limit=saved.get("limit"),
        rows=None,
    )


def _narrowed(table: SampleTable, kept: np.ndarray, source: Source) -> SampleTable:
    table = copy.copy(table)
    table.keep(kept)
    limit(table, source.limit)
    return table


def _buckets(saved: Any, today: Buckets | None) -> Any:
    """Today's own object where it fits, since that may be of a subclass."""
    if not isinstance(saved, Mapping):
        return saved
    return today if json.dumps(saved) == json.dumps(_fields(today), default=_plain) else Buckets(**saved)


def _conditions(where: Mapping[str, Any] | None) -> dict[str, Any] | None:
    return {column: _spelled(rule) for column, rule in (where or {}).items()} or None


def _spelled(rule: Any) -> str:
    """Returns a rule as text that says what it is, since JSON has no tuples, and no infinity or NaN."""
    text = json.dumps(_tagged(rule), default=_plain)
    return text if len(text) <= _LONGEST_RULE else _DIGEST + xxhash.xxh3_64_hexdigest(text.encode())


def _tagged(rule: Any) -> Any:
    if isinstance(rule, (list, set, frozenset)):
        return sorted(rule, key=repr)
    return {"range": rule} if isinstance(rule, tuple) else rule


def _rules(saved: Mapping[str, str] | None, today: Any) -> dict[str, Any]:
    """Reads saved conditions. One that was too long to be saved must still be among today's."""
    rules = {}
    for column, text in (saved or {}).items():
        if not text.startswith(_DIGEST):
            rule = json.loads(text)
            rules[column] = tuple(rule["range"]) if isinstance(rule, dict) else rule
        elif isinstance(today, Mapping) and _spelled(today.get(column)) == text:
            rules[column] = today[column]
        else:
            raise StateError(f"the earlier filter's list for {column!r} was too long to be saved")
    return rules


def _fields(settings: Any) -> dict[str, Any] | None:
    if settings is None:
        return None
    values = ((field, getattr(settings, field.name)) for field in dataclasses.fields(settings))
    return {field.name: value for field, value in values if value != field.default}


def _given(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, (np.generic, np.ndarray)) else type(value).__name__


def _runs_within(table: Any, mask: np.ndarray) -> np.ndarray:
    """Numbered as they were when the table held only these rows."""
    if not table.reader.window:
        return np.arange(np.count_nonzero(mask))
    runs = table.reader.runs[mask]
    runs[1:] = np.cumsum(runs[1:] != runs[:-1], dtype=runs.dtype)
    runs[0] = 0
    kept: np.ndarray = runs
    return kept
