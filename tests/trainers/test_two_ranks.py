"""accelerate and process groups on two real ranks. One launch runs all the scenes of tests/jobs/trainers.py."""

import json

import pytest

from loaders import Loader
from tests.helpers import encoded, picture, torchrun, write_files
from tests.shards import write_tars

pytestmark = [pytest.mark.slow, pytest.mark.tooling]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    pytest.importorskip("accelerate")
    top, jpeg = tmp_path_factory.mktemp("scenes"), encoded(picture(16, 16))
    write_tars(top / "tars", 2, 10)
    write_files(top / "many", {f"{n}.{kind}": each for n in range(256) for kind, each in (("jpg", jpeg), ("txt", "a"))})
    done = torchrun(top / "meeting", 2, "-m", "tests.jobs.trainers", top, top, "scenes")
    assert done.returncode == 0, done.stderr[-4000:]
    return {**json.loads((top / "scenes.json").read_text()), "folder": top}


def test_gradients_sync_at_each_epochs_end_and_the_rate_reaches_zero_at_the_last_step(scenes):
    for rank in scenes["accumulation"]:
        assert rank["synced"] == [False, True, False, True, True] * 2
        assert rank["rates"] == pytest.approx([left / 6 for left in (5, 4, 3, 2, 1, 0)])


def test_the_ranks_share_an_epoch_and_checkpoints_hold_the_loader(scenes):
    assert len({key for rank in scenes["accumulation"] for keys in rank["keys"][:5] for key in keys}) == 20
    assert all(rank["resumed"] == rank["keys"][2:5] for rank in scenes["accumulation"])


def test_metrics_count_each_sample_once_wherever_the_filler_is(scenes):
    for rank in scenes["metrics"]:
        assert any(step != sorted(step, reverse=True) for step in rank["valid"][:-1])  # early, and not at the tail
        assert sorted(rank["numbers"]) == list(range(20))
        assert rank["captions"] == [f"photo {n}" for n in rank["numbers"]]
        assert set(rank["losses"]) == {2}
        assert rank["stock"] == list(range(5))


def test_ranks_in_different_groups_get_the_same_batches(scenes):
    first, second = scenes["groups"]
    assert first["own"] == second["own"]
    assert len(set(first["own"])) == 20
    assert sorted(first["world"] + second["world"]) == sorted(first["own"])
    assert "that this rank belongs to" in first["other"]


def test_all_ranks_prepare_and_a_quick_one_takes_over_work_without_waiting_in_a_collective(scenes):
    assert [rank["made"] for rank in scenes["groups"]] == [192, 64]
    for rank in scenes["groups"]:
        assert rank["rows"] == 256
        assert set(rank["at_barriers"]) <= {0, 256}  # before all the work, or after it


def test_a_rank_that_fails_to_prepare_ends_the_others_wait(scenes):
    waiting, failed = scenes["failure"]
    assert "out of memory" in failed
    assert "another rank, number 1" in waiting
    assert "out of memory" in waiting


def test_the_hugging_face_trainer_evaluates_each_sample_once(scenes):
    assert scenes["evaluation"] == [{"numbers": list(range(20))}] * 2


@pytest.mark.parametrize("batch_size, on_change", [(4, "error"), (3, "continue")])
def test_a_distributed_checkpoint_of_two_ranks_resumes_on_one(scenes, batch_size, on_change):
    from torch.distributed import checkpoint

    loader = Loader(scenes["folder"] / "tars", batch_size, image_size=16, on_change=on_change)
    checkpoint.load({"loader": loader}, checkpoint_id=scenes["folder"] / "dcp")
    keys = sum(scenes["distributed_checkpoint"], []) + [key for batch in loader for key in batch["key"]]
    assert len(keys) == len(set(keys)) == 20
