"""Walks the disk apart from the loader, and says of every file whether it is used, or why not."""

from __future__ import annotations

import os
from collections import Counter
from typing import Collection, Iterable, Iterator, Mapping, NamedTuple

from loaders.sources.account import FILTERED, OTHER_KIND, OTHER_SPLIT, UNLISTED, Skipped
from loaders.sources.catalog import Catalog
from loaders.sources.listing import IMAGE_EXTENSIONS, LATENT_EXTENSIONS, Listing, extension_of
from loaders.sources.table import SampleTable
from loaders.storage.paths import normal_path

COMPANION = "belongs to a skipped sample"
_SAMPLE_EXTENSIONS = IMAGE_EXTENSIONS | LATENT_EXTENSIONS


class Accounts(NamedTuple):
    found: int
    used: dict[str, int]  # by kind
    skipped: list[Skipped]
    missing: list[Skipped]  # listed, but not found
    held_out: dict[str, str]  # the loose samples of other splits, with their full paths


def account_for(
    folder: str | None, catalog: Catalog, used: Collection[int], split_off: Collection[int], reported: Iterable[Skipped]
) -> Accounts:
    """Returns what became of each file in `folder`, or without one in the folders that samples lie in.

    `used` and `split_off` hold samples' numbers. A shard counts as one file of metadata, and each picture in a shard
    or record as a file.
    """
    ledger = _Ledger(catalog)
    for source, table in enumerate(catalog.tables):
        start = catalog.starts[source]
        ledger.add_metadata(source, table)
        held_out = set(map(int, table.account.held_out))
        for row in range(len(table)):
            reason = None
            if row in held_out or start + row in split_off:
                reason = OTHER_SPLIT
            elif table.kept is not None and not table.kept[row]:
                reason = FILTERED
            ledger.add_sample(source, table, row, start + row in used, reason)
    return ledger.closed(folder, reported)


class _Ledger:
    """Files go by their path from the root, or in a mix by their full path. One may serve several sources."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._root = catalog.tables[0].root if len(catalog.tables) == 1 else "/"
        self._used: dict[str, str] = {}  # loose file -> its kind
        self._listed: dict[str, str] = {}  # loose file -> why it is not used, unless another sample uses it
        self._claimed: set[str] = set()  # what the layouts of loose files have skipped
        self._inner_used: Counter[str] = Counter()
        self._inner_skipped: list[Skipped] = []
        self._totals: set[str] = set()  # These stand for all of a source's filtered samples, which are listed instead.

    def add_metadata(self, source: int, table: SampleTable) -> None:
        self._totals.add(self._catalog.label(source, "."))
        if table.reader.is_loose:
            self._used.update((self._name(table.locate(path)), "metadata") for path in table.account.metadata)
            self._claimed.update(self._name(table.locate(path)) for path, _ in table.account.skipped)
        else:
            self._inner_used["metadata"] += len(table.account.metadata)

    def add_sample(self, source: int, table: SampleTable, row: int, is_used: bool, reason: str | None) -> None:
        paths = [column[row] for column in table.files.values() if column[row]]
        if table.reader.is_loose:
            files = {self._name(table.locate(path)): "samples" for path in paths}
            if table.caption_files[row]:
                files[self._name(table.caption_path(row))] = "captions"
            self._listed.update(dict.fromkeys(files, reason or COMPANION))
            if is_used:
                self._used.update(files)
        elif is_used:
            self._inner_used["samples"] += len(paths)
        elif reason:
            self._inner_skipped += [Skipped(self._catalog.label(source, path), reason) for path in paths]

    def closed(self, folder: str | None, reported: Iterable[Skipped]) -> Accounts:
        reasons = {}
        inner = self._inner_skipped
        for file in reported:
            if file.kind in (FILTERED, OTHER_SPLIT) and file.path in self._totals:
                continue
            name = self._name(file.path)
            if name in self._listed or name in self._claimed:
                reasons[name] = file.reason
            else:
                inner.append(file)
        found = self._found(folder, reasons)
        skipped = [
            Skipped(path, reasons.get(path) or self._listed.get(path) or _of_folder(path, reasons) or reason)
            for path, reason in found.items()
            if path not in self._used
        ]
        held_out = {
            file.path: self._full(file.path)
            for file in skipped
            if file.kind == OTHER_SPLIT and extension_of(file.path) in _SAMPLE_EXTENSIONS
        }
        unseen = sorted(path for path in reasons.keys() - found.keys() if not os.path.isdir(self._full(path)))
        counts = Counter(self._used.values()) + self._inner_used
        return Accounts(
            len(found) + sum(self._inner_used.values()) + len(inner),
            {kind: counts[kind] for kind in ("samples", "captions", "metadata")},
            sorted(skipped + inner),
            [Skipped(path, reasons[path]) for path in unseen],
            held_out,
        )

    def _found(self, folder: str | None, reasons: Mapping[str, str]) -> dict[str, str]:
        walked: Iterable[Skipped]
        if folder and self._listed:
            walked = _walk(folder, recursive=True)
        else:
            folders = filter(os.path.isdir, {os.path.dirname(self._full(path)) for path in self._listed})
            walked = (file for each in folders for file in _walk(each, recursive=False))
        found = {self._name(path): reason for path, reason in walked}
        for path in {*self._listed, *self._used, *reasons} - found.keys():
            is_folder = path not in self._listed and path not in self._used and os.path.isdir(self._full(path))
            if is_folder and not folder:
                found.update((self._name(file), reason) for file, reason in _every_file(self._full(path), OTHER_KIND))
            elif not is_folder and os.path.lexists(self._full(path)):
                found[path] = OTHER_KIND
        return found

    def _full(self, path: str) -> str:
        return normal_path(self._root, path)

    def _name(self, path: str) -> str:
        full_path = self._full(path)
        return full_path[len(self._root) + 1 :] if full_path.startswith(f"{self._root}/") else full_path


def _of_folder(path: str, reasons: Mapping[str, str]) -> str | None:
    """Returns the reason for which a layout skips a whole folder above this file, if it does."""
    while path := path.rpartition("/")[0]:
        if path in reasons:
            return reasons[path]
    return None


def _walk(folder: str, recursive: bool) -> Iterator[Skipped]:
    """Yields every file, with the reason to give if the loader has none."""
    listing = Listing(folder, _SAMPLE_EXTENSIONS, recursive=recursive)
    for path, reason in listing.unused(UNLISTED):
        if reason == UNLISTED and extension_of(path) in LATENT_EXTENSIONS:
            reason = OTHER_KIND
        full_path = f"{folder}/{path}".rstrip("/")
        if not path.endswith("/"):
            yield Skipped(full_path, reason)
        elif recursive:
            yield from _every_file(full_path, reason)


def _every_file(folder: str, reason: str) -> Iterator[Skipped]:
    """Yields all files below a folder. A link to one counts as one file, since it may be a loop."""
    if os.path.islink(folder):
        yield Skipped(folder, reason)
    else:
        yield from (Skipped(normal_path(inner, name), reason) for inner, _, names in os.walk(folder) for name in names)
