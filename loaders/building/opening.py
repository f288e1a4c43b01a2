"""Opens a `Source` as a sample table."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from typing import Mapping

from loaders.errors import DamagedContent, MissingColumn, NoCaptions, SettingError, StorageError, Unclear
from loaders.images.header import measure_picture
from loaders.images.plugins import check_decoder
from loaders.images.survey import measure_array
from loaders.sources.account import log, log_notes, warn_of_skipped
from loaders.sources.caption_reading import note_separators
from loaders.sources.captions import Captions
from loaders.sources.columns import plain_name
from loaders.sources.layouts.choice import read_source
from loaders.sources.listing import existing_folder
from loaders.sources.picture import is_place_pattern
from loaders.sources.remedies import add_lines
from loaders.sources.request import Request
from loaders.sources.select.apply import columns_in_settings, select
from loaders.sources.select.held_out import asks_for_held_out
from loaders.sources.select.lookup import LABEL
from loaders.sources.select.templates import CLASS_NAME
from loaders.sources.source import Source
from loaders.sources.table import SampleTable
from loaders.storage.files import read_start

_NEEDS_A_DECODER = re.compile(rb"(?i)\.(?:hei[cf]|avif|jxl)\0")
_FILES_TRIED = 32
_SIGNATURE_BYTES = 64
_CHAT_COLUMNS = {"messages", "conversations", "prompt"}


def open_source(
    source: Source,
    rules: Captions = Captions(),
    table: SampleTable | None = None,
    prefers_caption_files: bool = False,
    keeps_sizes: bool = False,
) -> SampleTable:
    """Reads a source, applies its settings and reports on it. `table` is what its layout lists, if that is known."""
    request = _request(source, rules, keeps_sizes, prefers_caption_files)
    try:
        if table is None:
            table = read_source(source, request)
        if source.shards.chooses_samples and not table.reader.window:
            raise SettingError(f"{source.name} is in the {table.layout} layout, so Shards' filters cannot apply to it")
        select(table, source, request, rules)
    except Unclear as error:
        add_lines(error, source)
        raise
    for entry in _aliases(source):
        if entry not in table.files:
            table.add_alias(entry)
    if table.reader.is_loose:
        _check_decoders(table, source)
    note_separators(table, rules)
    log.info("%s: %d samples, in the %s layout", source.name, table.count, table.layout)
    log_notes(source.name, table.account.notes)
    warn_of_skipped(source.name, table.count, table.account.skipped)
    return table


def open_for_loader(
    source: Source, shared: Captions | None, needs_text: bool, keeps_sizes: bool, table: SampleTable | None = None
) -> tuple[SampleTable, Captions]:
    """Returns a source's table and its rules for captions.

    `shared` are the loader's rules. A set that is loaded for its columns needs no captions. If it has none, its
    classes' names stand in for them, or else empty ones.
    """
    missing = "skip" if needs_text or _should_have_captions(source, keeps_sizes) else "empty"
    rules = source.captions or shared or Captions(missing=missing)
    lenient = dataclasses.replace(rules, missing="empty")
    if source.caption == "":
        rules = lenient
    try:
        return open_source(source, rules, table, keeps_sizes=keeps_sizes), rules
    except NoCaptions as error:
        columns = source.columns_by_name.values()
        if not columns or source.text or (error.may_have_some and LABEL not in columns):
            raise
        no_captions = error

    def with_caption(caption: str) -> tuple[SampleTable, Captions]:
        return open_source(dataclasses.replace(source, caption=caption), lenient, keeps_sizes=keeps_sizes), lenient

    try:
        return with_caption(CLASS_NAME)
    except MissingColumn:
        if needs_text:
            raise no_captions from None
    return with_caption("")


def _should_have_captions(source: Source, keeps_sizes: bool) -> bool:
    """Whether a sample with no caption is left out, where nothing tokenizes it and no rule says."""
    if source.text or source.caption:
        return True
    # A chat is whole without a caption, as when the model's first turn only calls a tool.
    is_chat = keeps_sizes and not _CHAT_COLUMNS.isdisjoint(map(plain_name, source.columns_by_name.values()))
    return bool(source.pictures or source.files) and not is_chat  # Latents often come without text.


def _places(source: Source) -> dict[str, str]:
    return {name: place for places in source.places_by_kind.values() for name, place in places.items()}


def _aliases(source: Source) -> list[str]:
    """Returns the masks and views that are read from the first image's own file."""
    first_name, first_place = next(iter(_places(source).items()))
    first_file = "", first_name, first_place
    masks = [name for name, picture in source.pictures.items() if picture.channel and picture.place in first_file]
    return masks + source.views


def _request(source: Source, rules: Captions, keeps_sizes: bool, prefers_caption_files: bool) -> Request:
    """Returns what a layout is to find for a source."""
    aliases = _aliases(source)
    places = _places(source)
    patterns = {name: place for name, place in places.items() if is_place_pattern(place)}
    pictures = {name: picture for name, picture in source.pictures.items() if name not in aliases}
    # A layout reads only one place of its own. `select` makes the captions from several, a join or a template.
    text = source.text if isinstance(source.text, str) and source.join is None else None
    reads_text = source.caption is None and source.text == text
    conditions = source.where if isinstance(source.where, Mapping) else {}
    return Request(
        places={name: place for name, place in places.items() if name not in (*aliases, *patterns)},
        patterns=patterns,
        optional=[name for name, picture in pictures.items() if picture.optional],
        unaligned=[name for name, picture in pictures.items() if keeps_sizes or not picture.aligned],
        arrays=source.arrays,
        file_types=source.file_types,
        text=text,
        reads_text=reads_text,
        keep_uncaptioned=rules.missing == "empty" or not reads_text,
        columns=columns_in_settings(source),
        root=None if source.root is None else existing_folder(source.root),
        encoding=source.encoding,
        held_out=source.held_out or asks_for_held_out({**conditions, **source.shards.where}),
        prefers_caption_files=prefers_caption_files,
        measure=measure_picture,
        measure_array=functools.partial(measure_array, source.file_types),
    )


def _check_decoders(table: SampleTable, source: Source) -> None:
    """Stops now if loose files need a decoder that is not installed. Shards show that while they are indexed."""
    for slot, names in table.files.items():
        if slot in source.file_types:
            continue
        # One search of all the names' bytes is much quicker than a look at each name.
        offsets = [match.start() for match in _NEEDS_A_DECODER.finditer(names.data)]
        rows = names.starts.searchsorted(offsets) - 1
        rows = rows[table.is_usable()[rows]]
        stride = 1 + len(rows) // _FILES_TRIED
        for path in table.loose_files(rows[::stride], slot):
            with contextlib.suppress(DamagedContent, StorageError):  # The run reports those.
                check_decoder(read_start(path, _SIGNATURE_BYTES))
