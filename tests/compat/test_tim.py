"""The drop-ins for TiM."""

import json
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from loaders import T2IDatasetMS, T2ILoader, bucket_collate_fn, get_packed_batch_sampler
from loaders.compat.tim import get_train_sampler, resize_arr
from loaders.errors import DatasetError, SettingError
from tests.helpers import channels_last, encoded, json_lines, picture, psnr, rows, write_files

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")

BUCKETS = ["512-40x70", "64x32", "a-b-95x63", "32x64", "64x32"]
SOURCE = picture(90, 50)


def write_set(folder, packs=((0, 3), (1, 2, 4)), **changes):
    records = [
        {"image_file": f"img/{n}.png", "bucket": bucket, "captions": [f"{n} café\n{v}\\" for v in range(9)]}
        for n, bucket in enumerate(BUCKETS)
    ]
    records[3].update(changes)
    write_files(folder, {f"img/{n}.png": encoded(SOURCE, "PNG") for n in range(5)})
    write_files(folder, {"info.jsonl": json_lines(*records).replace("}\n", "}\n\n"), "packs.json": json.dumps(packs)})
    return {"root_dir": str(folder), "packed_json": str(folder / "packs.json"), "jsonl_dir": str(folder / "info.jsonl")}


def make(paths, workers=0):
    options = SimpleNamespace(num_workers=workers, batch_size=8)
    return T2ILoader(SimpleNamespace(data_type="image_ms", dataset=paths, dataloader=options))


def test_the_order_is_the_originals():
    batches = [[n] for n in range(5)]
    assert get_packed_batch_sampler(batches, 0, 2, 6, 0, 0) == [[4], [1], [2], [4], [3], [3]]
    assert get_packed_batch_sampler(batches, 1, 2, 6, 0, None) == [[0], [3], [0], [2], [1], [4]]
    assert get_packed_batch_sampler(batches, 1, 2, 6, 4, 0)[:] == [[1], [4]]
    assert get_packed_batch_sampler(batches, 0, 1, 5, 0, 2) == [[3], [4], [1], [0], [2]]
    assert get_train_sampler(range(5), 1, 2, 4, 3, 1, 0) == [0, 2, 1, 4]


def test_the_schedule_is_not_built_up_front():
    sampler = get_packed_batch_sampler([[7, 3]], 0, 8, 10**15, 10, 0)
    assert len(sampler) == 10**15 - 10
    assert sampler[-1] == next(iter(sampler)) == [7, 3]
    with pytest.raises(SettingError, match="empty"):
        get_packed_batch_sampler([], 0, 1, 5, 0, 0)
    with pytest.raises(SettingError, match="rank"):
        get_packed_batch_sampler([[0]], 2, 2, 5, 0, 0)


def test_items_are_stretched_bicubically_and_captions_stay_text(tmp_path):
    dataset = T2IDatasetMS(**write_set(tmp_path))
    assert [item["image"].shape[1:] for item in dataset] == [(32, 64), (64, 32), (64, 32), (32, 64), (64, 32)]
    expected = SOURCE.resize((64, 32), Image.Resampling.BICUBIC)
    assert psnr((channels_last(dataset[0]["image"]) + 1) * 127.5, expected) > 48
    assert psnr(resize_arr(SOURCE, 32, 64), expected) > 48
    torch.manual_seed(0)
    assert {dataset[1]["caption"] for _ in range(80)} == {f"1 café\n{v}\\" for v in range(9)}


def test_a_resumed_run_has_the_same_batches_and_captions(tmp_path, caplog):
    caplog.set_level("INFO", "loaders")
    paths = write_set(tmp_path)
    loader = make(paths)
    unbroken = [rows(batch) for batch in loader.train_dataloader(1, 2, 16, 7, 0, 5)]
    assert [len(step) for step in unbroken] == list(
        map(len, get_packed_batch_sampler([[0, 3], [1, 2, 4]], 1, 2, 7, 0, 5))
    )
    assert [rows(batch) for batch in make(paths, workers=2).train_dataloader(1, 2, 16, 7, 3, 5)] == unbroken[3:]
    assert len({row["caption"] for step in unbroken for row in step}) > 10
    assert (loader.train_len(), loader.val_dataloader(), loader.test_dataloader()) == (5, None, None)
    assert "dataloader.batch_size is 8, but" in caplog.text
    assert "global_batch_size is 16, but" in caplog.text


@pytest.mark.parametrize("packs, warnings", [([[0, 3], [1, 2]], 1), ([[0, 3], [1, 2, 4]], 0)])
def test_a_batch_size_gets_a_warning_only_if_another_would_be_right(tmp_path, caplog, packs, warnings):
    make(write_set(tmp_path, packs=packs)).train_dataloader(0, 1, 2, 7, 0, 5)
    assert len(caplog.messages) == warnings


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"image_file": "gone.png"}, "no such file"),
        ({"captions": []}, "no caption"),
        ({"image_file": "packs.json"}, "not an image"),
    ],
)
def test_batches_keep_their_size_and_the_true_cause_is_logged(tmp_path, caplog, changes, cause):
    dataset = T2IDatasetMS(**write_set(tmp_path, **changes))
    batch = bucket_collate_fn([dataset[0], dataset[3]])
    assert batch["image"].shape == (2, 3, 32, 64)
    assert [caption[0] for caption in batch["caption"]] == ["0", "0"]
    assert cause in caplog.text


def test_collating_items_that_are_none(caplog):
    assert bucket_collate_fn([None, {"image": torch.ones(3, 2, 2), "caption": "a"}])["caption"] == ["a"]
    assert "leaving out 1 of a batch's 2" in caplog.text
    with pytest.raises(DatasetError, match="none of this batch's 1"):
        bucket_collate_fn([None])


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"bucket": "31x64"}, "info.jsonl, line 7: .*at least 32"),
        ({"bucket": None}, "line 7"),
        ({"packs": [[0, 1]]}, r"packs.json, batch 0: record 0 is \(32, 64\) but record 1 is \(64, 32\)"),
        ({"packs": [[5]]}, "packs.json, batch 0: 5 is no sample number"),
        ({"packs": []}, "packs.json must be a list"),
    ],
)
def test_bad_files_are_refused_at_the_start(tmp_path, changes, words):
    with pytest.raises(DatasetError, match=words):
        T2IDatasetMS(**write_set(tmp_path, **changes))


def test_bad_configs():
    with pytest.raises(SettingError, match="data_type must be one of image_ms"):
        T2ILoader({"data_type": "video"})
    with pytest.raises(SettingError, match="dataset.root_dir is required"):
        T2ILoader({"data_type": "image_ms"})
