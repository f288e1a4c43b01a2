"""`select`: applies a source's patterns, key, join, splits, filter, captions and limit to its layout's table."""

from __future__ import annotations

import os
from typing import Any, Iterable, Mapping

import numpy as np
import xxhash

from loaders.errors import DatasetError
from loaders.sources import account
from loaders.sources.caption_cells import give_captions
from loaders.sources.captions import Captions
from loaders.sources.columns import Column, Columns
from loaders.sources.pairing import Files, add_patterns
from loaders.sources.request import Request
from loaders.sources.select import filters
from loaders.sources.select.closing import close_account
from loaders.sources.select.held_out import held_out_rows, leave_out
from loaders.sources.select.identity import check_keys, name_rows_without_pictures, spelled_keys
from loaders.sources.select.join import Join, read_joined
from loaders.sources.select.lookup import LABEL_NAME, Lookup
from loaders.sources.select.templates import from_columns, from_template, named_columns
from loaders.sources.select.unnumbered import Unnumbered
from loaders.sources.source import Source
from loaders.sources.strings import Blanks, Strings
from loaders.sources.table import SampleTable

CLASS_NAME = f"{{{LABEL_NAME}}}"
# They identify a row that has no picture, so changing them would move rows across users' splits.
_TEXT_COLUMNS = (
    *("messages", "conversations", "prompt", "completion", "chosen", "rejected"),
    *("question", "answer", "instruction", "input", "output", "caption", "text"),
)


def wanted_columns(source: Source) -> tuple[str, ...]:
    """Returns the columns that a source's settings name."""
    where = () if callable(source.where) else source.where or ()
    text = [source.text] if isinstance(source.text, str) else source.text or ()
    named = (*source.columns_by_name.values(), *where, *text, *named_columns(source.caption or ""), source.key)
    return tuple(filter(None, named))


def select(table: SampleTable, source: Source, request: Request, rules: Captions) -> None:
    """Narrows a table in place. Its `columns` then are a `Lookup`, from which the fields take theirs."""
    table.encoding = source.encoding
    table.joins_prose = rules.lines is None
    if table.reader.is_loose and request.patterns:
        _add_patterns(table, request)
    lookup = table.columns = table.columns if isinstance(table.columns, Lookup) else Lookup(table)
    if source.key is not None:
        lookup.keys = spelled_keys(lookup[source.key])
        table.ids = Strings(lookup.keys)
        table.settings["key"] = f"{source.key} {table.ids.digest().hex()[:12]}"
        table.settings.pop("contents", None)  # The rows' numbers no longer matter.
        key_column = lookup[source.key]  # before a joined one hides it
    elif request.keeps_sizes and (table.names.are_blank() & table.is_usable()).any():
        name_rows_without_pictures(table, _text_columns(lookup.own))
    if source.join is not None:
        lookup.joined = Join(read_joined(source.join, source.key, source.encoding), table, lookup, source.key)

    # A function says which columns it chooses by only when it runs, and that decides what is held out.
    arrays = filters.Arrays(lookup)
    passes = filters.called(source.where, arrays, len(table)) if callable(source.where) else None
    conditions: Any = {} if callable(source.where) else source.where or {}
    unnumbered = Unnumbered(table, lookup, source.key) if table.account.unnumbered else None
    if not source.held_out:
        filtered = {**dict.fromkeys(arrays.asked), **conditions, **source.shards.where}
        _leave_out_held_out(table, lookup, unnumbered, filtered)
    if source.key is not None:
        check_keys(table, key_column, lookup.keys)
    if lookup.joined:
        table.account.notes += lookup.joined.check()

    before = table.count
    if before and source.where is not None:
        table.keep(filters.meeting(conditions, lookup, table.is_usable(), source.name) if passes is None else passes)
        if not table.count:
            raise DatasetError(f"where= leaves none of the {before:,} samples of {source.name}")
    if unnumbered:
        unnumbered.settle({**conditions, **source.shards.where})
    left_out = before - table.count
    if source.caption is not None or (source.text is not None and not table.has_captions):
        _make_captions(table, source, lookup, rules)
    elif source.text:
        table.settings["caption column"] = source.text
    left_out += limit(table, source.limit)

    for name in source.columns_by_name.values() if table.count else ():
        lookup[name]  # This is the last chance to note which files and joined columns are in use.
    if left_out:
        assert table.kept is not None
        table.settings["filter"] = f"keeps {table.count} samples, {xxhash.xxh3_64_hexdigest(table.kept.tobytes())[:8]}"
        table.account.skip(["."], account.Reason(account.FILTERED, f"{left_out:,}"))
    if lookup.joined and lookup.joined.used:
        table.settings["join"] = _digest(lookup.joined.used)
        if isinstance(source.join, (str, os.PathLike)):
            table.account.joined_files.append(lookup.joined.other.path)
        else:
            table.account.joins_records = True
    close_account(table, source.name)


