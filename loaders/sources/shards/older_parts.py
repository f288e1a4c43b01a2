"""Decides whether a part that an earlier release stored will do, so that its shard need not be read again.

A part is used only if today's rules could not make anything else of its shard. Otherwise the shard is indexed anew.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from loaders import migrate
from loaders.sources import account
from loaders.sources.listing import is_litter, is_trainers_picture, masks_among
from loaders.sources.request import Request
from loaders.sources.shards.part import Part
from loaders.sources.shards.tars import tar_captions
from loaders.sources.table import BETWEEN_CAPTIONS
from loaders.storage.shard_file import ShardFile

_NO_IMAGE = "not an image in a known format"
_SAME_TODAY = (account.FAILED_DOWNLOADS, account.CUT_SHARD, account.UNUSED_CAPTION)


def stamps_by_version(shard: ShardFile, stamps: tuple[str, str]) -> tuple[str, str]:
    """Returns a shard's stamps as versions 1 and 2 made them. Version 1 went by an object's ETag, and not its hash."""
    if etag := shard.remote and shard.remote.passed_over_etags.get(shard.location):
        return dataclasses.replace(shard, version=etag).stamps()[0], stamps[1]
    return stamps


def older_names(shard: ShardFile, stamps: tuple[str, str], request: Request) -> list[tuple[Any, ...]]:
    """Returns the version, and the facts that named the file, of each earlier part that could serve this request."""
    return migrate.older_part_names(
        stamps_by_version(shard, stamps),
        places=request.places,
        patterns=request.patterns,
        kinds=[request.optional, request.unaligned, request.arrays],
        text=request.text,
        encoding=request.encoding,
        columns=request.columns,
        reads_text=request.reads_text,
        keeps_uncaptioned=request.keep_uncaptioned,
        is_parquet=shard.is_parquet,
    )


def upgraded(old: dict[str, Any], request: Request) -> Part | None:
    """Returns the part that a fresh pass would give, or None if that cannot be told."""
    fields = migrate.part_fields(old, list(request.places), request.text, BETWEEN_CAPTIONS)
    if fields is None:
        return None
    texts = fields.pop("texts")
    part = Part(**fields)
    same = (*_SAME_TODAY, account.OTHER_MEMBERS) if request.places[request.first] else _SAME_TODAY
    if not all(file.kind in same or _NO_IMAGE in file.detail for file in part.skipped):
        return None
    if part.file_columns:
        return part
    firsts = part.names[request.first]
    has_litter = any(is_litter(name) or is_trainers_picture(name) for name in firsts) or masks_among(firsts, firsts)
    if has_litter or tar_captions(part, "", request).texts != texts:
        return None
    return part
