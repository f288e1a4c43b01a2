"""A failure here means that users' saved runs would resume with other data. Do not regenerate the vectors."""

import json
from fractions import Fraction

import numpy as np
import pytest

from loaders import Buckets, Split
from loaders.plan.arrangement import Arrangement, Bucket, PackList, sort_into_buckets
from loaders.plan.locality import Locality
from loaders.plan.shares import Share
from loaders.plan.steps import Plan, Position
from tests.helpers import DATA

SAMPLES = np.arange(17)
SIZES = np.array([(37 * n % 1500 + 20, 101 * n % 1900 + 20) for n in range(40)])


def steps(arrangement, seed=3, epoch=2, shuffle=True, first=0, version=2):
    plan = Plan(arrangement, 4, shuffle, False, True)
    return [
        f"{step.bucket}: {step.samples[step.valid].tolist()} {step.samples[~step.valid].tolist()} {step.seeds[-1]:x}"
        for step in plan.steps(Position(seed, epoch, first, version))
    ]


def mixed():
    repeats = [Fraction(1), Fraction(5, 2), Fraction(3, 10)]
    return Arrangement(sort_into_buckets(SAMPLES, SAMPLES**2 % 3, "ab", SAMPLES // 6, repeats))


def in_shards(count=150, run=5, window=16):
    samples = np.arange(count)
    buckets = sort_into_buckets(samples, (samples**2 % 7 + 1) // 2, "abc")
    return Arrangement(buckets, locality=Locality(samples // run, window))


def packed(size, **details):
    return Bucket("a", SAMPLES, (Share(np.arange(size), Fraction(1)),), **details)


CASES = {
    "plain": lambda: steps(Arrangement.plain(10, "a")),
    "largest seed": lambda: steps(Arrangement.plain(10, "a"), seed=2**64 - 1, epoch=10**9),
    "end of a million": lambda: steps(Arrangement.plain(10**6, "a"), first=249_998),
    "mixed": lambda: steps(mixed()),
    "mixed, next epoch": lambda: steps(mixed(), epoch=3),
    "mixed, unshuffled": lambda: steps(mixed(), shuffle=False),
    "shards": lambda: steps(in_shards()),
    "shards, in stages": lambda: steps(in_shards(601))[::9],
    "budget": lambda: steps(Arrangement((packed(17, pack_rows=3),))),
    "listed": lambda: steps(Arrangement((packed(5),), PackList.of([[0, 1], [2], [3, 4, 5], [6], [7, 8]]))),
    "bucket sizes": lambda: [str(Buckets().generate(side**2)) for side in (100, 256, 512, 1024)],
    "assignment": lambda: [str(part.tolist()) for part in Buckets(None, (256, 512), enlarge=False).assign(SIZES, 0)],
    "split": lambda: [str(np.flatnonzero(Split("validation", 0.2).holds(f"é/{n}.jpg" for n in range(60))).tolist())],
}


def fractions(version):
    repeats = [Fraction(n, 7) for n in range(1, 10)]
    arrangement = Arrangement(sort_into_buckets(SAMPLES, SAMPLES % 2, "ab", SAMPLES // 2, repeats))
    return [steps(arrangement, epoch=epoch, version=version) for epoch in (0, 1, 10**9)]


@pytest.mark.parametrize("version", [1, 2])
def test_many_fractional_repeats_match_each_versions_vector(version):
    assert fractions(version) == json.loads((DATA / "order-v2.json").read_text())[f"fractions, version {version}"]


def test_the_table_of_an_epoch_holds_its_steps():
    plan, start = Plan(mixed(), 4, True, False, True), Position(3, 2, 0)
    buckets, samples = plan.table(start)
    assert list(zip(buckets, samples.tolist())) == [(step.bucket, step.samples.tolist()) for step in plan.steps(start)]


@pytest.mark.parametrize("count, lanes", [(4003, 80), (30_011, 64), (50, 80)])
def test_with_buckets_ranks_share_few_row_groups_and_filler_changes_no_other_row(count, lanes):
    arrangement, start = in_shards(count, 100, 1024), Position(1, 0, 0)
    short, filled = (list(Plan(arrangement, lanes, True, False, fill).steps(start)) for fill in (False, True))
    assert sorted(np.concatenate([step.samples for step in short])) == list(range(count))
    reads = set()
    for alone, step in zip(short, filled):
        parts = [step.part(rank, 4) for rank in range(4)]
        assert all(len(part) == lanes // 4 and list(part.valid) == sorted(part.valid, reverse=True) for part in parts)
        for column in ("samples", "seeds"):
            assert [*np.concatenate([getattr(part, column)[part.valid] for part in parts])] == [*getattr(alone, column)]
        reads |= {(rank, group) for rank, part in enumerate(parts) for group in part.samples // 100}
    assert len(reads) <= max(4, 1.5 * count / 100)


@pytest.mark.parametrize("case", CASES)
def test_the_plan_matches_its_stored_vector(case):
    assert CASES[case]() == json.loads((DATA / "order-v1.json").read_text())[case]
