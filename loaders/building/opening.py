"""A `Source` -> its sample table."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re

from loaders.errors import DamagedContent, MissingColumn, NoCaptions, SettingError, StorageError, Unclear
from loaders.images.header import measure_picture
from loaders.images.latent import measure_latent
from loaders.images.plugins import check_decoder
from loaders.sources.account import log, log_notes, warn_of_skipped
from loaders.sources.caption_reading import note_separators
from loaders.sources.captions import Captions
from loaders.sources.columns import plain_name
from loaders.sources.layouts.choice import read_source
from loaders.sources.listing import existing_folder
from loaders.sources.picture import is_place_pattern
from loaders.sources.remedies import add_lines
from loaders.sources.request import Request
from loaders.sources.select.apply import CLASS_NAME, select, wanted_columns
from loaders.sources.select.held_out import asks_for_held_out
from loaders.sources.select.lookup import LABEL
from loaders.sources.source import Source
from loaders.sources.table import SampleTable
from loaders.storage.files import read_start

_NEEDS_A_DECODER = re.compile(rb"(?i)\.(?:hei[cf]|avif|jxl)\0")
_FILES_TRIED = 32
_CHAT_COLUMNS = {"messages", "conversations", "prompt"}


def open_source(
    source: Source,
    rules: Captions = Captions(),
    table: SampleTable | None = None,
    prefers_caption_files: bool = False,
    keeps_sizes: bool = False,
) -> SampleTable:
    """Reads a source, applies its settings and reports on it. `table` is what its layout lists, if that is known."""
    request, aliases = _request(source, rules, keeps_sizes)
    try:
        if table is None:
            table = read_source(source, dataclasses.replace(request, prefers_caption_files=prefers_caption_files))
        if source.shards.chooses_samples and not table.reader.window:
            raise SettingError(f"{source.name} is in the {table.layout} layout, so Shards' filters cannot apply to it")
        select(table, source, request, rules)
    except Unclear as error:
        add_lines(error, source)
        raise
    for entry in aliases:
        if entry not in table.files:
            table.add_alias(entry)
    if table.reader.is_loose:
        _check_decoders(table)
    note_separators(table, rules)
    log.info("%s: %d samples, in the %s layout", source.name, table.count, table.layout)
    log_notes(source.name, table.account.notes)
    warn_of_skipped(source.name, table.count, table.account.skipped)
    return table


def open_for_loader(
    source: Source, shared: Captions | None, needs_text: bool, keeps_sizes: bool, table: SampleTable | None = None
) -> tuple[SampleTable, Captions]:
    """Returns a source's table and its rules for captions.

    A set that is loaded for its columns needs no captions. If it has none, its classes' names stand in for them.
    """
    # Latents often come without text, unless the user has said where it is or what to do with it.
    wants_text = bool(source.pictures or source.text or source.caption or needs_text)
    if keeps_sizes and not (source.text or source.caption or needs_text):
        # A chat is whole without a caption, as when the model's first turn only calls a tool.
        wants_text &= _CHAT_COLUMNS.isdisjoint(map(plain_name, source.columns_by_name.values()))
    rules = source.captions or shared or Captions(missing="skip" if wants_text else "empty")
    lenient = dataclasses.replace(rules, missing="empty")
    if source.caption == "":
        rules = lenient
    open_as = functools.partial(open_source, keeps_sizes=keeps_sizes)
    try:
        return open_as(source, rules, table), rules
    except NoCaptions as error:
        columns = source.columns_by_name.values()
        if not columns or source.text or (error.may_have_some and LABEL not in columns):
            raise
        lacking = error
    try:
        return open_as(dataclasses.replace(source, caption=CLASS_NAME), lenient), lenient
    except MissingColumn:
        if needs_text:
            raise lacking from None
    return open_as(dataclasses.replace(source, caption=""), lenient), lenient


def _request(source: Source, rules: Captions, keeps_sizes: bool) -> tuple[Request, list[str]]:
    """Also returns the masks and views that are read from the first image's own file."""
    places = {name: place for places in source.places_by_kind.values() for name, place in places.items()}
    first, first_place = next(iter(places.items()))
    own_file = "", first, first_place
    aliases = [name for name, picture in source.pictures.items() if picture.channel and picture.place in own_file]
    aliases += source.views
    pictures = {name: picture for name, picture in source.pictures.items() if name not in aliases}
    text = source.text if isinstance(source.text, str) and source.join is None else None
    reads_text = source.caption is None and source.text == text
    conditions = {} if callable(source.where) else source.where or {}
    request = Request(
        places={name: place for name, place in places.items() if name not in aliases and not is_place_pattern(place)},
        patterns={name: place for name, place in places.items() if is_place_pattern(place)},
        optional=[name for name, picture in pictures.items() if picture.optional],
        unaligned=[name for name, picture in pictures.items() if keeps_sizes or not picture.aligned],
        arrays=list(source.places_by_kind["latent"]),
        text=text,
        reads_text=reads_text,
        keep_uncaptioned=rules.missing == "empty" or not reads_text,
        columns=wanted_columns(source),
        root=None if source.root is None else existing_folder(source.root),
        encoding=source.encoding,
        held_out=source.held_out or asks_for_held_out({**conditions, **source.shards.where}),
        measure=measure_picture,
        measure_array=measure_latent,
    )
    return request, aliases


def _check_decoders(table: SampleTable) -> None:
    """Stops now if loose files need a decoder that is not installed. Shards show that while they are indexed."""
    for slot, names in table.files.items():
        ends = [found.start() for found in _NEEDS_A_DECODER.finditer(names.data)]
        rows = names.starts.searchsorted(ends) - 1
        rows = rows[table.is_usable()[rows]]
        for path in table.loose_files(rows[:: 1 + len(rows) // _FILES_TRIED], slot):
            with contextlib.suppress(DamagedContent, StorageError):  # The run reports those.
                check_decoder(read_start(path, 64))
