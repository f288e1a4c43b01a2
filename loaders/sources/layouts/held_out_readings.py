"""Keeps a reading of a folder's validation or test split from standing in for its training split."""

from __future__ import annotations

from typing import Sequence

from loaders.errors import DatasetError, Unclear
from loaders.sources.layouts.archives import SHARD_EXTENSIONS
from loaders.sources.layouts.reading import Reading, Sureness
from loaders.sources.listing import Listing, folder_of, within
from loaders.sources.splits import held_out_folders, is_split_name, is_training

_DATA_EXTENSIONS = (*SHARD_EXTENSIONS, "zip", "7z", "rar", "csv", "tsv", "json", "jsonl")


def has_training_part(listing: Listing, readings: Sequence[Reading]) -> bool:
    """Whether a folder holds more than validation and test splits, even if that cannot be read."""
    has_held_out_part = any(reading.is_held_out for reading in readings) or held_out_folders(["", *listing.counts])
    if not has_held_out_part:
        return False
    tops = {path.partition("/")[0] for path in (*listing.counts, *listing.others(*_DATA_EXTENSIONS))}
    if any(is_training(top) and is_split_name(top.partition(".")[0]) for top in tops):  # such as train/ or train.zip
        return True
    return any(reading.sureness >= Sureness.FEW_FILES and not _is_held_out(reading) for reading in readings)


def unless_held_out(reading: Reading) -> Reading:
    """Returns the reading, or a refusal in its place if it has only held-out samples."""
    if not _is_held_out(reading):
        return reading
    problem = f"{reading.name} has only held-out samples"
    if reading.refusal:
        refusal = DatasetError(problem)
    else:
        choice = {**reading.choice, "held_out": True}
        refusal = Unclear(f"{problem}, and none of the training split can be read", choice)
    return Reading(None, Sureness.NONE, reading.choice, refusal)


def _is_held_out(reading: Reading) -> bool:
    """Whether all the samples of a reading are in validation and test splits."""
    table = reading.table
    if reading.is_held_out or table is None:
        return reading.is_held_out
    if table.columns and table.columns.name_of("split"):  # The column counts, and not the folders.
        return False
    folders = set(map(folder_of, within(table.root, table.names)))
    if unnumbered := table.account.unnumbered:
        folders.update(map(folder_of, within(table.root, unnumbered.names)))
    return bool(folders) and folders.issubset(held_out_folders(["", *folders]))
