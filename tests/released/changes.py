"""Runs of release ec51e6a that are changed in mid-epoch. They run in the datasets' folder."""

import shutil
from pathlib import Path
from typing import Callable, NamedTuple

from loaders import Shards, Source
from tests.released.records import as_absolute_path, as_bytes, records
from tests.released.sources import SHAPES, TRAIN, is_good, maker


class Change(NamedTuple):
    """`before` and `after` each make a loader."""

    before: Callable
    after: Callable
    edit: Callable = lambda: None  # Only the release runs it, so today's code finds the files already edited.


def remove_pictures():
    for n in (1, 4, 7):
        Path(f"shrinking/{n}.jpg").unlink()
        Path(f"shrinking/{n}.txt").unlink()


def remove_shard():
    Path("shrinking tars/000.tar").unlink()


def add_shard():
    shutil.copy("scraped/002.tar", "growing tars")


def scored(path, lowest):
    return Source(path, where={"score": (lowest, None)})


def keyed(rows):
    return Source(rows, key="id")


STATE_IS_ENOUGH = {
    "other buckets": lambda _: Change(maker("flat"), maker("flat", 2, buckets=SHAPES)),
    "no more buckets": lambda _: Change(maker("dreambooth", buckets=SHAPES), maker("dreambooth", 5)),
    "other repeats": lambda _: Change(maker(Source("coco", repeats=2)), maker(Source("coco", repeats=1.5))),
    "a split": lambda _: Change(maker("tables/set.csv", 2), maker("tables/set.csv", 1, split=TRAIN)),
    "a higher limit": lambda _: Change(maker(Source("flat", limit=9)), maker("flat", 2)),
    "a manifest's filter": lambda _: Change(maker(scored("tables/set.csv", 2)), maker(scored("tables/set.csv", 1), 1)),
    "the tars' filter": lambda _: Change(maker(scored("scraped", 4)), maker(scored("scraped", 1))),
    "no more min_side": lambda _: Change(maker(Source("scraped", shards=Shards(min_side=30)), 2), maker("scraped")),
    "Parquet in buckets": lambda _: Change(maker("hub"), maker("hub", buckets=SHAPES)),
    "a TOML's batch size": lambda _: Change(maker("toml/subsets.toml"), maker("toml/subsets.toml", 2)),
    "records in buckets": lambda _: Change(maker(records(as_bytes)), maker(records(as_bytes), 2, buckets=SHAPES)),
    "an added source": lambda _: Change(maker("flat"), maker(["coco", "flat"])),
    "an added shard": lambda _: Change(maker("growing tars"), maker("growing tars"), add_shard),
}
# The release knew these records by other keys than today's.
FREE_KEYS = {
    "removed records, absolute paths": lambda _: Change(
        maker(records(as_absolute_path)), maker(records(as_absolute_path)[:1:-1], 1)
    ),
}
NEEDS_SET_RECORD = {
    **FREE_KEYS,
    "removed pictures": lambda _: Change(maker("shrinking"), maker("shrinking", 1), remove_pictures),
    "a removed shard": lambda _: Change(maker("shrinking tars"), maker("shrinking tars", 2), remove_shard),
    "a removed source": lambda _: Change(maker(["stems", "flat"]), maker(["flat"], 2)),
    "removed records": lambda _: Change(maker(keyed(records(as_bytes))), maker(keyed(records(as_bytes)[:1:-1]), 1)),
    "no more filter function": lambda _: Change(maker(Source("json", where=is_good)), maker("json", 2)),
}
