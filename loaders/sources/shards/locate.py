"""A folder, glob or brace pattern, local or remote -> its shards."""

from __future__ import annotations

import glob
import os
import posixpath
import re
from typing import NamedTuple, Optional, Tuple

from braceexpand import braceexpand

from loaders.errors import DatasetError
from loaders.parallel.spread import on_threads
from loaders.parallel.threads import watched
from loaders.sources.index import Skipped
from loaders.sources.listing import Listing
from loaders.sources.reasons import ARCHIVE, MISSING_SHARD, OTHER_KIND, OTHER_SPLIT, SYSTEM
from loaders.sources.shards.settings import Shards
from loaders.sources.splits import is_held_out, is_training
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

_Details = Optional[Tuple[int, str]]


class Located(NamedTuple):
    root: str  # fit to be shown
    shards: list[ShardFile]
    skipped: list[Skipped]
    notes: list[str]


def is_pattern(path: str) -> bool:
    return bool(_PATTERN.search(path)) and not exists(path)


def locate_shards(path: str, settings: Shards) -> Located:
    remote = Remote(path, settings.storage) if is_url(path) else None
    shown = without_secrets(path).rstrip("/") if remote else path
    patterned = is_pattern(shown)
    is_whole_folder = not patterned and (not shown.lower().endswith(SHARD_ENDINGS) if remote else is_folder(path))
    root = shown if is_whole_folder else posixpath.dirname(_PATTERN.split(shown)[0] if patterned else shown)
    found, skipped = _find(path, remote, patterned, is_whole_folder)
    names = {location: _relative(location, root, remote) for location in found}
    reasons, notes = _reasons(sorted(names.values()), is_whole_folder)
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
    try:
        expanded = list(braceexpand(path, escape=False)) if patterned else [path]
    except ValueError:
        raise DatasetError(f"{without_secrets(path)} does not exist, and its braces do not match") from None
    found: dict[str, _Details] = {}
    for each in expanded:
        if not (patterned and glob.has_magic(without_secrets(each))):
            found[each] = None
        elif remote:
            found.update(remote.listing(each, True))
        else:
            found.update(dict.fromkeys(files_matching(each)))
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


def _reasons(names: list[str], is_whole_folder: bool) -> tuple[dict[str, str], list[str]]:
    """Why each name that is no shard is left out."""
    visible = [name for name in names if not any(part.startswith(".") for part in name.split("/"))]
    # Beside tars, Parquet files hold img2dataset's copy of the metadata.
    ending = ".tar" if any(name.lower().endswith((".tar", *COMPRESSED)) for name in visible) else ".parquet"
    shards = [name for name in visible if name.lower().endswith(ending)]
    held_out = list(filter(is_held_out, shards)) if is_whole_folder and any(map(is_training, shards)) else []
    reasons = dict.fromkeys(names, SYSTEM)
    reasons.update({name: ARCHIVE if name.lower().endswith(COMPRESSED) else OTHER_KIND for name in visible})
    reasons.update(dict.fromkeys(held_out, OTHER_SPLIT))
    for name in set(shards).difference(held_out):
        del reasons[name]
    return reasons, ["only the training split is used; to load another, give a glob for it"] * bool(held_out)
