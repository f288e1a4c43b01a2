"""Tells from names and from a dataset's own declarations which of its parts are held out."""

from __future__ import annotations

import contextlib
import fnmatch
import posixpath
import re
from collections import defaultdict
from typing import Any, Callable, Collection, Iterable, Iterator

import yaml
from braceexpand import braceexpand

from loaders.errors import DatasetError
from loaders.storage.files import read_start
from loaders.storage.paths import is_file

HF_CARD = "README.md"
ENERGON_SPLITS = ".nv-meta/split.yaml"

LARGEST_DECLARATION = 1 << 26  # bytes
# A word ends at a character that is no letter, or as in "PublicTest" and "testImages".
_WORD = re.compile(
    r"(?i)(?:(?<![a-z])|(?-i:(?<=[a-z])(?=[A-Z])))"
    r"(?P<word>(?P<train>train(?:ing|val)?)|(?P<sure>validation|(?:mini)?val|hold[-_ ]?out|held[-_ ]?out)"
    r"|valid|dev|test(?:ing|dev)?|eval(?:uation)?)"
    r"(?:set)?(?-i:[AB]?)(?:(?![a-z])|(?-i:(?=[A-Z][a-z])))"
)
_IN_EVERY_WORD = ("train", "val", "hold", "held", "dev", "test")
_FILLER = re.compile(
    r"(?i)images?|imgs?|photos|data(?:set)?|set|split|captions?|text|shards?|part|-of-[0-9]+(?:-[0-9a-f]+\b)?|[-._ 0-9]"
)
_NAMED_SHARD = re.compile(r".+-[0-9]{5}-of-[0-9]{5}")  # Hugging Face names a shard after its split.
_COUNTED = re.compile(r"(?i)[1-9][0-9]{0,2}_(?!valid)")
_NOT_A_DATASETS = re.compile(r"^/(?:dev|(?:home|Users)/[^/]+)(?=/|$)")


def _subject(name: str) -> str:
    """Returns what a name says besides its split, as "birds" for "birds_test" and "" for "val2017"."""
    return _FILLER.sub("", _WORD.sub("", name)).lower()


def mentions_a_split(path: str) -> bool:
    return bool(_WORD.search(path))


def may_name_a_split(paths: Iterable[str]) -> bool:
    """A quick test of many paths at once. It is true if any of them mentions a split, and now and then otherwise."""
    return any(map("\n".join(paths).lower().__contains__, _IN_EVERY_WORD))


def split_in(path: str) -> str:
    """Returns the last word in a path that may name a held-out split, in lower case, or ""."""
    words = [word["word"].lower() for word in _WORD.finditer(path) if not word["train"]]
    return words[-1] if words else ""


def is_numbered(name: str) -> bool:
    """Whether it is such as "00017", "shard-0003" or "train", as shards are named."""
    return not _subject(name) and (is_training(name) or any(map(str.isdigit, name)))


def is_training(name: str) -> bool:
    return any(word["train"] for word in _WORD.finditer(name))


def is_split_name(name: str) -> bool:
    """Whether it names a split and nothing else, as "val2017" does and "test tube" does not."""
    return bool(_WORD.search(name)) and not _subject(name)


def _last_word(name: str) -> Any:
    """Returns the match of a split's word that only numbers or the like follow, or None."""
    return next((word for word in _WORD.finditer(name) if not _subject(name[word.end() :])), None)


def held_out_names(names: Collection[str], are_splits: bool = False) -> set[str]:
    """Returns the names of held-out splits, among those of sibling folders, or of files without their extension.

    If the names `are_splits` in any case, a word such as "test" is enough. Otherwise it may be part of a subject, and
    tells a split only if:

    - it stands alone, or is as sure as "validation" and comes last,
    - the same subject is there for training, as with "birds_test" beside "birds_train" or "birds", or
    - nearly all the names are about splits, as with "test_seen" beside "train".
    """
    training = set(filter(is_training, names))
    suspects = {name for name in names if _WORD.search(name)} - training
    if are_splits or not suspects:
        return suspects
    for_training = {"", *map(_subject, training)}
    plain = set(map(_subject, set(names) - training - suspects))
    are_splits = any(map(_WORD.match, training)) and 2 * len(training | suspects) > len(names)

    def is_held_out(name: str) -> bool:
        if _subject(name) in for_training:
            return True
        if " " in name:  # such as "test tube"
            return False
        last = _last_word(name)
        if (last and last["sure"]) or (are_splits and _WORD.match(name)):
            return True
        return _subject(name) in plain and split_in(name) != "dev" and bool(last or split_in(name).startswith("val"))

    return set(filter(is_held_out, suspects))


def held_out_folders(folders: Collection[str], hold_pictures: bool = True) -> dict[str, str]:
    """Returns the split of each that lies in a held-out one. What all their paths start with is the user's choice.

    Folders that `hold_pictures` may be kohya's. There "10_val" is no split, unless one such as "1_train" is there too.
    """
    if not may_name_a_split(folders):
        return {}
    shared = len(posixpath.commonprefix([folder.split("/") for folder in folders]))
    steps: dict[str, list[tuple[str, str]]] = {}  # folder -> each name on the way to it, after that name's parent
    siblings = defaultdict(set)
    for folder in folders:
        parts = folder.split("/")
        steps[folder] = [("/".join(parts[:n]), parts[n]) for n in range(max(shared, _system_depth(folder)), len(parts))]
        for parent, name in steps[folder]:
            siblings[parent].add(name)
    held_out = {(parent, name) for parent, names in siblings.items() for name in held_out_names(names)}
    counted = {folder for folder in folders if hold_pictures and _COUNTED.match(posixpath.basename(folder))}
    if not any(is_training(posixpath.basename(folder)) for folder in counted):
        held_out -= {folder.rpartition("/")[::2] for folder in counted}
    return {folder: split_in(step[1]) for folder in folders for step in steps[folder] if step in held_out}


