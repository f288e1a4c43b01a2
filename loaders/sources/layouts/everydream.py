"""EveryDream's layout: captions beside images or in their names, and a multiply.txt for each folder."""

from __future__ import annotations

import dataclasses
import posixpath
import re

from loaders.errors import DamagedContent
from loaders.sources.captions import CaptionReader
from loaders.sources.index import Index, Skipped
from loaders.sources.layouts.sidecar import index_with_fallback
from loaders.sources.listing import Listing
from loaders.sources.pairing import without_extension
from loaders.sources.request import Request

_MOST_REPEATS = 1_000_000
_MULTIPLY = "multiply.txt"
_SETTINGS = ("cond_dropout.txt", "flip_p.txt", "loss_scale.txt", "batch_id.txt", "shuffle_tags.txt")
_CONTROL_ENDINGS = tuple(f"/{name}" for name in (_MULTIPLY, *_SETTINGS))
_NOT_APPLIED = "an EveryDream 2 setting or YAML caption, which is not applied"
_PHRASE = re.compile(r"[^\W\d_][^\d()]* [^\d()]*[^\W\d_]")
_CAMERA_NAME = re.compile(r"(?i)(img|image|dsc[nf]?|pxl|dji|photo|pic|screenshot|frame|untitled)?[\W\d]*")


def is_everydream(listing: Listing, request: Request) -> bool:
    """By its control files, or because most images have no caption file but are named with several words."""
    if _controls(listing):
        return True
    if request.keep_uncaptioned or 2 * len(listing.captions) >= len(listing.samples):
        return False
    phrases = sum(bool(_PHRASE.fullmatch(_name_caption(path))) for path in listing.samples)
    return 2 * phrases > len(listing.samples)


def open_everydream(listing: Listing, request: Request) -> Index:
    controls = _controls(listing)
    multipliers = {posixpath.dirname(path): path for path in controls if posixpath.basename(path) == _MULTIPLY}
    factors, notes = {}, []
    for folder, path in multipliers.items():
        factor = _factor(f"{listing.root}/{path}")
        factors[folder] = 1.0 if factor is None else factor
        if factor is None:
            notes.append(f"{path} does not hold one number from 0 to {_MOST_REPEATS:,}, such as 2.5; using 1")
        else:
            notes.append(f"{path}: {listing.samples_per_folder.get(folder, 0):,} images x {factor:g} repeats")
    repeats = {path: factors.get(posixpath.dirname(path), 1.0) for path in listing.samples}
    ignored = [path for path in listing.others if path.lower().endswith((".yaml", ".yml"))]
    ignored += set(controls).difference(multipliers.values())
    skipped = listing.leftovers(ignored) + [Skipped(path, _NOT_APPLIED) for path in ignored]
    skipped += [Skipped(path, "its multiply.txt is 0") for path, factor in repeats.items() if not factor]
    index, inferred = index_with_fallback(
        listing,
        request,
        {path: factor for path, factor in repeats.items() if factor},
        _name_caption,
        list(set(listing.captions).difference(controls)),
        skipped,
    )
    meaningless = {path: caption for path, caption in inferred.items() if _CAMERA_NAME.fullmatch(caption)}
    for captions, remark in ((inferred, "come from file names"), (meaningless, "from file names describe nothing")):
        if captions:
            notes.append(
                f"{len(captions):,} captions {remark}, such as {captions[min(captions)]!r} for {min(captions)!r}"
            )
    return dataclasses.replace(
        index, notes=(*notes, *index.notes), metadata=(*multipliers.values(), *index.metadata), lines="all"
    )


def _controls(listing: Listing) -> list[str]:
    return sorted(path for path in listing.captions if f"/{path}".endswith(_CONTROL_ENDINGS))


def _name_caption(path: str) -> str:
    return without_extension(posixpath.basename(path)).partition("_")[0].strip()


def _factor(path: str) -> float | None:
    try:
        factor = float(CaptionReader().text(path))
    except (ValueError, DamagedContent):
        return None
    return factor if 0 <= factor <= _MOST_REPEATS else None
