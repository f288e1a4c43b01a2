"""Walks a folder tree, and knows which of its files can be no sample."""

from __future__ import annotations

import heapq
import os
import re
from collections import Counter, defaultdict
from typing import Collection, Iterable, Iterator, Sequence

from loaders.errors import DatasetError
from loaders.parallel.threads import watched, with_progress
from loaders.sources import account
from loaders.sources.account import Skipped
from loaders.storage.files import list_folder
from loaders.storage.paths import exists, full_path, is_folder, real_path

IMAGE_EXTENSIONS = frozenset(
    {"jpg", "jpeg", "jfif", "png", "webp", "bmp", "gif", "tif", "tiff", "avif", "heic", "heif", "jxl"}
)
LATENT_EXTENSIONS = frozenset({"npy", "safetensors"})
ARRAY_EXTENSIONS = LATENT_EXTENSIONS | {"npz"}  # Other trainers keep their caches in .npz, so it must be asked for.
CAPTION_EXTENSIONS = ("txt", "caption")  # in order of preference

_REASONS_BY_EXTENSION = {
    **dict.fromkeys(CAPTION_EXTENSIONS, account.UNUSED_CAPTION),
    **dict.fromkeys(("zip", "tar", "tgz", "7z", "rar"), account.ARCHIVE),
    **dict.fromkeys(("mp4", "mov", "mkv", "webm", "avi", "m4v"), account.VIDEO),
}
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
_COUNTED_FOLDER = re.compile(r"(?:^|/)[0-9]+_[^/]*/$")


def extension_of(path: str) -> str:
    return path.rpartition(".")[2].lower()


def stem_of(path: str) -> str:
    """Returns a path without its extension."""
    return path.rpartition(".")[0]


def bare_name(path: str) -> str:
    """Returns a file's name without its folder and its extension."""
    return stem_of(path).rpartition("/")[2]


def folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def within(root: str, paths: Iterable[str]) -> list[str]:
    """Returns the paths, with those that lie under the root starting from there."""
    start = f"{root.rstrip('/')}/"
    return [path[len(start) :] if path.startswith(start) else path for path in paths]


def without(paths: Iterable[str], groups: Iterable[Iterable[str]]) -> set[str]:
    """Returns the paths that are in none of the groups. Those may be long, so only the paths become a set."""
    left = set(paths)
    for group in groups:
        left.difference_update(group if left else ())
    return left


def is_litter(path: str) -> bool:
    """Whether a file is hidden, or is a system's or a trainer's own, by its name or a folder's."""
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
    """Whether it is one of OneTrainer's masks. A pattern may still ask for it."""
    return bool(_TRAINERS_PICTURE.search(path))


def masks_among(paths: Iterable[str], pictures: Iterable[str]) -> set[str]:
    """Returns the paths that are named as the mask of one of the pictures, as "a_mask.png" is for "a.jpg"."""
    owners = {path: path[: found.start()] for path in paths if (found := _MASK.search(path))}
    stems = set(map(stem_of, pictures)) if owners else ()
    return {path for path, owner in owners.items() if owner in stems}


def reason_by_extension(path: str) -> str:
    """Returns why a file that is no picture, and that nothing has read, is not used."""
    return _REASONS_BY_EXTENSION.get(extension_of(path), account.OTHER_KIND)


def existing_folder(folder: str | os.PathLike[str]) -> str:
    root = full_path(folder)
    if not is_folder(root):
        raise DatasetError(f"{os.fspath(folder)} {'is not a folder' if exists(root) else 'does not exist'}")
    return root


class Listing:
    """The files under `root`, by their paths from there, in no particular order.

    It walks the subfolders `tops`, where "" is the root, and enters none of those `elsewhere`.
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
        self.pictures: list[str] = []  # those with one of the `extensions`
        self.counts: Counter[str] = Counter()  # of the pictures in each folder that has any
        self._others: dict[str, list[str]] = defaultdict(list)  # by extension
        self.ignored: list[Skipped] = []  # A folder's path ends with a slash.
        self.folders: set[str] = set()  # those that were read
        self.tops = list(tops)
        self.held_out: set[str] = set()  # the files that a layout has found to belong to other splits
        self._extensions = extensions
        for top in tops:
            watched(root, self._walk, top and f"{top}/", recursive, {*tops, *elsewhere})
        if "" not in tops:  # A table may lie beside the subfolders.
            watched(root, self._add_files, "")

    def count_of_samples(self) -> int:
        """Counts the pictures that are likely to be samples."""
        return sum(count for folder, count in self.counts.items() if not may_be_derived(folder)) or len(self.pictures)

    def others(self, *extensions: str) -> list[str]:
        """Returns the files that are no pictures: all, or those with one of these extensions."""
        return [path for extension in extensions or self._others for path in self._others.get(extension, ())]

    def unused(self, picture_reason: str, used: Sequence[Iterable[str]] = ()) -> Iterator[Skipped]:
        """Yields every entry that is in none of the `used` groups of paths, with the reason."""
        ignored = without(dict(self.ignored), used)
        yield from (file for file in self.ignored if file.path in ignored)
        yield from (Skipped(path, picture_reason) for path in sorted(without(self.pictures, used)))
        yield from (Skipped(path, reason_by_extension(path)) for path in sorted(without(self.others(), used)))

    def _walk(self, top: str, recursive: bool, elsewhere: Collection[str]) -> None:
        """Reads each folder once, by the path with the fewest links. A link named like kohya's adds its own repeats."""
        walked = set()
        waiting: list[tuple[int, str, frozenset[str]]] = [(0, top, frozenset())]
        while waiting:
            links, prefix, ancestors = heapq.heappop(waiting)
            target = real_path(os.path.join(self.root, prefix))
            if target in ancestors:
                self.ignored.append(Skipped(prefix, account.LINK_LOOP))
            elif target in walked and not (links == 1 and _COUNTED_FOLDER.search(prefix)):
                self.ignored.append(Skipped(prefix, account.SECOND_PATH))
            else:
                walked.add(target)
                for path, is_link in self._add_files(prefix):
                    if not recursive:
                        self.ignored.append(Skipped(f"{path}/", account.OTHER_KIND))
                    elif path not in elsewhere:
                        heapq.heappush(waiting, (links + is_link, f"{path}/", ancestors | {target}))

    def _add_files(self, prefix: str) -> list[tuple[str, bool]]:
        """Sorts one folder's files, and returns its subfolders, each with whether it is a link."""
        self.folders.add(prefix[:-1])
        subfolders = []
        before = len(self.pictures)
        for entry in with_progress(list_folder(os.path.join(self.root, prefix))):
            name = entry.name
            path = prefix + name
            stem, _, extension = name.lower().rpartition(".")
            if litter := _LITTER.fullmatch(name):
                reason = account.SYSTEM if litter["system"] else account.TRAINER_FILE
                self.ignored.append(Skipped(f"{path}/" if entry.is_dir(follow_symlinks=False) else path, reason))
            elif entry.is_symlink() and not exists(entry.path):
                self.ignored.append(Skipped(path, account.BROKEN_LINK))
            elif not entry.is_file():
                if entry.is_dir():
                    subfolders.append((path, entry.is_symlink()))
                else:
                    self.ignored.append(Skipped(path, account.OTHER_KIND))
            elif "label" in name and is_trainers_picture(name):
                self.ignored.append(Skipped(path, account.TRAINER_FILE))
            elif stem and extension in self._extensions:
                self.pictures.append(path)
            else:
                self._others[extension].append(path)
        if len(self.pictures) > before:
            self.counts[prefix[:-1]] = len(self.pictures) - before
        return subfolders
