"""Finds the shards that a dataset's file names announce, but that are not there."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from typing import Collection, Iterable, Iterator

from loaders.sources.listing import is_litter
from loaders.sources.splits import held_out_files

MOST_SHARDS = 1_000_000
# Such as "train-00001-of-00008-0a1b2c.parquet", and "00001.tar". Both have the groups that `gaps_in` reads.
WITH_TOTAL = re.compile(r"(?P<start>.*?)(?P<number>[0-9]{1,9})(?P<of>-of-[0-9]{1,9})(-[0-9a-f]+)?(?P<end>\.[a-zA-Z]+)")
WITHOUT_TOTAL = re.compile(r"(?P<start>.*?)(?P<number>[0-9]{1,9})(?P<of>)(?P<end>\.[a-zA-Z]+)")
_DIGITS_ON_THE_HUB = 5
_STATISTICS = re.compile(r"(.*[0-9]{5})_stats\.json")
_UNFINISHED = re.compile(r"(.*\.(?:tar|parquet))\.(?:part|partial|incomplete|crdownload)")


def gaps_in(names: Iterable[str], form: re.Pattern[str]) -> Iterator[str]:
    """Yields the names that are missing from each series of numbered names of this form."""
    series = defaultdict(set)
    for match in filter(None, map(form.fullmatch, names)):
        digits = match["number"]
        series[match["start"], len(digits), match["of"], match["end"]].add(int(digits))
    for (start, width, of_total, end), numbers in series.items():
        for number in _expected_numbers(numbers, total=of_total[len("-of-") :]):
            if number not in numbers:
                yield f"{start}{number:0{width}d}{of_total}{end}"


def _expected_numbers(numbers: set[int], total: str) -> Iterable[int]:
    """Returns all numbers that a series should have, given those that it has and the total that its names spell."""
    if not total:
        span = range(min(numbers), max(numbers) + 1)
        # Numbers that lie far apart are dates, or a chosen few.
        return span if len(span) <= 2 * len(numbers) else ()
    count = int(total)
    if count > MOST_SHARDS:
        return ()
    is_from_zero = 0 in numbers or len(total) == _DIGITS_ON_THE_HUB
    if is_from_zero and count not in numbers:
        return range(count)
    return range(1, count + 1)


def announced_by_other_files(files: Collection[str], shards: list[str]) -> set[str]:
    """Returns the shards of which there is only an unfinished download, or img2dataset's statistics."""
    visible = [name for name in files if not is_litter(name)]
    announced = {match[1] for match in map(_UNFINISHED.fullmatch, visible) if match}
    ending = posixpath.splitext(shards[0])[1]
    with_statistics = {match[1] + ending for match in map(_STATISTICS.fullmatch, visible) if match}
    if not with_statistics.isdisjoint(shards):  # Otherwise the shards were renamed or moved.
        announced |= with_statistics
    absent = announced.difference(files)
    return absent.difference(held_out_files([*shards, *absent]))
