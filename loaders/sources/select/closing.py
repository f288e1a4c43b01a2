"""Closes a table's account: every file is then used, left out on purpose, or lost."""

from __future__ import annotations

import itertools
import posixpath
import re
from typing import Collection, Iterable

from loaders.errors import DatasetError, Unclear
from loaders.sources.account import (
    BROKEN_LINK,
    MISSING_FILE,
    MOST_STRAY_TEXTS,
    NO_CAPTION,
    OF_SAMPLES,
    OTHER_MEMBERS,
    OTHER_SPLIT,
    UNLISTED,
    UNUSED_CAPTION,
    Caution,
    Reason,
    Skipped,
    Stage,
    example,
    summarize,
)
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
_NAMES_COMPARED = 1000


def close_account(table: SampleTable, name: str) -> None:
    """Completes `table.account`, and refuses a table that has no usable row."""
    account = table.account
    unused = _with_held_out_marked(table, _unused_files(table))
    _note_orphans(table, unused)
    unusable = [file for row, file in sorted(table.unusable.items()) if table.kept is None or table.kept[row]]

    # The error budget judges the files that got no row, and then the rows that are lost.
    counted = {file for stage in account.stages for file in stage.skipped}
    extensions = IMAGE_EXTENSIONS.union(account.listing.extensions if account.listing else ())
    uncounted = [file for file in unused if _may_cost_a_sample(file, extensions) and file not in counted]
    samples_found = len(table) + account.dropped - len(account.held_out)
    account.stages += [Stage(uncounted, samples_found), Stage(unusable, table.count)]

    account.skipped = unusable + sorted(unused + _held_out_files(table))
    _note_held_out(table, unused)
    account.listing = None
    account.unnumbered = None
    account.held_out_paths = set()
    if not table.count:
        raise nothing_usable(name, account.skipped, table.root if table.reader.is_loose else None)


def nothing_usable(name: str, skipped: list[Skipped], root: str | None = None) -> DatasetError:
    """Returns the error for a dataset of which nothing is left. `root` is where its loose files' paths start."""
    lost = [file for file in skipped if file.kind in OF_SAMPLES]
    kinds = {file.kind for file in lost}
    shown = lost or skipped
    message = f"{name} has no usable sample: {summarize(shown) or 'it is empty'}{example(shown)}"
    if root and MISSING_FILE in kinds:
        message += f". Paths start from {root}"
    if NO_CAPTION in kinds:
        return Unclear(message, NO_CAPTIONS)
    return Unclear(message)


def _may_cost_a_sample(file: Skipped, extensions: Collection[str]) -> bool:
    """Whether the error budget should see a file. A broken link costs a sample only if it has a sample's extension."""
    return file.kind != BROKEN_LINK or extension_of(file.path) in extensions


def _unused_files(table: SampleTable) -> list[Skipped]:
    """Returns what the layout skipped and nothing has used since, and all else in the folder that nothing has read."""
    account = table.account
    if not account.listing:
        return account.skipped
    used: list[Iterable[str]] = [account.metadata, table.caption_files, *table.files.values()]
    reason_for_pictures = OTHER_MEMBERS
    if table.columns:  # A table lists the samples, and may give full paths.
        used = [within(table.root, paths) for paths in used]
        reason_for_pictures = UNLISTED
    still_unused = without([file.path for file in account.skipped], used)
    skipped = [file for file in account.skipped if file.path in still_unused]
    return [*skipped, *account.listing.unused(reason_for_pictures, [*used, still_unused])]


def _with_held_out_marked(table: SampleTable, unused: list[Skipped]) -> list[Skipped]:
    """Returns the files, with another split as the reason for those that belong to one.

    Those are named like a held-out picture, or lie in a folder whose pictures are all held out.
    """
    account = table.account
    listed = account.listing.held_out if account.listing else ()
    stems = set(map(stem_of, account.held_out_paths))
    folders = set(map(folder_of, account.held_out_paths))
    if folders:
        folders.difference_update(map(folder_of, table.usable_names()))

    def is_held_out(path: str) -> bool:
        return path in listed or stem_of(path) in stems or folder_of(path) in folders

    return [Skipped(file.path, OTHER_SPLIT) if is_held_out(file.path) else file for file in unused]


def _held_out_files(table: SampleTable) -> list[Skipped]:
    """Returns the files of the held-out rows.

    Millions of a shard's or a `Dataset`'s rows can be held out, so those are only counted.
    """
    rows = table.account.held_out
    if not len(rows):
        return []
    if not table.reader.is_loose:
        return [Skipped(".", Reason(OTHER_SPLIT, f"{len(rows):,}"))]
    paths: set[str] = set()
    for column in (*table.files.values(), table.caption_files):
        paths.update(column.take(rows))
    paths.difference_update([""], table.usable_names())
    return [Skipped(path, OTHER_SPLIT) for path in paths]


def _note_held_out(table: SampleTable, unused: list[Skipped]) -> None:
    """Says that splits are left out. That is a warning if a name may just as well be a subject's."""
    account = table.account
    files = [file.path for file in unused if file.kind == OTHER_SPLIT]
    paths = [*table.names.take(account.held_out[:1]), *files, *account.held_out_paths]
    if not paths:
        return
    account.notes.append(
        f"only the training split is used, and not such as {min(paths)!r}. To load another, give its path or "
        "where={'split': ...}; Source(held_out=True) keeps all"
    )
    if name := doubtful_split(paths, table.names):
        advice = "If it is none, pass Source(held_out=True). If it is, put 'train' into the name of its training part"
        account.notes.append(Caution(f"{name!r} is left out, since it is named like a split. {advice}"))


def _note_orphans(table: SampleTable, unused: list[Skipped]) -> None:
    """Points out captions whose pictures are gone. They are named like the samples, or are too many to be strays."""
    explained = {stem_of(file.path) for file in unused if file.kind != UNUSED_CAPTION}
    orphans = [file.path for file in unused if stem_of(file.path) not in explained]
    if orphans and table.account.listing:
        orphans = _without_a_picture(orphans, table.account.listing)
    if not orphans:
        return
    sample_forms = set(map(_form_of_name, itertools.islice(table.names, _NAMES_COMPARED)))
    if len(orphans) > MOST_STRAY_TEXTS or sample_forms.intersection(map(_form_of_name, orphans)):
        table.account.notes.append(Caution(f"{len(orphans):,} captions have no picture, such as {min(orphans)!r}"))


def _form_of_name(path: str) -> str:
    """Returns a path's stem with every digit as 0, which is the same for files that are numbered alike."""
    return _DIGIT.sub("0", stem_of(path))


def _without_a_picture(captions: list[str], listing: Listing) -> list[str]:
    """Returns the unused captions that lack a picture, and lie in no folder of logs or the like.

    A caption's picture may well be there, as when a table gave it another.
    """
    stems = set(map(stem_of, listing.pictures))
    names = set(map(posixpath.basename, stems))

    def is_orphan(path: str) -> bool:
        lies_among_pictures = folder_of(path) in listing.counts
        has_picture = stem_of(path) in stems if lies_among_pictures else bare_name(path) in names
        folders = path.split("/")[:-1]
        return not has_picture and not any(map(holds_no_captions, folders))

    return list(filter(is_orphan, captions))
