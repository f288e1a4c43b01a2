"""PhotoDoodle's `make_train_dataset` and `collate_fn`."""

from __future__ import annotations

import os
from typing import Any, Mapping, Sequence

import torch

from loaders.building.build import build
from loaders.building.recipe import Recipe
from loaders.checks import MAX_SIDE, whole_number
from loaders.compat.configs import read_setting, required_setting
from loaders.compat.items import SIGNED_FLOATS, checked_index, seed_of
from loaders.compat.records import open_records
from loaders.errors import DatasetError, SettingError
from loaders.images.crop import Crop, Size
from loaders.parallel.threads import watched
from loaders.plan.arrangement import Arrangement
from loaders.running.budget import budget_of_share
from loaders.running.feed import Feed
from loaders.sources.captions import Captions
from loaders.sources.columns import Columns
from loaders.sources.layouts.listed import listed_paths
from loaders.sources.request import Request
from loaders.sources.tables.read import read_json_lines
from loaders.storage.paths import files_among, full_path
from loaders.tokenizers.encoder import text_encoders

__all__ = ["collate_fn", "make_train_dataset"]

_ROLES = ("caption", "source", "target")  # the order of columns that are not named
_BATCH_KEYS = {  # by the key in an item
    "cond_pixel_values": "cond_pixel_values",
    "pixel_values": "pixel_values",
    "token_ids_clip": "text_ids_1",
    "token_ids_t5": "text_ids_2",
}


def make_train_dataset(args: Any, tokenizer: Sequence[Any], accelerator: Any = None) -> torch.utils.data.Dataset:
    """Builds PhotoDoodle's dataset of captioned pairs of pictures from a JSON Lines file.

    An item is a dict. "pixel_values" is the target and "cond_pixel_values" the source, both float32 (3, height, width)
    in -1 to 1, resized without cropping. "token_ids_clip" and "token_ids_t5" are the caption's ids. A record with a
    damaged file or no caption is replaced by another.

    These settings are read from `args`:

    | Setting | If absent | Meaning |
    |---|---|---|
    | `train_data_dir` | An error | The file. Paths start from its folder, or the working one if that has more of them |
    | `height`, `width` | 512 | The size of both pictures |
    | `max_sequence_length` | 512 | The number of T5's ids. CLIP's are always 77 |
    | `caption_column` | "caption", else the first column | A caption, or a list of which one is drawn |
    | `source_column` | "source", else the second column | The picture before the edit |
    | `target_column` | "target", else the third column | The picture after the edit |
    | `error_budget` | The default `ErrorBudget` | The share of the records that may be lost, however few they are |

    Args:
        args: A namespace or a mapping with the settings above.
        tokenizer: A pair of tokenizers, CLIP's and then T5's. Any that `Loader` takes will do.
        accelerator: It is not used, since nothing is written that other processes would wait for.

    Returns:
        A torch `Dataset`, whose items are numbered as the file's records are.

    Example:
        ```python
        from loaders import make_train_dataset

        # Each line is like {"caption": "add a hat", "source": "before.jpg", "target": "after.jpg"}.
        args = {"train_data_dir": "edits.jsonl", "height": 64, "width": 96}
        dataset = make_train_dataset(args, ["simple", "simple"])  # Give your pipeline's two tokenizers here.
        assert dataset[0]["pixel_values"].shape == (3, 64, 96)
        ```
    """
    if not isinstance(tokenizer, (list, tuple)) or len(tokenizer) != 2:
        raise SettingError(f"tokenizer must be a pair, CLIP's and then T5's, not {type(tokenizer).__name__}")
    sides = [whole_number(side, read_setting(args, side, 512), limit=MAX_SIDE) for side in ("height", "width")]
    size = Size(*sides)
    lengths = {"token_ids_clip": 77, "token_ids_t5": read_setting(args, "max_sequence_length", 512)}
    encoders = text_encoders(dict(zip(lengths, tokenizer)), lengths)
    records = read_json_lines(required_setting(args, "train_data_dir"))
    caption, source, target = _choose_columns(args, records)
    images = {"pixel_values": target, "cond_pixel_values": source}
    table = open_records(records, images, caption, _choose_root(records, target))
    recipe = Recipe(
        size,
        SIGNED_FLOATS,
        crop=Crop(stretch=True),
        captions=Captions(missing="empty"),
        encoders=encoders,
        errors=budget_of_share(read_setting(args, "error_budget")),
        arrangement=Arrangement.plain(len(table), size),  # Items are numbered as the file's records are.
    )
    return _Pairs(build(table, recipe))


