"""The drop-ins for EveryDream."""

from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from loaders import EveryDreamBatch
from loaders.compat.everydream import DataLoaderMultiAspect, get_aspect_buckets
from loaders.errors import DatasetError
from tests.helpers import LENIENT, encoded, exif, picture, psnr, ruler, write_files, write_shapes

JPEG = encoded(picture(16, 16))


def make(folder, **settings):
    return EveryDreamBatch(folder, **{"repeats": 1, "conditional_dropout": 0, "resolution": 256, **settings})


def captions(dataset):
    return [dataset[i]["caption"] for i in range(len(dataset))]


def levels(item):
    return (item["image"] + 1) * 127.5


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("shapes"), [(32, 32)] * 9 + [(20, 40)] * 6 + [(80, 20)])


def test_the_bucket_table():
    assert get_aspect_buckets(300) == [[256, 256], [384, 192], [192, 384], [512, 128], [128, 512]]
    assert get_aspect_buckets(512)[:4] == [[512, 512], [576, 448], [448, 576], [640, 384]]
    counts = {side: len(get_aspect_buckets(side)) // 2 for side in range(384, 769, 64)}
    assert counts == {384: 3, 448: 3, 512: 7, 576: 6, 640: 9, 704: 12, 768: 12}
    assert get_aspect_buckets(320)[0] == [320, 320]
    assert [1152, 896] in get_aspect_buckets(1024)
    with pytest.raises(ValueError, match="at least 256"):
        get_aspect_buckets(255)


def test_items_are_channels_last_bicubic_floats(tmp_path):
    source = picture(600, 300, grain=4)
    item = make(write_files(tmp_path, {"a.png": encoded(source, "PNG")}))[0]
    assert item.keys() == {"image", "caption"}
    assert item["image"].dtype == np.float32
    assert psnr(levels(item), source.resize((384, 192), Image.Resampling.BICUBIC)) > 48
    assert item["image"].flags.c_contiguous
    assert item["image"].min() >= -1
    assert item["image"].max() <= 1


def test_the_nearest_bucket_is_by_linear_difference_and_upright(tmp_path):
    files = {"close.jpg": encoded(picture(145, 100)), "turned.jpg": encoded(picture(80, 20), exif=exif(6))}
    found = {item["caption"]: item["image"].shape for item in make(write_files(tmp_path, files))}
    assert found == {"close": (256, 256, 3), "turned": (512, 128, 3)}


def test_captions(tmp_path):
    files = dict.fromkeys(["pets/a red fox_003.JPG", "b.jpg", "c.webp", "d.jpg", "other/b.jpg"], JPEG)
    files.update({"b.txt": "\ufeffone\r\ntwo\r\n", "b.caption": "unused", "c.caption": "third", "d.txt": ""})
    assert sorted(captions(make(write_files(tmp_path, files)))) == ["", "a red fox", "b", "one\ntwo", "third"]


def test_dropout_is_one_space_and_draws_follow_torchs_seed(tmp_path):
    dataset = make(write_files(tmp_path, {"a.jpg": JPEG}), conditional_dropout=0.25, repeats=100)
    runs = []
    for _ in range(2):
        torch.manual_seed(0)
        runs.append(captions(dataset))
    assert runs[0] == runs[1]
    assert set(runs[0]) == {"a", " "}
    assert 12 < runs[0].count(" ") < 38


def test_multiply_is_fractional_and_not_inherited(tmp_path):
    names = ["twice/a", "twice/sub/b", "half/c", "half/c_2", "bad/d", "off/e"]
    factors = {"twice": "\ufeff2\r\n", "half": "0.5", "bad": "many", "off": "0"}
    write_files(tmp_path, {f"{name}.jpg": JPEG for name in names})
    write_files(tmp_path, {f"{folder}/multiply.txt": text for folder, text in factors.items()})
    with pytest.raises(DatasetError, match="bad/multiply.txt must hold one number"):
        make(tmp_path)
    (tmp_path / "bad/multiply.txt").unlink()
    assert Counter(captions(make(tmp_path, repeats=3))) == {"a": 6, "b": 3, "c": 3, "d": 3}


@pytest.mark.parametrize("workers, persistent", [(0, False), (2, False), (2, True)])
def test_every_epoch_stacks_loses_nothing_and_has_its_own_order(shapes, workers, persistent):
    def orders(dataset, **options):
        loader = DataLoader(dataset, 4, **options)
        return [[caption for batch in loader for caption in batch["caption"]] for _ in range(3)]

    found = orders(make(shapes, batch_size=4), num_workers=workers, persistent_workers=persistent)
    assert all(len(order) == 24 and len(set(order)) == 16 for order in found)
    assert len(set(map(tuple, found))) == 3
    resumed = make(shapes, batch_size=4)
    assert resumed[0]["caption"] == resumed[0]["caption"] == found[0][0]
    resumed.set_epoch(2)
    assert captions(resumed) == found[2] != captions(make(shapes, batch_size=4, seed=1))


def test_instances_are_independent(shapes, tmp_path):
    first = make(shapes)
    second = make(write_files(tmp_path, {"a.jpg": JPEG}), resolution=384, repeats=10, seed=-1)
    assert (len(first), len(second), second[-1]["image"].shape) == (16, 10, (384, 384, 3))


def left_edges(folder, height, width, **settings):
    """Returns where 60 crops begin, in the source's pixels."""
    dataset = make(write_files(folder, {"a.png": encoded(ruler(height, width), "PNG")}), **settings)
    torch.manual_seed(0)
    return np.array([levels(dataset[0])[0, 0, 1] / 255 * width for _ in range(60)])


def test_crops_and_flips_are_fresh_and_jitter_is_about_the_centre(tmp_path):
    jittered = left_edges(tmp_path, 100, 280, crop_jitter=10)
    assert 29 < jittered.min() < 34
    assert 46 < jittered.max() < 52
    anywhere = left_edges(tmp_path, 100, 140, crop_jitter=0)
    assert anywhere.min() < 4
    assert 36 < anywhere.max() < 42
    assert 7 < left_edges(tmp_path, 300, 300).max() < 11
    assert left_edges(tmp_path, 200, 200).max() < 1
    assert 15 < (left_edges(tmp_path, 200, 200, flip_p=0.5) > 190).sum() < 45


def test_damaged_files_are_named_and_training_goes_on(tmp_path, caplog):
    write_files(tmp_path, {"good.jpg": JPEG, "cut.jpg": encoded(picture(80, 40))[:-200], "junk.jpg": "junk"})
    items = list(make(tmp_path, errors=LENIENT))
    assert [item["caption"] for item in items] == ["good"] * 2
    assert len({item["image"].shape for item in items}) == 2
    assert "cut.jpg" in caplog.text
    assert "junk.jpg" in caplog.text
    with pytest.raises(DatasetError, match="found 0 images"):
        make(write_files(tmp_path / "none", {"a.txt": "a"}))


def test_the_classes_beneath_and_the_debug_crops(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    items = DataLoaderMultiAspect(shapes, batch_size=4, resolution=256).get_all_images()
    assert [item.caption for item in items] == captions(make(shapes, batch_size=4))
    assert all(list(item.hydrate().image.shape[1::-1]) == item.target_wh for item in items[::4])
    item = make(shapes, debug_level=3)[0]
    (saved,) = (tmp_path / "test" / "output").iterdir()
    assert np.abs(np.asarray(Image.open(saved)) - levels(item)).max() < 0.01


@pytest.mark.parametrize("world_size, workers", [(2, 0), (4, 0), (2, 2)])
def test_ranks_agree_on_a_new_order_in_each_epoch(shapes, monkeypatch, world_size, workers):
    alone = make(shapes, batch_size=2)
    orders = [[batch["caption"] for batch in DataLoader(alone, 2)] for _ in range(3)]
    assert orders[0] != orders[1] != orders[2]
    monkeypatch.setenv("WORLD_SIZE", str(world_size))
    for rank in range(world_size):
        monkeypatch.setenv("RANK", str(rank))
        batches = [[2 * step, 2 * step + 1] for step in range(rank, len(orders[0]), world_size)]
        dataset = make(shapes, batch_size=2)
        next(iter(DataLoader(dataset, batch_sampler=batches)))
        loader = DataLoader(dataset, batch_sampler=batches, num_workers=workers)
        for order in orders:
            assert [batch["caption"] for batch in loader] == order[rank::world_size]