def doubtful_split(held_out: Iterable[str], every: Iterable[str]) -> str:
    """Returns a name such as "crash_test" that is held out only for lying beside one such as "crash", or ""."""
    unsure = {name for name in _places(held_out) if (word := _last_word(name)) and not word["sure"] and _subject(name)}
    names = _places(every) if unsure else set()
    plain = {_subject(name) for name in names if not _WORD.search(name)}
    plain.difference_update(map(_subject, filter(is_training, names)))
    return min((name for name in unsure if _subject(name) in plain), default="")


def _places(paths: Iterable[str]) -> set[str]:
    """Returns the names of the folders and shards in some paths, without extensions."""
    places = {path if path.endswith((".tar", ".parquet")) else path.rpartition("/")[0] for path in paths}
    return {posixpath.splitext(name)[0] for place in places for name in place.split("/")}


def _system_depth(folder: str) -> int:
    """Counts the parts at the start of a path that name no dataset, as in /dev/shm and /home/test."""
    start = _NOT_A_DATASETS.match(folder)
    return len(start[0].split("/")) if start else 0


def held_out_files(paths: Collection[str]) -> dict[str, str]:
    """Returns the split of each shard or table that holds another than the training one, by its folder or name."""
    folders = held_out_folders(set(map(posixpath.dirname, paths)), hold_pictures=False)
    stems = {path: posixpath.splitext(posixpath.basename(path))[0] for path in paths}
    names = set(stems.values())
    held_out = held_out_names(names)
    if any((word := _last_word(name)) and word["word"].lower() == "train" for name in names):
        others = (name for name in names if not is_training(name))
        held_out |= {name for name in others if _last_word(name) or (_NAMED_SHARD.match(name) and _subject(name))}
    splits = {path: folders[posixpath.dirname(path)] for path in paths if posixpath.dirname(path) in folders}
    splits.update((path, split_in(stem) or stem.partition("-")[0]) for path, stem in stems.items() if stem in held_out)
    return splits


def held_out_tables(root: str, paths: Collection[str]) -> dict[str, str]:
    """Like `held_out_files`, for a local folder whose card may declare them too."""
    # The folder itself stands among them, so that a lone table in test/ is held out too.
    splits = held_out_files([*paths, ""])
    if paths and (declared := declared_held_out(local_file(root))):
        splits.update((path, split) for path in paths if (split := declared(path)))
    return splits


def local_file(root: str) -> Callable[[str], bytes | None]:
    """Returns what `declared_held_out` takes, for a folder."""
    return lambda name: read_start(f"{root}/{name}", LARGEST_DECLARATION) if is_file(f"{root}/{name}") else None


def declared_held_out(read: Callable[[str], bytes | None]) -> Callable[[str], str] | None:
    """Returns what gives a path's split, or "" unless a Hugging Face card or Energon's split file holds it out.

    It returns None if the dataset declares no such split. `read` gives one of its files by name, or None.
    """
    patterns: dict[str, str] = {}  # -> the split
    front_matter = re.match(rb"(?s)(?:\xef\xbb\xbf)?---\s*?\n(.*?)\n---", read(HF_CARD) or b"")
    if front_matter and b"data_files" in front_matter[1]:
        with _understood(HF_CARD):
            patterns.update(_held_out_patterns(list(_card_splits(yaml.safe_load(front_matter[1])))))
    if content := read(ENERGON_SPLITS):
        with _understood(ENERGON_SPLITS):
            declared = yaml.safe_load(content)
            parts = [*declared["split_parts"].items(), ("holdout", declared.get("exclude"))]
            for pattern, split in _held_out_patterns(parts).items():
                patterns.update(dict.fromkeys(braceexpand(pattern), split))
    forms: dict[str, list[str]] = defaultdict(list)
    for pattern, split in patterns.items():  # As in a glob, "**/" also stands for no folder at all.
        forms[split] += [fnmatch.translate(posixpath.normpath(each)) for each in {pattern, pattern.replace("**/", "")}]
    tests = {split: re.compile("|".join(own)).match for split, own in forms.items()}
    return (lambda path: next((split for split, test in tests.items() if test(path)), "")) if tests else None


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


def _held_out_patterns(splits: Iterable[tuple[str, Any]]) -> dict[str, str]:
    """Beside a training split, all others are held out. Without one, only those with such a name are."""
    has_training = any(is_training(name) for name, _ in splits)
    others = [(name, paths) for name, paths in splits if not is_training(name)]
    return {path: name for name, paths in others if has_training or _WORD.search(name) for path in paths or ()}


@contextlib.contextmanager
def _understood(name: str) -> Iterator[None]:
    try:
        yield
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise DatasetError(
            f"the dataset's {name} declares its splits, but cannot be read ({' '.join(str(error).split())}). "
            "Mend it, or use all splits with Source(held_out=True)"
        ) from error
