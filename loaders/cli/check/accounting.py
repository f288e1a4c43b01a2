"""Walks the disk apart from the loader, and says of every file whether it is used, or why not."""

from __future__ import annotations

import os
from typing import Collection, Iterable, Iterator, NamedTuple

from loaders.sources.index import Index, Skipped
from loaders.sources.listing import IMAGE_EXTENSIONS, LATENT_EXTENSIONS, Listing
from loaders.sources.reasons import OTHER_KIND, UNLISTED, UNUSED_CAPTION

_COMPANION = "belongs to a skipped sample"


class Accounts(NamedTuple):
    found: int
    used: dict[str, int]  # by kind
    skipped: list[Skipped]
    missing: list[Skipped]  # listed, but not found


def account_for(source: str, index: Index, used_rows: Collection[int], reported: Iterable[Skipped]) -> Accounts:
    if not index.is_loose:
        return _account_for_shards(index, used_rows, reported)

    def name(path: str) -> str:
        full_path = os.path.normpath(os.path.join(index.root, path))
        return full_path[len(index.root) + 1 :] if full_path.startswith(f"{index.root}/") else full_path

    used = dict.fromkeys(map(name, index.metadata), "metadata")
    listed: set[str] = set()
    for row in range(len(index)):
        files = {name(column[row]): "samples" for column in index.files.values() if column[row]}
        if index.captions[row]:
            files[name(index.captions[row])] = "captions"
        listed.update(files)
        if row in used_rows:
            used.update(files)

    if os.path.isdir(source):
        walked = [(source, True)]
    else:  # a manifest may lie anywhere, so only the folders of its files are looked at
        folders = {os.path.dirname(index.locate(path)) for path in listed}
        walked = [(folder, False) for folder in folders if os.path.isdir(folder)]
    found = {name(path): reason for folder, recursive in walked for path, reason in _walk(folder, recursive)}
    for path in (listed | used.keys()) - found.keys():
        if os.path.lexists(index.locate(path)):
            found[path] = OTHER_KIND

    reasons = {name(path): reason for path, reason in reported}
    skipped = [
        Skipped(path, reasons.get(path) or (_COMPANION if path in listed else reason))
        for path, reason in sorted(found.items())
        if path not in used
    ]
    unseen = [path for path in reasons.keys() - found.keys() if not os.path.isdir(index.locate(path))]
    kinds = list(used.values())
    counts = {kind: kinds.count(kind) for kind in ("samples", "captions", "metadata")}
    return Accounts(len(found), counts, skipped, [Skipped(path, reasons[path]) for path in sorted(unseen)])


def _account_for_shards(index: Index, used_rows: Collection[int], reported: Iterable[Skipped]) -> Accounts:
    """A shard counts as one file of metadata, and each picture in it as a file."""
    skipped = sorted(Skipped(path.replace(f"{index.root}/", "", 1), reason) for path, reason in reported)
    used = {"samples": len(used_rows) * len(index.files), "captions": 0, "metadata": len(index.metadata)}
    return Accounts(sum(used.values()) + len(skipped), used, skipped, [])


def _walk(folder: str, recursive: bool) -> Iterator[Skipped]:
    """Every file, with the reason to give if the loader has none."""
    listing = Listing(folder, IMAGE_EXTENSIONS | LATENT_EXTENSIONS, recursive)
    for paths, reason in ((listing.samples, UNLISTED), (listing.captions, UNUSED_CAPTION)):
        for path in paths:
            is_latent = path.rpartition(".")[2].lower() in LATENT_EXTENSIONS
            yield Skipped(f"{folder}/{path}", OTHER_KIND if is_latent else reason)
    for path, reason in listing.leftovers():
        full_path = f"{folder}/{path}".rstrip("/")
        if not path.endswith("/") or (recursive and os.path.islink(full_path)):
            yield Skipped(full_path, reason)
        elif recursive:
            for inner, _, names in os.walk(full_path):
                yield from (Skipped(f"{inner}/{each}", reason) for each in names)
