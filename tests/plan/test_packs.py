"""Packs, in which small pictures come in larger batches."""

import json

import pytest

from loaders import Buckets, Crop, Loader, Packs, Split
from loaders.errors import DatasetError, SettingError
from tests.helpers import assert_resumes_at_every_step, epochs, valid_rows, write_files, write_shapes

SMALL, LARGE, WIDE = (16, 16), (32, 32), (16, 32)
SIZES = [SMALL] * 11 + [LARGE] * 5 + [WIDE] * 4
LISTED = [[11, 12], [0, 1, 2, 3], [16], [4, 5], [13, 14, 15], [6, 7, 8, 9, 10], [17, 18, 19]]


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("shapes"), SIZES)


def make(folder, packs, batch_size=1, **settings):
    usual = {"buckets": [SMALL, LARGE, WIDE], "crop": Crop(flip=0.5)}
    return Loader(folder, batch_size, packs=packs, **{**usual, **settings})


def numbers(loader):
    return [[int(key[:3]) for key in batch["key"]] for batch in loader]


@pytest.mark.parametrize("packs", [Packs(pixels=2100), Packs(tokens=8), Packs(tokens=35, patch=8)])
def test_small_images_come_in_larger_batches(shapes, packs):
    found = sorted((*batch["image"].shape[2:], len(batch["key"])) for batch in make(shapes, packs))
    assert found == [(*SMALL, 3), (*SMALL, 8), (*WIDE, 4), (*LARGE, 1), (*LARGE, 2), (*LARGE, 2)]


@pytest.mark.parametrize("packs", [Packs(pixels=2048), Packs(LISTED)], ids=["budget", "listed"])
@pytest.mark.parametrize("world_size", [2, 3, 6])
def test_ranks_take_equal_steps_that_join_up(shapes, packs, world_size):
    ranks = [epochs(make(shapes, packs, 6 // world_size, rank=r, world_size=world_size), 2) for r in range(world_size)]
    assert len({len(steps) for steps in ranks}) == 1
    assert all(step for steps in ranks for step in steps)
    assert [valid_rows(parts) for parts in zip(*ranks)] == epochs(make(shapes, packs, 6), 2)


def test_no_rank_exceeds_the_budget(shapes):
    for rank in range(3):
        pixels = [batch["image"][:, 0].numel() for batch in make(shapes, Packs(pixels=1500), rank=rank, world_size=3)]
        assert len(pixels) == 4
        assert max(pixels) <= 1500


@pytest.mark.parametrize("packs", [Packs(pixels=2048), Packs(LISTED)], ids=["budget", "listed"])
def test_restoring_at_every_step(tmp_path, packs):
    write_shapes(tmp_path, SIZES, damaged={3, 12})
    assert_resumes_at_every_step(make(tmp_path, packs, seed=2), lambda: make(tmp_path, packs, workers=3), 2)


def test_listed_batches_arrive_as_listed(shapes, tmp_path):
    by_key = [[f"{n:03d}.jpg" for n in pack] for pack in LISTED]
    write_files(tmp_path, {"packs.json": "\ufeff" + json.dumps(LISTED, indent=1)})
    for batches in (LISTED, by_key, tmp_path / "packs.json"):
        assert numbers(make(shapes, Packs(batches), shuffle=False)) == LISTED
    loader = make(shapes, Packs(LISTED))
    first, second = numbers(loader), numbers(loader)
    assert first != second
    assert sorted(first) == sorted(second) == sorted(LISTED)


def test_listed_batches_without_buckets_take_the_image_size(shapes):
    loader = make(shapes, Packs([[0, 12, 19], [3]]), buckets=False, image_size=8, shuffle=False)
    assert [batch["image"].shape for batch in loader] == [(3, 3, 8, 8), (1, 3, 8, 8)]


def test_what_a_list_leaves_out_or_mixes_is_reported(tmp_path, caplog):
    write_files(write_shapes(tmp_path, [SMALL, SMALL, SMALL, WIDE, SMALL]), {"001.jpg": ""})
    loader = make(tmp_path, Packs([[0, 1, 2, 3], [1]]))
    assert numbers(loader) == [[0, 2, 3]]
    assert loader.buckets == {SMALL: 3}
    assert {path: reason[:10] for path, reason in loader.skipped} == {"001.jpg": "unreadable", "004.jpg": "in no list"}
    assert "such as 003.jpg lose much to the crop" in caplog.text


@pytest.mark.parametrize(
    "batches, words",
    [
        ([[0], [20]], "batch 1: 20 is no sample number from 0 to 19"),
        ([[-1]], "-1 is no sample"),
        ([[1.0]], "1.0 is no sample"),
        ([[0], []], "batch 1: must be a list"),
        ([0, 1], "batch 0: must be a list"),
        ([], "list of batches"),
        ([["cat.jpg"]], "0 samples have the key 'cat.jpg'"),
        ("nowhere.json", "nowhere.json does not exist"),
    ],
)
def test_bad_lists(shapes, batches, words):
    with pytest.raises(DatasetError, match=words):
        make(shapes, Packs(batches))


@pytest.mark.parametrize(
    "build, words",
    [
        (lambda folder: Packs(), "exactly one"),
        (lambda folder: Packs(pixels=0), "at least 1"),
        (lambda folder: make(folder, 4096), "loaders.Packs"),
        (lambda folder: make(folder, Packs(tokens=3)), "32 x 32 sample takes 4 tokens, but Packs.tokens is 3"),
        (lambda folder: make(folder, Packs(LISTED), split=Split("train")), "no split"),
        (lambda folder: make([folder, folder], Packs(LISTED)), "one source"),
        (lambda folder: make(folder, Packs(LISTED), buckets=Buckets(resolutions=[16, 32])), "one resolution"),
    ],
)
def test_bad_settings(shapes, build, words):
    with pytest.raises(SettingError, match=words):
        build(shapes)
