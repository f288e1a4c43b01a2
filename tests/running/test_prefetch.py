"""Prefetch across an epoch's end, and steps that share a task. Neither may change what is delivered."""

import copy
import itertools
import math
import pickle

import pytest
import torch

from loaders import Captions, Crop, Loader, Picture, Source
from loaders.errors import SampleError, StalledRead, StorageError
from loaders.running import prefetch, task_size
from loaders.running.builder import Builder
from tests import encoders
from tests.helpers import encoded, epochs, eventually, npy, picture, rows, write_files, write_pairs
from tests.shards import write_parquet, write_tars


def make(source, **changes):
    return Loader(source, 4, **{"image_size": 16, "tokenizer": "simple", "text_len": 3, "workers": 2, **changes})


def plain_epoch(source, epoch, **changes):
    loader = make(source, workers=0, **changes)
    loader.set_epoch(epoch)
    return epochs(loader)


@pytest.mark.parametrize("count", [3, 22])
def test_the_next_epoch_has_begun_before_it_is_asked_for(tmp_path, reads, count):
    loader = make(write_pairs(tmp_path, count))
    first = epochs(loader)
    ahead = min(count, 8)
    assert eventually(lambda: len(reads) == count + ahead)
    assert (loader.epoch, loader.state_dict()["step"], loader.stats.samples) == (1, 0, count)
    second = epochs(loader)
    assert eventually(lambda: len(reads) == 2 * count + ahead), "what was made early is used, not made again"
    assert [first, second] == [plain_epoch(tmp_path, epoch) for epoch in (0, 1)]


def test_also_when_the_last_step_is_taken_without_asking_for_more(folder, reads):
    loader = make(folder)
    for _ in range(2):
        batches = iter(loader)
        for _ in range(len(loader)):
            next(batches)
        del batches
    assert eventually(lambda: len(reads) == 44 + 8)


@pytest.mark.parametrize("write", [write_tars, write_parquet])
@pytest.mark.parametrize("changes", [{}, {"processes": True, "rank": 1, "world_size": 2}])
def test_shards_cross_too(tmp_path, write, changes):
    loader = make(write(tmp_path), **changes)
    assert [epochs(loader) for _ in range(3)] == [plain_epoch(tmp_path, epoch, **changes) for epoch in range(3)]
    assert loader._cursor._running_on


@pytest.mark.parametrize("are_old", [False, True])
@pytest.mark.parametrize("name, content", [("000.txt", "edited"), ("001.jpg", encoded(picture(50, 50, 99)))], ids="tj")
def test_a_file_that_is_edited_between_epochs_is_not_delivered_stale(tmp_path, reads, request, are_old, name, content):
    if are_old:
        request.getfixturevalue("settled")
    loader = make(write_pairs(tmp_path, 22), shuffle=False)
    epochs(loader)
    assert eventually(lambda: len(reads) == 30)
    assert eventually(lambda: loader._cursor._running_on)
    before = plain_epoch(tmp_path, 1, shuffle=False)
    write_files(tmp_path, {name: content})
    assert epochs(loader) == plain_epoch(tmp_path, 1, shuffle=False) != before


def test_nor_is_a_latent(tmp_path):
    write_files(tmp_path, {f"z/{n:02d}.npy": npy(torch.zeros(1, 2, 2).numpy()) for n in range(20)})
    loader = Loader(Source(tmp_path, latents="z"), 4, shuffle=False, workers=2)
    epochs(loader, 2)
    write_files(tmp_path, {"z/00.npy": npy(torch.ones(1, 2, 2).numpy())})
    assert next(iter(loader))["latent"].sum() == 4


class Turning:
    angle = torch.zeros(())

    def __call__(self, image):
        return image.rotate(self.angle.item())

    def caption(self, caption, record, rng):
        return f"{caption} at {self.angle.item()}"


@pytest.mark.parametrize("processes", [False, True])
@pytest.mark.parametrize("kind", ["transform", "captions"])
def test_a_function_that_is_changed_between_epochs_applies_from_the_first_step(folder, processes, kind):
    turning = Turning()
    changes = {"transform": turning} if kind == "transform" else {"captions": Captions(function=turning.caption)}
    loader = make(folder, processes=processes, **changes)
    epochs(loader)
    before = plain_epoch(folder, 1, **changes)
    turning.angle = torch.tensor(90.0)
    found = epochs(loader)
    assert found == plain_epoch(folder, 1, **changes)
    assert found != before


def test_what_was_made_early_gives_way_to_another_position_or_rank(folder, monkeypatch):
    loader = make(folder)
    epochs(loader)
    loader.set_epoch(5)
    assert epochs(loader) == plain_epoch(folder, 5)
    for copied in (pickle.loads(pickle.dumps(loader)), copy.deepcopy(loader)):
        assert epochs(copied) == plain_epoch(folder, 6)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert epochs(loader) == plain_epoch(folder, 6)


def test_a_failure_in_the_next_epoch_waits_for_it(tmp_path):
    loader = make(write_pairs(tmp_path, 22), shuffle=False)
    batches = iter(loader)
    next(batches)
    (tmp_path / "000.jpg").unlink()
    assert len(list(batches)) == 5
    with pytest.raises(StorageError, match="000.jpg"):
        next(iter(loader))


