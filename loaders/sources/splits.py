"""Tells from names and from a dataset's own declarations which of its parts are held out.

A name may hold a *split word*, such as "train", "val" or "test". Its *subject* is whatever else it says: "birds" in
"birds_test", and nothing in "val2017". A *sure* word, such as "validation", is hardly ever part of a subject.
"""

from __future__ import annotations

import contextlib
import fnmatch
import itertools
import posixpath
import re
from collections import defaultdict
from typing import Any, Callable, Collection, Iterable, Iterator

import yaml
from braceexpand import braceexpand

from loaders.errors import DatasetError
from loaders.sources.listing import folder_of
from loaders.storage.files import read_start
from loaders.storage.paths import is_file

HF_CARD = "README.md"
ENERGON_SPLITS = ".nv-meta/split.yaml"
LARGEST_DECLARATION = 1 << 26  # bytes

# A word ends at a character that is no letter, or as in "PublicTest" and "testImages".
_SPLIT_WORD = re.compile(
    r"(?i)(?:(?<![a-z])|(?-i:(?<=[a-z])(?=[A-Z])))"
    r"(?P<word>(?P<train>train(?:ing|val)?)|(?P<sure>validation|(?:mini)?val|hold[-_ ]?out|held[-_ ]?out)"
    r"|valid|dev|test(?:ing|dev)?|eval(?:uation)?)"
    r"(?:set)?(?-i:[AB]?)(?:(?![a-z])|(?-i:(?=[A-Z][a-z])))"
)
_WORD_ROOTS = ("train", "val", "hold", "held", "dev", "test")  # Every split word holds one of these.
# What says nothing of a subject.
_FILLER = re.compile(
    r"(?i)images?|imgs?|photos|data(?:set)?|set|split|captions?|text|shards?|part|-of-[0-9]+(?:-[0-9a-f]+\b)?|[-._ 0-9]"
)
_NAMED_SHARD = re.compile(r".+-[0-9]{5}-of-[0-9]{5}")  # Hugging Face names a shard after its split.
_KOHYA_FOLDER = re.compile(r"(?i)[1-9][0-9]{0,2}_(?!valid)")
_SYSTEM_FOLDERS = re.compile(r"^/(?:dev|(?:home|Users)/[^/]+)(?=/|$)")
_FRONT_MATTER = re.compile(rb"(?s)(?:\xef\xbb\xbf)?---\s*?\n(.*?)\n---")


def mentions_a_split(path: str) -> bool:
    """Whether a path holds a split word."""
    return bool(_SPLIT_WORD.search(path))


def may_name_a_split(paths: Iterable[str]) -> bool:
    """Tests many paths at once, quickly. It is true if any of them mentions a split, and now and then otherwise."""
    text = "\n".join(paths).lower()
    return any(root in text for root in _WORD_ROOTS)


def split_in(path: str) -> str:
    """Returns the last word in a path that may name a held-out split, in lower case, or ""."""
    words = [word["word"].lower() for word in _SPLIT_WORD.finditer(path) if not word["train"]]
    return words[-1] if words else ""


def is_training(name: str) -> bool:
    """Whether a name holds a word for the training split."""
    return any(word["train"] for word in _SPLIT_WORD.finditer(name))


def is_numbered(name: str) -> bool:
    """Whether a name is such as "00017", "shard-0003" or "train", as those of shards are."""
    return not _subject(name) and (is_training(name) or any(map(str.isdigit, name)))


def is_split_name(name: str) -> bool:
    """Whether a name tells a split and nothing else, as "val2017" does and "test tube" does not."""
    return mentions_a_split(name) and not _subject(name)


def _subject(name: str) -> str:
    """Returns what a name says besides its split, in lower case."""
    return _FILLER.sub("", _SPLIT_WORD.sub("", name)).lower()


def _closing_word(name: str) -> re.Match[str] | None:
    """Returns the first split word after which only numbers or the like follow, or None."""
    for word in _SPLIT_WORD.finditer(name):
        if not _subject(name[word.end() :]):
            return word
    return None


