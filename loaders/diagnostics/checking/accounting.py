"""Walks the disk apart from the loader, and says of every file whether it is used, or why not."""

from __future__ import annotations

import os
from collections import Counter
from typing import Collection, Iterable, Iterator, NamedTuple

from loaders.sources.account import FILTERED, OTHER_KIND, OTHER_SPLIT, UNLISTED, Skipped
from loaders.sources.catalog import Catalog
from loaders.sources.listing import IMAGE_EXTENSIONS, LATENT_EXTENSIONS, Listing, extension_of
from loaders.sources.table import SampleTable
from loaders.storage.paths import normal_path

COMPANION = "belongs to a skipped sample"
_SAMPLE_EXTENSIONS = IMAGE_EXTENSIONS | LATENT_EXTENSIONS


class Accounts(NamedTuple):
    """What became of every file."""

    found: int  # the number of files, used or skipped
    used: dict[str, int]  # how many are "samples", "captions" and "metadata"
    skipped: list[Skipped]
    missing: list[Skipped]  # listed, but not found
    held_out: dict[str, str]  # the loose samples of other splits, with their full paths


def account_for(
    folder: str | None, catalog: Catalog, used: Collection[int], split_off: Collection[int], reported: Iterable[Skipped]
) -> Accounts:
    """Returns what became of each file.

    A shard counts as one file of metadata, and each picture in a shard or record as a file.

    Args:
        folder: Every file below it is counted. With None, those in the folders that samples lie in are.
        catalog: The loader's.
        used: The samples that would be trained on.
        split_off: The samples in the other part of the loader's `Split`.
        reported: The files that the loader skips, or that were found damaged.
    """
    ledger = _Ledger(catalog)
    for source, table in enumerate(catalog.tables):
        ledger.add_metadata(table)
        held_out = set(map(int, table.account.held_out))
        for row, sample in enumerate(range(*catalog.starts[source : source + 2])):
            reason = None
            if row in held_out or sample in split_off:
                reason = OTHER_SPLIT
            elif table.kept is not None and not table.kept[row]:
                reason = FILTERED
            ledger.add_sample(source, table, row, sample in used, reason)
    ledger.add_reported(reported)
    return ledger.accounts(folder)


