"""A folder that Hugging Face's `save_to_disk` wrote, which is loaded as records."""

from __future__ import annotations

from typing import Mapping

from loaders.errors import DatasetError, Unclear
from loaders.extras import import_extra
from loaders.sources.layouts.records import records_table
from loaders.sources.request import Request
from loaders.sources.table import SampleTable
from loaders.storage.paths import is_file


def is_saved_dataset(path: str) -> bool:
    """Whether `save_to_disk` wrote this folder, from one dataset or from a dict of splits."""
    if is_file(f"{path}/dataset_dict.json"):
        return True
    return is_file(f"{path}/state.json") and is_file(f"{path}/dataset_info.json")


def saved_dataset_table(path: str, request: Request) -> SampleTable:
    """Returns the samples of a saved dataset: its training split, its only one, or all if they are asked for."""
    datasets = import_extra("datasets", "datasets", path, DatasetError)
    try:
        saved = datasets.load_from_disk(path)
    except (OSError, ValueError, LookupError) as error:
        raise DatasetError(f"{path} cannot be loaded as a saved dataset: {error}") from error
    if not isinstance(saved, Mapping):
        return records_table(saved, request, path)
    if request.held_out:
        try:
            together = datasets.concatenate_datasets(list(saved.values()))
        except ValueError as error:
            raise DatasetError(f"the splits of {path} have different columns, so give each one's folder") from error
        return records_table(together, request, path)
    split = next(iter(saved)) if len(saved) == 1 else "train"
    if split not in saved:
        raise Unclear(f"{path} has the splits {list(saved)}", *({"path": f"{path}/{name}"} for name in saved))
    table = records_table(saved[split], request, path)
    table.account.notes.append(f"only the split {split!r} is used; to load another, give its folder")
    return table
