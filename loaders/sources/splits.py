"""Tells from names and from a dataset's own declarations which of its parts are held out."""

from __future__ import annotations

import contextlib
import fnmatch
import posixpath
import re
from typing import Any, Callable, Collection, Iterable, Iterator

import yaml
from braceexpand import braceexpand

from loaders.errors import DatasetError
from loaders.storage.files import read_start
from loaders.storage.paths import is_file

HF_CARD = "README.md"
ENERGON_SPLITS = ".nv-meta/split.yaml"

LARGEST_DECLARATION = 1 << 26  # bytes
_WORD = re.compile(
    r"(?i)(?<![a-z])(?:(?P<train>train(?:ing)?)|(?P<sure>validation|val|hold[-_ ]?out|held[-_ ]?out)"
    r"|valid|dev|test(?:ing)?|eval(?:uation)?)(?-i:[AB]?)(?![a-z])"
)
_FILLER = re.compile(r"(?i)images?|imgs?|photos|data(?:set)?|set|split|captions?|text|shards?|part|-of-|[-._ 0-9]")
_NAMED_SHARD = re.compile(r".+-[0-9]{5}-of-[0-9]{5}")  # Hugging Face names a shard after its split.
_NOT_A_DATASETS = re.compile(r"^/(?:dev|(?:home|Users)/[^/]+)(?=/|$)")


def _subject(name: str) -> str:
    """Returns what a name says besides its split, as "birds" for "birds_test" and "" for "val2017"."""
    return _FILLER.sub("", _WORD.sub("", name)).lower()


def mentions_a_split(path: str) -> bool:
    return bool(_WORD.search(path))


def is_training(name: str) -> bool:
    return any(word["train"] for word in _WORD.finditer(name))


def is_split_name(name: str) -> bool:
    """Whether it names a split and nothing else, as "val2017" does and "test tube" does not."""
    return bool(_WORD.search(name)) and not _subject(name)


def _last_word(name: str) -> Any:
    """Returns the match of a split's word that only numbers or the like follow, or None."""
    return next((word for word in _WORD.finditer(name) if not _subject(name[word.end() :])), None)


def held_out_names(names: Collection[str], are_splits: bool = False) -> set[str]:
    """Returns the names of held-out splits, among those of folders or of files without their extension.

    A word such as "test" may be part of a subject. It tells a split if it stands alone, or if the same subject is
    there without it, as "birds_test" beside "birds_train". If the names `are_splits` in any case, the word is enough.
    """
    suspects = {name for name in names if _WORD.search(name) and not is_training(name)}
    if are_splits:
        return suspects
    subjects = {"", *(_subject(name) for name in names if suspects and name not in suspects)}
    return {name for name in suspects if _subject(name) in subjects or ((word := _last_word(name)) and word["sure"])}


def held_out_folders(folders: Collection[str]) -> set[str]:
    """Returns those that lie in a held-out split. What all their paths start with is the user's own choice."""
    shared = len(posixpath.commonprefix([folder.split("/") for folder in folders]))
    skip = {folder: max(shared, _system_depth(folder)) for folder in folders}
    own = {folder: folder.split("/")[skip[folder] :] for folder in folders}
    held_out = held_out_names(set().union(*own.values()))
    return {folder for folder in folders if not held_out.isdisjoint(own[folder])}


def _system_depth(folder: str) -> int:
    """Counts the parts at the start of a path that name no dataset, as in /dev/shm and /home/test."""
    start = _NOT_A_DATASETS.match(folder)
    return len(start[0].split("/")) if start else 0


def held_out_files(paths: Collection[str]) -> set[str]:
    """Returns the shards or tables that hold another split than the training one, by their folders or names."""
    folders = held_out_folders(set(map(posixpath.dirname, paths)))
    stems = {path: posixpath.splitext(posixpath.basename(path))[0] for path in paths}
    names = set(stems.values())
    held_out = held_out_names(names)
    if any((word := _last_word(name)) and word[0].lower() == "train" for name in names):
        held_out |= {name for name in names if not is_training(name) and (_last_word(name) or _NAMED_SHARD.match(name))}
    return {path for path in paths if stems[path] in held_out or posixpath.dirname(path) in folders}


def local_file(root: str) -> Callable[[str], bytes | None]:
    """Returns what `declared_held_out` takes, for a folder."""
    return lambda name: read_start(f"{root}/{name}", LARGEST_DECLARATION) if is_file(f"{root}/{name}") else None


def declared_held_out(read: Callable[[str], bytes | None]) -> Callable[[str], Any] | None:
    """Returns a test for the paths that a Hugging Face card or Energon's split file keeps out of training, if any.

    `read` gives a file of the dataset by its name, or None if there is no such file.
    """
    patterns: list[str] = []
    front_matter = re.match(rb"(?s)(?:\xef\xbb\xbf)?---\s*?\n(.*?)\n---", read(HF_CARD) or b"")
    if front_matter and b"data_files" in front_matter[1]:
        with _understood(HF_CARD):
            patterns += _held_out_patterns(list(_card_splits(yaml.safe_load(front_matter[1]))))
    if content := read(ENERGON_SPLITS):
        with _understood(ENERGON_SPLITS):
            declared = yaml.safe_load(content)
            parts = [*declared["split_parts"].items(), ("holdout", declared.get("exclude"))]
            patterns += [each for pattern in _held_out_patterns(parts) for each in braceexpand(pattern)]
    # As in a glob, "**/" also stands for no folder at all.
    forms = {posixpath.normpath(form) for pattern in patterns for form in (pattern, pattern.replace("**/", ""))}
    return re.compile("|".join(map(fnmatch.translate, forms))).match if forms else None


def _card_splits(card: Any) -> Iterator[tuple[str, Any]]:
    for config in card.get("configs") or ():
        files = config.get("data_files")
        folder = config.get("data_dir", "")
        if isinstance(files, dict):
            files = [{"split": split, "path": paths} for split, paths in files.items()]
        for each in files if isinstance(files, list) else ():
            if isinstance(each, dict):
                paths = [each["path"]] if isinstance(each["path"], str) else each["path"]
                yield each["split"], [posixpath.join(folder, path) for path in paths]


def _held_out_patterns(splits: Iterable[tuple[str, Any]]) -> list[str]:
    """Beside a training split, all others are held out. Without one, only those with such a name are."""
    has_training = any(is_training(name) for name, _ in splits)
    held_out = (paths for name, paths in splits if not is_training(name) and (has_training or _WORD.search(name)))
    return [path for paths in held_out for path in paths or ()]


@contextlib.contextmanager
def _understood(name: str) -> Iterator[None]:
    try:
        yield
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise DatasetError(
            f"the dataset's {name} declares its splits, but cannot be read ({' '.join(str(error).split())}). "
            "Mend it, or use all splits with Source(held_out=True)"
        ) from error
