"""Reads the parts that earlier releases stored, so that their shards need not be read again.

A part is used only if today's rules could not make anything else of its shard. Otherwise the shard is indexed anew.
"""

from __future__ import annotations

import json
import re
from typing import Any

import numpy as np

from loaders.sources import account
from loaders.sources.listing import is_litter, is_trainers_picture, masks_among
from loaders.sources.request import Request
from loaders.sources.shards.part import Part
from loaders.sources.shards.tars import tar_captions
from loaders.sources.table import BETWEEN_CAPTIONS

_CAPTION_NOTE = re.compile(r"caption from '(.*?)'")
_NO_IMAGE = "not an image in a known format"
_SAME_TODAY = (account.FAILED_DOWNLOADS, account.CUT_SHARD, account.UNUSED_CAPTION)


def older_names(stamps: tuple[str, str], is_parquet: bool, request: Request, keeps_uncaptioned: bool) -> list[Any]:
    """Returns the version, and the facts that named the file, of each earlier part that would serve this request."""
    wanted = [list(request.places.items()), request.text], is_parquet and keeps_uncaptioned
    further = [list(request.patterns.items()), *map(sorted, (request.optional, request.unaligned, request.arrays))]
    further = [*further, request.encoding] if any(further) or request.encoding else []
    names = [(2, stamps[1], *wanted, further, 2, is_parquet and request.reads_text)]
    # Version 1 kept too little for columns, and knew of nothing but pictures.
    is_plain = set(request.columns) <= {request.text} and request.reads_text and not further
    return [*names, (1, stamps[0], *wanted)] if is_plain else names


def upgraded(old: dict[str, Any], request: Request) -> Part | None:
    """Returns the part that a fresh pass would give, or None if that cannot be told."""
    slots = old["entries"] if old["version"] > 1 else list(request.places)
    names = {slot: [own[place] for own in old["names"]] for place, slot in enumerate(slots)}
    texts = list(map(BETWEEN_CAPTIONS.join, old["texts"]))
    columns = dict(zip(slots, old["columns"]))
    metadata, facts = old["metadata"], old["facts"]
    if old["version"] == 1:  # It kept no captions' files, no original sizes, and only the first picture's header.
        if slots[1:] or "original_width" in metadata or not (columns or "".join(texts).isascii() and all(texts)):
            return None
        if not columns:
            metadata[request.text or "txt"] = texts
        elif name := request.text or "".join(_CAPTION_NOTE.findall(" ".join(old["notes"]))):
            metadata[name] = [own[0] if len(own) == 1 else own for own in old["texts"]]
        metadata = {name: json.dumps([[], cells]).encode() for name, cells in metadata.items()}
        facts = np.pad(facts, ((0, 0), (0, 2)))
    part = Part(names, old.get("headers", {}), old["places"], facts, metadata, old["skipped"], old.get("spelled", []))
    part.classes = old.get("classes", {})
    if columns:
        part.file_columns = columns
        part.unread = [*old.get("unread", ()), f"{columns[request.first]}.path"]
        if part.cells("__key__") == names[request.first]:  # Those are the rows' numbers.
            del metadata["__key__"]
    same = (*_SAME_TODAY, account.OTHER_MEMBERS) if request.places[request.first] else _SAME_TODAY
    if not all(account.kind_of(reason) in same or _NO_IMAGE in reason for _, reason in part.skipped):
        return None
    if columns:
        return part
    firsts = names[request.first]
    has_litter = any(is_litter(name) or is_trainers_picture(name) for name in firsts) or masks_among(firsts, firsts)
    return None if old.get("legacy") or has_litter or tar_captions(part, "", request).texts != texts else part
