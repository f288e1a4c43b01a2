"""The hashes that all draws come from, and the steps of an epoch."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from loaders.plan.arrangement import Arrangement
from loaders.plan.randomness import Purpose, mix, substitutes, uniform
from loaders.plan.steps import Plan, Position, regroup


def order(seed, epoch, size=50):
    (step,) = Plan(Arrangement.plain(size, (8, 8)), size, True, False, False).steps(Position(seed, epoch, 0))
    return step.samples.tolist()


def test_mix_is_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert mix(np.array([1234567], np.uint64), np.arange(3)).tolist() == published


def test_no_seed_replays_another_seeds_epoch():
    assert len({tuple(order(seed, epoch)) for seed in (0, 1, 2, 2**64 - 1) for epoch in range(4)}) == 16


def test_every_sample_is_equally_likely_in_every_place():
    counts = np.zeros((4, 4))
    for epoch in range(2000):
        counts[range(4), order(0, epoch, 4)] += 1
    assert np.abs(counts - 500).max() < 75


def test_draws_are_uniform_and_unrelated_across_purposes():
    (step,) = Plan(Arrangement.plain(5000, (8, 8)), 5000, True, False, False).steps(Position(0, 0, 0))
    draws = np.hstack([uniform(step.seeds, Purpose.CROP, 2), uniform(step.seeds, Purpose.CAPTION)])
    assert draws.min() >= 0
    assert draws.max() < 1
    assert np.abs(draws.mean(axis=0) - 0.5).max() < 0.02
    assert np.abs(np.corrcoef(draws.T) - np.eye(3)).max() < 0.05


@given(st.integers(1, 60), st.integers(1, 70), st.booleans(), st.booleans())
def test_an_epoch_holds_each_sample_once(size, batch, shuffle, fill_last):
    plan = Plan(Arrangement.plain(size, (8, 8)), batch, shuffle, False, fill_last)
    steps = list(plan.steps(Position(3, 1, 0)))
    assert len(steps) == len(plan)
    assert sorted(sample for step in steps for sample in step.samples[step.valid]) == list(range(size))
    assert len(steps[-1]) == (batch if fill_last else (size - 1) % batch + 1)


@given(st.integers(1, 60), st.integers(1, 9), st.integers(1, 20))
def test_regrouping_keeps_the_order(size, batch, rows):
    groups = list(
        regroup(Plan(Arrangement.plain(size, (8, 8)), batch, True, False, False).steps(Position(0, 0, 0)), rows)
    )
    assert [sample for group in groups for sample in group.samples] == order(0, 0, size)
    assert {len(group) for group in groups[:-1]} <= {rows}


@given(st.integers(0, 2**64 - 1), st.integers(1, 60))
def test_substitutes_reach_every_sample(seed, size):
    assert sorted(substitutes(seed, size)) == list(range(size))
