"""Keeps a reading of a folder's validation or test split from standing in for its training split."""

from __future__ import annotations

from typing import Sequence

from loaders.errors import DatasetError, Unclear
from loaders.sources.layouts.archives import SHARD_EXTENSIONS
from loaders.sources.layouts.ranking import name_of
from loaders.sources.layouts.reading import Reading, Sureness
from loaders.sources.listing import Listing, folder_of, within
from loaders.sources.splits import held_out_folders, is_split_name, is_training

_DATA_EXTENSIONS = (*SHARD_EXTENSIONS, "zip", "7z", "rar", "csv", "tsv", "json", "jsonl")


def has_training_part(listing: Listing, readings: Sequence[Reading]) -> bool:
    """Whether a folder holds more than validation and test splits, even if that cannot be read."""
    if any(reading.is_held_out for reading in readings) or held_out_folders(["", *listing.counts]):
        tops = {path.partition("/")[0] for path in (*listing.counts, *listing.others(*_DATA_EXTENSIONS))}
        if any(is_training(top) and is_split_name(top.partition(".")[0]) for top in tops):
            return True
        return any(each.sureness >= Sureness.FEW_FILES and not _is_held_out(each) for each in readings)
    return False


def _is_held_out(reading: Reading) -> bool:
    """Whether all the samples of a reading are in validation and test splits."""
    if reading.is_held_out or reading.table is None:
        return reading.is_held_out
    tables = filter(None, [reading.table, reading.table.account.unnumbered])
    folders = {folder_of(name) for table in tables for name in within(table.root, table.names)}
    is_told_by_a_column = reading.table.columns and reading.table.columns.name_of("split")
    return bool(folders) and folders <= held_out_folders(["", *folders]).keys() and not is_told_by_a_column


def unless_held_out(reading: Reading) -> Reading:
    """Returns the reading, or a refusal in its place if it has only held-out samples."""
    if not _is_held_out(reading):
        return reading
    problem = f"{name_of(reading)} has only held-out samples"
    refusal = DatasetError(problem)
    if not reading.refusal:
        refusal = Unclear(
            f"{problem}, and none of the training split can be read", {**reading.choice, "held_out": True}
        )
    return Reading(None, Sureness.NONE, reading.choice, refusal)
