"""Ranks that differ, or do not all take part. One launch runs all the scenes of tests/jobs/agreeing.py."""

import json

import pytest

from tests.helpers import torchrun, write_pairs

pytestmark = [pytest.mark.slow, pytest.mark.tooling]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    top = tmp_path_factory.mktemp("scenes")
    write_pairs(top / "a", 12)
    write_pairs(top / "b", 12)
    (top / "b/000.jpg").rename(top / "b/000.jpeg")
    done = torchrun(top / "meeting", 2, "-m", "tests.jobs.agreeing", top, top, "scenes")
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads((top / "scenes.json").read_text())


@pytest.mark.parametrize(
    "scene, name",
    [
        ("seeds", "seed"),
        ("seeds_with_ranks_given", "seed"),
        ("seeds_of_get_data", "seed"),
        ("seeds_of_single_steps", "seed"),
        ("data", "dataset"),
    ],
)
def test_ranks_that_differ_all_stop_and_say_in_what(scenes, scene, name):
    first, second = scenes[scene]
    assert f"the ranks' loaders differ: {name} is" in first
    assert first == second


def test_ranks_that_share_no_data_may_differ(scenes):
    assert scenes["own_data"] == [6, 6]
    assert scenes["own_groups"] == [6, 6]


def test_a_restored_seed_is_the_one_that_counts(scenes):
    assert scenes["restored_seeds"] == [3, 3]


def test_a_look_waits_for_no_rank(scenes):
    assert scenes["look"] == [[0, 3], [0, 3]]


def test_a_loader_that_only_one_rank_has_is_not_refused_but_warns(scenes):
    assert scenes["validation_on_one_rank"] == [[3, 3, [True]], [0, 3, []]]


def test_ranks_may_prepare_one_after_the_other(scenes):
    assert scenes["main_process_first"] == [[12, 0], [0, 12]]


def test_preparing_on_one_rank_is_not_taken_for_the_next_call_of_another(scenes):
    assert scenes["preparing_after_one_rank_did"] == [0, 0], "rows that did not come from the cache"


def test_seeds_are_compared_between_loaders_that_were_built_on_different_lines(scenes):
    assert "seed is 0 on rank 0, and 1 on rank 1" in scenes["seeds_on_different_lines"][1]


def test_a_loader_without_peers_does_not_shift_the_others(scenes):
    assert scenes["one_more_loader_without_peers"] == [[3, 3], [3, 3]]


@pytest.mark.parametrize(
    "scene, place", [("preview_on_one_rank", "step 0 of epoch 1"), ("state_on_one_rank", "step 1 of epoch 0")]
)
def test_a_rank_stops_if_it_delivers_what_another_skipped(scenes, scene, place):
    assert f"different positions: rank 0 went on at {place}" in scenes[scene][1]


def test_a_rank_stops_if_it_trains_on_an_epoch_that_another_took_alone(scenes):
    assert "rank 0 took all of epoch 1 by itself" in scenes["epoch_on_one_rank"][1]
    assert scenes["epoch_on_one_rank_that_goes_back"] == [1, 1]


def test_ranks_may_take_the_same_steps_at_different_moments(scenes):
    assert scenes["different_moments"] == [12, 12]


def test_ranks_with_different_data_each_prepare_all_of_theirs(scenes):
    assert scenes["preparing_different_data"] == [12, 12]