def held_out_names(names: Collection[str], are_splits: bool = False) -> set[str]:
    """Returns the names of held-out splits, among those of sibling folders, or of files without their extension.

    If the names `are_splits` in any case, a word such as "test" is enough. Otherwise it may be part of a subject, and
    tells a split only if:

    - it stands alone, or is as sure as "validation" and comes last,
    - the same subject is there for training, as with "birds_test" beside "birds_train" or "birds", or
    - nearly all the names are about splits, as with "test_seen" beside "train".
    """
    training = set(filter(is_training, names))
    suspects = set(filter(mentions_a_split, names)) - training
    if are_splits or not suspects:
        return suspects
    training_subjects = {"", *map(_subject, training)}
    plain_subjects = set(map(_subject, set(names) - training - suspects))
    most_are_splits = any(map(_SPLIT_WORD.match, training)) and len(training | suspects) > len(names) / 2

    def is_held_out(name: str) -> bool:
        if _subject(name) in training_subjects:
            return True
        if " " in name:  # such as "test tube"
            return False
        closing_word = _closing_word(name)
        if closing_word and closing_word["sure"]:
            return True
        if most_are_splits and _SPLIT_WORD.match(name):
            return True
        split = split_in(name)
        if _subject(name) not in plain_subjects or split == "dev":
            return False
        return bool(closing_word) or split.startswith("val")

    return set(filter(is_held_out, suspects))


def held_out_folders(folders: Collection[str], hold_pictures: bool = True) -> dict[str, str]:
    """Returns the split of each folder that is, or lies in, a held-out one.

    What all their paths start with is the user's choice, so it holds nothing out.

    Folders that `hold_pictures` may be kohya's. There "10_val" is no split, unless one such as "1_train" is there too.
    """
    if not may_name_a_split(folders):
        return {}
    shared_depth = len(posixpath.commonprefix([folder.split("/") for folder in folders]))
    levels = {folder: _levels(folder, shared_depth) for folder in folders}
    children = defaultdict(set)
    for parent, name in itertools.chain.from_iterable(levels.values()):
        children[parent].add(name)
    held_out = {(parent, name) for parent, names in children.items() for name in held_out_names(names)}

    if hold_pictures:
        last_levels = [folder.rpartition("/") for folder in folders]
        like_kohyas = {(parent, name) for parent, _, name in last_levels if _KOHYA_FOLDER.match(name)}
        if not any(is_training(name) for _, name in like_kohyas):
            held_out -= like_kohyas

    splits = {}
    for folder in folders:
        for parent, name in levels[folder]:
            if (parent, name) in held_out:
                splits[folder] = split_in(name)
    return splits


def _levels(folder: str, start: int) -> list[tuple[str, str]]:
    """Returns each name on the way to a folder from the depth `start` on, after the path of that name's parent.

    It leaves out the start of a path that names no dataset, as in /dev/shm and /home/test.
    """
    if system_folders := _SYSTEM_FOLDERS.match(folder):
        start = max(start, len(system_folders[0].split("/")))
    parts = folder.split("/")
    return [("/".join(parts[:depth]), parts[depth]) for depth in range(start, len(parts))]


def doubtful_split(held_out: Iterable[str], every: Iterable[str]) -> str:
    """Returns a name such as "crash_test" that is held out only for lying beside one such as "crash", or "".

    It takes the paths of the held-out files, and those of `every` sample.
    """
    unsure = list(filter(_may_be_a_subject, _folder_and_shard_names(held_out)))
    if not unsure:
        return ""
    names = _folder_and_shard_names(every)
    plain_subjects = {_subject(name) for name in names if not mentions_a_split(name)}
    plain_subjects.difference_update(map(_subject, filter(is_training, names)))
    return min((name for name in unsure if _subject(name) in plain_subjects), default="")


def _may_be_a_subject(name: str) -> bool:
    """Whether a name ends in a split word that may just as well belong to its subject."""
    word = _closing_word(name)
    return bool(word and not word["sure"] and _subject(name))


def _folder_and_shard_names(paths: Iterable[str]) -> set[str]:
    """Returns the names of the folders and shards in some paths, without extensions."""
    containers = {path if path.endswith((".tar", ".parquet")) else folder_of(path) for path in paths}
    return {posixpath.splitext(name)[0] for path in containers for name in path.split("/")}


def held_out_files(paths: Collection[str]) -> dict[str, str]:
    """Returns the split of each shard or table that holds another than the training one, by its folder or name."""
    folder_splits = held_out_folders(set(map(posixpath.dirname, paths)), hold_pictures=False)
    splits = {path: folder_splits[folder] for path in paths if (folder := posixpath.dirname(path)) in folder_splits}
    stems = {path: posixpath.splitext(posixpath.basename(path))[0] for path in paths}
    held_out = _held_out_stems(set(stems.values()))
    for path, stem in stems.items():
        if stem in held_out:
            splits[path] = split_in(stem) or stem.partition("-")[0]
    return splits


