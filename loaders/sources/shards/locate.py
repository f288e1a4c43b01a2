"""Finds the shards that a folder, a glob or a brace pattern names, whether local or remote."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import glob
import math
import os
import posixpath
import re
from typing import Collection, Iterator, Mapping, NamedTuple

from braceexpand import braceexpand

from loaders.errors import DatasetError, Unclear
from loaders.parallel.spread import on_threads
from loaders.parallel.threads import watched
from loaders.sources import account
from loaders.sources.account import Reason
from loaders.sources.listing import Listing, is_litter
from loaders.sources.shard_settings import Shards
from loaders.sources.shards.absent import MOST_SHARDS, WITH_TOTAL, WITHOUT_TOTAL, announced_by_other_files, gaps_in
from loaders.sources.splits import LARGEST_DECLARATION, declared_held_out, held_out_files, is_training
from loaders.sources.table import Account
from loaders.storage.files import status
from loaders.storage.paths import exists, files_matching, is_folder
from loaders.storage.remote import NoSuchObject, Remote, SizeAndVersion
from loaders.storage.shard_file import ShardFile
from loaders.storage.urls import is_url, without_secrets

_COMPRESSED_ENDINGS = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".tar.lz4")
SHARD_ENDINGS = (".tar", ".parquet", *_COMPRESSED_ENDINGS)
UNPACK = "is compressed, so its samples cannot be reached one by one; decompress it to a plain .tar, as with gunzip"
REQUESTS_AT_ONCE = 16
_PATTERN_MARK = re.compile(r"[*?\[{]")
_BRACED_RANGE = re.compile(r"\{(-?[0-9]+)\.\.(-?[0-9]+)\}")
_BRACES = re.compile(r"\{[^{}]*\}")
_CONFIGS_SHOWN = 10


class Located(NamedTuple):
    """The shards of a dataset, and the account of its other files."""

    root: str  # without secrets
    shards: list[ShardFile]
    account: Account
    absent: list[str]  # shards that a pattern or the others' names announce


def is_pattern(path: str) -> bool:
    """Whether a path is a glob or a brace pattern, and not the name of something that exists."""
    _, rest = _split_literal_folder(path)
    return bool(_PATTERN_MARK.search(rest)) and not exists(path)


def _split_literal_folder(path: str) -> tuple[str, str]:
    """Splits off a folder that exists as it is written, though its path holds a pattern's marks. It may be ""."""
    folder = path
    while not is_url(path) and _PATTERN_MARK.search(folder) and "/" in folder:
        folder = folder.rpartition("/")[0]
        if _PATTERN_MARK.search(folder) and is_folder(folder):
            return f"{folder}/", path[len(folder) + 1 :]
    return "", path


def locate_shards(path: str, settings: Shards, keeps_held_out: bool) -> Located:
    """Returns the shards that a path names, in the order of their names. Raises DatasetError if there is none."""
    remote = Remote(path, settings.storage) if is_url(path) else None
    return _Locator(path, remote).locate(keeps_held_out)


class _Search(NamedTuple):
    """What a folder, a glob or one name has found. A brace pattern gives a search for each of its expansions."""

    glob: str  # "" for one file that is spelled out
    files: Mapping[str, SizeAndVersion | None]  # by location, with None where the search does not tell


