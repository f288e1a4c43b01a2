"""Finds loose pictures' caption files: beside them, in a tree of their own, or by a suffix."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections import Counter, defaultdict
from typing import Hashable, Iterator, NamedTuple, Sequence

from loaders.errors import StorageError, Unclear
from loaders.sources.caption_cells import text_choices
from loaders.sources.listing import (
    CAPTION_EXTENSIONS,
    Listing,
    bare_name,
    evenly_spaced,
    folder_of,
    holds_no_captions,
    may_be_derived,
    stem_of,
)
from loaders.sources.pairing import Files, endings_of, stems_of
from loaders.sources.prose import are_boxes
from loaders.sources.table import SampleTable
from loaders.storage.files import read_start

CAPTION_ENDINGS = endings_of(CAPTION_EXTENSIONS)
_FILES_TRIED = 12
_LABELS = re.compile("(?i)label|annot")


class CaptionFiles(NamedTuple):
    """The caption files of a table's pictures."""

    paths: list[str]  # each row's, or ""
    from_afar: Sequence[int] = ()  # the rows whose file lies in another folder
    ambiguous: Sequence[int] = ()  # the rows that have none, though unused files are named like them


def find_caption_files(table: SampleTable, listing: Listing | None) -> CaptionFiles:
    """Returns each picture's caption file. It never guesses.

    It looks beside the picture, then along a mirrored path, and then for a stem that is unique. If that finds none at
    all, it looks for a suffix that most pictures' files share. Without a `listing`, it looks only beside the picture.
    """
    files = Files(root=table.root)  # A table may list pictures that lie outside the listing.
    if listing and not table.columns:
        files = Files(listing.others(*CAPTION_EXTENSIONS))
    paths = files.beside(table.names, CAPTION_ENDINGS)
    if all(paths) or not listing:
        return CaptionFiles(paths)

    names = list(table.names)
    by_stem = {stem_of(path): path for path in sorted(listing.others(*CAPTION_EXTENSIONS))}  # a.txt replaces a.caption
    captions = list(by_stem.values())
    distant = _distant_captions(captions, listing)
    matched = _match_distant(dict(zip(names, paths)), distant, listing) if distant else {}
    if not matched and not any(paths):
        return CaptionFiles(_by_suffix(table.root, names, captions))

    unmatched_names = set(map(bare_name, set(distant).difference(matched.values())))
    paths = [path or matched.get(name, "") for name, path in zip(names, paths)]
    from_afar = [row for row, name in enumerate(names) if name in matched]
    ambiguous = [row for row, name in enumerate(names) if not paths[row] and bare_name(name) in unmatched_names]
    return CaptionFiles(paths, from_afar, ambiguous)


def _distant_captions(captions: list[str], listing: Listing) -> list[str]:
    """Returns the files that may be the captions of pictures in other folders.

    It leaves out those in folders of licences or the like, and of boxes. Pictures' folders may have any name.
    """
    # A caption among other pictures has lost its own, and belongs to no picture elsewhere.
    paths = [path for path in captions if folder_of(path) not in listing.counts]
    picture_folder_names = {name for folder in listing.counts for name in folder.split("/")}
    by_folder_name = defaultdict(list)
    for path in paths:
        for name in set(folder_of(path).split("/")) - picture_folder_names:
            by_folder_name[name].append(path)
    strays = set()
    boxes = set()
    for name, files in by_folder_name.items():
        if holds_no_captions(name):
            strays.update(files)
        if _LABELS.search(name) and hold_boxes(listing, files):
            boxes.update(files)
    paths = [path for path in paths if path not in strays]
    without_boxes = [path for path in paths if path not in boxes]
    return without_boxes or paths  # If there are only boxes, the refusal names them.


def _match_distant(beside: dict[str, str], captions: list[str], listing: Listing) -> dict[str, str]:
    """Returns the `captions` of the pictures that have none beside them. `beside` has each picture's file, or ""."""
    matched = _match(beside, captions)
    derived_folders = set(filter(may_be_derived, listing.counts))
    if derived_folders and not all(path or name in matched for name, path in beside.items()):
        # Masks that are named like the samples have no claim to their captions, so it tries again without them.
        samples = {name: path for name, path in beside.items() if folder_of(name) not in derived_folders}
        return {**_match(samples, captions), **matched}
    return matched


