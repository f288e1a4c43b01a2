"""Tells a dataset's splits apart, by its paths or by a column. Every layout uses these rules."""

from __future__ import annotations

import dataclasses
import posixpath
import re
from typing import Collection, Iterable, NamedTuple

import numpy as np

from loaders.sources.index import Index, Skipped
from loaders.sources.reasons import OTHER_SPLIT
from loaders.sources.request import Request

_TRAIN_WORDS, _HELD_OUT_WORDS = "train(?:ing)?", "validation|valid|dev|val|test|testing|eval|evaluation"
_TRAIN = re.compile(rf"(?i)(?:^|[-._ 0-9/]){_TRAIN_WORDS}[-._ 0-9/]")
_HELD_OUT = re.compile(rf"(?i)(?:^|[-._ 0-9/])(?:{_HELD_OUT_WORDS})[-._ 0-9/]")
_WORD = re.compile(
    rf"(?i)(?<![a-z])(?:({_TRAIN_WORDS})|{_HELD_OUT_WORDS}|hold[-_ ]?out|held[-_ ]?out)(?-i:[AB]?)(?![a-z])"
)
_FILLER = re.compile(r"(?i)(?:images?|imgs?|photos|data(?:set)?|set|split|captions?|text|[-._ 0-9])*")
_NAMED_SHARD = re.compile(r"(.+)-[0-9]{5}-of-[0-9]{5}.*")
_HOW = "to load another, give its folder, or keep all with Source(held_out=True)"


class HeldOut(NamedTuple):
    paths: Collection[str]
    notes: list[str]


def is_split_folder(name: str) -> bool:
    """It names a split and nothing else, as "val2017" does and "test tube" does not."""
    found = _WORD.search(name)
    return bool(found and _FILLER.fullmatch(name[: found.start()] + name[found.end() :]))


def is_held_out(path: str) -> bool:
    """By its own folders' names alone."""
    return {_is_training(name) for name in path.split("/")[:-1] if is_split_folder(name)} == {False}


def _is_training(name: str) -> bool:
    return any(found[1] for found in _WORD.finditer(name))


def held_out_folders(folders: Iterable[str], request: Request) -> HeldOut:
    """Those that are held out beside a training split. Without one, they are only pointed out."""
    folders = sorted(set(folders))
    if request.held_out:
        return HeldOut((), [])
    if request.rules == 1:
        return _by_words({folder: f"{folder}/" for folder in folders})
    names = {name for folder in folders for name in folder.split("/") if _WORD.search(name)}
    # "birds_test" is a split if "birds_train" is there too.
    subjects = {_WORD.sub("", name).lower() for name in names if _is_training(name)}
    twins = {_WORD.sub("", name).lower() for name in names if not _is_training(name)} & subjects
    kinds = {
        name: _is_training(name) for name in names if is_split_folder(name) or _WORD.sub("", name).lower() in twins
    }
    found = (
        {folder: {kinds[name] for name in folder.split("/") if name in kinds} for folder in folders} if kinds else {}
    )
    held_out = [folder for folder, own in found.items() if own == {False}]
    if held_out and any(True in own for own in found.values()):
        return HeldOut(set(held_out), [f"only the training split is used, and not such as {held_out[0]!r}; {_HOW}"])
    if held_out and (len(held_out) < len(folders) or len({_WORD.search(name)[0].lower() for name in kinds}) > 1):  # type: ignore[index]
        return HeldOut(
            (), [f"{held_out[0]!r} looks like a held-out split, but no folder is named train, so it is used"]
        )
    return HeldOut((), [])


def _by_words(paths: dict[str, str]) -> HeldOut:
    """Any split's word in a path counts."""
    has_training = any(map(_TRAIN.search, paths.values()))
    held_out = {
        name for name, path in paths.items() if has_training and _HELD_OUT.search(path) and not _TRAIN.search(path)
    }
    return HeldOut(
        held_out, ["only the training split is used; to load another, give its folder or a glob"] * bool(held_out)
    )


