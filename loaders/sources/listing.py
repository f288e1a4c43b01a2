"""Walks a folder tree, and accounts for every entry in it."""

from __future__ import annotations

import heapq
import os
import re
from typing import Collection, Iterable

from loaders.errors import DatasetError
from loaders.parallel.threads import watched, with_progress
from loaders.sources.index import Skipped
from loaders.sources.litter import is_trainers_picture, litter_name
from loaders.sources.pairing import CAPTION_EXTENSIONS
from loaders.sources.reasons import ARCHIVE, BROKEN_LINK, LINK_LOOP, OTHER_KIND, SECOND_PATH, TRAINER_FILE
from loaders.storage.files import list_folder
from loaders.storage.paths import exists, full_path, is_folder, real_path

IMAGE_EXTENSIONS = frozenset(
    {"jpg", "jpeg", "jfif", "png", "webp", "bmp", "gif", "tif", "tiff", "avif", "heic", "heif", "jxl"}
)
LATENT_EXTENSIONS = frozenset({"npy", "safetensors"})
ARRAY_EXTENSIONS = LATENT_EXTENSIONS | {"npz"}  # Other trainers keep their caches in .npz, so it must be asked for.
_COUNTED = re.compile(r"(?:^|/)[0-9]+_[^/]*/$")
_ARCHIVE_EXTENSIONS = frozenset({"zip", "tar", "tgz", "7z", "rar"})


class NoSuchFolder(DatasetError):
    pass


def existing_folder(folder: str | os.PathLike[str]) -> str:
    root = full_path(folder)
    if not is_folder(root):
        raise NoSuchFolder(f"{os.fspath(folder)} {'is not a folder' if exists(root) else 'does not exist'}")
    return root


class Listing:
    """Paths relative to `root`, in no particular order. `elsewhere` names subfolders that are listed separately."""

    def __init__(
        self,
        root: str,
        extensions: Collection[str] = IMAGE_EXTENSIONS,
        recursive: bool = True,
        elsewhere: Collection[str] = (),
        caption_extensions: Collection[str] = CAPTION_EXTENSIONS,
        rules: int = 2,
    ) -> None:
        self.root = root
        self.samples: list[str] = []
        self.captions: list[str] = []
        self.others: list[str] = []
        self.ignored: list[Skipped] = []  # a folder's path ends with a slash
        self.samples_per_folder: dict[str, int] = {}
        self._kinds = {**dict.fromkeys(caption_extensions, self.captions), **dict.fromkeys(extensions, self.samples)}
        watched(root, self._walk, recursive, elsewhere, rules)

    def _walk(self, recursive: bool, elsewhere: Collection[str], rules: int) -> None:
        """A folder is read once, by the path with the fewest links. A link named like kohya's adds its own repeats."""
        root, walked = self.root, set()
        waiting: list[tuple[int, str, frozenset[str]]] = [(0, "", frozenset())]
        while waiting:
            links, prefix, ancestors = heapq.heappop(waiting)
            target = real_path(f"{root}/{prefix}")
            is_repeat = target in walked and rules > 1 and not (links == 1 and _COUNTED.search(prefix))
            if target in ancestors or is_repeat:
                self.ignored.append(Skipped(prefix, LINK_LOOP if target in ancestors else SECOND_PATH))
                continue
            walked.add(target)
            for name, is_link in self._add_files(prefix):
                if not recursive:
                    self.ignored.append(Skipped(f"{prefix}{name}/", OTHER_KIND))
                elif f"{root}/{prefix}{name}" not in elsewhere:
                    heapq.heappush(waiting, (links + is_link, f"{prefix}{name}/", ancestors | {target}))

    def leftovers(self, metadata: Iterable[str] = ()) -> list[Skipped]:
        """What is neither a sample nor a caption, apart from the `metadata` that a layout has read."""
        unread = set(self.others).difference(metadata)
        return self.ignored + [
            Skipped(path, ARCHIVE if path.rpartition(".")[2].lower() in _ARCHIVE_EXTENSIONS else OTHER_KIND)
            for path in unread
        ]

    def _add_files(self, prefix: str) -> list[tuple[str, bool]]:
        """Returns the folder's subfolders, each with whether it is a link."""
        path, subfolders, samples_before = f"{self.root}/{prefix}", [], len(self.samples)
        for entry in with_progress(list_folder(path)):
            name = entry.name
            stem, _, extension = name.rpartition(".")
            if reason := litter_name(name):
                slash = "/" * entry.is_dir(follow_symlinks=False)
                self.ignored.append(Skipped(prefix + name + slash, reason))
            elif entry.is_symlink() and not exists(entry.path):
                self.ignored.append(Skipped(prefix + name, BROKEN_LINK))
            elif not entry.is_file():
                if entry.is_dir():
                    subfolders.append((name, entry.is_symlink()))
                else:
                    self.ignored.append(Skipped(prefix + name, OTHER_KIND))
            elif is_trainers_picture(name):
                self.ignored.append(Skipped(prefix + name, TRAINER_FILE))
            else:
                self._kinds.get(stem and extension.lower(), self.others).append(prefix + name)
        if len(self.samples) > samples_before:
            self.samples_per_folder[prefix[:-1]] = len(self.samples) - samples_before
        return subfolders
