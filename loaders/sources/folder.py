"""A folder tree of images with caption files -> an index."""

from __future__ import annotations

import logging
import os
from collections import Counter
from typing import Iterable

from loaders.errors import DatasetError
from loaders.sources.index import Index, PathColumn, Skipped
from loaders.sources.pairing import CAPTION_EXTENSIONS, pair_files
from loaders.storage.files import with_retries

log = logging.getLogger("loaders")

IMAGE_EXTENSIONS = frozenset({"jpg", "jpeg", "jfif", "png", "webp", "bmp", "gif", "tif", "tiff", "avif", "heic"})
_SYSTEM_NAMES = frozenset({"__MACOSX", "Thumbs.db", "desktop.ini"})
_SYSTEM = "hidden or system file"
_OTHER_KIND = "neither an image nor a caption"


def open_folder(folder: str | os.PathLike[str]) -> Index:
    root = os.path.abspath(os.path.expanduser(folder))
    if not os.path.isdir(root):
        raise DatasetError(f"{os.fspath(folder)} {'is not a folder' if os.path.exists(root) else 'does not exist'}")
    listing = _Listing()
    listing.add_folder(root, "", frozenset())
    pairs, unpaired = pair_files(listing.images, listing.captions)
    skipped = tuple(sorted(listing.skipped + unpaired))
    if not pairs:
        raise DatasetError(
            f"no image-caption pairs in {root}: found {len(listing.images)} images, {len(listing.captions)} captions "
            f"and {len(listing.skipped)} other files. An image such as cat.jpg needs a caption file named cat.txt"
        )
    surprising = [file for file in skipped if file.reason not in (_SYSTEM, _OTHER_KIND)]
    if surprising:
        log.warning("%s: using %d pairs, skipping %s", root, len(pairs), _summarize(surprising))
    keys = sorted(pairs)
    return Index(root, PathColumn(keys), PathColumn(pairs[key] for key in keys), skipped)


def _summarize(skipped: Iterable[Skipped]) -> str:
    counts: Counter[str] = Counter()
    examples: dict[str, str] = {}
    for path, reason in skipped:
        counts[reason] += 1
        examples.setdefault(reason, path)
    return "; ".join(f"{count} ({reason}, such as {examples[reason]!r})" for reason, count in counts.most_common())


class _Listing:
    def __init__(self) -> None:
        self.images: list[str] = []
        self.captions: list[str] = []
        self.skipped: list[Skipped] = []

    def add_folder(self, path: str, prefix: str, ancestors: frozenset[str]) -> None:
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
            elif entry.is_dir():
                self.add_folder(entry.path, f"{prefix}{name}/", ancestors | {real_path})
            else:
                extension = name.rpartition(".")[2].lower() if "." in name and entry.is_file() else ""
                if extension in IMAGE_EXTENSIONS:
                    self.images.append(prefix + name)
                elif extension in CAPTION_EXTENSIONS:
                    self.captions.append(prefix + name)
                else:
                    self.skipped.append(Skipped(prefix + name, _OTHER_KIND))
