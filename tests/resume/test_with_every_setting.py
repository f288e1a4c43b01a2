"""Resuming with buckets, a mix, random crops, caption rules and damaged files all at once."""

import dataclasses
import json
import shutil

import pytest

from loaders import Buckets, Captions, Crop, Packs, Source, Split
from loaders.errors import SettingError, StateError
from tests.everything import everything, write_everything
from tests.helpers import (
    DATA,
    assert_resumes_at_every_step,
    clip,
    encoded,
    epochs,
    picture,
    state_details,
    take,
    valid_rows,
    write_files,
)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_everything(tmp_path_factory.mktemp("everything"))


def after(loader, steps):
    take(loader, steps)
    return json.loads(json.dumps(loader.state_dict()))


def test_everything_is_really_on(data):
    loader = everything(data)
    rows = valid_rows(epochs(loader, 3))
    for entry, variety in {"target_size": 3, "source_index": 2, "caption_dropped": 2, "crop_offset": 20}.items():
        assert len({str(row[entry]) for row in rows}) >= variety
    assert len(loader.damaged) == 4
    assert len(loader.skipped) == 1
    assert len(loader) > 4


@pytest.mark.parametrize("drop_last", [False, True])
def test_restoring_at_every_step_of_three_epochs(data, drop_last):
    assert_resumes_at_every_step(
        everything(data, seed=9, drop_last=drop_last), lambda: everything(data, workers=3, drop_last=drop_last)
    )


def test_any_worker_count(data):
    runs = [epochs(everything(data, workers=workers), 3) for workers in (0, 1, 2, 5, 16)]
    assert runs[1:] == runs[:-1]


def test_from_1_to_3_to_2_ranks_at_every_step(data):
    unbroken = epochs(everything(data), 3)
    for first in range(len(unbroken) - 2):
        state, done = after(everything(data), first), first
        for world_size, steps in ((3, 1 + first % 2), (2, len(unbroken) - first - 1 - first % 2)):
            ranks = [everything(data, world_size, rank, workers=rank) for rank in range(world_size)]
            for loader in ranks:
                loader.load_state_dict(state)
            joined = [valid_rows(parts) for parts in zip(*[take(loader, steps) for loader in ranks])]
            assert joined == unbroken[done : done + steps]
            state, done = ranks[0].state_dict(), done + steps
            assert all(loader.state_dict() == state for loader in ranks)


def test_the_fingerprint_stays_under_1_kb_with_every_setting_long(data):
    loader = everything(
        data,
        source=[Source(data / "a", weight=n / 7, captions=Captions(trigger=f'"東京" {n}')) for n in range(1, 40)],
        buckets=Buckets([(side, side + 1) for side in range(4, 40)], enlarge=False),
        packs=Packs(tokens=10**15, patch=10**9),
        split=Split("validation", 2 / 3),
        crop=Crop(scale=(1 / 3, 2 / 3), ratio=(1 / 3, 4 / 3), flip=1 / 3, interpolation="bicubic"),
        tokenizer={str(n): clip() for n in range(40)},
        transform=lambda image: image,
        seed=2**64 - 1,
    )
    loader.set_epoch(10**9)
    state = loader.state_dict()
    assert len(json.dumps(state_details(state)["fingerprint"])) < 1000
    assert json.loads(json.dumps(state)) == state


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"buckets": False}, "buckets was .* and is now the default"),
        ({"buckets": [(16, 16), (12, 20)]}, "buckets was"),
        ({"packs": Packs(pixels=512)}, "packs was the default and is now 'pixels=512'"),
        ({"split": Split("train", 0.5)}, "split was the default and is now 'train 0.5'"),
        ({"captions": Captions(dropout=0.1)}, "captions was .*dropout=0.3.* is now 'dropout=0.1'"),
        ({"crop": Crop(jitter=3)}, "is now 'jitter=3'"),
        ({"text_len": 9}, r"text_len was \[77\] and is now \[9\]"),
    ],
)
def test_changed_settings_are_named(data, changes, words):
    with pytest.raises(StateError, match=words):
        everything(data, **changes).load_state_dict(everything(data).state_dict())


def test_changed_weights_and_changes_past_the_stored_start_are_noticed(data):
    state = everything(data).state_dict()
    sources = [Source(data / "a", weight=2), Source(data / "b", weight=2)]
    with pytest.raises(StateError, match=r"weights was \[2.0, 1.0\] and is now \[2.0, 2.0\]"):
        everything(data, source=sources).load_state_dict(state)
    long = Captions(trigger="a" * 200)
    state = everything(data, captions=long).state_dict()
    with pytest.raises(StateError, match="captions was"):
        everything(data, captions=dataclasses.replace(long, trigger="a" * 201)).load_state_dict(state)


def test_an_image_that_changes_bucket_is_noticed(data, tmp_path):
    state, copy = everything(data).state_dict(), shutil.copytree(data, tmp_path / "copy")
    everything(copy).load_state_dict(state)
    write_files(copy, {"a/000.jpg": encoded(picture(60, 36))})
    with pytest.raises(StateError, match="arrangement was"):
        everything(copy).load_state_dict(state)


@pytest.mark.parametrize("whole_epochs, steps, next_epoch", [(0, 4, 1), (2, 0, 2), (2, 1, 3)])
def test_going_on_from_the_next_epoch_after_a_change(data, whole_epochs, steps, next_epoch):
    saved = everything(data, seed=5)
    state = after(saved, whole_epochs * len(saved) + steps)
    changed, expected = everything(data, batch_size=20), everything(data, batch_size=20, seed=5)
    with pytest.raises(StateError, match='on_change="next_epoch"'):
        changed.load_state_dict(state)
    changed.load_state_dict(state, on_change="next_epoch")
    expected.set_epoch(next_epoch)
    assert epochs(changed) == epochs(expected)

    unchanged = everything(data)
    unchanged.load_state_dict(state, on_change="next_epoch")
    assert unchanged.state_dict() == state
    with pytest.raises(SettingError, match="on_change"):
        unchanged.load_state_dict(state, on_change="ignore")


def test_stored_version_1_state_continues_with_the_same_rows(data):
    stored, loader = json.loads((DATA / "state-v1-everything.json").read_text()), everything(data)
    loader.load_state_dict(stored["state"])
    entries = ("source_index", "key", "caption", "crop_offset", "target_size")
    assert [[row[entry] for entry in entries] for row in valid_rows(take(loader, 4))] == stored["next_rows"]
