"""`select`: applies a source's patterns, key, join, splits, filter, captions and limit to its layout's table."""

from __future__ import annotations

import os
from typing import Any, Mapping

import numpy as np
import xxhash

from loaders.errors import DatasetError
from loaders.sources.account import FILTERED, Reason
from loaders.sources.captions import Captions
from loaders.sources.columns import Column
from loaders.sources.pairing import Files, add_patterns
from loaders.sources.request import Request
from loaders.sources.select import filters
from loaders.sources.select.closing import close_account
from loaders.sources.select.held_out import held_out_rows
from loaders.sources.select.identity import check_keys, digest_of_columns, name_rows_without_pictures, spelled_keys
from loaders.sources.select.join import Join, read_joined
from loaders.sources.select.lookup import Lookup
from loaders.sources.select.templates import make_captions, named_columns
from loaders.sources.select.unnumbered import Unnumbered
from loaders.sources.source import Source
from loaders.sources.strings import Strings
from loaders.sources.table import SampleTable


def columns_in_settings(source: Source) -> tuple[str, ...]:
    """Returns the columns that a source's settings name."""
    text = [source.text] if isinstance(source.text, str) else source.text
    names = [
        *source.columns_by_name.values(),
        *_conditions(source),
        *(text or ()),
        *named_columns(source.caption or ""),
        source.key,
    ]
    return tuple(filter(None, names))


def select(table: SampleTable, source: Source, request: Request, rules: Captions) -> None:
    """Narrows a table in place. It then has a `lookup`, from which the fields take their columns."""
    table.encoding = source.encoding
    table.joins_prose = rules.lines is None
    if table.reader.is_loose and request.patterns:
        _add_patterns(table, request)
    # A drop-in's table has been through here before.
    lookup = table.lookup if isinstance(table.lookup, Lookup) else Lookup(table)
    table.lookup = lookup

    key_column = None
    if source.key is not None:
        key_column = lookup[source.key]  # before a joined one hides it
        _use_as_keys(table, lookup, key_column, source.key)
    elif request.keeps_sizes and lookup.dataset:  # Only a table can list a row that has no picture.
        name_rows_without_pictures(table, lookup.dataset)
    join = None
    if source.join is not None:
        join = Join(read_joined(source.join, source.key, source.encoding), table, lookup, source.key)
        lookup.joined = join

    # A function says which columns it chooses by only when it runs, and that decides what is held out.
    arrays = filters.Arrays(lookup)
    passes = None
    if callable(source.where):
        passes = filters.called(source.where, arrays, len(table))
    conditions = {**_conditions(source), **source.shards.where}
    lost = table.account.unnumbered
    unnumbered = Unnumbered(table, lost, lookup, source.key) if lost else None
    if not source.held_out:
        _leave_out_held_out(table, lookup, unnumbered, {**dict.fromkeys(arrays.asked), **conditions})

    # These judge only the rows that are not held out.
    if key_column:
        check_keys(table, key_column, lookup.keys)
    if join:
        table.account.notes += join.check()

    left_out = _apply_where(table, source, lookup, passes)
    if unnumbered:
        unnumbered.settle(conditions)
    make_captions(table, source, lookup, rules)
    left_out += limit(table, source.limit)

    if table.count:
        for name in source.columns_by_name.values():
            lookup[name]  # This is the last chance to note which files and joined columns are in use.
    if left_out:
        _note_filter(table, left_out)
    if join and join.used:
        _note_join(table, join, source)
    close_account(table, source.name)


def limit(table: SampleTable, most: int | None) -> int:
    """Keeps only the first so many usable rows, and returns how many that leaves out."""
    usable = table.usable()
    if most is None or most >= len(usable):
        return 0
    table.keep(np.arange(len(table)) <= usable[most - 1])
    return len(usable) - most


def _conditions(source: Source) -> Mapping[str, Any]:
    """Returns a source's `where` if that is a dict, and otherwise no conditions."""
    return {} if source.where is None or callable(source.where) else source.where


def _add_patterns(table: SampleTable, request: Request) -> None:
    """Adds the entries that patterns name. A file that one of them finds is no sample itself."""
    partners = add_patterns(table, Files(root=table.root), request)
    for entry, pattern in request.patterns.items():
        first_slot = table.slots[entry][0]
        if not any(table.files[first_slot]):
            raise DatasetError(f"no file in {table.root} fits {pattern!r}, for {table.names[0]!r} or any other sample")
    table.account.metadata.update(partners.difference(*table.files.values()))
    table.keep(np.array([name not in partners for name in table.names]))


def _use_as_keys(table: SampleTable, lookup: Lookup, column: Column, key: str) -> None:
    """Identifies the samples by the column that the user calls `key`."""
    lookup.keys = spelled_keys(column)
    table.ids = Strings(lookup.keys)
    table.settings["key"] = f"{key} {table.ids.digest().hex()[:12]}"
    table.settings.pop("contents", None)  # With keys, the rows' numbers do not matter.


def _leave_out_held_out(
    table: SampleTable, lookup: Lookup, unnumbered: Unnumbered | None, filtered: Mapping[str, Any]
) -> None:
    """Leaves out the validation and test splits, unless they are all there is. Then the user has asked for them."""
    is_held_out = held_out_rows(table, lookup, filtered)
    has_training = table.account.has_dropped_training or not is_held_out.all()
    if unnumbered:
        unnumbered.find_held_out(filtered)
        # A few that have no row may be only a page's pictures, and no training split.
        if np.count_nonzero(~unnumbered.is_held_out) > max(1, len(table) // 4):
            has_training = True
    if has_training:
        table.account.held_out = np.flatnonzero(is_held_out)
        table.account.held_out_paths.update(lookup.held_out_paths)
        table.keep(~is_held_out)
    elif unnumbered:
        unnumbered.is_held_out[:] = False


def _apply_where(table: SampleTable, source: Source, lookup: Lookup, passes: np.ndarray | None) -> int:
    """Keeps the rows that `where` chooses, and returns how many it leaves out. `passes` is what its function gave."""
    before = table.count
    if not before or source.where is None:
        return 0
    if passes is None:
        passes = filters.rows_meeting(_conditions(source), lookup, table.is_usable(), source.name)
    table.keep(passes)
    if not table.count:
        raise DatasetError(f"where= leaves none of the {before:,} samples of {source.name}")
    return before - table.count


def _note_filter(table: SampleTable, left_out: int) -> None:
    """Tells saved state which rows are kept, and the account how many samples are not."""
    assert table.kept is not None
    table.settings["filter"] = f"keeps {table.count} samples, {xxhash.xxh3_64_hexdigest(table.kept.tobytes())[:8]}"
    table.account.skip(["."], Reason(FILTERED, f"{left_out:,}"))


def _note_join(table: SampleTable, join: Join, source: Source) -> None:
    """Tells saved state which joined columns are in use, and the account where they come from."""
    table.settings["join"] = f"{', '.join(sorted(join.used))} {digest_of_columns(join.used)}"
    if isinstance(source.join, (str, os.PathLike)):
        table.account.joined_files.append(join.other.path)
    else:
        table.account.joins_records = True
