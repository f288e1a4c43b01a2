"""What the pixel cache delivers."""

import logging
import os
import shutil
import time

import numpy as np
import pytest
import torch

from loaders import Cache, Captions, Crop, Decoding, Encoder, GeneratedData, Loader, Source, get_data
from loaders.checks import byte_count
from loaders.errors import SampleError, SettingError, StateError
from tests.helpers import (
    DATA,
    assert_resumes_at_every_step,
    channels_last,
    dalle_configs,
    encoded,
    epochs,
    exif,
    picture,
    psnr,
    ruler,
    write_files,
    write_pairs,
    write_shapes,
)

SIZES = [(90, 120), (120, 90), (100, 100), (60, 160), (210, 330), (20, 30)] * 2
SETTINGS = {"image_size": 32, "dtype": "uint8", "tokenizer": "simple", "text_len": 8, "workers": 2}


def make(source, **changes):
    return Loader(source, changes.pop("batch_size", 4), **{**SETTINGS, **changes})


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    folder = write_shapes(tmp_path_factory.mktemp("shapes"), SIZES, damaged={2})
    extra = {"turned.jpg": encoded(picture(80, 50), exif=exif(6)), "other.png": encoded(picture(70, 50), "PNG")}
    return write_files(folder, {**extra, "turned.txt": "turned", "other.txt": "other"})


@pytest.mark.parametrize("by_status", [False, True])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"dtype": "float32", "value_range": (-1, 1), "crop": Crop(flip=0.5)},
        {"dtype": "bfloat16", "image_size": (7, 5), "workers": 0},
        {"buckets": [(24, 40), (40, 24), (32, 32)], "crop": Crop(flip=0.5, interpolation="bicubic")},
        {"crop": Crop(stretch=True, flip=1), "captions": Captions(dropout=0.4, trigger="sks")},
        {"captions": Captions(shuffle_tags=True), "decoding": Decoding(background=(0, 0, 0))},
        {"captions": Captions("all"), "tokenizer": {"a": "simple", "b": "simple"}, "text_len": {"a": 3, "b": 20}},
        {"processes": True, "crop": Crop(flip=0.5)},
    ],
)
def test_a_fixed_crop_gives_the_same_bytes_as_no_cache(shapes, tmp_path, request, changes, by_status):
    if by_status:
        request.getfixturevalue("settled")
    plain = make(shapes, **changes)
    cached = make(shapes, cache=tmp_path, **changes)
    assert epochs(cached, 3) == epochs(plain, 3)
    for count in ("samples", "replaced", "truncated"):
        assert getattr(cached.stats, count) == getattr(plain.stats, count)
    assert cached.stats.cached >= 2 * 14
    assert cached.damaged == plain.damaged != {}
    again = make(shapes, cache=tmp_path, **changes)
    assert epochs(again) == epochs(make(shapes, **changes))
    assert again.stats.kept == 0


def test_nothing_is_decoded_twice_or_even_read(folder, tmp_path, settled, decodes, reads, routines):
    epochs(make(folder, cache=tmp_path))
    assert len(decodes) == 22
    reads.clear()
    other = make(folder, cache=tmp_path, dtype="float16", seed=5, crop=Crop(flip=0.5), batch_size=3)
    epochs(other, 2)
    assert len(decodes) == 22
    assert other.stats.cached == 44
    assert not reads


def test_pairs_and_masks(tmp_path, settled):
    for n in range(5):
        files = {f"{name}/{n}.png": encoded(picture(50, 40, n + seed), "PNG") for seed, name in enumerate("abm")}
        write_files(tmp_path / "set", {**files, f"a/{n}.txt": f"pair {n}"})
    source = Source(tmp_path / "set", images=["a", "b"], masks="m")
    settings = {"image_size": (9, 7), "dtype": "float32", "crop": Crop(flip=0.5)}
    cached = make(source, cache=tmp_path / "cache", **settings)
    plain = make(source, **settings)
    assert epochs(cached, 3) == epochs(plain, 3)
    time.sleep(0.02)
    write_files(tmp_path / "set", {"m/3.png": encoded(picture(50, 40, 99), "PNG")})
    assert epochs(cached) == epochs(plain)
    assert cached.stats.kept == 6
    varied = make(source, cache=tmp_path / "cache", image_size=16, crop=Crop(scale=(0.5, 1)))
    assert next(iter(varied))["mask"].shape == (4, 1, 16, 16)


@pytest.mark.parametrize("same_loader", [False, True])
def test_edits_are_never_served_stale_and_only_they_are_rebuilt(tmp_path, settled, decodes, same_loader):
    data = tmp_path / "set"
    write_files(data, {f"{n}.bmp": encoded(picture(40, 40, n), "BMP") for n in range(8)})
    write_files(data, {f"{n}.txt": f"old {n}" for n in range(8)})
    loader = make(data, cache=tmp_path / "cache")
    epochs(loader, 3)
    time.sleep(0.02)
    for name, content in {"3.bmp": encoded(picture(40, 40, 99), "BMP"), "5.txt": b"new 5"}.items():
        before = os.stat(data / name)  # the same size, inode and modification time
        (data / name).write_bytes(content)
        os.utime(data / name, ns=(before.st_atime_ns, before.st_mtime_ns))
    if not same_loader:
        loader = make(data, cache=tmp_path / "cache")
        loader.set_epoch(3)
    decodes.clear()
    found = epochs(loader, 2)
    assert len(decodes) == 1
    plain = make(data)
    plain.set_epoch(3)
    assert found == epochs(plain, 2)
    assert "new 5" in [row["caption"] for step in found for row in step]


