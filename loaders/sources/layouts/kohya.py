"""kohya's folders: `10_sks dog` repeats its pictures ten times, and captions those that have no caption file."""

from __future__ import annotations

import posixpath
import re
from typing import NamedTuple

import numpy as np

from loaders.sources.columns import Columns
from loaders.sources.layouts.naming import Naming
from loaders.sources.listing import Listing, folder_of
from loaders.sources.table import Account, SampleTable

IS_REG = "is_reg"  # the column that marks kohya's regularisation pictures
_REGULARISATION = re.compile(r"(?i)(?:^|/)reg(?:ulari[sz]ation)?(?:[-_ ]?(?:images?|imgs?|data))?/")
_COUNTED = re.compile(r"([0-9]{1,9})_(.*)", re.DOTALL)
_LEAST_YEAR = 1000
_CAMERA_PATH = re.compile(r"(?:.*/)?[1-9][0-9]{2}_[0-9A-Z_]{4}/(?=.{0,3}[A-Za-z])\w{4}[0-9]{4}\.\w+")  # by the DCF
_LETTER = re.compile(r"[^\W\d_]")


class _CountedName(NamedTuple):
    """A folder's name such as "10_sks dog", and its two parts."""

    name: str
    repeats: int
    caption: str


def _counted_folders(listing: Listing) -> dict[str, _CountedName]:
    """Returns the folders of pictures that are named like kohya's. The root, "", is judged by its own name."""
    counted = {}
    for folder in listing.counts:
        if match := _COUNTED.fullmatch(posixpath.basename(folder or listing.root)):
            counted[folder] = _CountedName(match[0], int(match[1]), match[2])
    return counted


def has_counted_folders(listing: Listing) -> bool:
    """Whether any folder of pictures is named like kohya's."""
    return bool(_counted_folders(listing))


def doubt(listing: Listing, captioned: int, from_afar: int) -> str | None:
    """Returns a note on why folders that are named like kohya's may not be, or None if nothing speaks against it.

    It takes how many pictures are `captioned`, and how many of those have their caption file in another folder.
    """
    counted = _counted_folders(listing)
    if not counted:
        return None
    if len(counted) > 1:
        counted.pop("", None)  # The root's name counts only if no subfolder's does.
    is_root = "" in counted
    names = counted.values()
    repeats = sorted(name.repeats for name in names)
    has_leading_zeros = any(not name.name.startswith(f"{name.repeats}_") for name in names)
    camera_prefix = f"{listing.root}/" if is_root else "/"

    if is_root and (captioned or repeats[0] < 2):
        reason = "it is the name of the folder that was given"
    elif sum(listing.counts[folder] for folder in counted) < listing.count_of_samples() / 2:
        reason = "most images lie in other folders"
    elif _are_dates(repeats) or _are_serial(repeats) or has_leading_zeros:
        reason = "the numbers look like dates or serial numbers"
    elif all(_CAMERA_PATH.fullmatch(camera_prefix + path) for path in listing.pictures):
        reason = "a camera names its folders so"
    elif not captioned and not any(_LETTER.search(name.caption) for name in names):
        reason = "the names hold no word"
    elif from_afar > len(listing.pictures) / 2:
        reason = "the captions lie in a tree of their own"
    else:
        return None
    largest = max(names, key=lambda name: name.repeats)
    return (
        f'layout="kohya" would read {largest.name!r} as {largest.repeats:,} repeats; it was not chosen because {reason}'
    )


def _are_dates(numbers: list[int]) -> bool:
    """Whether some numbers are years or dates. A round count such as 1,000 is not, if small counts lie beside it."""
    large = [number for number in numbers if number >= _LEAST_YEAR]
    are_round = all(number % 100 == 0 and number <= 10 * _LEAST_YEAR for number in large)
    return large == numbers or not are_round


def _are_serial(numbers: list[int]) -> bool:
    """Whether sorted numbers count up, as 0, 1, 2 or 100, 101 do."""
    first = numbers[0]
    if numbers != list(range(first, first + len(numbers))):
        return False
    return (first < 2 and len(numbers) > 2) or (first >= 100 and len(numbers) > 1)


def naming(listing: Listing, account: Account) -> Naming:
    """Returns what the folders' names say, and notes each one's repeats."""
    counted = _counted_folders(listing)
    repeats = {}
    for folder, name in sorted(counted.items()):
        repeats[folder] = name.repeats
        account.notes.append(f"{name.name!r}: {listing.counts[folder]:,} images x {name.repeats:,} repeats")
    return Naming(repeats, lambda path: counted[folder_of(path)].caption, lines="first")


def mark_regularisation(table: SampleTable) -> None:
    """Marks the pictures under reg/, if there are others too.

    They keep their folders' own repeats, whereas kohya would repeat them to match the others.
    """
    is_reg = [bool(_REGULARISATION.search(name)) for name in table.names]
    if any(is_reg) and not all(is_reg):
        table.regularising = frozenset(np.flatnonzero(is_reg).tolist())
        table.columns = Columns.of_cells(table.root, {IS_REG: is_reg}, table.names.__getitem__)
        table.account.notes.append(
            f'{sum(is_reg):,} regularisation pictures never get a trigger, and columns=["is_reg"] marks them. '
            "To have as many of them as of the others, give a dataset TOML"
        )
