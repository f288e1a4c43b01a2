"""Opens shards as a sample table."""

from __future__ import annotations

import math

from loaders.errors import SettingError
from loaders.sources import account
from loaders.sources.request import Request
from loaders.sources.shard_settings import Shards
from loaders.sources.shards.indexer import Indexer
from loaders.sources.shards.locate import SHARD_ENDINGS, Located, locate_shards
from loaders.sources.shards.parquet import holds_samples
from loaders.sources.shards.stored import Summary
from loaders.sources.shards.table import unnumbered_of
from loaders.sources.table import Account, SampleTable
from loaders.storage.files import status
from loaders.storage.shard_file import ShardFile


def is_shard(path: str, request: Request) -> bool:
    """Whether a local file is a tar, or Parquet that holds its pictures."""
    if path.lower().endswith(".parquet"):
        return holds_samples(ShardFile(path, path, status(path).st_size, ""), request)
    return path.lower().endswith(SHARD_ENDINGS)


def shards_table(path: str, request: Request, settings: Shards) -> SampleTable:
    """Returns the samples of the shards that a path names. Shards that have no index yet are read to make one."""
    if request.root is not None:
        raise SettingError("shards hold their own files, so root= cannot apply to them")
    located = locate_shards(path, settings, request.held_out)
    indexer = Indexer(located, request, settings)
    stored = indexer.filtered() if settings.chooses_samples else indexer.whole()
    table = indexer.table(stored)
    table.has_captions = request.reads_text
    if contents := stored.summary.get("contents"):  # A row's number stands for a sample only while these are the same.
        table.settings["contents"] = contents
    table.account = _full_account(located, stored.summary)
    table.account.unnumbered = unnumbered_of(table, stored)
    return table


def _full_account(located: Located, summary: Summary) -> Account:
    """Returns the account of the dataset's files, with what the index has skipped inside the shards."""
    full = located.account
    full.skipped += summary["skipped"]
    full.notes += summary["notes"]
    full.dropped = summary["dropped"]
    full.has_dropped_training = summary.get("has_dropped_training", False)
    counts = {shard.name: count for shard, count in zip(located.shards, summary["held"])}
    full.metadata.update(counts)

    # A shard that is absent or cut off has lost what it lacks of an average one.
    cut_off = {file.path for file in full.skipped if file.kind == account.CUT_SHARD}
    whole_counts = [count for name, count in counts.items() if count and name not in cut_off]
    full.has_whole_shard = bool(whole_counts)
    average = math.ceil(sum(whole_counts) / len(whole_counts)) if whole_counts else max(counts.values())
    full.weights = {name: max(1, average - counts.get(name, 0)) for name in (*cut_off, *located.absent)}
    return full