class _Locator:
    """Finds the shards of one path. A file's name is its location as seen from the root."""

    def __init__(self, path: str, remote: Remote | None) -> None:
        self._path = path
        self._remote = remote
        self._label = without_secrets(path).rstrip("/") if remote else path
        self._is_pattern = is_pattern(self._label)
        self._is_whole_folder = not self._is_pattern and self._is_folder()
        self._root = self._find_root()
        self._account = Account()

    def locate(self, keeps_held_out: bool) -> Located:
        """Returns the shards to read, and notes those that are held out or absent in the account."""
        searches = [self._list_folder()] if self._is_whole_folder else list(self._search_pattern())
        files = {}
        for search in searches:
            for location, details in search.files.items():
                files[self._name_of(location)] = location, details
        names = _shards_among(sorted(files), self._account)

        globs = [search for search in searches if search.glob]
        other_splits = self._splits_to_leave_out(names, globs, keeps_held_out)
        self._account.skip(sorted(other_splits), account.OTHER_SPLIT)
        names = [name for name in names if name not in other_splits]
        if self._is_whole_folder:
            _refuse_several_configs(self._root, names)

        shards = list(on_threads(lambda name: self._file(name, *files[name]), names, REQUESTS_AT_ONCE))
        if not any(shards):
            raise self._no_shards_error(files, names)
        absent = [name for name, shard in zip(names, shards) if shard is None]
        absent += self._gaps_matching(names, globs)
        if self._is_whole_folder:
            absent += sorted(announced_by_other_files(files, names).difference(absent, other_splits))
        self._account.skip(absent, account.MISSING_SHARD)
        if self._is_whole_folder:
            self._note_other_gaps(names + absent)
        return Located(self._root, list(filter(None, shards)), self._account, absent)

    def _splits_to_leave_out(self, names: list[str], globs: list[_Search], keeps_held_out: bool) -> set[str]:
        """Returns the shards of held-out splits. One that the user spells out is never among them."""
        if not globs:
            return set()
        if not keeps_held_out:
            return self._of_other_splits(names, globs)
        with contextlib.suppress(DatasetError):  # held_out=True is the remedy for a card that cannot be read.
            self._account.held_out_shards = self._held_out(names)
        return set()

    def _note_other_gaps(self, names: list[str]) -> None:
        """Notes the gaps in a numbering that gives no total. Each may be meant, so it counts as one sample."""
        without_total = [name for name in names if not WITH_TOTAL.fullmatch(name)]
        reason = Reason(account.MISSING_SHARD, "the folder has no such file")
        self._account.skip(gaps_in(without_total, WITHOUT_TOTAL), reason)

    def _is_folder(self) -> bool:
        if self._remote:
            return not self._label.lower().endswith(SHARD_ENDINGS)
        return is_folder(self._path)

    def _find_root(self) -> str:
        """Returns the folder that the path names, or else the one that holds its file or all of its matches."""
        if self._is_whole_folder:
            return self._label
        if not self._is_pattern:
            return posixpath.dirname(self._label)
        literal, rest = _split_literal_folder(self._label)
        before_first_mark = _PATTERN_MARK.split(rest)[0]
        return posixpath.dirname(literal + before_first_mark)

    def _list_folder(self) -> _Search:
        if self._remote:
            return _Search("*", self._remote.listing(self._path, is_pattern=False))
        listing = Listing(self._path)
        self._account.skipped += listing.ignored
        return _Search("*", {f"{self._path}/{name}": None for name in (*listing.pictures, *listing.others())})

    def _search_pattern(self) -> Iterator[_Search]:
        """Yields a search for each expansion of the path's braces, or just one for a plain file."""
        if not self._is_pattern:
            yield _Search("", {self._path: None})
            return
        literal, rest = _split_literal_folder(self._path)
        for expansion in _expand_braces(rest, without_secrets(self._path)):
            if not glob.has_magic(without_secrets(expansion)):
                yield _Search("", {literal + expansion: None})
            elif self._remote:
                yield _Search(expansion, self._remote.listing(expansion, is_pattern=True))
            else:
                matches = files_matching(glob.escape(literal) + expansion)
                yield _Search(literal + expansion, dict.fromkeys(matches))

    def _name_of(self, location: str) -> str:
        if self._remote:
            location = without_secrets(location)
        if location.startswith(self._root):
            return location[len(self._root) :].lstrip("/")
        return posixpath.basename(location)

    def _file(self, name: str, location: str, details: SizeAndVersion | None = None) -> ShardFile | None:
        """Returns the file at a location, or None if there is none. It asks for the details unless they are given."""
        try:
            describe = self._remote.describe if self._remote else _describe_local
            size, version = details or describe(location)
        except NoSuchObject:
            return None
        return ShardFile(name, location, size, version, self._remote)

    def _no_shards_error(self, files: Collection[str], shard_names: list[str]) -> DatasetError:
        if compressed := [name for name in files if name.lower().endswith(_COMPRESSED_ENDINGS)]:
            return DatasetError(f"{self._root}/{min(compressed)} {UNPACK}")
        if shard_names and not self._is_pattern:
            return DatasetError(f"{self._label} does not exist")
        advice = "" if shard_names else ". Loose files must be given as a local folder"
        return DatasetError(f"{self._label} has no .tar or .parquet shards{advice}")

    def _gaps_matching(self, names: list[str], globs: list[_Search]) -> Iterator[str]:
        """Yields the shards that names such as "0-of-8" announce, and that a glob would have found."""
        patterns = [self._name_of(search.glob).replace("**/", "*") for search in globs]
        for name in gaps_in(names, WITH_TOTAL):
            if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns):
                yield name

    # Held-out splits

    def _of_other_splits(self, names: list[str], globs: list[_Search]) -> set[str]:
        """Returns the held-out shards to leave out. A glob that finds no others has asked for them."""
        held_out = set(self._held_out(names))
        left_out = set()
        for search in globs:
            matched = set(map(self._name_of, search.files)).intersection(names)
            if matched - held_out:
                left_out |= matched & held_out
        return left_out

    def _held_out(self, names: list[str]) -> dict[str, str]:
        """Returns the split of each shard that its name, or a declaration in the root or just above, holds out."""
        splits = held_out_files(names)
        prefixes = {self._root: ""}  # folder -> the path from there to the root
        if self._remote is None:
            parent, root_name = posixpath.split(self._root)
            prefixes[parent] = f"{root_name}/"
        for folder, prefix in prefixes.items():
            if split_of := declared_held_out(functools.partial(self._read_declaration, folder)):
                splits.update({name: split for name in names if (split := split_of(prefix + name))})
        return splits

    def _read_declaration(self, folder: str, name: str) -> bytes | None:
        """Returns the start of a file that may declare splits, or None if there is no such file."""
        with contextlib.suppress(NoSuchObject):
            if file := self._file(name, f"{folder}/{name}"):
                return file.read(0, min(file.size, LARGEST_DECLARATION))
        return None


