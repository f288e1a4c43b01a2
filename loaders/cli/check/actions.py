"""What to do about a report's findings, the most serious first."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Iterator, Sequence

from loaders.cli.check.accounting import COMPANION
from loaders.cli.check.report import DAMAGE
from loaders.sources import account

# Finding -> what it is, and what to do. Errors come first, then what spoils training silently, then what is only lost.
_ERRORS = {
    "refused_captions": ("captions so long that they stop the run", "Raise text_len, or set Captions(truncate=True)"),
    "unusable_pairs": (
        "pictures that cannot share their sample's crop",
        "Set Picture(aligned=False) if they need not line up, or Crop(stretch=True) if they show the same view",
    ),
    "damaged": ("damaged files", "Replace or remove them; `loaders check --deep --json` lists them all"),
    "missing": ("files that are listed, but absent", "Restore them, or say where paths start with Source(root=)"),
    account.NO_CAPTION: (
        "pictures with no caption",
        'Write their captions, give all one with Source(caption=), or keep them with Captions(missing="empty")',
    ),
    account.AMBIGUOUS_CAPTION: (
        "pictures with several possible caption files",
        "Put each caption beside its picture, or name their folder with Source(text=)",
    ),
    account.NO_PARTNER: ("files that lack a partner", "Add the partners, or set Picture(optional=True)"),
    account.NO_FIRST_FILE: ("files whose sample has no first image", "Add those images, or remove the files"),
    account.SEVERAL_PARTNERS: (
        "files with several possible partners",
        'Keep one of each name, or choose with a pattern such as Picture("{stem}.png")',
    ),
}
_WARNINGS = {
    "held_out": (
        "samples in training whose folder or shard is named as held out",
        "Give Source the training part alone, or leave them out with Source(where=)",
    ),
    "split_duplicates": (
        "pictures that are both in training and held out",
        "Remove the copies in training, or drop them with Loader(exclude=)",
    ),
    "shard_gaps": ("gaps in the shards' numbering", "Fetch the missing shards, or name the others with Source(path)"),
    "caption_fragments": (
        "caption files that look like one text, of which a sample gets only one line",
        'Set Captions(lines="all")',
    ),
    "empty_masks": (
        "masks that are nearly empty",
        'Paint what counts white; for a mask in the transparency, set Picture(channel="alpha")',
    ),
    "shared_captions": (
        "caption files that different pictures share",
        "Give each its own, as in a.jpg.txt, or drop the spare pictures with Loader(exclude=)",
    ),
    account.UNUSED_CAPTION: (
        "caption files that no picture uses",
        "Name them as their pictures are, or choose them with Source(text=) or Source(layout=)",
    ),
    account.UNLISTED: ("pictures that no record lists", "Add records for them, or choose another Source(layout=)"),
    "other_files": ("files that are skipped for other reasons", "`loaders check --json` gives each one's reason"),
    "long_captions": ("captions that are cut short", "Raise text_len, or shorten them with Captions(function=)"),
    "duplicates": ("pictures with exact copies", "Remove the copies, or drop them with Loader(exclude=)"),
    "tiny": ("tiny pictures", "Remove them, or keep them small with Buckets(enlarge=False)"),
    "messages": ("other warnings", "Follow each; `loaders check --json` lists them all"),
}
_FOLLOWS_FROM_ANOTHER = (*account.HARMLESS, *DAMAGE, account.MISSING_SHARD, COMPANION)


def actions_for(report: dict[str, Any]) -> list[dict[str, Any]]:
    found = _examples(report)
    return [
        {
            "finding": finding,
            "severity": "error" if finding in _ERRORS else "warning",
            "count": len(found[finding]),
            "problem": problem,
            "example": found[finding][0],
            "advice": advice,
        }
        for finding, (problem, advice) in {**_ERRORS, **_WARNINGS}.items()
        if found.get(finding)
    ]


def _examples(report: dict[str, Any]) -> dict[str, list[str]]:
    """Finding -> a file for each of its cases."""
    found = defaultdict(list, {name: list(_paths(report.get(name, ()))) for name in (*_ERRORS, *_WARNINGS)})
    pairs = set(found["unusable_pairs"])
    found["damaged"] = [path for path in found["damaged"] if path not in pairs]
    for name, is_cut in (("long_captions", True), ("refused_captions", False)):
        found[name] = [each["path"] for each in report["long_captions"] if each["truncated"] == is_cut]
    for file in report["skipped_files"]:
        if (kind := account.kind_of(file["reason"])) not in _FOLLOWS_FROM_ANOTHER:
            found[kind if kind in found else "other_files"].append(file["path"])
    return found


def _paths(cases: Sequence[Any]) -> Iterator[str]:
    for case in cases:
        named: Any = case.get("path", case.get("training")) if isinstance(case, dict) else case
        yield named[0] if isinstance(named, list) else named
