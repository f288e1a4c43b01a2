"""A folder, glob or brace pattern, local or remote -> its shards."""

from __future__ import annotations

import glob
import math
import os
import posixpath
import re
from collections import defaultdict
from typing import NamedTuple, Optional, Tuple

from braceexpand import braceexpand

from loaders.errors import DatasetError
from loaders.parallel.spread import on_threads
from loaders.parallel.threads import watched
from loaders.sources.index import Skipped
from loaders.sources.listing import Listing
from loaders.sources.litter import litter_name
from loaders.sources.reasons import ARCHIVE, MISSING_SHARD, OTHER_KIND, OTHER_SPLIT, SYSTEM
from loaders.sources.request import Request
from loaders.sources.shards.settings import Shards
from loaders.sources.splits import held_out_shards
from loaders.storage.files import status
from loaders.storage.paths import exists, files_matching, is_folder
from loaders.storage.remote import NoSuchObject, Remote
from loaders.storage.shard_file import ShardFile
from loaders.storage.urls import is_url, without_secrets

COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".tar.lz4")
SHARD_ENDINGS = (".tar", ".parquet", *COMPRESSED)
UNPACK = "is compressed, so its samples cannot be reached one by one; decompress it to a plain .tar, as with gunzip"
REQUESTS_AT_ONCE = 16
_PATTERN = re.compile(r"[*?\[{]")
_RANGE, _CHOICES = re.compile(r"\{(-?[0-9]+)\.\.(-?[0-9]+)\}"), re.compile(r"\{[^{}]*\}")
_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})(-of-[0-9]{1,9})?(\.[a-zA-Z]+)")
_MOST_SHARDS = 1_000_000

_Details = Optional[Tuple[int, str]]


class Located(NamedTuple):
    root: str  # fit to be shown
    shards: list[ShardFile]
    skipped: list[Skipped]
    notes: list[str]


def is_pattern(path: str) -> bool:
    return bool(_PATTERN.search(_split(path)[1])) and not exists(path)


def _split(path: str) -> tuple[str, str]:
    """The folders that exist as they are written, whatever marks their names hold, and the rest."""
    start = path
    while not is_url(path) and _PATTERN.search(start) and "/" in start:
        start = start.rpartition("/")[0]
        if _PATTERN.search(start) and is_folder(start):
            return f"{start}/", path[len(start) + 1 :]
    return "", path


def locate_shards(path: str, settings: Shards, request: Request = Request()) -> Located:
    remote = Remote(path, settings.storage) if is_url(path) else None
    shown = without_secrets(path).rstrip("/") if remote else path
    patterned, (literal, rest) = is_pattern(shown), _split(shown)
    is_whole_folder = not patterned and (not shown.lower().endswith(SHARD_ENDINGS) if remote else is_folder(path))
    root = shown if is_whole_folder else posixpath.dirname(literal + _PATTERN.split(rest)[0] if patterned else shown)
    found, skipped = _find(path, remote, patterned, is_whole_folder)
    names = {location: _relative(location, root, remote) for location in found}
    reasons, notes = _reasons(sorted(names.values()), is_whole_folder, request)
    wanted = sorted((name, location) for location, name in names.items() if name not in reasons)

    def describe(item: tuple[str, str]) -> ShardFile | Skipped:
        name, location = item
        try:
            return ShardFile(name, location, *(found[location] or _details(location, remote)), remote)
        except NoSuchObject:
            return Skipped(name, MISSING_SHARD)

    described = list(on_threads(describe, wanted, REQUESTS_AT_ONCE))
    skipped += [*map(Skipped._make, reasons.items()), *(each for each in described if isinstance(each, Skipped))]
    shards = [each for each in described if isinstance(each, ShardFile)]
    if not shards:
        packed = next((name for name in sorted(names.values()) if name.lower().endswith(COMPRESSED)), None)
        if packed:
            raise DatasetError(f"{root}/{packed} {UNPACK}")
        detail = "does not exist" if wanted and not patterned else "has no .tar or .parquet shards"
        raise DatasetError(f"{shown} {detail}" + ". Loose files must be given as a local folder" * (not wanted))
    skipped += _gaps([name for name, _ in wanted]) if is_whole_folder else []
    return Located(root, shards, sorted(skipped), notes)


