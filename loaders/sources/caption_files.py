"""Gives loose images their captions, from text or JSON files. Every folder layout uses these rules."""

from __future__ import annotations

import contextlib
import json
import re
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from loaders.errors import DamagedContent, DatasetError, NoCaptions, StorageError
from loaders.parallel.spread import with_progress_bar
from loaders.sources.caption_choice import caption_in, caption_variants
from loaders.sources.index import Skipped
from loaders.sources.listing import Listing
from loaders.sources.names import one_form
from loaders.sources.pairing import caption_beside, pair_files, preferred_captions, without_extension
from loaders.sources.reasons import UNCAPTIONED_HINT, UNUSED_CAPTION
from loaders.sources.request import Request
from loaders.sources.tables.json_text import read_json
from loaders.storage.files import read_start

_READERS, _FILES_TRIED = 8, 3
_BOX = re.compile(rb"\s*[0-9]+(?: +[01](?:\.[0-9]+(?:e-[0-9]+)?)?){4}[ 0-9.e-]*(?:\r?\n|$)")
_SUFFIX_START = re.compile(r"[-_. ]")


class Captioned(NamedTuple):
    files: dict[str, str]  # image -> its caption file
    texts: dict[str, str]  # image -> its captions as JSON, from a JSON file
    metadata: list[str]  # those JSON files
    skipped: list[Skipped]  # the images with no caption, and the caption files with no image
    notes: list[str]


def find_captions(
    listing: Listing, images: list[str], captions: list[str], request: Request, near: bool = False
) -> Captioned:
    """With `near`, captions in other folders count only if no image has one beside it."""
    files, skipped, from_afar = pair_files(images, captions)
    if near and from_afar and (request.rules == 1 or len(from_afar) < len(files)):
        skipped += [Skipped(files.pop(image), UNUSED_CAPTION) for image in from_afar]
        from_afar = []
    first = min(from_afar, default="")
    notes = (
        [f"{len(from_afar):,} captions come from other folders, such as {files[first]!r} for {first!r}"]
        if from_afar
        else []
    )
    texts: dict[str, str] = {}
    records: dict[str, str] = {}
    if request.rules > 1 and request.reads_text:
        spare = [path for path, reason in skipped if reason == UNUSED_CAPTION]
        files.update(_in_other_forms([image for image in images if image not in files] if spare else [], spare))
        if spare and not files:
            files, notes = _by_suffix(listing.root, images, spare)
        if files and _are_boxes(listing.root, files, request):
            notes, skipped = ["the .txt files hold boxes for object detection, so they are not used as captions"], []
            files = {}
        if len(files) < len(images):
            records = _json_files(listing, [image for image in images if image not in files])
            texts, errors = _from_json(listing.root, records, request)
            notes += [f"{len(errors):,} JSON files cannot be read, such as {min(errors)}"] if errors else []
        used = {*files, *files.values(), *texts} if skipped else ()
        skipped = [file for file in skipped if file.path not in used]
    if texts:
        notes.append(f"{len(texts):,} captions come from JSON files, such as {records[min(texts)]!r}")
    return Captioned(files, texts, sorted(records[image] for image in texts), skipped, notes + _shared(files))


def _in_other_forms(images: list[str], captions: list[str]) -> dict[str, str]:
    forms = list(map(one_form, captions))
    unique = {form: path for form, path in zip(forms, captions) if not path.isascii()}
    unique = {form: unique[form] for form, count in Counter(forms).items() if count == 1 and form in unique}
    preferred = preferred_captions(list(unique))
    return {image: unique[form] for image in images if unique and (form := caption_beside(one_form(image), preferred))}


def _by_suffix(root: str, images: list[str], captions: list[str]) -> tuple[dict[str, str], list[str]]:
    """As in `a_caption.txt` for `a.png`, if most images have such a file."""
    stems = {without_extension(image): image for image in images}
    by_suffix: dict[str, dict[str, str]] = defaultdict(dict)
    for caption in captions:
        starts = (found.start() for found in _SUFFIX_START.finditer(without_extension(caption)))
        if (start := max((start for start in starts if caption[:start] in stems), default=None)) is not None:
            by_suffix[caption[start:]][stems[caption[:start]]] = caption
    patterns = sorted(f"{{stem}}{suffix}" for suffix, files in by_suffix.items() if 2 * len(files) > len(images))
    if len(patterns) > 1:
        raise DatasetError(f"the captions in {root} could be any of {patterns}; choose one with text=")
    if not patterns:
        return {}, []
    return by_suffix[patterns[0][len("{stem}") :]], [f"captions come from the files named {patterns[0]!r}"]


def _are_boxes(root: str, files: dict[str, str], request: Request) -> bool:
    """YOLO keeps its labels where captions would be. They count as captions nowhere."""
    paths, starts = list(files.values()), []
    for path in paths[:: max(1, len(paths) // _FILES_TRIED)][:_FILES_TRIED]:
        with contextlib.suppress(StorageError):
            starts.append(read_start(f"{root}/{path}", 256))
    if not (any(starts) and all(_BOX.match(start) for start in starts if start)):
        return False
    if not request.keep_uncaptioned:
        raise NoCaptions(
            f"{root}/{min(paths)} and the others hold boxes for object detection, not captions{UNCAPTIONED_HINT}"
        )
    return True


def _json_files(listing: Listing, images: list[str]) -> dict[str, str]:
    by_stem = {without_extension(path): path for path in sorted(listing.others) if path.lower().endswith(".json")}
    return {image: by_stem[stem] for image in images if (stem := without_extension(image)) in by_stem}


def _from_json(root: str, files: dict[str, str], request: Request) -> tuple[dict[str, str], list[str]]:
    """Image -> its captions as JSON, and the errors. A file that cannot be read leaves its image without a caption."""
    errors = []

    def read(path: str) -> list[str]:
        try:
            record: Any = read_json(f"{root}/{path}", request.encoding)
            return caption_variants(caption_in(record, None, request.rules) if isinstance(record, dict) else record)
        except (DatasetError, DamagedContent) as error:
            errors.append(str(error) if isinstance(error, DatasetError) else f"{root}/{path}: {error}")
            return []

    paths = list(files.values())
    found = list(with_progress_bar(read, paths, _READERS, "reading captions", per_task=256)) if paths else []
    return {image: json.dumps(variants) for image, variants in zip(files, found) if variants}, errors


def _shared(files: dict[str, str]) -> list[str]:
    if len(set(files.values())) == len(files):
        return []
    shared = sorted(caption for caption, count in Counter(files.values()).items() if count > 1)
    images = sorted(image for image, caption in files.items() if caption == shared[0])
    return [
        f"{len(shared):,} caption files serve several images, such as {shared[0]!r} for {images}; "
        f"if those differ, give each its own, as in {images[0] + '.txt'!r}"
    ]