def _match(beside: dict[str, str], captions: list[str]) -> dict[str, str]:
    """Pairs the pictures that have no file beside them by a mirrored path, or else by a unique stem."""
    lone = [name for name, path in beside.items() if not path]
    mirrored = _by_mirrored_path(lone, captions)
    return {**_by_unique_stem(lone, captions, {**beside, **mirrored}), **mirrored}


def _by_mirrored_path(pictures: list[str], captions: list[str]) -> dict[str, str]:
    """Pairs paths that differ in one folder's name, or by one extra folder, where only one of each kind fits."""
    by_form = defaultdict(list)
    for caption in captions:
        for form in _forms(caption):
            by_form[form].append(caption)
    sole_matches = {}
    for picture in pictures:
        # Two matches for a form are enough to show that a picture is ambiguous.
        matches = {caption for form in _forms(picture) for caption in by_form.get(form, [])[:2]}
        if len(matches) == 1:
            sole_matches[picture] = matches.pop()
    claims = Counter(sole_matches.values())
    return {picture: caption for picture, caption in sole_matches.items() if claims[caption] == 1}


def _forms(path: str) -> Iterator[Hashable]:
    """Yields the keys by which mirrored paths meet.

    For each depth, those are the path's parts as they are, and its parts without the folder at that depth.
    """
    parts = tuple(stem_of(path).split("/"))
    for depth in range(len(parts)):
        yield depth, parts
        if depth < len(parts) - 1:
            yield depth, parts[:depth] + parts[depth + 1 :]


def _by_unique_stem(lone: list[str], captions: list[str], paired: dict[str, str]) -> dict[str, str]:
    """Pairs stems that only one picture and one caption have, unless each of their folders is paired with another.

    `paired` has every picture, with the caption that it has so far, or "".
    """
    folder_pairs = {(folder_of(picture), folder_of(caption)) for picture, caption in paired.items() if caption}
    paired_folders = set(itertools.chain.from_iterable(folder_pairs))
    uses = Counter(map(bare_name, [*paired, *captions]))
    unique = {bare_name(caption): caption for caption in captions if uses[bare_name(caption)] == 2}
    matched = {}
    for picture in lone:
        if caption := unique.get(bare_name(picture)):
            folders = (folder_of(picture), folder_of(caption))
            if folders in folder_pairs or not paired_folders.issuperset(folders):
                matched[picture] = caption
    return matched


def _by_suffix(root: str, names: list[str], captions: list[str]) -> list[str]:
    """Returns files such as `a_caption.txt` for `a.png`, if most pictures have one with the same suffix."""
    stems = list(map(stem_of, names))
    known_stems = set(stems)
    counts: Counter[str] = Counter()
    for path in captions:
        owners = [stem for stem in stems_of(path, "-_. ") if stem in known_stems]
        if owners:
            counts[path[len(owners[0]) :]] += 1
    common = [suffix for suffix, count in counts.items() if count > len(names) / 2]
    suffixes = sorted(itertools.filterfalse(holds_no_captions, common))
    if len(suffixes) > 1:
        patterns = [f"{{stem}}{suffix}" for suffix in suffixes]
        raise Unclear(f"the captions in {root} could be any of {patterns}", *text_choices(patterns))
    return Files(captions).first(stems, suffixes)


def hold_boxes(listing: Listing, paths: Sequence[str]) -> bool:
    """Whether some files are the labels for object detection, which lie where captions would. Many may be empty."""
    present = list(filter(None, paths))
    starts = []
    for path in evenly_spaced(present, _FILES_TRIED)[:_FILES_TRIED]:
        with contextlib.suppress(StorageError):
            starts.append(read_start(listing.locate(path), 256).decode("latin-1"))
    return are_boxes(starts)