def _held_out_stems(stems: set[str]) -> set[str]:
    """Returns the held-out ones among files' names.

    Beside a name that ends in "train", any that ends in another split word is held out. So is a Hugging Face shard
    of any other name.
    """
    held_out = held_out_names(stems)
    closing_words = filter(None, map(_closing_word, stems))
    if any(word["word"].lower() == "train" for word in closing_words):
        for stem in itertools.filterfalse(is_training, stems):
            if _closing_word(stem) or (_NAMED_SHARD.match(stem) and _subject(stem)):
                held_out.add(stem)
    return held_out


def held_out_tables(root: str, paths: Collection[str]) -> dict[str, str]:
    """Returns what `held_out_files` does, and the tables that a local folder's declarations hold out."""
    # The folder itself stands among them, so that a lone table in test/ is held out too.
    splits = held_out_files([*paths, ""])
    if paths and (declared_split := declared_held_out(local_reader(root))):
        splits.update((path, split) for path in paths if (split := declared_split(path)))
    return splits


def local_reader(root: str) -> Callable[[str], bytes | None]:
    """Returns the `read` that `declared_held_out` takes, for a local folder."""

    def read(name: str) -> bytes | None:
        path = f"{root}/{name}"
        return read_start(path, LARGEST_DECLARATION) if is_file(path) else None

    return read


def declared_held_out(read: Callable[[str], bytes | None]) -> Callable[[str], str] | None:
    """Reads the splits that a Hugging Face card or Energon's split file declares.

    Args:
        read: Returns one of the dataset's files by its name, or None if it has no such file.

    Returns:
        A function from a path to the held-out split that it is in, or "". It is None if no such split is declared.
    """
    splits_by_pattern = {**_patterns_in_card(read(HF_CARD)), **_patterns_of_energon(read(ENERGON_SPLITS))}
    if not splits_by_pattern:
        return None
    expressions = defaultdict(list)
    for pattern, split in splits_by_pattern.items():
        for form in {pattern, pattern.replace("**/", "")}:  # As in a glob, "**/" also stands for no folder at all.
            expressions[split].append(fnmatch.translate(posixpath.normpath(form)))
    matchers = {split: re.compile("|".join(alternatives)) for split, alternatives in expressions.items()}

    def split_of(path: str) -> str:
        return next((split for split, matcher in matchers.items() if matcher.match(path)), "")

    return split_of


def _patterns_in_card(card: bytes | None) -> dict[str, str]:
    """Returns the patterns of paths that a Hugging Face card holds out, each with its split."""
    front_matter = _FRONT_MATTER.match(card or b"")
    if not front_matter or b"data_files" not in front_matter[1]:
        return {}
    with _refusing_malformed(HF_CARD):
        configs = yaml.safe_load(front_matter[1]).get("configs") or ()
        return _held_out_patterns([split for config in configs for split in _splits_in_config(config)])


def _splits_in_config(config: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    """Yields each split's name and patterns, from one of a card's configs."""
    data_files = config.get("data_files")
    if isinstance(data_files, dict):
        data_files = [{"split": split, "path": patterns} for split, patterns in data_files.items()]
    if not isinstance(data_files, list):
        return
    for item in data_files:
        if isinstance(item, dict):
            patterns = item["path"]
            if isinstance(patterns, str):
                patterns = [patterns]
            yield item["split"], [posixpath.join(config.get("data_dir", ""), pattern) for pattern in patterns]


def _patterns_of_energon(split_file: bytes | None) -> dict[str, str]:
    """Returns the patterns of paths that Energon's split file holds out or excludes, each with its split."""
    if not split_file:
        return {}
    with _refusing_malformed(ENERGON_SPLITS):
        declared = yaml.safe_load(split_file)
        patterns = _held_out_patterns([*declared["split_parts"].items(), ("holdout", declared.get("exclude"))])
        return {expanded: split for pattern, split in patterns.items() for expanded in braceexpand(pattern)}


def _held_out_patterns(splits: list[tuple[str, Any]]) -> dict[str, str]:
    """Returns the patterns of the held-out splits, each with its split's name. It takes pairs of a name and patterns.

    Beside a training split, all others are held out. Without one, only those with a split word in their name are.
    """
    has_training = any(is_training(name) for name, _ in splits)
    held_out: dict[str, str] = {}
    for name, patterns in splits:
        if not is_training(name) and (has_training or mentions_a_split(name)):
            held_out.update(dict.fromkeys(patterns or (), name))
    return held_out


@contextlib.contextmanager
def _refusing_malformed(name: str) -> Iterator[None]:
    """Turns whatever a malformed declaration raises into a refusal that names its file."""
    try:
        yield
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise DatasetError(
            f"the dataset's {name} declares its splits, but cannot be read ({' '.join(str(error).split())}). "
            "Mend it, or use all splits with Source(held_out=True)"
        ) from error
