"""A folder, glob or brace pattern, local or remote -> its shards."""

from __future__ import annotations

import contextlib
import fnmatch
import glob
import math
import os
import posixpath
import re
from collections import defaultdict
from typing import Any, Callable, Collection, Iterator, NamedTuple, Optional, Tuple

from braceexpand import braceexpand

from loaders.errors import DatasetError, Unclear
from loaders.parallel.spread import on_threads
from loaders.parallel.threads import watched
from loaders.sources import account
from loaders.sources.account import Account, Reason
from loaders.sources.listing import Listing, is_litter
from loaders.sources.shard_settings import Shards
from loaders.sources.splits import LARGEST_DECLARATION, declared_held_out, held_out_files, is_training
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
_COUNTED = re.compile(r"(.*?)([0-9]{1,9})(-of-[0-9]{1,9})(-[0-9a-f]+)?(\.[a-zA-Z]+)")
_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})()()(\.[a-zA-Z]+)")
_STATISTICS = re.compile(r"(.*[0-9]{5})_stats\.json")
_UNFINISHED = re.compile(r"(.*\.(?:tar|parquet))\.(?:part|partial|incomplete|crdownload)")
_MOST_SHARDS = 1_000_000
_CONFIGS_SHOWN = 10

_Details = Optional[Tuple[int, str]]


class Located(NamedTuple):
    root: str  # fit to be shown
    shards: list[ShardFile]
    account: Account
    absent: list[str]  # shards that a pattern or the others' names announce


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


def locate_shards(path: str, settings: Shards, keeps_held_out: bool) -> Located:
    remote = Remote(path, settings.storage) if is_url(path) else None
    shown = without_secrets(path).rstrip("/") if remote else path
    patterned = is_pattern(shown)
    literal, rest = _split(shown)
    is_whole_folder = not patterned and (not shown.lower().endswith(SHARD_ENDINGS) if remote else is_folder(path))
    root = shown if is_whole_folder else posixpath.dirname(literal + _PATTERN.split(rest)[0] if patterned else shown)
    own = Account()
    searches = [_list_folder(path, remote, own)] if is_whole_folder else list(_expand(path, remote, patterned))
    found = {
        _relative(location, root, remote): (location, details)
        for each in searches
        for location, details in each.found.items()
    }
    names = _shards_among(sorted(found), own)

    # A shard that the user spells out is never held out, and nor are those of a search that finds no others.
    searches = [each for each in searches if each.pattern]
    others: set[str] = set()
    if searches and keeps_held_out:
        with contextlib.suppress(DatasetError):  # held_out=True is the remedy for a card that cannot be read.
            own.held_out_shards = _held_out(names, root, remote)
    elif searches:
        held_out = set(_held_out(names, root, remote))
        for search in searches:
            matched = {_relative(location, root, remote) for location in search.found}.intersection(names)
            others |= matched & held_out if matched - held_out else set()
    names = [name for name in names if name not in others]
    own.skip(others, account.OTHER_SPLIT)
    if is_whole_folder:
        _refuse_several_configs(root, names)

    def describe(name: str) -> ShardFile | None:
        location, details = found[name]
        try:
            return ShardFile(name, location, *(details or _details(location, remote)), remote)
        except NoSuchObject:
            return None

    described = list(on_threads(describe, names, REQUESTS_AT_ONCE))
    if not any(described):
        if packed := [name for name in sorted(found) if name.lower().endswith(COMPRESSED)]:
            raise DatasetError(f"{root}/{packed[0]} {UNPACK}")
        detail = "does not exist" if names and not patterned else "has no .tar or .parquet shards"
        advice = "" if names else ". Loose files must be given as a local folder"
        raise DatasetError(f"{shown} {detail}{advice}")
    patterns = [_relative(search.pattern, root, remote) for search in searches]
    absent = [name for name, shard in zip(names, described) if shard is None]
    absent += [
        name
        for name in _gaps(names, _COUNTED)
        if any(fnmatch.fnmatchcase(name, each.replace("**/", "*")) for each in patterns)
    ]
    if is_whole_folder:
        absent += sorted(_announced(found, names).difference(absent, others))
    own.skip(absent, account.MISSING_SHARD)
    if is_whole_folder:  # Any other gap may be meant, so it counts as one sample.
        plain = [name for name in (*names, *absent) if not _COUNTED.fullmatch(name)]
        own.skip(_gaps(plain, _NUMBERED), Reason(account.MISSING_SHARD, "the folder has no such file"))
    return Located(root, list(filter(None, described)), own, absent)


