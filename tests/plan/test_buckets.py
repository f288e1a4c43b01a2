"""Aspect buckets: their sizes, who goes where, and the steps that they make."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from loaders import Buckets, Crop, GeneratedData, Loader, Packs, Source, Split
from loaders.errors import DatasetError, SettingError
from loaders.images.crop import Box, Size
from loaders.images.render import Target, render_pixels
from tests.helpers import (
    LENIENT,
    channels_last,
    encoded,
    epochs,
    picture,
    psnr,
    ruler,
    valid_rows,
    write_files,
    write_shapes,
)

SQUARE, WIDE, TALL = (32, 32), (24, 40), (48, 16)
SIZES = [(64, 64)] * 9 + [(48, 80)] * 6 + [(90, 30)]


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("shapes"), SIZES)


def make(folder, batch_size=4, **settings):
    return Loader(folder, batch_size, **{"buckets": [SQUARE, WIDE, TALL], "dtype": "uint8", **settings})


def one_ruler(folder, height, width):
    return write_files(folder, {"a.png": encoded(ruler(height, width), "PNG"), "a.txt": "a ruler"})


def test_the_usual_sizes_are_generated():
    assert {(512, 512), (448, 576), (576, 448), (384, 640), (256, 1024)} <= set(Buckets().generate(512**2))
    assert {(1024, 1024), (896, 1152), (832, 1216), (768, 1344), (640, 1536)} <= set(Buckets().generate(1024**2))


@given(st.integers(1, 4096), st.floats(1, 8))
@example(3, 5.0)
def test_any_resolution_has_buckets_of_about_its_area(side, max_ratio):
    sizes = Buckets(max_ratio=max_ratio).generate(side**2)
    assert sorted((width, height) for height, width in sizes) == sizes
    assert sizes
    least = 5 if side == 3 else 0.6 * side**2  # Whole pixels allow only 1 x 5 there.
    for height, width in sizes:
        assert least <= height * width <= side**2
        assert height / width <= max_ratio


@given(st.lists(st.tuples(st.integers(1, 3000), st.integers(1, 3000)), min_size=1, max_size=20))
def test_without_enlarging_every_bucket_is_covered_and_few_images_are_lost(images):
    images = np.array(images)
    places, sizes = Buckets(resolutions=(512, 1024), enlarge=False).assign(images, 0)
    assert (images[places] >= sizes).all()
    assert not (sizes % 64).any()
    assert set(places) == set(np.flatnonzero(images.min(axis=1) >= 64))


def test_samples_counts_each_once_after_the_split(shapes):
    assert make(Source(shapes, repeats=3), rank=0, world_size=2).samples == 16
    parts = [make(shapes, split=Split(part, 0.4)) for part in ("train", "validation")]
    assert [part.samples for part in parts] == [sum(len(batch["key"]) for batch in part) for part in parts] != [16, 16]


def test_each_step_is_one_bucket_and_each_image_comes_once(shapes):
    loader = make(shapes)
    assert loader.buckets == {SQUARE: 9, WIDE: 6, TALL: 1}
    assert len(loader) == 6
    seen = {key: tuple(batch["image"].shape[2:]) for batch in loader for key in batch["key"]}
    assert [seen[key] for key in sorted(seen)] == [SQUARE] * 9 + [WIDE] * 6 + [TALL]
    assert loader.stats.samples == 16


def test_buckets_are_interleaved_afresh(shapes):
    loader = make(shapes, 1)
    orders = {tuple(batch["image"].shape[2] for batch in loader) for _ in range(5)}
    assert len(orders) == 5
    assert all(np.count_nonzero(np.diff(order)) > 2 for order in orders)


def test_without_shuffling_steps_follow_their_first_files(tmp_path):
    loader = make(write_shapes(tmp_path, [WIDE, SQUARE, WIDE, WIDE, SQUARE]), 2, shuffle=False)
    assert [[int(key[:3]) for key in batch["key"]] for batch in loader] == [[0, 2], [1, 4], [3]]


def test_ranks_share_each_steps_shape_and_mark_the_filler(shapes):
    ranks = [list(make(shapes, 2, rank=rank, world_size=3)) for rank in range(3)]
    for step in zip(*ranks):
        assert len({batch["image"].shape for batch in step}) == 1
        assert len(step[0]["key"]) == 2
    keys = [key for steps in ranks for batch in steps for key, valid in zip(batch["key"], batch["valid"]) if valid]
    assert sorted(keys) == [f"{n:03d}.jpg" for n in range(16)]


def test_drop_last_rotates_leftovers_and_reports_starved_buckets(shapes, caplog):
    loader = make(shapes, drop_last=True)
    assert len(loader) == 3
    assert [path for path, _ in loader.skipped] == ["015.jpg"]
    assert {row["key"] for row in valid_rows(epochs(loader, 8))} == {f"{n:03d}.jpg" for n in range(15)}
    assert caplog.text.count("no epoch holds 1 (its bucket does not fill one step") == 1
    with pytest.raises(SettingError, match="largest bucket has 9"):
        make(shapes, 10, drop_last=True)


def test_pixels_match_pillows_centre_crop(tmp_path):
    source = picture(200, 100, grain=20)
    write_files(tmp_path, {"a.png": encoded(source, "PNG"), "a.txt": "a"})
    for interpolation in ("bilinear", "bicubic"):
        (batch,) = make(tmp_path, crop=Crop(interpolation=interpolation))
        expected = source.crop((16, 0, 183, 100)).resize((40, 24), Image.Resampling[interpolation.upper()])
        assert psnr(channels_last(batch["image"][0]), expected) > 48


@pytest.mark.parametrize("top, left", [(0.5, 0), (1.5, 2.5), (0, 0.25)])
def test_fractional_crops_near_an_edge_do_not_shift(routines, top, left):
    source = picture(160, 80, grain=3)
    resized = np.dstack(
        render_pixels(np.array(source), Box(top, left, 75, 150), Target.fresh(Size(32, 64)), "bilinear")
    )
    assert psnr(resized, source.resize((64, 32), Image.Resampling.BILINEAR, (left, top, left + 150, top + 75))) > 43


def test_several_resolutions(tmp_path):
    write_shapes(tmp_path, [(100, 100), (40, 40), (20, 28), (3, 40)])

    def sizes(**options):
        loader = make(tmp_path, buckets=Buckets(resolutions=[32, 64], step=8, **options))
        return sorted((row["key"][2], *row["target_size"]) for row in valid_rows(epochs(loader))), loader.skipped

    assert Counter(number for number, _, _ in sizes()[0]) == dict.fromkeys("0123", 2)
    unenlarged, skipped = sizes(enlarge=False)
    assert unenlarged == [("0", 32, 32), ("0", 64, 64), ("1", 32, 32), ("2", 16, 24)]
    assert [(path, "too small" in reason) for path, reason in skipped] == [("003.jpg", True)]


def test_a_list_with_several_areas_chooses_by_shape_then_area(tmp_path):
    write_shapes(tmp_path, [(20, 20), (60, 60), (30, 60)])
    sizes = [(16, 16), (64, 64), (32, 64)]
    assert make(tmp_path, buckets=sizes).buckets == dict.fromkeys(sizes, 1)
    assert make(tmp_path, buckets=Buckets(sizes, enlarge=False)).buckets == {(16, 16): 3}


def test_random_crops_do_not_enlarge_when_asked_not_to(tmp_path):
    def narrowest(enlarge):
        loader = make(
            one_ruler(tmp_path, 40, 40), buckets=Buckets([SQUARE], enlarge=enlarge), crop=Crop(scale=(0.1, 1))
        )
        return min(np.ptp(batch["image"][0, 1].numpy()) for _ in range(30) for batch in loader) / 255 * 40

    assert narrowest(enlarge=False) > 30.5
    assert narrowest(enlarge=True) < 20


@pytest.mark.parametrize("crop", [Crop(flip=0.5), Crop(jitter=9, flip=0.5), Crop(scale=(0.2, 0.5), flip=0.5)])
def test_conditioning_says_where_the_pixels_came_from(tmp_path, crop):
    loader, mirrored = make(one_ruler(tmp_path, 120, 250), buckets=[(48, 64)], crop=crop), set()
    for _ in range(20):
        (batch,) = loader
        assert batch["original_size"].tolist() == [[120, 250]]
        assert batch["target_size"].tolist() == [[48, 64]]
        down, across = batch["image"][0, 0, :, 0].numpy() / 255, batch["image"][0, 1, 0].numpy() / 255
        mirrored.add(bool(across[0] > across[-1]))
        across = 1 - across if across[0] > across[-1] else across
        # Each ramp is (offset + pixel + 0.5) / the resized picture's side.
        fits = [np.polyfit(np.arange(len(ramp)) + 0.5, ramp, 1) for ramp in (down, across)]
        assert batch["crop_offset"][0].tolist() == pytest.approx([start / slope for slope, start in fits], abs=1.2)
    assert mirrored == {False, True}


def test_jitter_moves_both_ways_from_the_centre_within_the_room(tmp_path):
    def offsets(**crop):
        loader = make(one_ruler(tmp_path, 32, 52), buckets=[SQUARE], crop=Crop(**crop))
        return {tuple(row["crop_offset"]) for row in valid_rows(epochs(loader, 150))}

    assert offsets(jitter=2) == {(0, left) for left in range(8, 13)}
    assert offsets(jitter=500) == offsets(random=True) == {(0, left) for left in range(21)}


def test_a_transform_fits_each_bucket_and_gives_no_conditioning(shapes):
    batches = list(make(shapes, transform=lambda image: image.rotate(10)))
    assert {tuple(batch["image"].shape[2:]) for batch in batches} == {SQUARE, WIDE, TALL}
    assert not any("crop_offset" in batch for batch in batches)


def test_substitutes_come_from_the_same_bucket_while_it_has_any(tmp_path, shapes):
    loader = make(write_shapes(tmp_path, SIZES, damaged={0, 1, 9, 15}))
    for before, after in zip(*[valid_rows(epochs(each, 3)) for each in (make(shapes), loader)]):
        planned, got = int(before["key"][:3]), int(after["key"][:3])
        assert before["target_size"] == after["target_size"]
        assert after["original_size"] == list(SIZES[got])
        assert (before == after) == (planned not in {0, 1, 9, 15})
        assert SIZES[got] == (SIZES[0] if planned == 15 else SIZES[planned])
    assert len(loader.damaged) == 4


def test_files_without_a_header_are_reported_at_the_start(tmp_path, caplog):
    write_files(write_shapes(tmp_path, SIZES[:3]), {"001.jpg": "", "002.jpg": "<html>"})
    loader = make(tmp_path, errors=LENIENT)
    assert loader.buckets == {SQUARE: 1}
    assert "skipping '002.jpg': unreadable header" in caplog.text
    assert dict(loader.skipped)["001.jpg"] == "unreadable header: the file is empty"
    with pytest.raises(DatasetError, match="no sample of .* can be used.*000.jpg: unreadable header"):
        make(write_files(tmp_path, {"000.jpg": ""}))


def test_batches_of_different_buckets_are_never_overwritten(shapes):
    settings = {"buckets": [(128, 128), (96, 160), (192, 64)], "dtype": "float32"}
    expected = [batch["image"][-1].clone() for batch in make(shapes, 2, **settings)]
    kept = [batch["image"][-1] for batch in make(shapes, 2, **settings)]
    assert all(map(torch.equal, kept, expected))


@pytest.mark.parametrize("settings", [{"buckets": True}, {"buckets": [WIDE, TALL]}, {"packs": Packs(pixels=10**6)}])
def test_an_ipu_refuses_varying_shapes_before_reading_anything(poptorch, settings):
    with pytest.raises(SettingError, match="IPU compiles for one shape.* out and set"):
        Loader("no such folder", 2, device="ipu", **settings)


def test_an_ipu_takes_a_single_bucket(poptorch, shapes):
    assert {batch["image"].shape for batch in make(shapes, 5, buckets=[WIDE], device="ipu")} == {(5, 3, *WIDE)}


@pytest.mark.parametrize(
    "build, words",
    [
        (lambda folder: make(folder, buckets=[512, 768]), "Buckets\\(resolutions"),
        (lambda folder: make(folder, buckets=[]), "at least one entry"),
        (lambda folder: make(folder, buckets="yes"), "buckets must be"),
        (lambda folder: make(folder, buckets=[(0, 8)]), "at least 1"),
        (lambda folder: make(folder, buckets=Buckets(step=512)), "more than the resolution"),
        (lambda folder: make(GeneratedData()), "one shape"),
        (lambda folder: Buckets([SQUARE], resolutions=[64]), "complete list"),
        (lambda folder: Buckets(enlarge="no"), "True or False"),
        (lambda folder: Crop(jitter=4, stretch=True), "only one"),
        (lambda folder: Crop(random=True, scale=(0.5, 1)), "cannot go with scale"),
        (lambda folder: Crop(interpolation="cubic"), "did you mean 'bicubic'"),
    ],
)
def test_bad_settings(shapes, build, words):
    with pytest.raises(SettingError, match=words):
        build(shapes)