def test_nothing_is_encoded_twice_for_being_early(tmp_path):
    model = encoders.Model()
    loader = encoders.make(write_pairs(tmp_path / "set", 7), encoders.cache_of(tmp_path / "cache", model), crop=Crop())
    loader._cursor.feed.builder.begin()
    model.pictures.clear()
    epochs(loader, 4)
    assert sum(model.pictures) == 7


@pytest.fixture
def shared_steps(monkeypatch):
    """Makes every run share its tasks, and lists how many steps each job had."""
    sizes, submit = [], prefetch.Prefetch._submit
    monkeypatch.setattr(task_size, "_JOBS_IN_A_ROW", 0)
    monkeypatch.setattr(task_size, "_TASKS_IN_AN_EPOCH", 1)
    monkeypatch.setattr(task_size, "_HURRIED_AND_QUICK", task_size._Limit(3, 13, math.inf))
    monkeypatch.setattr(prefetch.Prefetch, "_submit", lambda *a: (sizes.append(len(a[1])), submit(*a))[1])
    return sizes


@pytest.mark.parametrize(
    "changes",
    [
        {"dtype": "bfloat16", "crop": Crop(flip=0.5), "captions": Captions(dropout=0.3)},
        {"buckets": [(8, 8), (8, 12)], "rank": 0, "world_size": 2},
        {"processes": True},
    ],
)
def test_steps_that_share_a_task_are_the_same_and_are_counted_one_by_one(tmp_path, settled, shared_steps, changes):
    def run(workers):
        loader = make(tmp_path / "set", workers=workers, cache=tmp_path / "cache", **changes)
        loader.prepare()
        counts = ("samples", "cached", "replaced", "truncated")
        return [(rows(each), [getattr(loader.stats, name) for name in counts]) for _ in range(3) for each in loader]

    write_pairs(tmp_path / "set", 45, damaged={7, 30})
    run(0)  # `prepare` leaves out substitutes from other buckets.
    assert run(2) == run(0)
    assert max(shared_steps) > 1


def test_each_of_them_owns_its_tensors(tmp_path, shared_steps):
    batches = list(make(write_pairs(tmp_path, 60)))
    versions = [batch["image"]._version for batch in batches]
    batches[8]["image"].zero_()
    assert [
        n for n, batch in enumerate(batches) if batch["image"]._version != versions[n] or not batch["image"].any()
    ] == [8]
    assert {batch["image"].untyped_storage().nbytes() for batch in batches} == {4 * 3 * 16 * 16 * 4}
    assert max(shared_steps) == 3


@pytest.mark.parametrize("step", [8, 9, 10])
def test_an_error_among_them_comes_at_its_own_step(tmp_path, shared_steps, monkeypatch, step):
    monkeypatch.setattr("loaders.storage.files.RETRY_DELAYS", ())
    loader = make(write_pairs(tmp_path, 60), shuffle=False)
    (tmp_path / f"{4 * step + 1:03d}.jpg").unlink()
    with pytest.raises(StorageError, match="No such file"):
        list(loader)
    assert loader.state_dict()["step"] == step
    assert max(shared_steps) == 3


def test_an_error_that_comes_only_once_among_them_is_still_raised(tmp_path, shared_steps):
    calls = itertools.count()

    def failing_once(caption, record, rng):
        if record["name"] == 33 and next(calls) == 0:
            raise OSError("the disk hiccuped")
        return caption

    write_pairs(tmp_path, 60)
    records = [{"image": str(tmp_path / f"{n:03d}.jpg"), "caption": "a", "name": n} for n in range(60)]
    loader = make(Source(records, columns=["name"]), shuffle=False, captions=Captions(function=failing_once))
    with pytest.raises(SampleError, match="033.jpg: OSError: the disk hiccuped"):
        list(loader)
    assert max(shared_steps) == 3


def test_a_stalled_read_among_them_is_not_waited_for_again(tmp_path, shared_steps, monkeypatch):
    tries = []
    fill = Builder.fill

    def stalling(builder, slots, arrays):
        if 33 in slots.samples:
            tries.append(len(slots))
            raise StalledRead("it has stalled")
        return fill(builder, slots, arrays)

    monkeypatch.setattr(Builder, "fill", stalling)
    with pytest.raises(StorageError, match="it has stalled"):
        list(make(write_pairs(tmp_path, 60), shuffle=False))
    assert tries == [12]


def test_pictures_of_their_own_size_count_towards_a_tasks_bytes(tmp_path, monkeypatch):
    costs = []
    monkeypatch.setattr(task_size.TaskSize, "adapt", lambda _, step, cost, seconds: costs.append(cost.nbytes))
    write_pairs(tmp_path, 4)
    records = [{"image": str(path), "refs": [str(path)] * 2, "caption": "a"} for path in tmp_path.glob("*.jpg")]
    images = {"image": "image", "refs": Picture("refs", aligned=False, size=(64, 64))}
    next(iter(make(Source(records, images=images), dtype="uint8")))
    assert 0 < costs[0] - 2 * 3 * 64 * 64 < 2000
