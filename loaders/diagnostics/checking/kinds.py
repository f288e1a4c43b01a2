"""`Finding`, and the one table of what each kind means. The text, the JSON and the page are worded by it."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from loaders.diagnostics.checking.accounting import COMPANION
from loaders.sources import account

ERROR = "error"  # It fails the check.
WARNING = "warning"  # It fails a strict check.
NOTE = "note"  # It may well be meant, and never fails it.


class Finding(NamedTuple):
    """One thing that `check` has found to be wrong, or worth knowing, about one file.

    Attributes:
        kind: A name such as "damaged" or "duplicates", or the reason for which the file is skipped.
        path: The file, as reports name it. It is "" if the finding is about no one file.
        detail: What is known of this case, in words.
        data: The same as plain JSON values, which stand for it in the lists of `Checkup.as_dict`.

    Example:
        ```python
        from loaders import Loader
        from loaders.diagnostics import Finding, check

        finding: Finding
        for finding in check(Loader("photos/", 8)).findings:
            if finding.severity == "error":
                print(f"{finding.path} is among the {finding.problem}. {finding.advice}")
        ```
    """

    kind: str
    path: str = ""
    detail: str = ""
    data: Any = None

    @property
    def severity(self) -> str:
        """It is "error" if it fails the check, "warning" if it fails a strict one, and otherwise "note"."""
        return KINDS[self.kind].severity

    @property
    def problem(self) -> str:
        """What the findings of its kind are, such as "damaged files"."""
        return KINDS[self.kind].problem

    @property
    def advice(self) -> str:
        """What to do about it. It is "" if the finding only follows from another."""
        return KINDS[self.kind].advice


class Kind(NamedTuple):
    """What all findings of one kind have in common."""

    severity: str
    problem: str
    advice: str


# Errors come first, then what spoils training silently, and then what is only lost.
KINDS = {
    "refused_captions": Kind(
        ERROR, "captions so long that they stop the run", "Raise text_len, or set Captions(truncate=True)"
    ),
    "unusable_pairs": Kind(
        ERROR,
        "pictures that cannot share their sample's crop",
        "Set Picture(aligned=False) if they need not line up, or Crop(stretch=True) if they show the same view",
    ),
    "damaged": Kind(ERROR, "damaged files", "Replace or remove them; `loaders check --deep --json` lists them all"),
    "missing": Kind(
        ERROR, "files that are listed, but absent", "Restore them, or say where paths start with Source(root=)"
    ),
    account.NO_CAPTION: Kind(
        ERROR,
        "pictures with no caption",
        'Write their captions, give all one with Source(caption=), or keep them with Captions(missing="empty")',
    ),
    account.AMBIGUOUS_CAPTION: Kind(
        ERROR,
        "pictures with several possible caption files",
        "Put each caption beside its picture, or name their folder with Source(text=)",
    ),
    account.NO_PARTNER: Kind(ERROR, "files that lack a partner", "Add the partners, or set Picture(optional=True)"),
    account.NO_FIRST_FILE: Kind(
        ERROR, "files whose sample has no first image", "Add those images, or remove the files"
    ),
    account.SEVERAL_PARTNERS: Kind(
        ERROR,
        "files with several possible partners",
        'Keep one of each name, or choose with a pattern such as Picture("{stem}.png")',
    ),
    "held_out": Kind(
        WARNING,
        "samples in training whose folder or shard is named as held out",
        "Give Source the training part alone, or leave them out with Source(where=)",
    ),
    "split_duplicates": Kind(
        WARNING,
        "pictures that are both in training and held out",
        "Remove the copies in training, or drop them with Loader(exclude=)",
    ),
    "shard_gaps": Kind(
        WARNING, "gaps in the shards' numbering", "Fetch the missing shards, or name the others with Source(path)"
    ),
    "caption_fragments": Kind(
        WARNING,
        "caption files that look like one text, of which a sample gets only one line",
        'Set Captions(lines="all")',
    ),
    "empty_masks": Kind(
        WARNING,
        "masks that are nearly empty",
        'Paint what counts white; for a mask in the transparency, set Picture(channel="alpha")',
    ),
    "shared_captions": Kind(
        WARNING,
        "caption files that different pictures share",
        "Give each its own, as in a.jpg.txt, or drop the spare pictures with Loader(exclude=)",
    ),
    account.UNUSED_CAPTION: Kind(
        WARNING,
        "caption files that no picture uses",
        "Name them as their pictures are, or choose them with Source(text=) or Source(layout=)",
    ),
    account.UNLISTED: Kind(
        WARNING, "pictures that no record lists", "Add records for them, or choose another Source(layout=)"
    ),
    "other_files": Kind(
        WARNING, "files that are skipped for other reasons", "`loaders check --json` gives each one's reason"
    ),
    COMPANION: Kind(WARNING, "other files of skipped samples", ""),
    "long_captions": Kind(
        WARNING, "captions that are cut short", "Raise text_len, or shorten them with Captions(function=)"
    ),
    "duplicates": Kind(WARNING, "pictures with exact copies", "Remove the copies, or drop them with Loader(exclude=)"),
    "tiny": Kind(WARNING, "tiny pictures", "Remove them, or keep them small with Buckets(enlarge=False)"),
    "messages": Kind(WARNING, "other warnings", "Follow each; `loaders check --json` lists them all"),
    "cropped": Kind(
        NOTE,
        "pictures that lose over a fifth to cropping",
        "If the model takes several shapes, set Loader(buckets=True); `loaders check --buckets` shows what that keeps",
    ),
}

_LISTED_ALONE = (
    *("unusable_pairs", "missing", "held_out", "split_duplicates", "shard_gaps", "caption_fragments"),
    *("empty_masks", "shared_captions", "duplicates", "tiny", "messages"),
)
# The JSON's lists, each with the kinds of finding whose `data` it holds.
LISTS: dict[str, Sequence[str]] = {
    "long_captions": ["refused_captions", "long_captions"],
    "damaged": ["unusable_pairs", "damaged"],
    "orphans": [
        *account.UNCAPTIONED,
        account.NO_PARTNER,
        account.NO_FIRST_FILE,
        account.SEVERAL_PARTNERS,
        account.UNUSED_CAPTION,
        account.UNLISTED,
    ],
    **{kind: [kind] for kind in _LISTED_ALONE},
}