def _expand_braces(pattern: str, label: str) -> list[str]:
    """Returns all that a pattern's braces stand for, unless that is too much."""
    # Digits are cut short, since a vast number is slow to parse.
    range_sizes = [abs(int(last[:30]) - int(first[:30])) + 1 for first, last in _BRACED_RANGE.findall(pattern)]
    list_sizes = [braces.count(",") + 1 for braces in _BRACES.findall(pattern)]
    if math.prod(range_sizes + list_sizes) > MOST_SHARDS:
        raise DatasetError(f"{label} names more than the limit of {MOST_SHARDS:,} shards; check its braces")
    try:
        return list(braceexpand(pattern, escape=False))
    except ValueError:
        raise DatasetError(f"{label} does not exist, and its braces do not match") from None


def _describe_local(path: str) -> SizeAndVersion:
    """Returns a file's size, and its modification time in microseconds. Some file systems keep no more."""
    if not watched(path, os.path.lexists, path):
        raise NoSuchObject(path)
    result = status(path)
    return result.st_size, str(result.st_mtime_ns // 1000)


def _shards_among(names: list[str], dataset_account: Account) -> list[str]:
    """Returns the shards among some files, and accounts for the others."""
    dataset_account.skip(filter(is_litter, names), account.SYSTEM)
    visible = [name for name in names if not is_litter(name)]
    # Beside tars, Parquet files hold img2dataset's copy of the metadata.
    has_tars = any(name.lower().endswith(".tar") for name in visible)
    ending = ".tar" if has_tars else ".parquet"
    shards = []
    for name in visible:
        if name.lower().endswith(ending):
            shards.append(name)
        elif name.lower().endswith(_COMPRESSED_ENDINGS):
            dataset_account.skip([name], account.ARCHIVE)
        else:
            dataset_account.skip([name], account.OTHER_KIND)
    return shards


def _refuse_several_configs(root: str, names: list[str]) -> None:
    """Raises Unclear if several folders hold training shards, as Hugging Face keeps a dataset's configs.

    Configs often repeat each other's samples, and split them differently.
    """
    training = [name for name in names if WITH_TOTAL.fullmatch(name) and is_training(posixpath.basename(name))]
    configs = sorted(set(map(posixpath.dirname, training)))
    if len(configs) > 1:
        any_shard = "*" + posixpath.splitext(training[0])[1]
        choices = [{"path": posixpath.join(root, folder, any_shard)} for folder in (*configs[:_CONFIGS_SHOWN], "**")]
        raise Unclear(
            f"{root} holds {len(configs)} configs, which may repeat each other's samples. The last line takes all",
            *choices,
        )
