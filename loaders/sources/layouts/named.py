"""The layouts in which names give repeats and captions: kohya's folders, and EveryDream's files."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
from typing import Callable, NamedTuple

from loaders.errors import DamagedContent, DatasetError, Unclear
from loaders.sources import account
from loaders.sources.account import Account
from loaders.sources.caption_reading import read_text
from loaders.sources.listing import Listing, bare_name, folder_of, stem_of

_COUNTED = re.compile(r"([0-9]{1,9})_(.*)", re.DOTALL)
_LEAST_YEAR = 1000
_CAMERA_PATH = re.compile(r"(?:.*/)?[1-9][0-9]{2}_[0-9A-Z_]{4}/(?=.{0,3}[A-Za-z])\w{4}[0-9]{4}\.\w+")  # by the DCF
_LETTER = re.compile(r"[^\W\d_]")

_MOST_REPEATS = 1_000_000
_MULTIPLY = "multiply.txt"
_SETTINGS = ("cond_dropout.txt", "flip_p.txt", "loss_scale.txt", "batch_id.txt", "shuffle_tags.txt")
_CONTROLS = (_MULTIPLY, *_SETTINGS)
_PHRASE = re.compile(r"[^\W\d_][^\d()]* [^\d()]*[^\W\d_]")
_CAMERA_NAME = re.compile(r"(?i)(img|image|dsc[nf]?|pxl|dji|photo|pic|screenshot|frame|untitled)?[\W\d]*")


class Naming(NamedTuple):
    """What such a layout says of a folder of pictures."""

    repeats: dict[str, float]  # by folder. The pictures in any other are not used.
    caption: Callable[[str], str]  # of a picture that has no caption file
    lines: str  # what its tool does with a caption file of several lines
    objection: DatasetError | None = None  # why it would not give what the folder's owner means


def _counted(folder: str) -> re.Match[str] | None:
    return _COUNTED.fullmatch(posixpath.basename(folder))


def doubt_about_kohya(listing: Listing, captioned: int, from_afar: int) -> str | None:
    """Returns None if the folders are kohya's, "" if they are nothing like it, and else why they may not be."""
    counts = listing.counts
    named = {folder: match for folder in counts if (match := _counted(folder))}
    is_own = not named and "" in counts
    if is_own and (match := _counted(listing.root)):
        named = {"": match}
    if not named:
        return ""
    numbers = sorted(int(match[1]) for match in named.values())
    large = [number for number in numbers if number >= _LEAST_YEAR]
    # A round count such as 1,000 is repeats, if small counts lie beside it.
    are_dates = large == numbers or any(number % 100 or number > 10 * _LEAST_YEAR for number in large)
    count_up = numbers == list(range(numbers[0], numbers[-1] + 1))
    are_serial = count_up and (len(numbers) > 2 and numbers[0] < 2 or len(numbers) > 1 and numbers[0] >= 100)
    has_zeros = any(match[1] != str(int(match[1])) for match in named.values())
    start = listing.root if is_own else ""
    doubts = {
        "it is the name of the folder that was given": is_own and (captioned or numbers[0] < 2),
        "most images lie in other folders": 2 * sum(map(counts.__getitem__, named)) < listing.count_of_samples(),
        "the numbers look like dates or serial numbers": are_dates or are_serial or has_zeros,
        "a camera names its folders so": all(_CAMERA_PATH.fullmatch(f"{start}/{path}") for path in listing.pictures),
        "the names hold no word": not captioned and not any(_LETTER.search(match[2]) for match in named.values()),
        "the captions lie in a tree of their own": 2 * from_afar > len(listing.pictures),
    }
    largest = max(named.values(), key=lambda match: int(match[1]))
    meaning = f'layout="kohya" would read {largest[0]!r} as {numbers[-1]:,} repeats; it was not chosen because'
    return next((f"{meaning} {doubt}" for doubt, holds in doubts.items() if holds), None)


def kohya(listing: Listing, notes: Account) -> Naming:
    """`10_sks dog` repeats its pictures ten times, and captions those that have no caption file."""
    counts = listing.counts
    named = {folder: match for folder in sorted(counts) if (match := _counted(folder or listing.root))}
    notes.notes += [
        f"{match[0]!r}: {counts[folder]:,} images x {int(match[1]):,} repeats" for folder, match in named.items()
    ]
    return Naming(
        {folder: int(match[1]) for folder, match in named.items()}, lambda path: named[folder_of(path)][2], "first"
    )


def controls_of(listing: Listing) -> list[str]:
    """Returns EveryDream's control files. Beside multiply.png, multiply.txt is a caption instead."""
    paths = [path for path in listing.others("txt") if path.endswith(_CONTROLS) and os.path.basename(path) in _CONTROLS]
    stems = set(map(stem_of, listing.pictures)) if paths else ()
    return sorted(path for path in paths if stem_of(path) not in stems)


def are_named_by_phrases(listing: Listing) -> bool:
    return 2 * sum(bool(_PHRASE.fullmatch(_name_caption(path))) for path in listing.pictures) > len(listing.pictures)


def everydream(listing: Listing, notes: Account, is_asked_for: bool) -> Naming:
    """A picture's name is its caption, and a `multiply.txt` holds its folder's repeats.

    A camera's name, such as IMG_0042, is a caption only if this layout `is_asked_for`, since EveryDream takes it so.
    """
    counts = listing.counts
    repeats: dict[str, float] = dict.fromkeys(counts, 1)
    controls = controls_of(listing)
    objection = None
    for path in (path for path in controls if path.endswith(_MULTIPLY)):
        factor = _factor(f"{listing.root}/{path}")
        if factor is None:
            wanted = f"one number from 0 to {_MOST_REPEATS:,}, such as 2.5"
            objection = DatasetError(f"{listing.root}/{path} must hold {wanted}; mend or remove it")
        else:
            repeats[folder_of(path)] = factor
            notes.notes.append(f"{path}: {counts[folder_of(path)]:,} images x {factor:g} repeats")
        notes.metadata.add(path)
    stems = set(map(stem_of, listing.pictures))
    unapplied = [
        path
        for path in listing.others("yaml", "yml")
        if stem_of(path) in stems or bare_name(path) in ("local", "global")
    ]
    if unapplied and not is_asked_for:
        problem = f"{listing.root} has EveryDream 2's YAML captions or tags, such as {min(unapplied)!r}"
        objection = Unclear(f"{problem}, which are not read. It can be loaded without them", {"layout": "everydream"})
    notes.skip([*unapplied, *(path for path in controls if not path.endswith(_MULTIPLY))], account.NOT_APPLIED)

    def caption(path: str) -> str:
        return "" if _CAMERA_NAME.fullmatch(_name_caption(path)) and not is_asked_for else _name_caption(path)

    return Naming(repeats, caption, "all", objection)


def _name_caption(path: str) -> str:
    return stem_of(posixpath.basename(path)).partition("_")[0].strip()


def _factor(path: str) -> float | None:
    with contextlib.suppress(ValueError, DamagedContent):
        if 0 <= (factor := float(read_text(path, None))) <= _MOST_REPEATS:
            return factor
    return None
