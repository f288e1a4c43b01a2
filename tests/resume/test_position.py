"""A restored loader goes on with exactly the next batch."""

import json
import shutil

import pytest

from loaders import Crop, Loader
from loaders.errors import SettingError, StateError
from tests.helpers import DATA, assert_resumes_at_every_step, clip, epochs, rows, take, write_pairs

CROP = Crop(scale=(0.3, 1), flip=0.5)


def make(folder, batch_size=6, **changes):
    return Loader(folder, batch_size, **{"image_size": 16, "crop": CROP, "tokenizer": clip(), **changes})


def after(loader, steps):
    take(loader, steps)
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("drop_last", [False, True])
def test_restoring_at_every_step(tmp_path, drop_last):
    write_pairs(tmp_path, 20, damaged={2, 11})
    assert_resumes_at_every_step(
        make(tmp_path, seed=4, drop_last=drop_last), lambda: make(tmp_path, workers=3, drop_last=drop_last)
    )


def test_restoring_on_other_world_sizes(folder):
    unbroken, state = take(make(folder, drop_last=True), 7), after(make(folder, drop_last=True), 1)
    for world_size, steps in ((3, slice(1, 4)), (2, slice(4, 7))):
        ranks = [
            make(folder, 6 // world_size, rank=r, world_size=world_size, drop_last=True) for r in range(world_size)
        ]
        for loader in ranks:
            loader.load_state_dict(state)
        assert [sum(parts, []) for parts in zip(*[take(loader, 3) for loader in ranks])] == unbroken[steps]
        state = ranks[-1].state_dict()
        assert state == ranks[0].state_dict()


def test_skipped_steps_are_not_read(folder, reads):
    state, loader = after(make(folder, workers=0), 3), make(folder, workers=0)
    reads.clear()
    loader.load_state_dict(state)
    assert len(epochs(loader)) == 1
    assert len(reads) == 4
    assert len(loader) == 4


def test_a_new_iterator_ends_the_old_one(folder):
    loader, expected = make(folder), epochs(make(folder), 2)
    old = iter(loader)
    next(old)
    assert take(loader, 2) == expected[:2]
    with pytest.raises(StateError, match="newer"):
        next(old)
    assert epochs(loader) == expected[4:]


def test_an_older_iterator_that_has_not_begun_leaves_the_newer_one_alone(folder):
    loader = make(folder)
    older, newer = iter(loader), iter(loader)
    first = rows(next(newer))
    with pytest.raises(StateError, match="newer"):
        next(older)
    assert [first, *map(rows, newer)] == epochs(make(folder))


@pytest.mark.parametrize(
    "variables, steps",
    [
        ({"SLURM_NTASKS": "2"}, slice(None)),
        ({"SLURM_STEP_NUM_TASKS": "2", "SLURM_PTY_PORT": "1"}, slice(None)),
        ({"SLURM_STEP_NUM_TASKS": "2", "RANK": "0", "WORLD_SIZE": "2"}, slice(0, None, 2)),
    ],
    ids=["sbatch", "srun --pty", "srun torchrun"],
)
def test_ranks_under_slurm(folder, monkeypatch, variables, steps):
    for name, value in {"SLURM_PROCID": "1", **variables}.items():
        monkeypatch.setenv(name, value)
    assert epochs(make(folder, 1)) == epochs(make(folder, 1, world_size=1))[steps]


def test_tasks_of_srun_without_a_process_group_must_say_whether_they_share_the_data(folder, monkeypatch):
    whole = epochs(make(folder, 1))
    monkeypatch.setenv("SLURM_PROCID", "1")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    loader = make(folder, 1)
    assert len(loader) == 11, "a process group may yet be set up"
    with pytest.raises(SettingError, match="pass rank=1, world_size=2.*world_size=1"):
        next(iter(loader))
    assert epochs(make(folder, 1, rank=1, world_size=2)) == whole[1::2]
    assert epochs(make(folder, 1, world_size=1)) == whole


def test_state_that_is_loaded_after_iter_still_counts(folder):
    loader = make(folder)
    batches = iter(loader)
    loader.load_state_dict(after(make(folder), 2))
    assert list(map(rows, batches)) == epochs(make(folder))[2:]


def test_set_epoch_moves_forward_only(folder):
    loader, expected = make(folder), epochs(make(folder), 4)
    loader.load_state_dict(after(make(folder), 6))
    for stale in (0, 1):
        loader.sampler.set_epoch(stale)
    assert epochs(loader) == expected[6:8]
    loader.sampler.set_epoch(3)
    assert epochs(loader) == expected[12:]


def test_a_moved_folder_is_accepted_and_a_changed_one_is_not(folder, tmp_path):
    state, moved = after(make(folder), 1), shutil.copytree(folder, tmp_path / "moved")
    loader = make(moved)
    loader.load_state_dict(state)
    assert epochs(loader) == epochs(make(folder))[1:]
    (moved / "000.jpg").rename(moved / "000.jpeg")
    with pytest.raises(StateError, match="dataset was"):
        make(moved).load_state_dict(state)


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"batch_size": 5}, "global batch was 6 and is now 5"),
        ({"image_size": 8}, "image_size"),
        ({"crop": Crop()}, "crop"),
        ({"shuffle": False}, "shuffle"),
        ({"tokenizer": DATA / "yttm.model"}, "tokenizer"),
    ],
)
def test_changed_settings_are_named(folder, changes, words):
    with pytest.raises(StateError, match=words):
        make(folder, **changes).load_state_dict(make(folder).state_dict())


@pytest.mark.parametrize(
    "damage",
    [{"version": 4}, {"step": 4}, {"epoch": "1"}, {"seed": None}, {"fingerprint": 1}],
)
def test_damaged_state_is_refused(folder, damage):
    loader = make(folder)
    with pytest.raises(StateError, match=next(iter(damage))):
        loader.load_state_dict({**loader.state_dict(), **damage})


def test_stored_version_1_state_continues_with_the_same_samples(folder):
    stored = json.loads((DATA / "state-v1.json").read_text())
    loader = make(folder)
    loader.load_state_dict(stored["state"])
    assert next(iter(loader))["caption"] == stored["next_captions"]