def collate_fn(examples: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
    """Stacks the items of PhotoDoodle's dataset into a batch.

    Args:
        examples: Items from `make_train_dataset`.

    Returns:
        A dict of "pixel_values", "cond_pixel_values", CLIP's ids as "text_ids_1", and T5's as "text_ids_2".

    Example:
        ```python
        from torch.utils.data import DataLoader

        from loaders import collate_fn, make_train_dataset

        dataset = make_train_dataset({"train_data_dir": "edits.jsonl"}, ["simple", "simple"])
        batch = next(iter(DataLoader(dataset, batch_size=2, collate_fn=collate_fn)))
        assert batch["text_ids_1"].shape == (2, 77) and batch["text_ids_2"].shape == (2, 512)
        ```
    """
    return {
        batch_key: torch.stack([torch.as_tensor(example[key]) for example in examples])
        for key, batch_key in _BATCH_KEYS.items()
    }


class _Pairs(torch.utils.data.Dataset):
    """The dataset that `make_train_dataset` returns."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed

    def __len__(self) -> int:
        return self._feed.builder.arrangement.size

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        batch = self._feed.one(checked_index(index, len(self)), seed_of(index)).as_dict()
        entries = {**batch, **batch["tokens"]}
        return {key: entries[key][0] for key in _BATCH_KEYS}


def _choose_columns(args: Any, records: Columns) -> list[str]:
    """Returns the column for each role: the one that is set, else that with the role's name, else by position."""
    existing = records.names
    columns = []
    guessed = {}  # by role
    for position, role in enumerate(_ROLES):
        column = read_setting(args, f"{role}_column")
        if not column:
            if role in existing:
                column = role
            elif position < len(existing):
                column = existing[position]
            else:
                raise DatasetError(f"{records.path} has only the columns {existing}; set {role}_column")
            guessed[role] = column
        _ = records[column]  # It raises if there is no such column.
        columns.append(column)
    for role, column in guessed.items():
        if columns.count(column) > 1:
            raise DatasetError(
                f"{records.path}: {role} would be {column!r}, which is taken; set {role}_column to one of {existing}"
            )
    return columns


def _choose_root(records: Columns, column: str) -> str:
    """Returns the folder where relative paths start: the file's own, or the working one if that has more of them.

    The original's revisions differ in which of the two they use.
    """
    beside = os.path.dirname(records.path)
    working = full_path(".")
    if _is_same_file(beside, working):
        return beside
    paths = listed_paths({"image": records[column]}, Request())["image"]
    relative_paths = [path for path in paths if path and not os.path.isabs(path)]
    in_beside = files_among(beside, relative_paths)
    in_working = files_among(working, relative_paths)
    if len(in_working) > len(in_beside):
        return working
    if in_beside and len(in_beside) == len(in_working):
        one = f"{beside}/{min(in_beside)}"
        other = f"{working}/{min(in_working)}"
        if not _is_same_file(one, other):
            raise DatasetError(
                f"the paths in {records.path} fit both its own folder and the working one, as {one} and {other} show. "
                "Run from a folder that has no such files, or write the paths in full"
            )
    return beside


def _is_same_file(path: str, other: str) -> bool:
    """Whether two paths lead to one file or folder. Storage that stalls is an error, and not a hang."""
    return watched(path, os.path.samefile, path, other)