def test_a_file_that_has_only_just_changed_is_judged_by_its_content(tmp_path, monkeypatch, no_kernel):
    data = write_pairs(tmp_path / "set", 1)
    frozen = os.stat(data / "000.jpg")  # as on a file system whose clock has not ticked
    stat = os.stat
    monkeypatch.setattr(os, "stat", lambda path, **more: frozen if str(path)[-4:] == ".jpg" else stat(path, **more))
    loader = make(data, cache=tmp_path / "cache")
    before = epochs(loader, 2)[0][0]["image"]
    write_files(data, {"000.jpg": encoded(picture(40, 48, 9))})
    assert epochs(loader)[0][0]["image"] == epochs(make(data))[0][0]["image"] != before


def test_a_copied_or_grown_dataset_keeps_its_entries(folder, tmp_path, settled, decodes):
    epochs(make(folder, cache=tmp_path / "cache"))
    copy = shutil.copytree(folder, tmp_path / "copy")
    write_files(copy, {"00.jpg": encoded(picture(40, 48, 77)), "00.txt": "new"})
    decodes.clear()
    found = epochs(make(copy, cache=tmp_path / "cache"), 2)
    assert len(decodes) == 1
    assert found == epochs(make(copy), 2)


def test_other_settings_and_datasets_share_a_folder_but_no_entries(shapes, folder, tmp_path, settled):
    changes = [{}, {"image_size": 16}, {"crop": Crop(stretch=True)}, {"crop": Crop(interpolation="bicubic")}]
    for source in (shapes, folder):  # their files have the same names
        for each in changes:
            loader = make(source, cache=tmp_path, workers=0, **each)
            assert epochs(loader) == epochs(make(source, **each))
            assert loader.stats.kept >= 13


@pytest.mark.parametrize(
    "crop",
    [
        Crop(scale=(0.3, 1), ratio=(0.75, 1.33), flip=0.5),
        Crop(scale=(0, 1)),
        Crop(jitter=9, flip=0.5),
        Crop(random=True),
    ],
)
def test_crops_that_vary_come_from_a_larger_copy(tmp_path, settled, decodes, crop):
    sizes = [(300, 400), (400, 300), (333, 333), (40, 90)]
    for n, size in enumerate(sizes):
        write_files(tmp_path / "set", {f"{n}.png": encoded(ruler(*size), "PNG"), f"{n}.txt": "a ruler"})
    settings = {"crop": crop, "image_size": (48, 64)}
    cached = make(tmp_path / "set", cache=tmp_path / "cache", **settings)
    found = [batch for _ in range(6) for batch in cached]
    assert len(decodes) == len(sizes)
    plain = make(tmp_path / "set", **settings)
    for ours, exact in zip(found, [batch for _ in range(6) for batch in plain]):
        assert torch.equal(ours["crop_offset"], exact["crop_offset"])
        assert ours["key"] == exact["key"]
        assert min(psnr(*map(channels_last, pair)) for pair in zip(ours["image"], exact["image"])) > 40
    nothing_fits = make(tmp_path / "set", cache=Cache(tmp_path / "none", 0), **settings)
    assert epochs(nothing_fits, 2) == epochs(make(tmp_path / "set", cache=tmp_path / "cache", **settings), 2)
    with pytest.raises(StateError, match="crops from cached copies"):
        plain.load_state_dict(cached.state_dict())


def test_a_mixs_copies_are_never_taken_for_finished_pixels(tmp_path):
    data = write_shapes(tmp_path / "set", [(64, 64)] * 4)
    epochs(make([data, Source(data, crop=Crop(random=True))], cache=tmp_path / "cache"))
    assert epochs(make(data, cache=tmp_path / "cache")) == epochs(make(data))


def test_the_copy_is_no_larger_than_the_smallest_crop_needs(tmp_path):
    write_shapes(tmp_path / "set", [(800, 800)])
    make(tmp_path / "set", cache=tmp_path / "cache", crop=Crop(scale=(0.25, 1))).prepare()
    assert [path.stat().st_size for path in (tmp_path / "cache").glob("*.data")] == [64 * 64 * 3]


def test_state_moves_between_cached_and_uncached_loaders(folder, tmp_path, settled):
    assert_resumes_at_every_step(make(folder, batch_size=8), lambda: make(folder, batch_size=8, cache=tmp_path), 2)


