"""Finds loose pictures' caption files: beside them, in a tree of their own, or by a suffix."""

from __future__ import annotations

import contextlib
import re
from collections import Counter, defaultdict
from typing import Hashable, Iterator, NamedTuple, Sequence

from loaders.errors import StorageError, Unclear
from loaders.sources.listing import (
    CAPTION_EXTENSIONS,
    Listing,
    bare_name,
    folder_of,
    holds_no_captions,
    may_be_derived,
    stem_of,
)
from loaders.sources.pairing import Files, stems_of
from loaders.sources.prose import are_boxes
from loaders.sources.table import SampleTable
from loaders.storage.files import read_start

CAPTION_ENDINGS = tuple(f".{extension}" for extension in CAPTION_EXTENSIONS)
_FILES_TRIED = 12
_LABELS = re.compile("(?i)label|annot")


class CaptionFiles(NamedTuple):
    paths: list[str]  # each picture's, or ""
    from_afar: list[int] = []  # the rows whose file lies in another folder
    ambiguous: list[int] = []  # the rows that have none, though unused files are named like them


def find_caption_files(table: SampleTable, listing: Listing | None) -> CaptionFiles:
    """Looks beside each picture, then along a mirrored path, and then for a stem that is unique. It never guesses."""
    # A table may list pictures that lie outside its folder.
    files = Files(listing.others(*CAPTION_EXTENSIONS)) if listing and not table.columns else Files(root=table.root)
    paths = files.beside(table.names, CAPTION_ENDINGS)
    if all(paths) or not listing:
        return CaptionFiles(paths)
    names = list(table.names)
    captions = {stem_of(path): path for path in sorted(listing.others(*CAPTION_EXTENSIONS))}
    # A caption among other pictures has lost its own, and belongs to no picture elsewhere.
    apart = _may_be_captions([path for path in captions.values() if folder_of(path) not in listing.counts], listing)
    lone = [name for name, path in zip(names, paths) if not path] if apart else []
    found = _from_afar(lone, apart, dict(zip(names, paths)))
    derived = set(filter(may_be_derived, listing.counts))
    if derived and len(found) < len(lone):  # Masks that are named like the samples have no claim to their captions.
        others = {name: path for name, path in zip(names, paths) if folder_of(name) not in derived}
        found = {**_from_afar([name for name in lone if name in others], apart, others), **found}
    if not (found or any(paths)):
        return CaptionFiles(_by_suffix(table.root, names, list(captions.values())))
    spare = set(map(bare_name, set(apart).difference(found.values())))
    return CaptionFiles(
        [path or found.get(name, "") for name, path in zip(names, paths)],
        [row for row, name in enumerate(names) if name in found],
        [row for row, name in enumerate(names) if not (paths[row] or name in found) and bare_name(name) in spare],
    )


def _may_be_captions(paths: list[str], listing: Listing) -> list[str]:
    """Leaves out the files in folders of licences or the like, and of boxes. Pictures' folders may have any name."""
    own = {name for folder in listing.counts for name in folder.split("/")}
    by_name = defaultdict(list)
    for path in paths:
        for name in set(folder_of(path).split("/")) - own:
            by_name[name].append(path)
    stray = {path for name, files in by_name.items() if holds_no_captions(name) for path in files}
    labels = (files for name, files in by_name.items() if _LABELS.search(name))
    boxes = {path for files in labels if hold_boxes(listing.root, files) for path in files}
    paths = [path for path in paths if path not in stray]
    return [path for path in paths if path not in boxes] or paths  # If there are only boxes, the refusal names them.


def _from_afar(lone: list[str], captions: list[str], paired: dict[str, str]) -> dict[str, str]:
    """Returns the captions of the `lone` pictures. `paired` has every picture, with the caption beside it or ""."""
    mirrored = _mirrored(lone, captions)
    return {**_by_unique_stem(lone, captions, list(paired), {**paired, **mirrored}), **mirrored}


def _mirrored(pictures: list[str], captions: list[str]) -> dict[str, str]:
    """Pairs paths that differ in one folder's name, or by one extra folder, where only one of each kind fits."""
    by_form = defaultdict(list)
    for caption in captions:
        for form in _forms(caption):
            by_form[form].append(caption)
    # Two matches for a form are enough to show that a picture is ambiguous.
    matches = {name: {caption for form in _forms(name) for caption in by_form.get(form, [])[:2]} for name in pictures}
    sole = {name: found.pop() for name, found in matches.items() if len(found) == 1}
    claims = Counter(sole.values())
    return {name: caption for name, caption in sole.items() if claims[caption] == 1}


def _forms(path: str) -> Iterator[Hashable]:
    parts = tuple(stem_of(path).split("/"))
    for depth in range(len(parts)):
        yield depth, parts
        if depth < len(parts) - 1:
            yield depth, parts[:depth] + parts[depth + 1 :]


def _by_unique_stem(lone: list[str], captions: list[str], names: list[str], paired: dict[str, str]) -> dict[str, str]:
    """Pairs stems that only one picture and one caption have, unless each of their folders is paired with another."""
    folders = {(folder_of(name), folder_of(path)) for name, path in paired.items() if path and lone}
    taken = {folder for pair in folders for folder in pair}
    uses = Counter(map(bare_name, [*names, *captions] if lone else ()))
    unique = {bare_name(path): path for path in captions if uses[bare_name(path)] == 2}
    found = {name: unique[bare_name(name)] for name in lone if bare_name(name) in unique}
    return {
        name: path
        for name, path in found.items()
        if (pair := (folder_of(name), folder_of(path))) in folders or not taken.issuperset(pair)
    }


def _by_suffix(root: str, names: list[str], captions: list[str]) -> list[str]:
    """Returns files such as `a_caption.txt` for `a.png`, if most pictures have one with the same suffix."""
    stems = list(map(stem_of, names))
    known = set(stems)
    owners = ((path, next(filter(known.__contains__, stems_of(path, "-_. ")), None)) for path in captions)
    counts = Counter(path[len(stem) :] for path, stem in owners if stem)
    suffixes = sorted(
        suffix for suffix, count in counts.items() if 2 * count > len(names) and not holds_no_captions(suffix)
    )
    if len(suffixes) > 1:
        patterns = [f"{{stem}}{suffix}" for suffix in suffixes]
        raise Unclear(f"the captions in {root} could be any of {patterns}", *({"text": each} for each in patterns))
    return Files(captions).first(stems, suffixes)


def hold_boxes(root: str, paths: Sequence[str]) -> bool:
    """Whether these are the labels for object detection, which lie where captions would. Many may be empty."""
    present = list(filter(None, paths))
    starts = []
    for path in present[:: max(1, len(present) // _FILES_TRIED)][:_FILES_TRIED]:
        with contextlib.suppress(StorageError):
            starts.append(read_start(f"{root}/{path}", 256).decode("latin-1"))
    return are_boxes(starts)
