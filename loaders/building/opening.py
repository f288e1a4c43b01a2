"""A `Source` -> its index."""

from __future__ import annotations

import dataclasses

from loaders.errors import MissingColumn, NoCaptions, SettingError
from loaders.images.header import measure_picture
from loaders.images.latent import measure_latent
from loaders.sources.captions import Captions
from loaders.sources.columns.lookup import CLASS_NAME
from loaders.sources.columns.refine import refined, text_columns, wanted_columns
from loaders.sources.detect import open_layout
from loaders.sources.index import Index
from loaders.sources.listing import NoSuchFolder, existing_folder
from loaders.sources.patterns import with_patterns
from loaders.sources.picture import is_place_pattern
from loaders.sources.reasons import announce
from loaders.sources.records.opening import open_records
from loaders.sources.request import Request
from loaders.sources.source import Source
from loaders.sources.splits import without_held_out
from loaders.storage.urls import absolute, without_secrets


def open_source(
    source: Source, captions: Captions = Captions(), sidecar_first: bool = False, found: Index | None = None
) -> Index:
    """With `sidecar_first`, other layouts are considered only if no image has a caption file.

    `found` is its index, if its layout has been read already.
    """
    request, aliases = _request(source, captions)
    try:
        index = dataclasses.replace(found or _layout_index(source, request, sidecar_first), encoding=source.encoding)
    except NoSuchFolder as error:
        if not isinstance(source.text, str):
            raise
        try:  # In a folder, the captions' place may also be a file's ending, a pattern, or a field of its JSON.
            return open_source(dataclasses.replace(source, text={source.text: 1}), captions, sidecar_first)
        except MissingColumn:
            raise error from None
    if not index.window and source.shards.chooses_samples:
        raise SettingError(f"{source.name} is in the {index.layout} layout, so Shards' filters cannot apply to it")
    if index.is_loose and request.patterns:
        index = with_patterns(index, request)
    filtered = ["split"] if callable(source.where) else [*(source.where or ()), *source.shards.where]
    index = index if found else without_held_out(index, request, filtered)
    for name in aliases:
        index = index.with_alias(name, next(iter(index.files))) if name not in index.files else index
    name = source.name if source.holds_records else without_secrets(absolute(source.path))
    return announce(name, refined(index, source, captions))


def open_labelled(source: Source, captions: Captions, needs_text: bool) -> tuple[Index, Captions]:
    """A set with columns needs no captions. If it has none, its classes' names stand in for them."""
    try:
        return open_source(source, captions), captions
    except NoCaptions as error:
        if not source.columns_by_name or source.text:
            raise
        lacking = error
    captions = dataclasses.replace(captions, missing="empty")
    try:
        return open_source(dataclasses.replace(source, caption=CLASS_NAME), captions), captions
    except MissingColumn:
        if needs_text:
            raise lacking from None
    return open_source(dataclasses.replace(source, caption=""), captions), captions


def _request(source: Source, captions: Captions) -> tuple[Request, list[str]]:
    """Also returns the masks that are read from the first image's own file."""
    places = {name: place for places in source.places_by_kind.values() for name, place in places.items()}
    first, first_place = next(iter(places.items()))
    aliases = [
        name
        for name, picture in source.pictures.items()
        if picture.channel and picture.place in ("", first_place or first, first)
    ]
    reads_text = source.caption is None and not text_columns(source)
    request = Request(
        places={name: place for name, place in places.items() if name not in aliases and not is_place_pattern(place)},
        patterns={name: place for name, place in places.items() if is_place_pattern(place)},
        text=source.text if reads_text and isinstance(source.text, str) else None,
        reads_text=reads_text,
        keep_uncaptioned=captions.missing == "empty" or not reads_text,
        root=None if source.root is None else existing_folder(source.root),
        columns=wanted_columns(source),
        optional=[name for name, picture in source.pictures.items() if picture.optional and name not in aliases],
        unaligned=[name for name, picture in source.pictures.items() if not picture.aligned and name not in aliases],
        arrays=list(source.places_by_kind["latent"]),
        measure=measure_picture,
        measure_array=measure_latent,
        encoding=source.encoding,
        held_out=source.held_out,
        rules=source.rules,
    )
    return request, aliases


def _layout_index(source: Source, request: Request, sidecar_first: bool) -> Index:
    if not source.holds_records:
        return open_layout(absolute(source.path), source.layout, request, sidecar_first, source.shards)
    if source.layout is not None:
        raise SettingError(f"{source.name} are records already, so no layout applies to them")
    return open_records(source.path, request)
