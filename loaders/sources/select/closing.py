"""Closes a table's account: every file is then used, left out on purpose, or lost."""

from __future__ import annotations

import itertools
import posixpath
import re
from typing import Any

from loaders.errors import DatasetError, Unclear
from loaders.sources import account
from loaders.sources.account import Caution, Reason, Skipped, Stage, example, summarize
from loaders.sources.captions import NO_CAPTIONS
from loaders.sources.listing import (
    IMAGE_EXTENSIONS,
    Listing,
    bare_name,
    extension_of,
    folder_of,
    holds_no_captions,
    stem_of,
    within,
    without,
)
from loaders.sources.splits import doubtful_split
from loaders.sources.table import SampleTable

_DIGIT = re.compile("[0-9]")


def close_account(table: SampleTable, name: str) -> None:
    """Completes `table.account`, and refuses a table that has no usable row."""
    own = table.account
    unused = _unused_files(table)
    held_out = own.listing.held_out if own.listing else ()
    stems = set(map(stem_of, own.held_out_paths))
    folders = set(map(folder_of, own.held_out_paths))
    if folders:
        folders.difference_update(map(folder_of, table.names.take(table.usable())))
    for place, (path, _) in enumerate(unused):
        if path in held_out or stem_of(path) in stems or folder_of(path) in folders:
            unused[place] = Skipped(path, account.OTHER_SPLIT)
    _note_orphans(table, unused)
    unusable = [file for row, file in sorted(table.unusable.items()) if table.kept is None or table.kept[row]]
    # A broken link costs a sample only if it is named like a picture.
    costly = [
        file for file in unused if file.kind != account.BROKEN_LINK or extension_of(file.path) in IMAGE_EXTENSIONS
    ]
    counted = {file for stage in own.stages for file in stage.skipped}
    rows = len(table) + own.dropped - len(own.held_out)
    own.stages += [Stage([file for file in costly if file not in counted], rows), Stage(unusable, table.count)]
    own.skipped = [*unusable, *sorted([*unused, *_held_out_files(table)])]
    _note_held_out(table, unused)
    own.listing = own.unnumbered = None
    own.held_out_paths = set()
    if not table.count:
        raise nothing_usable(name, own.skipped, table.root if table.reader.is_loose else None)


def nothing_usable(name: str, skipped: list[Skipped], root: str | None = None) -> DatasetError:
    """Returns the error for a dataset of which nothing is left. `root` is where its loose files' paths start."""
    lost = [file for file in skipped if file.kind in account.OF_SAMPLES]
    kinds = {file.kind for file in lost}
    message = f"{name} has no usable sample: {summarize(lost or skipped) or 'it is empty'}{example(lost or skipped)}"
    if root and account.MISSING_FILE in kinds:
        message += f". Paths start from {root}"
    return Unclear(message, NO_CAPTIONS) if account.NO_CAPTION in kinds else Unclear(message)


def _unused_files(table: SampleTable) -> list[Skipped]:
    """Returns what the layout skipped and nothing has used since, and all else in the folder that nothing has read."""
    own = table.account
    if not own.listing:
        return own.skipped
    used: list[Any] = [own.metadata, table.caption_files, *table.files.values()]
    if table.columns.own:  # A table may give full paths.
        used = [within(table.root, paths) for paths in used]
    unread = without(dict(own.skipped), used)
    skipped = [file for file in own.skipped if file.path in unread]
    unlisted = account.UNLISTED if table.columns.own else account.OTHER_MEMBERS
    return [*skipped, *own.listing.unused(unlisted, [*used, unread])]


def _held_out_files(table: SampleTable) -> list[Skipped]:
    """Millions of a shard's or a `Dataset`'s rows can be held out, so those are only counted."""
    rows = table.account.held_out
    if not len(rows):
        return []
    if not table.reader.is_loose:
        return [Skipped(".", Reason(account.OTHER_SPLIT, f"{len(rows):,}"))]
    paths = set().union(*(column.take(rows) for column in (*table.files.values(), table.caption_files)))
    return [Skipped(path, account.OTHER_SPLIT) for path in paths.difference([""], table.names.take(table.usable()))]


def _note_held_out(table: SampleTable, unused: list[Skipped]) -> None:
    """Says that splits are left out. That is a warning if a name may just as well be a subject's."""
    own = table.account
    files = [file.path for file in unused if file.kind == account.OTHER_SPLIT]
    paths = [*table.names.take(own.held_out[:1]), *files, *own.held_out_paths]
    if not paths:
        return
    own.notes.append(
        f"only the training split is used, and not such as {min(paths)!r}. To load another, give its path or "
        "where={'split': ...}; Source(held_out=True) keeps all"
    )
    if name := doubtful_split(paths, table.names):
        advice = "If it is none, pass Source(held_out=True). If it is, put 'train' into the name of its training part"
        own.notes.append(Caution(f"{name!r} is left out, since it is named like a split. {advice}"))


def _note_orphans(table: SampleTable, unused: list[Skipped]) -> None:
    """Points out captions whose pictures are gone. They are named like the samples, or are too many to be strays."""
    explained = {stem_of(file.path) for file in unused if file.kind != account.UNUSED_CAPTION}
    orphans = [path for path, _ in unused if stem_of(path) not in explained]
    if orphans and table.account.listing:
        orphans = _without_a_picture(orphans, table.account.listing)
    if orphans:
        forms = {_DIGIT.sub("0", stem_of(name)) for name in itertools.islice(table.names, 1000)}
        if len(orphans) > account.MOST_STRAY_TEXTS or any(_DIGIT.sub("0", stem_of(path)) in forms for path in orphans):
            table.account.notes.append(Caution(f"{len(orphans):,} captions have no picture, such as {min(orphans)!r}"))


def _without_a_picture(captions: list[str], listing: Listing) -> list[str]:
    """Leaves out the unused captions whose pictures are there, as when a table gave theirs, and folders of logs."""
    stems = set(map(stem_of, listing.pictures))
    names = set(map(posixpath.basename, stems))

    def has_picture(path: str) -> bool:
        if folder_of(path) in listing.counts:
            return stem_of(path) in stems
        return bare_name(path) in names

    return [path for path in captions if not (has_picture(path) or any(map(holds_no_captions, path.split("/")[:-1])))]
