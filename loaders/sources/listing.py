"""Lists a folder tree, and tells from names which files and folders hold no samples."""

from __future__ import annotations

import heapq
import os
import re
from collections import Counter, defaultdict
from typing import Collection, Iterable, Iterator, Sequence, TypeVar

from loaders.errors import DatasetError
from loaders.parallel.threads import watched, with_progress
from loaders.sources import account
from loaders.sources.account import Skipped
from loaders.storage.files import list_folder
from loaders.storage.paths import exists, from_root, full_path, is_folder, real_path

IMAGE_EXTENSIONS = frozenset(
    {"jpg", "jpeg", "jfif", "png", "webp", "bmp", "gif", "tif", "tiff", "avif", "heic", "heif", "jxl"}
)
LATENT_EXTENSIONS = frozenset({"npy", "safetensors"})
ARRAY_EXTENSIONS = LATENT_EXTENSIONS | {"npz"}  # Other trainers keep their caches in .npz, so it must be asked for.
CAPTION_EXTENSIONS = ("txt", "caption")  # in order of preference

Item = TypeVar("Item")

_REASONS_BY_EXTENSION = {
    **dict.fromkeys(CAPTION_EXTENSIONS, account.UNUSED_CAPTION),
    **dict.fromkeys(("zip", "tar", "tgz", "7z", "rar"), account.ARCHIVE),
    **dict.fromkeys(("mp4", "mov", "mkv", "webm", "avi", "m4v"), account.VIDEO),
}
# The group "system" is hidden files and operating systems' files. The rest are other trainers' caches.
_LITTER = re.compile(
    r"(?P<system>\..*[^.]|__MACOSX|Thumbs\.db|desktop\.ini|@eaDir|\$RECYCLE\.BIN|lost\+found)"
    r"|_latent_cache|_t_e_cache|_clip_vision_cache|_controls",
    re.DOTALL,
)
_TRAINERS_PICTURE = re.compile(r"-(?:mask|cond)label[0-9]*\.\w+$")
_MASK = re.compile(r"(?i)[-_.]mask[-_]?[0-9]*\.\w+$")
_ABOUT_FILES = (
    r"(?:licen[cs]e|credit|attribution|author|log|error|fail(?:ed|ure)|score|checksum|(?:md|sha)[0-9]+(?:sum)?|url)s?"
)
_STRAY = re.compile(rf"(?i)(?<![a-z])(?:{_ABOUT_FILES}|ocr)[^a-z]*$")
_ONLY_ABOUT_FILES = re.compile(rf"(?i)[^a-z]*{_ABOUT_FILES}(?:\.txt)?")
_DERIVED = re.compile(
    r"(?i)(?<![a-z])(?:mask|thumb(?:nail)?|trimap)s?(?![a-z])"
    r"|(?:^|/)(?:seg(?:mentation)?|depth|preview|sample|original|control|cond(?:itioning)?|reg(?:ulari[sz]ation)?)s?"
    r"(?:[-_]?(?:images|imgs|maps))?(?:/|$)"
)
_KOHYA_FOLDER = re.compile(r"(?:^|/)[0-9]+_[^/]*/$")  # such as 10_dog/


def extension_of(path: str) -> str:
    """Returns a path's extension, in lower case and without the dot."""
    return path.rpartition(".")[2].lower()


def stem_of(path: str) -> str:
    """Returns a path without its extension."""
    return path.rpartition(".")[0]


def bare_name(path: str) -> str:
    """Returns a file's name without its folder and its extension."""
    return stem_of(path).rpartition("/")[2]


def folder_of(path: str) -> str:
    """Returns a path's folder, or "" for a bare name."""
    return path.rpartition("/")[0]


def within(root: str, paths: Iterable[str]) -> list[str]:
    """Returns the paths, with those that lie under the root made relative to it."""
    prefix = f"{root.rstrip('/')}/"
    return [path[len(prefix) :] if path.startswith(prefix) else path for path in paths]