class _Search(NamedTuple):
    pattern: str  # a glob, or "" for one file that is spelled out
    found: dict[str, _Details]  # by location


def _list_folder(path: str, remote: Remote | None, own: Account) -> _Search:
    if remote:
        return _Search("*", remote.listing(path, False))
    listing = Listing(path)
    own.skipped += listing.ignored
    return _Search("*", {f"{path}/{name}": None for name in (*listing.pictures, *listing.others())})


def _expand(path: str, remote: Remote | None, patterned: bool) -> Iterator[_Search]:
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
    for each in expanded:
        if not (patterned and glob.has_magic(without_secrets(each))):
            yield _Search("", {literal + each: None})
        elif remote:
            yield _Search(each, remote.listing(each, True))
        else:
            yield _Search(literal + each, dict.fromkeys(files_matching(glob.escape(literal) + each)))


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


def _shards_among(names: list[str], own: Account) -> list[str]:
    """Returns the shards, and accounts for the other files."""
    visible = [name for name in names if not is_litter(name)]
    # Beside tars, Parquet files hold img2dataset's copy of the metadata.
    ending = ".tar" if any(name.lower().endswith(".tar") for name in visible) else ".parquet"
    own.skip(set(names).difference(visible), account.SYSTEM)
    for name in visible:
        if not name.lower().endswith(ending):
            own.skip([name], account.ARCHIVE if name.lower().endswith(COMPRESSED) else account.OTHER_KIND)
    return [name for name in visible if name.lower().endswith(ending)]


def _refuse_several_configs(root: str, names: list[str]) -> None:
    """Hugging Face keeps each config's shards in a folder. Configs often repeat each other, and split differently."""
    training = [name for name in names if _COUNTED.fullmatch(name) and is_training(posixpath.basename(name))]
    configs = sorted(set(map(posixpath.dirname, training)))
    if len(configs) > 1:
        shards = "*" + posixpath.splitext(training[0])[1]
        raise Unclear(
            f"{root} holds {len(configs)} configs, which may repeat each other's samples. The last line takes all",
            *({"path": posixpath.join(root, folder, shards)} for folder in (*configs[:_CONFIGS_SHOWN], "**")),
        )


def _announced(files: Collection[str], shards: list[str]) -> set[str]:
    """Returns the shards of which there is only an unfinished download, or img2dataset's statistics."""
    ending = posixpath.splitext(shards[0])[1]
    visible = [name for name in files if not is_litter(name)]
    counted = {found[1] + ending for found in map(_STATISTICS.fullmatch, visible) if found}
    if counted.isdisjoint(shards):  # The shards were renamed or moved.
        counted = set()
    absent = {*counted, *(found[1] for found in map(_UNFINISHED.fullmatch, visible) if found)}.difference(files)
    return absent.difference(held_out_files([*shards, *absent]))


def _held_out(names: Collection[str], root: str, remote: Remote | None) -> dict[str, str]:
    """Returns the split of each shard that its name, or a declaration in the root or the folder above, holds out."""
    held_out = held_out_files(names)
    prefixes = {root: ""}  # folder -> the path from there to the root
    if remote is None:
        above, inner = posixpath.split(root)
        prefixes[above] = f"{inner}/"
    for folder, prefix in prefixes.items():
        if declared := declared_held_out(_file_reader(folder, remote)):
            held_out.update((name, split) for name in names if (split := declared(prefix + name)))
    return held_out


def _file_reader(folder: str, remote: Remote | None) -> Callable[[str], bytes | None]:
    def read(name: str) -> bytes | None:
        try:
            file = ShardFile(name, f"{folder}/{name}", *_details(f"{folder}/{name}", remote), remote)
            return file.read(0, min(file.size, LARGEST_DECLARATION))
        except NoSuchObject:
            return None

    return read


def _gaps(names: list[str], form: Any) -> Iterator[str]:
    """Yields the names that a numbering lacks. Without a total, numbers far apart are dates or a chosen few."""
    series = defaultdict(set)
    for found in filter(None, map(form.fullmatch, names)):
        series[found[1], len(found[2]), found[3], found[5]].add(int(found[2]))
    for (start, width, total, end), numbers in series.items():
        wanted = range(min(numbers), max(numbers) + 1)
        if total:
            is_from_one = int(total[4:]) in numbers or (0 not in numbers and len(total[4:]) != 5)
            wanted = range(is_from_one, is_from_one + int(total[4:]))
        if len(wanted) <= (_MOST_SHARDS if total else 2 * len(numbers)):
            yield from (f"{start}{number:0{width}d}{total}{end}" for number in wanted if number not in numbers)
