"""EveryDream's files: a picture's name is its caption, and a `multiply.txt` holds its folder's repeats."""

from __future__ import annotations

import contextlib
import re

from loaders.errors import DamagedContent, DatasetError, Unclear
from loaders.sources.account import NOT_APPLIED
from loaders.sources.caption_reading import read_text
from loaders.sources.layouts.naming import MULTIPLY, Naming, control_files
from loaders.sources.listing import Listing, bare_name, folder_of
from loaders.sources.prose import count_matching
from loaders.sources.table import Account

_MOST_REPEATS = 1_000_000
_PHRASE = re.compile(r"[^\W\d_][^\d()]* [^\d()]*[^\W\d_]")
_CAMERA_NAME = re.compile(r"(?i)(img|image|dsc[nf]?|pxl|dji|photo|pic|screenshot|frame|untitled)?[\W\d]*")


def are_named_by_phrases(listing: Listing) -> bool:
    """Whether most pictures' names are several words."""
    return count_matching(_PHRASE.fullmatch, map(_caption_in_name, listing.pictures)) > len(listing.pictures) / 2


def naming(listing: Listing, account: Account, is_asked_for: bool) -> Naming:
    """Returns what the names and the control files say, and accounts for those files.

    A camera's name, such as IMG_0042, is a caption only if this layout `is_asked_for`, since EveryDream takes it so.
    """
    repeats: dict[str, float] = dict.fromkeys(listing.counts, 1)
    objection = None
    other_controls = []
    for path in control_files(listing):
        if not path.endswith(MULTIPLY):
            other_controls.append(path)
            continue
        account.metadata.add(path)
        factor = _read_factor(listing.locate(path))
        if factor is None:
            expected = f"one number from 0 to {_MOST_REPEATS:,}, such as 2.5"
            objection = DatasetError(f"{listing.locate(path)} must hold {expected}; mend or remove it")
        else:
            repeats[folder_of(path)] = factor
            account.notes.append(f"{path}: {listing.counts[folder_of(path)]:,} images x {factor:g} repeats")

    yaml_files = _yaml_captions(listing)
    if yaml_files and not is_asked_for:
        problem = f"{listing.root} has EveryDream 2's YAML captions or tags, such as {min(yaml_files)!r}"
        objection = Unclear(f"{problem}, which are not read. It can be loaded without them", {"layout": "everydream"})
    account.skip(yaml_files + other_controls, NOT_APPLIED)

    caption = _caption_in_name if is_asked_for else _caption_unless_a_cameras
    return Naming(repeats, caption, "all", objection)


def _yaml_captions(listing: Listing) -> list[str]:
    """Returns EveryDream 2's YAML files, each of which is for one picture or for a whole folder."""
    paths = listing.others("yaml", "yml")
    sidecars = listing.sidecars_among(paths)
    return [path for path in paths if path in sidecars or bare_name(path) in ("local", "global")]


def _caption_in_name(path: str) -> str:
    """Returns a picture's name up to its first underscore."""
    return bare_name(path).partition("_")[0].strip()


def _caption_unless_a_cameras(path: str) -> str:
    caption = _caption_in_name(path)
    return "" if _CAMERA_NAME.fullmatch(caption) else caption


def _read_factor(path: str) -> float | None:
    """Returns the repeats in a `multiply.txt`, or None if it holds anything else."""
    with contextlib.suppress(ValueError, DamagedContent):
        factor = float(read_text(path, None))
        if 0 <= factor <= _MOST_REPEATS:
            return factor
    return None
