"""Matches images with caption files, and never guesses between two candidates."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Hashable, Iterator

from loaders.sources.index import Skipped
from loaders.sources.reasons import AMBIGUOUS_CAPTION, NO_CAPTION, UNUSED_CAPTION

CAPTION_EXTENSIONS = ("txt", "caption")  # in order of preference


def pair_files(images: list[str], captions: list[str]) -> tuple[dict[str, str], list[Skipped], list[str]]:
    """Image -> caption: from the same folder, else a mirrored path, else by a stem unique in the tree.

    Then the files left over, and the images that needed the last two rules.
    """
    preferred = preferred_captions(captions)
    pairs = {image: beside for image in images if (beside := caption_beside(image, preferred))}

    lone_images = [image for image in images if image not in pairs]
    spare_captions = sorted(set(preferred.values()) - set(pairs.values())) if lone_images else []
    if spare_captions:
        # A caption among other images has lost its own image; it does not mirror anything.
        image_folders = {_folder(image) for image in images}
        pairs.update(_mirrored(lone_images, [path for path in spare_captions if _folder(path) not in image_folders]))
        image_stems = Counter(map(_stem, images))
        caption_stems = Counter(map(_stem, preferred.values()))
        unique = {_stem(path): path for path in spare_captions if caption_stems[_stem(path)] == 1}
        for image in lone_images:
            if image_stems[_stem(image)] == 1 and _stem(image) in unique:
                pairs.setdefault(image, unique[_stem(image)])

    unused = set(captions) - set(pairs.values())
    unused_stems = set(map(_stem, unused))
    skipped = [Skipped(path, UNUSED_CAPTION) for path in unused]
    for image in lone_images:
        if image not in pairs:
            ambiguous = _stem(image) in unused_stems
            skipped.append(Skipped(image, AMBIGUOUS_CAPTION if ambiguous else NO_CAPTION))
    return pairs, skipped, [image for image in lone_images if image in pairs]


def preferred_captions(captions: list[str]) -> dict[str, str]:
    """Path without its extension -> the caption file to use for it."""
    preferred = {without_extension(caption): caption for caption in captions}
    if len(preferred) < len(captions):
        preferred = {without_extension(caption): caption for caption in sorted(captions, key=_preference, reverse=True)}
    return preferred


def caption_beside(path: str, preferred: dict[str, str]) -> str | None:
    return preferred.get(path) or preferred.get(without_extension(path))


def _mirrored(images: list[str], captions: list[str]) -> dict[str, str]:
    by_pattern = defaultdict(list)
    for caption in captions:
        for pattern in _patterns(caption):
            by_pattern[pattern].append(caption)
    # Two matches per pattern are enough to show that an image is ambiguous.
    matches = {
        image: {caption for pattern in _patterns(image) for caption in by_pattern.get(pattern, [])[:2]}
        for image in images
    }
    sole = {image: found.pop() for image, found in matches.items() if len(found) == 1}
    claims = Counter(sole.values())
    return {image: caption for image, caption in sole.items() if claims[caption] == 1}


def _patterns(path: str) -> Iterator[Hashable]:
    """Two paths share a pattern if they differ in one folder's name, or by one extra folder."""
    parts = tuple(without_extension(path).split("/"))
    for depth in range(len(parts)):
        yield depth, parts
        if depth < len(parts) - 1:
            yield depth, parts[:depth] + parts[depth + 1 :]


def _preference(caption: str) -> tuple[int, str]:
    return caption.rpartition(".")[2].lower() != CAPTION_EXTENSIONS[0], caption


def without_extension(path: str) -> str:
    return path.rpartition(".")[0]


def _folder(path: str) -> str:
    return path.rpartition("/")[0]


def _stem(path: str) -> str:
    return without_extension(path).rpartition("/")[2]