def _text_columns(columns: Columns) -> list[Column]:
    """Returns the columns of questions and answers, or else all that hold neither files nor arrays."""
    names = columns.named(_TEXT_COLUMNS) or [name for name in columns.names if name not in columns.embedded]
    return [columns[name] for name in names]


def _leave_out_held_out(
    table: SampleTable, lookup: Lookup, unnumbered: Unnumbered | None, filtered: Mapping[str, Any]
) -> None:
    """If all of a source is held out, that is what the user asked for."""
    is_held_out = held_out_rows(table, lookup, filtered)
    if unnumbered:
        unnumbered.find_held_out(filtered)
    others = np.count_nonzero(~unnumbered.is_held_out) if unnumbered else 0  # A few may be only a page's pictures.
    has_training = table.account.has_dropped_training or others > max(1, len(table) // 4)
    if has_training or not is_held_out.all():
        leave_out(table, is_held_out, lookup)
    elif unnumbered:
        unnumbered.is_held_out[:] = False


def limit(table: SampleTable, most: int | None) -> int:
    """Keeps only the first so many usable rows, and returns how many that leaves out."""
    usable = table.usable()
    if most is None or most >= len(usable):
        return 0
    table.keep(np.arange(len(table)) <= usable[most - 1])
    return len(usable) - most


def _add_patterns(table: SampleTable, request: Request) -> None:
    taken = add_patterns(table, Files(root=table.root), request)
    for entry, pattern in request.patterns.items():
        if not any(table.files[table.slots[entry][0]]):
            raise DatasetError(f"no file in {table.root} fits {pattern!r}, for {table.names[0]!r} or any other sample")
    table.account.metadata.update(taken.difference(*table.files.values()))
    table.keep(np.array([name not in taken for name in table.names]))


def _make_captions(table: SampleTable, source: Source, lookup: Lookup, rules: Captions) -> None:
    """Makes them from a template, or from columns that the layout does not read itself."""
    if source.caption is None:
        chances = table.settings["text"] = {source.text: 1} if isinstance(source.text, str) else dict(source.text or {})
        table.chances = tuple(map(float, chances.values())) if len(chances) > 1 else ()
        texts = from_columns(chances, table, lookup)
        if source.shards.captions and isinstance(source.text, str):  # The table holds only the replacements so far.
            texts.texts[:] = [replacement or text for replacement, text in zip(table.texts, texts.texts)]
    else:
        table.settings["text"] = source.caption
        texts = from_template(source.caption, table, lookup, rules.wildcards)
    if source.caption == CLASS_NAME:
        table.account.notes.append("each caption is the name of its sample's class")
    if table.is_numbered and "contents" in table.settings:
        _note_caption_columns(table, chances if source.caption is None else named_columns(source.caption), lookup)
    table.caption_files = Blanks(len(table))
    give_captions(table, texts, keep_uncaptioned=rules.missing == "empty" or source.caption == "")


def _note_caption_columns(table: SampleTable, names: Iterable[str], lookup: Lookup) -> None:
    """Lets saved state tell numbered records apart by those of their own columns that captions are made from."""
    for name in names:
        if column := lookup.own.find(name):
            table.settings["contents"][f"column {name}"] = _digest({name: column}).rpartition(" ")[2]


def _digest(columns: Mapping[str, Column]) -> str:
    """Returns what saved state knows of some columns."""
    digest = xxhash.xxh3_64()
    for name, column in sorted(columns.items()):
        cells = column.cells.tolist()
        if column.cells.dtype == object:
            cells = [cell.tobytes() if isinstance(cell, np.ndarray) else cell for cell in cells]
        digest.update(ascii((name, cells)).encode())
    return f"{', '.join(sorted(columns))} {digest.hexdigest()[:8]}"