def held_out_shards(names: list[str], request: Request) -> HeldOut:
    """A shard's own name is never a subject's, so a word in it is enough."""
    if request.held_out or request.rules == 1:
        return HeldOut((), []) if request.held_out else _by_words({name: name for name in names})
    folders, notes = held_out_folders(map(posixpath.dirname, names), request)
    bases = {name: posixpath.basename(name) for name in names if posixpath.dirname(name) not in folders}
    # Hugging Face names a shard after its split, whatever that is called.
    named = {name: found[1] for name, base in bases.items() if (found := _NAMED_SHARD.fullmatch(base))}
    training = [name for name, base in bases.items() if _is_training(base)]
    others = [name for name, base in bases.items() if not _is_training(base) and (_WORD.search(base) or name in named)]
    if (
        others
        and not training
        and 0 < len(worded := [name for name in others if _WORD.search(bases[name])]) < len(bases)
    ):
        notes = [*notes, f"{worded[0]!r} looks like a held-out split, but no shard is named train, so it is used"]
    if others and training:
        notes = [
            *notes,
            f"only the training split is used, and not such as {others[0]!r}; to load another, give a glob",
        ]
    if len(configs := sorted({posixpath.dirname(name) for name in training if name in named})) > 1:
        notes = [
            *notes,
            f"the configs {configs} are all used, and may repeat each other; for one alone, give its folder",
        ]
    return HeldOut({*(name for name in names if name not in bases), *(others if training else ())}, notes)


def without_held_out(index: Index, request: Request, filtered_columns: Collection[str]) -> Index:
    """A `split` column beats the folders' names. One that the user filters by is left to that filter."""
    if request.rules == 1 or request.held_out:
        return index
    table = index.records
    name = table and table.find("split")
    splits = [cell.strip() if isinstance(cell, str) else "" for cell in table.columns[name]] if name else []
    if name and any(map(is_split_folder, set(splits))):
        held_out = {split for split in set(splits) if is_split_folder(split) and not _is_training(split)}
        if name in map(table.find, filtered_columns) or not held_out or len(set(splits)) == 1:
            return index
        if held_out == set(splits):
            return _noted(
                index, [f"the column {name!r} holds only the held-out splits {sorted(held_out)}, and all are used"]
            )
        note = (
            f"the splits {sorted(held_out)} are not used; choose with where={{{name!r}: ...}}, or Source(held_out=True)"
        )
        return _leaving_out(index, np.array([split in held_out for split in splits]), (), [note])
    if index.window or index.is_numbered:
        return index
    folders = [key.rpartition("/")[0] for key in index.keys.take(np.arange(len(index)))]
    found, notes = held_out_folders(folders, request)
    return (
        _leaving_out(index, np.array([each in found for each in folders]), found, notes)
        if found
        else _noted(index, notes)
    )


def _noted(index: Index, notes: list[str]) -> Index:
    return dataclasses.replace(index, notes=tuple(dict.fromkeys((*index.notes, *notes)))) if notes else index


def _leaving_out(index: Index, is_held_out: np.ndarray, folders: Collection[str], notes: list[str]) -> Index:
    rows = np.flatnonzero(is_held_out)
    if index.is_loose:
        paths = {path for column in (*index.files.values(), index.captions) for path in column.take(rows) if path}
        paths.update(path for path, _ in index.skipped if posixpath.dirname(path) in folders)
        paths.difference_update(index.keys.take(np.flatnonzero(~is_held_out)))
        skipped = [
            *(file for file in index.skipped if file.path not in paths),
            *(Skipped(path, OTHER_SPLIT) for path in sorted(paths)),
        ]
    else:
        skipped = [*index.skipped, Skipped(".", f"{OTHER_SPLIT}: {len(rows):,}")]
    return _noted(dataclasses.replace(index, skipped=tuple(skipped)).keeping(~is_held_out), notes)
