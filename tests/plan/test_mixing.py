"""Repeats, weights and splits of several sources."""

import shutil
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loaders import Captions, Loader, Source, Split
from loaders.errors import DatasetError, SettingError
from loaders.plan.arrangement import Arrangement, sort_into_buckets
from loaders.plan.steps import Plan, Position
from tests.helpers import epochs, valid_rows, write_files, write_pairs


def make(source, **settings):
    return Loader(source, 4, image_size=4, **settings)


def keys(loader):
    return [key for batch in loader for key in batch["key"]]


def planned(buckets, groups, repeats, epoch_count):
    """Each epoch's count of each sample."""
    samples = np.arange(len(buckets))
    arrangement = Arrangement(sort_into_buckets(samples, np.array(buckets), range(9), np.array(groups), repeats))
    plan = Plan(arrangement, 3, True, False, False)
    epochs = [list(plan.steps(Position(5, epoch, 0))) for epoch in range(epoch_count)]
    assert all(len(steps) == len(plan) and min(map(len, steps)) > 0 for steps in epochs)
    return np.array(
        [np.bincount(np.concatenate([s.samples for s in steps]), minlength=len(samples)) for steps in epochs]
    )


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2)), min_size=1, max_size=30),
    st.lists(st.fractions(Fraction(1, 4), 3, max_denominator=8), min_size=3, max_size=3),
)
def test_epochs_are_equally_long_and_leave_nobody_out(samples, repeats):
    buckets, groups = zip(*samples)
    counts, wanted = planned(buckets, groups, repeats, 24), np.array([float(repeats[group]) for group in groups])
    assert len(set(counts.sum(axis=1))) == 1
    assert abs(counts[0].sum() - wanted.sum()) <= len(set(buckets))
    assert (counts >= wanted // 1).all()
    assert counts.any(axis=0).all()
    assert (counts[:, wanted % 1 == 0] == wanted[wanted % 1 == 0]).all()


@pytest.mark.parametrize("repeats", [Fraction(3, 10), Fraction(7, 10), Fraction(5, 2)])
def test_the_fraction_is_a_fresh_choice_without_duplicates(repeats):
    counts = planned([0] * 40, [0] * 40, [repeats], 30)
    assert set(counts.ravel()) == {repeats // 1, repeats // 1 + 1}
    assert set(counts.sum(axis=1)) == {40 * repeats}
    assert len(set(map(tuple, counts))) == 30
    assert np.abs(counts.mean(axis=0) - float(repeats)).max() < 0.2


def test_a_rare_source_keeps_its_share_over_many_buckets():
    counts = planned(list(range(8)) * 21, [0] * 160 + [1] * 8, [Fraction(5, 4), Fraction(1, 10)], 100)
    assert counts[:, 160:].sum() == pytest.approx(80, rel=0.1)


def test_many_fractions_get_their_due_from_the_first_epoch_on():
    repeats = [Fraction(100 + 4 * n, 1000) for n in range(200)]
    counts, due = planned([0] * 200, range(200), repeats, 40), np.array(repeats, float)
    assert counts.max() == 1
    assert np.abs(counts.sum(axis=0) - 40 * due).max() < 3
    assert np.abs(counts[0].reshape(4, 50).sum(axis=1) - due.reshape(4, 50).sum(axis=1)).max() < 9


def test_rounding_up_does_not_repeat_a_sample_that_is_due_less_than_once():
    assert planned([0, 0], [0, 1], [Fraction(99, 100), Fraction(3, 5)], 20).max() == 1


def test_weights_set_each_sources_share(folder, tmp_path):
    loader = make([Source(folder, weight=1), Source(write_pairs(tmp_path, 2), weight=3)])
    seen = set()
    for _ in range(4):
        rows = valid_rows(epochs(loader))
        assert Counter(row["source_index"] for row in rows) == {0: 6, 1: 18}
        seen |= {row["key"] for row in rows if row["source_index"] == 0}
    assert len(seen) == 22


def test_a_list_joins_sources_with_their_own_repeats_and_captions(folder, tmp_path):
    subject = Source(write_pairs(tmp_path, 2), repeats=2.5, captions=Captions(trigger="sks"))
    rows = valid_rows(epochs(make([folder, subject])))
    assert Counter((row["source_index"], row["caption"][:3] == "sks") for row in rows) == {(0, False): 22, (1, True): 5}


def test_reports_of_a_mix_name_files_in_full(tmp_path):
    folders = [write_files(write_pairs(tmp_path / name, 2, damaged={0}), {"x.jpg": ""}) for name in "ab"]
    loader = make(folders)
    assert set(keys(loader)) == {"001.jpg"}
    assert sorted(loader.damaged) == [f"{folder}/000.jpg" for folder in folders]
    assert [path for path, _ in loader.skipped] == [f"{folder}/x.jpg" for folder in folders]


def test_the_split_is_complete_and_adding_files_moves_none(tmp_path):
    def parts(folder, seed):
        return [set(keys(make(folder, split=Split(part, 0.3), seed=seed))) for part in ("train", "validation")]

    train, validation = parts(write_pairs(tmp_path / "a", 20, damaged={1}), 0)
    assert len(train | validation) == 19
    assert not train & validation
    assert len(validation) > 2
    moved = write_pairs(shutil.copytree(tmp_path / "a", tmp_path / "b"), 40)
    more_train, more_validation = parts(moved, 7)
    assert train < more_train
    assert validation < more_validation
    assert not more_train & more_validation


def test_the_split_holds_out_its_share_and_grows_by_inclusion():
    names = [f"cats/{n}.jpg" for n in range(20_000)]
    few, more = (Split("validation", share).holds(names) for share in (0.05, 0.2))
    assert few.mean() == pytest.approx(0.05, abs=0.005)
    assert more.mean() == pytest.approx(0.2, abs=0.01)
    assert more[few].all()


def test_an_empty_part_is_an_error_alone_and_a_warning_in_a_mix(folder, tmp_path, caplog):
    split = Split("validation", 0.3)
    lone = write_files(tmp_path, {"a.jpg": "", "a.txt": "a"})
    assert not split.holds(["a.jpg"]).any()
    with pytest.raises(DatasetError, match="none of the 1 samples .* falls in"):
        make(lone, split=split)
    mixed = make([Source(lone, weight=9), Source(folder, weight=1)], split=split)
    assert sorted(keys(mixed)) == sorted(keys(make(folder, split=split)))
    assert f"no sample of {lone}" in caplog.text


@pytest.mark.parametrize(
    "build, words",
    [
        (lambda folder: make([]), "empty"),
        (lambda folder: make(5), "a source must be"),
        (lambda folder: make([Source(folder, weight=1), folder]), "every source a weight"),
        (lambda folder: make([folder, Source(folder, masks="m")]), "same entries"),
        (lambda folder: Source(folder, weight=1, repeats=2), "only one"),
        (lambda folder: Source(folder, repeats=0), "above 0"),
        (lambda folder: Source(folder, weight=float("nan")), "must be a number"),
        (lambda folder: Split("val"), "one of train, validation"),
        (lambda folder: Split("train", 5), "from 0 to 1"),
    ],
)
def test_bad_settings(folder, build, words):
    with pytest.raises(SettingError, match=words):
        build(folder)
