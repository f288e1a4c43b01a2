"""Tells whether the tars and Parquet files in a folder are its shards, or only lie beside its pictures."""

from __future__ import annotations

from typing import Sequence

from loaders.errors import Unclear
from loaders.sources.layouts.reading import Reading, Sureness
from loaders.sources.listing import Listing, bare_name, extension_of
from loaders.sources.request import Request
from loaders.sources.shards.locate import SHARD_ENDINGS
from loaders.sources.shards.opening import is_shard
from loaders.sources.splits import is_numbered
from loaders.storage.files import status

SHARD_EXTENSIONS = sorted(set(map(extension_of, SHARD_ENDINGS)))
_FILES_TRIED = 20
_TIMES_LARGER = 10  # Shards are so much larger than the pictures for a dataset's page.


def archives_in(listing: Listing) -> list[str]:
    """Returns a folder's tars and Parquet files, without Hugging Face's metadata."""
    paths = listing.others(*SHARD_EXTENSIONS)
    return sorted(path for path in paths if path.lower().endswith(SHARD_ENDINGS) and "metadata." not in path)


def shards_among(archives: list[str], listing: Listing, request: Request) -> list[str]:
    """Returns the archives that may be the folder's shards."""
    if len(archives) < len(listing.pictures):  # Among many pictures, any other tar is a backup or a checkpoint.
        archives = [path for path in archives if path.endswith(".parquet") or is_numbered(bare_name(path))]
    has_a_shard = any(is_shard(listing.locate(path), request) for path in archives[:_FILES_TRIED])
    return archives if has_a_shard else []


def prefers_shards(shards: list[str], readings: Sequence[Reading], listing: Listing) -> bool:
    """Whether the shards are the dataset, and the loose pictures only such as a published set has for its page.

    It stops if that is unclear.
    """
    loadable = [reading for reading in readings if reading.table and not reading.refusal]
    if len(shards) >= len(listing.pictures):
        loadable = [reading for reading in loadable if reading.sureness > Sureness.NAMES]
    elif loadable and _size(listing, shards) < _TIMES_LARGER * _size(listing, listing.pictures):
        return False  # The pictures were unpacked from them, or packed into them.
    if loadable:
        choices = [reading.choice for reading in loadable]
        raise Unclear(f"{listing.root} holds both shards and loose samples", {"layout": "shards"}, *choices)
    return True


def _size(listing: Listing, paths: list[str]) -> float:
    """Estimates the bytes in some files, from a few of them."""
    step = 1 + len(paths) // _FILES_TRIED
    sizes = [status(listing.locate(path)).st_size for path in sorted(paths)[::step]]
    return sum(sizes) * len(paths) / len(sizes)