class _Ledger:
    """Gathers what the loader knows of each file, and then holds that against what is on the disk.

    A loose file goes by its *name*: its path from the root, or in a mix its full path. It may serve several sources.
    An *inner* file is one that no walk finds, such as a picture in a shard or a record.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._root = catalog.tables[0].root if len(catalog.tables) == 1 else "/"
        self._used: dict[str, str] = {}  # name -> "samples", "captions" or "metadata"
        self._of_samples: dict[str, str] = {}  # name -> why it is not used, unless another sample uses it
        self._skipped_by_layout: set[str] = set()
        self._reported: dict[str, str] = {}  # name -> the reason that was reported for that file or folder
        self._inner_used: Counter[str] = Counter(samples=0, captions=0, metadata=0)
        self._inner_skipped: list[Skipped] = []

    def add_metadata(self, table: SampleTable) -> None:
        """Notes a source's files that belong to no row."""
        account = table.account
        if table.reader.is_loose:
            self._used.update((self._name(table.locate(path)), "metadata") for path in account.metadata)
            self._skipped_by_layout.update(self._name(table.locate(path)) for path, _ in account.skipped)
        else:
            self._inner_used["metadata"] += len(account.metadata)

    def add_sample(self, source: int, table: SampleTable, row: int, is_used: bool, reason: str | None) -> None:
        """Notes the files of one row. `reason` says why the row is left out, if that is on purpose."""
        paths = [column[row] for column in table.files.values() if column[row]]
        if table.reader.is_loose:
            kinds = {self._name(table.locate(path)): "samples" for path in paths}
            if table.caption_files[row]:
                kinds[self._name(table.caption_path(row))] = "captions"
            self._of_samples.update(dict.fromkeys(kinds, reason or COMPANION))
            if is_used:
                self._used.update(kinds)
        elif is_used:
            self._inner_used["samples"] += len(paths)
        elif reason:
            self._inner_skipped += [Skipped(self._catalog.label(source, path), reason) for path in paths]

    def add_reported(self, reported: Iterable[Skipped]) -> None:
        """Notes the reasons that the loader and the inspection give, once all samples have been added."""
        # Under these paths a source reports the total of its filtered samples, whose files are listed here instead.
        totals = {self._catalog.label(source, ".") for source in range(len(self._catalog.tables))}
        for file in reported:
            if file.kind in (FILTERED, OTHER_SPLIT) and file.path in totals:
                continue
            name = self._name(file.path)
            if name in self._of_samples or name in self._skipped_by_layout:
                self._reported[name] = file.reason
            else:
                self._inner_skipped.append(file)

    def accounts(self, folder: str | None) -> Accounts:
        """Walks the disk, and returns what became of each file."""
        on_disk = self._files_on_disk(folder)
        skipped = [Skipped(name, self._reason(name) or on_disk[name]) for name in on_disk.keys() - self._used.keys()]
        extensions = _SAMPLE_EXTENSIONS.union(*map(_extensions_in, self._catalog.tables))
        held_out = {
            file.path: self._full_path(file.path)
            for file in skipped
            if file.kind == OTHER_SPLIT and extension_of(file.path) in extensions
        }
        missing = [
            Skipped(name, reason)
            for name, reason in sorted(self._reported.items())
            if name not in on_disk and not os.path.isdir(self._full_path(name))
        ]
        used = self._inner_used.copy()
        used.update(self._used.values())
        return Accounts(
            found=len(on_disk) + sum(self._inner_used.values()) + len(self._inner_skipped),
            used=dict(used),
            skipped=sorted(skipped + self._inner_skipped),
            missing=missing,
            held_out=held_out,
        )

    def _files_on_disk(self, folder: str | None) -> dict[str, str]:
        """Returns the name of each loose file that exists, with the reason to give if the loader has none."""
        walked: list[Skipped] = []
        if folder and self._of_samples:
            walked += _walk(folder, recursive=True)
        else:
            parents = {os.path.dirname(self._full_path(name)) for name in self._of_samples}
            for parent in filter(os.path.isdir, parents):
                walked += _walk(parent, recursive=False)
        on_disk = {self._name(path): reason for path, reason in walked}

        # The loader may know of files and folders that lie outside the walk.
        known_files = {*self._of_samples, *self._used}
        for name in {*known_files, *self._reported} - on_disk.keys():
            path = self._full_path(name)
            if name in known_files or not os.path.isdir(path):
                if os.path.lexists(path):
                    on_disk[name] = OTHER_KIND
            elif not folder:
                on_disk.update((self._name(file), OTHER_KIND) for file in _every_file(path))
        return on_disk

    def _reason(self, name: str) -> str | None:
        """Returns why the loader does not use a file: its own reason, its sample's, or that of a folder above it."""
        reason = self._reported.get(name) or self._of_samples.get(name)
        while name and not reason:
            name = name.rpartition("/")[0]
            reason = self._reported.get(name)
        return reason

    def _full_path(self, name: str) -> str:
        return normal_path(self._root, name)

    def _name(self, path: str) -> str:
        full_path = self._full_path(path)
        if full_path.startswith(f"{self._root}/"):
            return full_path[len(self._root) + 1 :]
        return full_path


def _extensions_in(table: SampleTable) -> set[str]:
    """Returns those of a table's first files, which may be of the user's own type."""
    return set(map(extension_of, table.names)) if table.reader.is_loose else set()


def _walk(folder: str, recursive: bool) -> Iterator[Skipped]:
    """Yields every file by its full path, with the reason to give if the loader has none."""
    listing = Listing(folder, _SAMPLE_EXTENSIONS, recursive=recursive)
    for path, reason in listing.unused(UNLISTED):
        if reason == UNLISTED and extension_of(path) in LATENT_EXTENSIONS:
            reason = OTHER_KIND
        full_path = f"{folder}/{path}".rstrip("/")
        if not path.endswith("/"):
            yield Skipped(full_path, reason)
        elif recursive:  # It is a folder that the listing did not enter, such as a hidden one.
            yield from (Skipped(file, reason) for file in _every_file(full_path))


def _every_file(folder: str) -> list[str]:
    """Returns all files below a folder. A link to a folder counts as one file, since it may be a loop."""
    if os.path.islink(folder):
        return [folder]
    return [normal_path(parent, name) for parent, _, names in os.walk(folder) for name in names]
