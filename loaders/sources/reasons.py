"""Why a file is not used, and how much that matters."""

from __future__ import annotations

import logging
from collections import Counter
from typing import Iterable, Sequence

from loaders.sources.index import Index, Skipped

log = logging.getLogger("loaders.sources")

_MOST_LOGGED = 50

SYSTEM = "hidden or system file"
OTHER_KIND = "neither a sample nor a caption"
TRAINER_FILE = "another trainer's cache or mask"
OTHER_SPLIT = "in another split"
FILTERED = "samples that the filters leave out"
FAILED_DOWNLOADS = "rows whose download failed"
OTHER_MEMBERS = "images that are no part of a sample"
HARMLESS = (SYSTEM, OTHER_KIND, TRAINER_FILE, OTHER_SPLIT, FILTERED, FAILED_DOWNLOADS)

MISSING_FILE = "listed, but there is no such file"
UNREADABLE_HEADER = "unreadable header"
DAMAGED = "damaged"
BROKEN_RECORD = "unusable record"
CUT_SHARD = "cut-off or damaged shard"
FAULTS = (MISSING_FILE, UNREADABLE_HEADER, BROKEN_RECORD, CUT_SHARD)  # these count against the error budget

MISSING_SHARD = "a gap in the shards' numbering"
NO_CAPTION = "image with no caption"
AMBIGUOUS_CAPTION = "image with an ambiguous caption"
UNUSED_CAPTION = "caption used by no image"
UNLISTED = "image that no record lists"
NO_PARTNER = "no file of this name"
SEVERAL_PARTNERS = "several files of this name"
BROKEN_LINK = "broken link"
LINK_LOOP = "link loop"
SECOND_PATH = "a link to a folder that is read already"
ARCHIVE = "an archive, which must be unpacked to be read"

UNCAPTIONED_HINT = '. To use samples without captions, give Loader captions=Captions(missing="empty")'


def kind_of(reason: str) -> str:
    """What follows a colon in a reason is about one file."""
    return reason.partition(": ")[0]


def summarize(skipped: Iterable[Skipped]) -> str:
    counts: Counter[str] = Counter()
    examples: dict[str, str] = {}
    for path, reason in skipped:
        counts[kind_of(reason)] += 1
        examples.setdefault(kind_of(reason), path)
    return "; ".join(f"{count} ({kind}, such as {examples[kind]!r})" for kind, count in counts.most_common())


def announce(where: str, index: Index) -> Index:
    """Logs the layout, as a warning if anything was inferred, and then what is skipped."""
    used = index.count
    notes = index.notes[:_MOST_LOGGED] + (f"and {len(index.notes) - _MOST_LOGGED} more",) * (
        len(index.notes) > _MOST_LOGGED
    )
    level = logging.WARNING if notes else logging.INFO
    log.log(level, "%s: %s layout, %d samples%s", where, index.layout, used, "".join(f"; {note}" for note in notes))
    warn_of_skipped(where, used, index.skipped)
    return index


def warn_of_skipped(where: str, used: int, skipped: Sequence[Skipped]) -> None:
    faults = [file for file in skipped if kind_of(file.reason) in FAULTS]
    for path, reason in faults[:_MOST_LOGGED]:
        log.warning("%s: skipping %r: %s", where, path, reason)
    rest = [file for file in skipped if kind_of(file.reason) not in HARMLESS + FAULTS] + faults[_MOST_LOGGED:]
    if rest:
        log.warning("%s: using %d samples, skipping %s", where, used, summarize(rest))
