"""`Finding`, and the one table of what each kind means. The text, the JSON and the page are worded by it."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from loaders.cli.check.accounting import COMPANION
from loaders.sources import account

ERROR = "error"  # It fails the check.
WARNING = "warning"  # It fails the check under --strict.
NOTE = "note"  # It may well be meant, and never fails it.


class Finding(NamedTuple):
    """One thing that is wrong, or worth knowing, about one file."""

    kind: str  # a key of `KINDS`
    path: str  # It is "" if the finding is about no one file.
    detail: str
    record: Any = None  # what stands for it in the JSON's lists


class Kind(NamedTuple):
    severity: str
    title: str
    advice: str  # It is "" for what only follows from another finding.
    lists: Sequence[str] = ()  # the JSON's fields that hold its records


_ORPHANS = ["orphans"]

# Errors come first, then what spoils training silently, and then what is only lost.
KINDS = {
    "refused_captions": Kind(
        ERROR,
        "captions so long that they stop the run",
        "Raise text_len, or set Captions(truncate=True)",
        ["long_captions"],
    ),
    "unusable_pairs": Kind(
        ERROR,
        "pictures that cannot share their sample's crop",
        "Set Picture(aligned=False) if they need not line up, or Crop(stretch=True) if they show the same view",
        ["unusable_pairs", "damaged"],
    ),
    "damaged": Kind(
        ERROR, "damaged files", "Replace or remove them; `loaders check --deep --json` lists them all", ["damaged"]
    ),
    "missing": Kind(
        ERROR,
        "files that are listed, but absent",
        "Restore them, or say where paths start with Source(root=)",
        ["missing"],
    ),
    account.NO_CAPTION: Kind(
        ERROR,
        "pictures with no caption",
        'Write their captions, give all one with Source(caption=), or keep them with Captions(missing="empty")',
        _ORPHANS,
    ),
    account.AMBIGUOUS_CAPTION: Kind(
        ERROR,
        "pictures with several possible caption files",
        "Put each caption beside its picture, or name their folder with Source(text=)",
        _ORPHANS,
    ),
    account.NO_PARTNER: Kind(
        ERROR, "files that lack a partner", "Add the partners, or set Picture(optional=True)", _ORPHANS
    ),
    account.NO_FIRST_FILE: Kind(
        ERROR, "files whose sample has no first image", "Add those images, or remove the files", _ORPHANS
    ),
    account.SEVERAL_PARTNERS: Kind(
        ERROR,
        "files with several possible partners",
        'Keep one of each name, or choose with a pattern such as Picture("{stem}.png")',
        _ORPHANS,
    ),
    "held_out": Kind(
        WARNING,
        "samples in training whose folder or shard is named as held out",
        "Give Source the training part alone, or leave them out with Source(where=)",
        ["held_out"],
    ),
    "split_duplicates": Kind(
        WARNING,
        "pictures that are both in training and held out",
        "Remove the copies in training, or drop them with Loader(exclude=)",
        ["split_duplicates"],
    ),
    "shard_gaps": Kind(
        WARNING,
        "gaps in the shards' numbering",
        "Fetch the missing shards, or name the others with Source(path)",
        ["shard_gaps"],
    ),
    "caption_fragments": Kind(
        WARNING,
        "caption files that look like one text, of which a sample gets only one line",
        'Set Captions(lines="all")',
        ["caption_fragments"],
    ),
    "empty_masks": Kind(
        WARNING,
        "masks that are nearly empty",
        'Paint what counts white; for a mask in the transparency, set Picture(channel="alpha")',
        ["empty_masks"],
    ),
    "shared_captions": Kind(
        WARNING,
        "caption files that different pictures share",
        "Give each its own, as in a.jpg.txt, or drop the spare pictures with Loader(exclude=)",
        ["shared_captions"],
    ),
    account.UNUSED_CAPTION: Kind(
        WARNING,
        "caption files that no picture uses",
        "Name them as their pictures are, or choose them with Source(text=) or Source(layout=)",
        _ORPHANS,
    ),
    account.UNLISTED: Kind(
        WARNING, "pictures that no record lists", "Add records for them, or choose another Source(layout=)", _ORPHANS
    ),
    "other_files": Kind(
        WARNING, "files that are skipped for other reasons", "`loaders check --json` gives each one's reason"
    ),
    COMPANION: Kind(WARNING, "other files of skipped samples", ""),
    "long_captions": Kind(
        WARNING,
        "captions that are cut short",
        "Raise text_len, or shorten them with Captions(function=)",
        ["long_captions"],
    ),
    "duplicates": Kind(
        WARNING, "pictures with exact copies", "Remove the copies, or drop them with Loader(exclude=)", ["duplicates"]
    ),
    "tiny": Kind(WARNING, "tiny pictures", "Remove them, or keep them small with Buckets(enlarge=False)", ["tiny"]),
    "messages": Kind(WARNING, "other warnings", "Follow each; `loaders check --json` lists them all", ["messages"]),
    "cropped": Kind(
        NOTE,
        "pictures that lose over a fifth to cropping",
        "If the model takes several shapes, set Loader(buckets=True); `loaders check --buckets` shows what that keeps",
    ),
}
