"""Decides whether a part that an earlier release stored will do, so that its shard need not be read again.

A part is used only if today's rules could not make anything else of its shard. Otherwise the shard is indexed anew.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from loaders import migrate
from loaders.sources import account
from loaders.sources.account import Skipped
from loaders.sources.listing import is_litter, is_trainers_picture, masks_among
from loaders.sources.request import Request
from loaders.sources.shards.part import Part
from loaders.sources.shards.tars import tar_captions
from loaders.sources.table import BETWEEN_CAPTIONS
from loaders.storage.shard_file import ShardFile

_NO_IMAGE = "not an image in a known format"
# The reasons for which today's rules would skip the same files.
_SAME_TODAY = (account.FAILED_DOWNLOADS, account.CUT_SHARD, account.UNUSED_CAPTION)


def stamps_by_version(shard: ShardFile, stamps: tuple[str, str]) -> tuple[str, str]:
    """Returns a shard's stamps as versions 1 and 2 made them. Version 1 went by an object's ETag, and not its hash."""
    if shard.remote and (etag := shard.remote.passed_over_etags.get(shard.location)):
        stamps_by_etag = dataclasses.replace(shard, version=etag).stamps()
        return stamps_by_etag[0], stamps[1]
    return stamps


def older_name_keys(shard: ShardFile, stamps: tuple[str, str], request: Request) -> dict[int, list[Any]]:
    """Returns the version of each earlier part that could serve this request, with the key that named its file."""
    if request.file_types:
        return {}
    return migrate.older_part_keys(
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
    """Returns the part that a fresh pass would give, from an older part's fields, or None if that cannot be told."""
    if len(request.patterns.keys() & request.arrays) > 1:  # One entry's header may have been stored for another.
        return None
    fields = migrate.part_fields(old, list(request.places), request.text, BETWEEN_CAPTIONS)
    if fields is None:
        return None
    texts = fields.pop("texts")
    part = Part(**fields)
    if not all(_is_skipped_today(file, request) for file in part.skipped):
        return None
    if part.file_columns:  # It is Parquet, where no sample is found by its name.
        return part
    firsts = part.names[request.first]
    has_litter = any(map(is_litter, firsts))
    has_masks = any(map(is_trainers_picture, firsts)) or masks_among(firsts, firsts)
    if has_litter or has_masks or tar_captions(part, "", request).texts != texts:
        return None
    return part


def _is_skipped_today(file: Skipped, request: Request) -> bool:
    """Whether today's rules are sure to skip what an earlier release has skipped."""
    if file.kind == account.OTHER_MEMBERS and request.places[request.first]:  # The user has named the pictures.
        return True
    return file.kind in _SAME_TODAY or _NO_IMAGE in file.detail
