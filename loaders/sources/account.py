"""The reasons for which a dataset's files are not used, and how those are reported."""

from __future__ import annotations

import logging
from collections import Counter
from typing import Any, Iterable, NamedTuple, Sequence

log = logging.getLogger("loaders.sources")

MOST_STRAY_TEXTS = 20  # such as a licence and a README. More are taken for captions.
_CASES_LOGGED = 5

# These are the kinds of reason. Stored indexes and the JSON of `check` hold them, so they are names that must stay.

# Left out on purpose, or no sample at all.
SYSTEM = "hidden or system file"
OTHER_KIND = "neither a sample nor a caption"
TRAINER_FILE = "another trainer's cache or mask"
OTHER_SPLIT = "in another split"
FILTERED = "samples that the filters leave out"
FAILED_DOWNLOADS = "rows whose download failed"
HARMLESS = (SYSTEM, OTHER_KIND, TRAINER_FILE, OTHER_SPLIT, FILTERED, FAILED_DOWNLOADS)

# Not used either, which `check` points out, but a run need not.
UNLISTED = "image that no record lists"
OTHER_MEMBERS = "images that are no part of a sample"
UNUSED_CAPTION = "caption used by no image"
NO_REPEATS = "its folder has 0 repeats"
SECOND_PATH = "a link to a folder that is read already"
_QUIET = (*HARMLESS, UNLISTED, OTHER_MEMBERS, UNUSED_CAPTION, NO_REPEATS, SECOND_PATH)

# Samples that are lost. They count against the error budget.
MISSING_FILE = "listed, but there is no such file"
MISSING_SHARD = "a gap in the shards' numbering"
BROKEN_LINK = "broken link"
CUT_SHARD = "cut-off or damaged shard"
UNREADABLE_HEADER = "unreadable header"
BROKEN_RECORD = "unusable record"
NO_PARTNER = "no file of this name"
SEVERAL_PARTNERS = "several files of this name"
LOST = (
    MISSING_FILE,
    MISSING_SHARD,
    BROKEN_LINK,
    CUT_SHARD,
    UNREADABLE_HEADER,
    BROKEN_RECORD,
    NO_PARTNER,
    SEVERAL_PARTNERS,
)

# Pictures with no caption. They count only towards the rule that half of a set must be usable.
NO_CAPTION = "image with no caption"
AMBIGUOUS_CAPTION = "image with an ambiguous caption"
UNCAPTIONED = (NO_CAPTION, AMBIGUOUS_CAPTION)
OF_SAMPLES = (*LOST, *UNCAPTIONED)
NO_FIRST_FILE = "file whose sample has no first image"  # It counts like them, since it may be held out.

# Other reasons that the user is warned of.
DAMAGED = "damaged"
NOT_COUNTED = "not directly in a folder named like 10_name"
NOT_APPLIED = "an EveryDream 2 setting or YAML caption, which is not applied"
LINK_LOOP = "link loop"
ARCHIVE = "an archive, which must be unpacked to be read"
VIDEO = "a video, which cannot be loaded"


class Reason(str):
    """A kind of reason with a detail about one file, as in "unreadable header: the file is empty"."""

    kind: str
    detail: str

    def __new__(cls, kind: str, detail: object) -> Reason:
        reason = super().__new__(cls, f"{kind}: {detail}")
        reason.kind = kind
        reason.detail = str(detail)
        return reason

    def __reduce__(self) -> tuple[Any, ...]:
        return Reason, (self.kind, self.detail)


class Skipped(NamedTuple):
    """A file that was found but is not used."""

    path: str
    reason: str  # a kind alone, or a `Reason`

    @property
    def kind(self) -> str:
        """The reason without its detail, which is the same for all files that are skipped alike."""
        return self.reason.kind if isinstance(self.reason, Reason) else self.reason

    @property
    def detail(self) -> str:
        """What the reason says about this file alone, or ""."""
        return self.reason.detail if isinstance(self.reason, Reason) else ""


class Caution(str):
    """A note that the user should act on. It is logged as a warning, and any other note as information."""


class Stage(NamedTuple):
    """One step of opening a dataset: the files that it left out, and how many samples it passed on."""

    skipped: Sequence[Skipped]
    passed: int


def skipped_from_json(pairs: Iterable[Sequence[str]]) -> list[Skipped]:
    """Reads what an index or a report has stored: pairs of a path and "KIND" or "KIND: DETAIL"."""
    skipped = []
    for path, stored in pairs:
        kind, has_detail, detail = stored.partition(": ")
        skipped.append(Skipped(path, Reason(kind, detail) if has_detail else kind))
    return skipped


def summarize(skipped: Iterable[Skipped]) -> str:
    """Returns a count and an example for each kind of reason."""
    counts: Counter[str] = Counter()
    examples: dict[str, str] = {}
    for file in skipped:
        counts[file.kind] += 1
        examples.setdefault(file.kind, file.path)
    return "; ".join(f"{count} ({kind}, such as {examples[kind]!r})" for kind, count in counts.most_common())


def example(skipped: Iterable[Skipped]) -> str:
    """Returns a further sentence for a message, on the first file whose reason gives details, if there is one."""
    for file in skipped:
        if file.detail:
            return f". {file.path}: {file.reason}"
    return ""


def warn_of_case(number: int, message: str, kind: str) -> None:
    """Logs one of many alike cases, numbered from 1. The first few are warnings, and then a count at each tenfold."""
    if number <= _CASES_LOGGED:
        log.warning("%s", message)
        return
    log.info("%s", message)
    is_power_of_ten = str(number).rstrip("0") == "1"
    if is_power_of_ten:
        log.warning("%d %s so far", number, kind)


def log_notes(name: str, notes: Sequence[str]) -> None:
    """Logs the notes, of which only the first few cautions are warnings."""
    cautions = [note for note in notes if isinstance(note, Caution)]
    for note in notes:
        level = logging.WARNING if note in cautions[:_CASES_LOGGED] else logging.INFO
        log.log(level, "%s: %s", name, note)
    if len(cautions) > _CASES_LOGGED:
        log.warning("%s: and %d more, which loader.sources lists", name, len(cautions) - _CASES_LOGGED)


def warn_of_skipped(name: str, used: int, skipped: Sequence[Skipped]) -> None:
    """Logs the first few losses, and then a count of all that the user should know about."""
    notable = [file for file in skipped if file.kind not in _QUIET]
    shown = [file for file in notable if file.kind in LOST][:_CASES_LOGGED]
    for path, reason in shown:
        log.warning("%s: skipping %r: %s", name, path, reason)
    if len(notable) > len(shown):
        log.warning("%s: using %d samples, skipping %s", name, used, summarize(notable))