def test_a_caption_that_is_too_long_still_stops_the_run(folder, tmp_path, settled):
    make(folder, cache=tmp_path).prepare()
    with pytest.raises(SampleError, match=r"\.txt: the caption .* is too long"):
        epochs(make(folder, cache=tmp_path, text_len=2, captions=Captions(truncate=False)))


def test_get_data_shares_the_loaders_entries(folder, tmp_path, decodes):
    make(folder, cache=tmp_path).prepare()
    found = epochs(get_data(dalle_configs(folder, cache=str(tmp_path), cache_budget="1MB"), None, 32), 2)
    assert len(decodes) == 22
    assert found == epochs(get_data(dalle_configs(folder), None, 32), 2)


@pytest.mark.posix
def test_poptorchs_fetcher_fills_and_uses_it(folder, tmp_path, poptorch):
    loader = get_data(dalle_configs(folder, cache=tmp_path), poptorch.Options(), 32, async_dataloader=True)
    try:
        assert epochs(loader, 3) == epochs(get_data(dalle_configs(folder), None, 32), 3)
    finally:
        loader.terminate()
    assert loader.stats.cached >= 22
    assert make(folder, cache=tmp_path).prepare().reused == 22


def test_the_size_is_stated_when_it_opens_and_is_a_warning_only_if_it_does_not_fit(folder, tmp_path, caplog):
    loader = make(folder, cache=Cache(tmp_path / "small", "50kB"), image_size=64)
    assert not list(tmp_path.iterdir())
    epochs(loader)
    assert "needs about 273kB" in caplog.text
    assert "room for about 18%" in caplog.text
    caplog.clear()
    make(folder, cache=tmp_path / "large", image_size=64).prepare()
    assert sum(path.stat().st_size for path in (tmp_path / "large").iterdir()) == pytest.approx(273_200, rel=0.01)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def stored_sample(version, folder):
    """Copies a small dataset, and its cache in this version of the format, into the folder."""
    shutil.copytree(DATA / "cache-v1" / "set", folder / "set")
    shutil.copytree(DATA / f"cache-v{version}" / "cache", folder / "cache")
    return folder


def test_version_1_is_served_beside_new_entries_and_its_data_is_left_alone(tmp_path, decodes, settled, routines):
    stored = stored_sample(1, tmp_path)
    write_files(stored / "set", {"c.png": encoded(picture(30, 20), "PNG"), "c.txt": "new"})
    (data,) = [path for path in (stored / "cache").glob("pixels*.data") if path.stat().st_size == 4096 + 3 * 8 * 8]
    spoilt = b"\x01" + data.read_bytes()[1:]
    data.write_bytes(spoilt)
    expected = epochs(make(stored / "set", image_size=8), 2)
    decodes.clear()
    for _ in range(2):
        assert epochs(make(stored / "set", image_size=8, cache=stored / "cache", workers=0), 2) == expected
        assert len(decodes) == 2
        assert data.read_bytes() == spoilt


def test_stored_results_of_version_2_need_no_encoder(tmp_path, routines):
    stored = stored_sample(2, tmp_path)
    cache = Cache(stored / "cache", None, Encoder(None, "corner"), Encoder(None, "length"))
    (batch,) = Loader(stored / "set", 2, image_size=8, dtype="uint8", shuffle=False, cache=cache)
    assert batch["latent"].tolist() == [[200, 100, 50], [10, 20, 30]]
    assert batch["embedding"].tolist() == [6, 9]


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_cache_opens_whole(tmp_path, decodes, version, routines):
    stored = stored_sample(version, tmp_path)
    for crop in (Crop(), Crop(scale=(0.5, 1))):
        loader = Loader(
            stored / "set", 2, image_size=8, dtype="uint8", shuffle=False, crop=crop, cache=stored / "cache"
        )
        (batch,) = loader
        assert not decodes
        assert batch["original_size"].tolist() == [[20, 30], [30, 20]]
        assert np.array_equal(batch["image"].amin((2, 3)), [[200, 100, 50], [10, 20, 30]])


@pytest.mark.parametrize(
    "build, words",
    [
        (lambda data, cache: make(data, cache=cache, transform=lambda image: image), "transform"),
        (lambda data, cache: make(data, cache=data / "000.jpg"), "000.jpg as a cache folder: it is a file"),
        (lambda data, cache: make(data, cache=True), "path of a folder"),
        (lambda data, cache: make(GeneratedData(), cache=cache), "no files"),
        (lambda data, cache: make(data).prepare(), "has none"),
        (lambda data, cache: Cache(cache, "lots"), "200GB"),
        (lambda data, cache: Cache(cache, -1), "200GB"),
        (lambda data, cache: Cache(cache, pixels=False), "keep nothing"),
    ],
)
def test_what_cannot_be_cached_is_refused(folder, tmp_path, build, words):
    with pytest.raises(SettingError, match=words):
        build(folder, tmp_path)


def test_sizes_are_read_as_people_write_them():
    written = (12, 2e9, "200GB", "1.5 TiB", "3m", "10kb")
    assert [byte_count("size", each) for each in written] == [12, 2e9, 200e9, 1.5 * 2**40, 3e6, 1e4]