def _find(
    path: str, remote: Remote | None, patterned: bool, is_whole_folder: bool
) -> tuple[dict[str, _Details], list[Skipped]]:
    if is_whole_folder and remote:
        return remote.listing(path, False), []
    if is_whole_folder:
        listing = Listing(path)
        files = (*listing.samples, *listing.captions, *listing.others)
        return {f"{path}/{name}": None for name in files}, listing.ignored
    literal, rest = _split(path)
    ranges = (abs(int(last[:30]) - int(first[:30])) + 1 for first, last in _RANGE.findall(rest))
    if patterned and math.prod([*ranges, *(each.count(",") + 1 for each in _CHOICES.findall(rest))]) > _MOST_SHARDS:
        raise DatasetError(
            f"{without_secrets(path)} names more than the limit of {_MOST_SHARDS:,} shards; check its braces"
        )
    try:
        expanded = list(braceexpand(rest, escape=False)) if patterned else [rest]
    except ValueError:
        raise DatasetError(f"{without_secrets(path)} does not exist, and its braces do not match") from None
    found: dict[str, _Details] = {}
    for each in expanded:
        if not (patterned and glob.has_magic(without_secrets(each))):
            found[literal + each] = None
        elif remote:
            found.update(remote.listing(each, True))
        else:
            found.update(dict.fromkeys(files_matching(glob.escape(literal) + each)))
    return found, []


def _relative(location: str, root: str, remote: Remote | None) -> str:
    shown = without_secrets(location) if remote else location
    return shown[len(root) :].lstrip("/") if shown.startswith(root) else posixpath.basename(shown)


def _details(location: str, remote: Remote | None) -> tuple[int, str]:
    if remote:
        return remote.describe(location)
    if not watched(location, os.path.lexists, location):
        raise NoSuchObject(location)
    found = status(location)
    return found.st_size, str(found.st_mtime_ns // 1000)  # some file systems keep no more


def _reasons(names: list[str], is_whole_folder: bool, request: Request) -> tuple[dict[str, str], list[str]]:
    """Why each name that is no shard is left out."""
    visible = [name for name in names if not any(map(litter_name, name.split("/")))]
    # Beside tars, Parquet files hold img2dataset's copy of the metadata.
    ending = ".tar" if any(name.lower().endswith((".tar", *COMPRESSED)) for name in visible) else ".parquet"
    shards = [name for name in visible if name.lower().endswith(ending)]
    held_out, notes = held_out_shards(shards, request)
    if held_out and not is_whole_folder:  # A pattern says which shards are meant.
        held_out, notes = (), [f"the pattern takes in {min(held_out)!r}, which looks like a held-out split"]
    reasons = dict.fromkeys(names, SYSTEM)
    reasons.update({name: ARCHIVE if name.lower().endswith(COMPRESSED) else OTHER_KIND for name in visible})
    reasons.update(dict.fromkeys(held_out, OTHER_SPLIT))
    for name in set(shards).difference(held_out):
        del reasons[name]
    return reasons, notes


def _gaps(names: list[str]) -> list[Skipped]:
    """In a folder's numbering. Numbers that lie far apart are dates or a chosen few, unless the names give a total."""
    series = defaultdict(set)
    for found in filter(None, map(_NUMBERED.fullmatch, names)):
        series[found[1], len(found[2]), found[3] or "", found[4]].add(int(found[2]))
    gaps = []
    for (start, width, total, end), numbers in series.items():
        first, last = (
            (0, int(total[4:]) - 1) if total and int(total[4:]) not in numbers else (min(numbers), max(numbers))
        )
        if last - first < (_MOST_SHARDS if total else 2 * len(numbers)):
            absent = (
                f"{start}{number:0{width}d}{total}{end}" for number in range(first, last + 1) if number not in numbers
            )
            gaps += [Skipped(name, f"{MISSING_SHARD}: the folder has no such file") for name in absent]
    return gaps
