"""Walks a folder tree, and accounts for every entry in it."""

from __future__ import annotations

import logging
import os
from typing import Collection, Sequence

from loaders.errors import DatasetError
from loaders.sources.index import Skipped, summarize
from loaders.sources.pairing import CAPTION_EXTENSIONS
from loaders.storage.files import with_retries

log = logging.getLogger("loaders")

IMAGE_EXTENSIONS = frozenset({"jpg", "jpeg", "jfif", "png", "webp", "bmp", "gif", "tif", "tiff", "avif", "heic"})
LATENT_EXTENSIONS = frozenset({"npy", "safetensors"})
_SYSTEM_NAMES = frozenset({"__MACOSX", "Thumbs.db", "desktop.ini"})
_SYSTEM = "hidden or system file"
_OTHER_KIND = "neither a sample nor a caption"


def existing_folder(folder: str | os.PathLike[str]) -> str:
    root = os.path.abspath(os.path.expanduser(folder))
    if not os.path.isdir(root):
        raise DatasetError(f"{os.fspath(folder)} {'is not a folder' if os.path.exists(root) else 'does not exist'}")
    return root


def warn_of_skipped(where: str, used: int, skipped: Sequence[Skipped]) -> None:
    surprising = [file for file in skipped if file.reason not in (_SYSTEM, _OTHER_KIND)]
    if surprising:
        log.warning("%s: using %d samples, skipping %s", where, used, summarize(surprising))


class Listing:
    """Paths relative to `root`, in no particular order. `elsewhere` names subfolders that are listed separately."""

    def __init__(
        self, root: str, extensions: Collection[str], recursive: bool = True, elsewhere: Collection[str] = ()
    ) -> None:
        self.samples: list[str] = []
        self.captions: list[str] = []
        self.skipped: list[Skipped] = []
        self._extensions, self._recursive, self._elsewhere = extensions, recursive, elsewhere
        self._add_folder(root, "", frozenset())

    def _add_folder(self, path: str, prefix: str, ancestors: frozenset[str]) -> None:
        real_path = os.path.realpath(path)
        if real_path in ancestors:
            self.skipped.append(Skipped(prefix, "link loop"))
            return
        for entry in with_retries(lambda: list(os.scandir(path)), path):
            name = entry.name
            if name.startswith(".") or name in _SYSTEM_NAMES:
                self.skipped.append(Skipped(prefix + name, _SYSTEM))
            elif entry.is_symlink() and not os.path.exists(entry.path):
                self.skipped.append(Skipped(prefix + name, "broken link"))
            elif self._recursive and entry.is_dir():
                if entry.path not in self._elsewhere:
                    self._add_folder(entry.path, f"{prefix}{name}/", ancestors | {real_path})
            else:
                extension = name.rpartition(".")[2].lower() if "." in name and entry.is_file() else ""
                if extension in self._extensions:
                    self.samples.append(prefix + name)
                elif extension in CAPTION_EXTENSIONS:
                    self.captions.append(prefix + name)
                else:
                    self.skipped.append(Skipped(prefix + name, _OTHER_KIND))
