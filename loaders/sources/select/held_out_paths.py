"""Tells which pictures are held out by where they are: in a split's folder or list, or as the dataset declares."""

from __future__ import annotations

import posixpath
import re

from loaders.sources.listing import folder_of, within
from loaders.sources.select.identity import all_picture_paths
from loaders.sources.split_lists import listed_as_held_out
from loaders.sources.splits import declared_held_out, held_out_folders, is_training, local_reader
from loaders.sources.table import SampleTable

_COCOS_VALIDATION = re.compile(r"(?:.*/)?val2014")  # Karpathy's training split takes pictures from there.


def held_out_paths(table: SampleTable) -> dict[str, str]:
    """Returns the split of each picture's path that is held out. The samples that have no row count too."""
    if not table.reader.may_name_splits:
        return {}
    account = table.account
    splits = {}
    if account.listing:
        splits = listed_as_held_out(account.listing, within(table.root, account.tables), table.encoding)

    paths = all_picture_paths(table)
    if account.unnumbered:
        paths = paths + all_picture_paths(account.unnumbered)
    folders = held_out_folders(set(map(folder_of, filter(None, paths))))
    has_only_a_training_table = len(account.tables) == 1 and is_training(posixpath.basename(account.tables[0]))
    if has_only_a_training_table:
        folders = {folder: split for folder, split in folders.items() if not _COCOS_VALIDATION.fullmatch(folder)}
    if folders:
        splits.update((path, folders[folder_of(path)]) for path in paths if folder_of(path) in folders)

    if table.reader.is_loose and (declared_split := declared_held_out(local_reader(table.root))):
        splits.update((path, split) for path in paths if (split := declared_split(path)))
    return splits
