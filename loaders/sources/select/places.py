"""Tells which pictures are held out by where they are: in a split's folder or list, or as the dataset declares."""

from __future__ import annotations

import posixpath
import re

import numpy as np

from loaders.sources.listing import folder_of, within
from loaders.sources.split_lists import listed_as_held_out
from loaders.sources.splits import declared_held_out, held_out_folders, is_training, local_file
from loaders.sources.table import SampleTable

_COCOS_VALIDATION = re.compile(r"(?:.*/)?val2014")  # Karpathy's training split takes pictures from there.


def held_out_places(table: SampleTable) -> dict[str, str]:
    """Returns the split of each picture's path that is held out. The samples that have no row count too."""
    if not table.reader.may_name_splits:
        return {}
    own = table.account
    is_for_training = len(own.tables) == 1 and is_training(posixpath.basename(own.tables[0]))
    places = listed_as_held_out(own.listing, within(table.root, own.tables), table.encoding) if own.listing else {}

    tables = [table, *filter(None, [own.unnumbered])]
    paths = [path for each in tables for path in each.reader.picture_paths(each, np.arange(len(each)))]
    folders = held_out_folders(set(map(folder_of, filter(None, paths))))
    if is_for_training:
        folders = {folder: split for folder, split in folders.items() if not _COCOS_VALIDATION.fullmatch(folder)}
    if folders:
        places.update((path, folders[folder_of(path)]) for path in paths if folder_of(path) in folders)
    if table.reader.is_loose and (declared := declared_held_out(local_file(table.root))):
        places.update((path, split) for path in paths if (split := declared(path)))
    return places