def without(paths: Iterable[str], groups: Iterable[Iterable[str]]) -> set[str]:
    """Returns the paths that are in none of the groups.

    The groups may be long, so only the paths become a set.
    """
    remaining = set(paths)
    for group in groups:
        if not remaining:
            break
        remaining.difference_update(group)
    return remaining


def evenly_spaced(items: Sequence[Item], at_least: int) -> Sequence[Item]:
    """Returns some items from all over a sequence: `at_least` so many if it has them, and under twice as many."""
    return items[:: max(1, len(items) // at_least)]


def is_litter(path: str) -> bool:
    """Whether a file or one of its folders is hidden, or belongs to an operating system or another trainer."""
    return any(map(_LITTER.fullmatch, path.split("/")))


def is_stray(stem: str) -> bool:
    """Whether a table's name ends in a word which says that it is about files, as "caption_log" does."""
    return bool(_STRAY.search(stem))


def holds_no_captions(name: str) -> bool:
    """Whether a folder's name, or what follows a picture's stem, is no more than "licenses", "logs" or the like."""
    return bool(_ONLY_ABOUT_FILES.fullmatch(name))


def may_be_derived(folder: str) -> bool:
    """Whether a folder's name says that it may hold no samples, but masks, thumbnails or the like."""
    return bool(_DERIVED.search(folder))


def is_trainers_picture(path: str) -> bool:
    """Whether a file is named like one of OneTrainer's masks. A pattern may still ask for it."""
    return bool(_TRAINERS_PICTURE.search(path))


def masks_among(paths: Iterable[str], pictures: Iterable[str]) -> set[str]:
    """Returns the paths that are named as the mask of one of the pictures, as "a_mask.png" is for "a.jpg"."""
    owner_stems = {path: path[: suffix.start()] for path in paths if (suffix := _MASK.search(path))}
    if not owner_stems:
        return set()
    picture_stems = set(map(stem_of, pictures))
    return {path for path, stem in owner_stems.items() if stem in picture_stems}


def reason_by_extension(path: str) -> str:
    """Returns why a file that is no picture, and that nothing has read, is not used."""
    return _REASONS_BY_EXTENSION.get(extension_of(path), account.OTHER_KIND)


def existing_folder(folder: str | os.PathLike[str]) -> str:
    """Returns a folder's full path, or raises if there is no such folder."""
    root = full_path(folder)
    if not is_folder(root):
        problem = "is not a folder" if exists(root) else "does not exist"
        raise DatasetError(f"{os.fspath(folder)} {problem}")
    return root


def prefix_of(folder: str) -> str:
    """Returns what the paths in a folder start with, which is nothing for the root, ""."""
    return f"{folder}/" if folder else ""


class Listing:
    """The files under a folder, by their paths from there, in no particular order.

    Args:
        root: The folder.
        extensions: The files with one of these count as pictures.
        tops: The subfolders to walk, where "" is the root.
        recursive: Whether to enter the folders in those.
        elsewhere: Subfolders that are not entered.
    """

    def __init__(
        self,
        root: str,
        extensions: Collection[str] = IMAGE_EXTENSIONS,
        tops: Collection[str] = ("",),
        recursive: bool = True,
        elsewhere: Collection[str] = (),
    ) -> None:
        self.root = root
        self.extensions = extensions
        self.tops = list(tops)
        self.pictures: list[str] = []
        self.counts: Counter[str] = Counter()  # of the pictures in each folder that has any
        self.ignored: list[Skipped] = []  # A folder's path ends with a slash.
        self.folders: set[str] = set()  # those that were read
        self.held_out: set[str] = set()  # the files that a layout has found to belong to other splits
        self._others: dict[str, list[str]] = defaultdict(list)  # by extension
        for top in tops:
            watched(root, self._walk, prefix_of(top), recursive, {*tops, *elsewhere})
        if "" not in tops:  # A table may lie beside the subfolders.
            watched(root, self._add_files, "")

    def locate(self, path: str) -> str:
        """Returns a listed file's full path."""
        return from_root(self.root, path)

    def count_of_samples(self) -> int:
        """Counts the pictures that are likely to be samples."""
        likely = sum(count for folder, count in self.counts.items() if not may_be_derived(folder))
        return likely or len(self.pictures)

    def others(self, *extensions: str) -> list[str]:
        """Returns the files that are no pictures: all, or those with one of these extensions."""
        return [path for extension in extensions or self._others for path in self._others.get(extension, ())]

    def sidecars_among(self, paths: Collection[str]) -> set[str]:
        """Returns the paths that differ from a picture's only in their extension."""
        if not paths:
            return set()
        stems = set(map(stem_of, self.pictures))
        return {path for path in paths if stem_of(path) in stems}

    def unused(self, picture_reason: str, used: Sequence[Iterable[str]] = ()) -> Iterator[Skipped]:
        """Yields every file that is in none of the `used` groups of paths, with the reason."""
        still_ignored = without(dict(self.ignored), used)
        for file in self.ignored:
            if file.path in still_ignored:
                yield file
        for path in sorted(without(self.pictures, used)):
            yield Skipped(path, picture_reason)
        for path in sorted(without(self.others(), used)):
            yield Skipped(path, reason_by_extension(path))

    def _walk(self, top: str, recursive: bool, elsewhere: Collection[str]) -> None:
        """Reads each folder once, by the path with the fewest links.

        A link that is named like kohya's folders is read even so, since it adds repeats of its own.
        """
        walked = set()
        # A heap of folders: how many links lead to each, its prefix, and the real paths of the folders above it.
        waiting: list[tuple[int, str, frozenset[str]]] = [(0, top, frozenset())]
        while waiting:
            links, prefix, ancestors = heapq.heappop(waiting)
            target = real_path(os.path.join(self.root, prefix))
            adds_repeats = links == 1 and _KOHYA_FOLDER.search(prefix)
            if target in ancestors:
                self._ignore(prefix, account.LINK_LOOP)
            elif target in walked and not adds_repeats:
                self._ignore(prefix, account.SECOND_PATH)
            else:
                walked.add(target)
                for path, link_count in self._add_files(prefix):
                    if not recursive:
                        self._ignore(f"{path}/", account.OTHER_KIND)
                    elif path not in elsewhere:
                        heapq.heappush(waiting, (links + link_count, f"{path}/", ancestors | {target}))

    def _add_files(self, prefix: str) -> list[tuple[str, int]]:
        """Adds one folder's files. Returns its subfolders, each with 1 if it is a link and otherwise 0."""
        folder = prefix[:-1]
        self.folders.add(folder)
        subfolders = []
        pictures = []
        for entry in with_progress(list_folder(os.path.join(self.root, prefix))):
            name = entry.name
            path = prefix + name
            stem, _, extension = name.lower().rpartition(".")
            if litter := _LITTER.fullmatch(name):
                if entry.is_dir(follow_symlinks=False):
                    path += "/"
                self._ignore(path, account.SYSTEM if litter["system"] else account.TRAINER_FILE)
            elif entry.is_symlink() and not exists(entry.path):
                self._ignore(path, account.BROKEN_LINK)
            elif not entry.is_file():
                if entry.is_dir():
                    subfolders.append((path, int(entry.is_symlink())))
                else:
                    self._ignore(path, account.OTHER_KIND)
            elif "label" in name and is_trainers_picture(name):  # The first test spares most files the second.
                self._ignore(path, account.TRAINER_FILE)
            elif stem and extension in self.extensions:
                pictures.append(path)
            else:
                self._others[extension].append(path)
        if pictures:
            self.pictures += pictures
            self.counts[folder] = len(pictures)
        return subfolders

    def _ignore(self, path: str, reason: str) -> None:
        self.ignored.append(Skipped(path, reason))
