"""The drop-ins for PhotoDoodle."""

from argparse import Namespace

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from loaders import collate_fn, make_train_dataset
from loaders.errors import DatasetError
from tests.helpers import channels_last, clip, encoded, hugging_face_clip, json_lines, picture, psnr, write_files

BEFORE = picture(60, 40, seed=1)
AFTER = picture(30, 50, seed=2)
RECORD = {"source": "in/1.png", "target": "out/1.png", "caption": "a hat"}


def make(folder, *records, tokenizers=None, **changes):
    files = {"in/1.png": encoded(BEFORE, "PNG"), "out/1.png": encoded(AFTER, "PNG"), "set.jsonl": json_lines(*records)}
    columns = dict.fromkeys(["source_column", "target_column", "caption_column"])
    args = {"train_data_dir": str(write_files(folder, files) / "set.jsonl"), "height": 16, "width": 24, **columns}
    return make_train_dataset(Namespace(**{**args, **changes}), tokenizers or [clip(), clip()])


def assert_is_the_pair(item):
    for key, image in {"cond_pixel_values": BEFORE, "pixel_values": AFTER}.items():
        assert psnr((channels_last(item[key]) + 1) * 127.5, image.resize((24, 16), Image.Resampling.BILINEAR)) > 48


@pytest.mark.filterwarnings("error")
def test_items_and_batches(tmp_path):
    dataset = make(tmp_path, RECORD, {**RECORD, "caption": ""})
    assert list(dataset[0]) == ["cond_pixel_values", "pixel_values", "token_ids_clip", "token_ids_t5"]
    assert_is_the_pair(dataset[0])
    (batch,) = DataLoader(dataset, 2, collate_fn=collate_fn)
    assert {key: (*value.shape, value.dtype) for key, value in batch.items()} == {
        **dict.fromkeys(["cond_pixel_values", "pixel_values"], (2, 3, 16, 24, torch.float32)),
        "text_ids_1": (2, 77, torch.int64),
        "text_ids_2": (2, 512, torch.int64),
    }
    assert torch.equal(batch["text_ids_1"], clip().tokenize(["a hat", ""], 77))
    assert batch["pixel_values"].is_contiguous()


def test_both_tokenizers_get_one_variant(tmp_path):
    dataset = make(tmp_path, {**RECORD, "caption": ["cat", "dog"]}, max_sequence_length=77)
    torch.manual_seed(0)
    items = [dataset[0] for _ in range(20)]
    assert all(torch.equal(item["token_ids_clip"], item["token_ids_t5"]) for item in items)
    assert len({int(item["token_ids_t5"][0]) for item in items}) == 2


@pytest.mark.tooling
def test_ids_keep_the_tokenizers_special_tokens(tmp_path):
    tokenizer = hugging_face_clip(pytest.importorskip("transformers"))
    caption = "a long caption " * 40
    item = make(tmp_path, {**RECORD, "caption": caption}, tokenizers=[tokenizer] * 2)[0]
    for key, length in {"token_ids_clip": 77, "token_ids_t5": 512}.items():
        assert (
            item[key].tolist() == tokenizer(caption, padding="max_length", truncation=True, max_length=length).input_ids
        )


def test_columns_by_position_or_as_named(tmp_path):
    assert_is_the_pair(make(tmp_path, {"words": "a hat", "x": "in/1.png", "y": "out/1.png"})[0])
    named = {"caption_column": "words", "source_column": "x", "target_column": "y"}
    assert_is_the_pair(make(tmp_path, {"y": "out/1.png", "x": "in/1.png", "words": "a hat"}, **named)[0])


def test_paths_may_start_from_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_is_the_pair(make(tmp_path / "data", {**RECORD, "source": "data/in/1.png", "target": "data/out/1.png"})[0])


@pytest.mark.parametrize("fault", [{"source": "gone.png"}, {"target": "set.jsonl"}, {"caption": []}])
def test_one_bad_record_does_not_stop_training(tmp_path, caplog, fault):
    dataset = make(tmp_path, {**RECORD, **fault}, RECORD)
    assert_is_the_pair(dataset[0])
    assert len(dataset) == 2
    assert len(caplog.messages) == 1


@pytest.mark.parametrize(
    "record, changes, words",
    [
        (RECORD, {"target_column": "goal"}, r"no column 'goal'.*\['source', 'target', 'caption'\]"),
        ({"words": "a hat", "x": "in/1.png"}, {}, "set target_column"),
        (
            {"a": "out/1.png", "b": "a hat", "c": "in/1.png"},
            {"caption_column": "b"},
            "source would be 'b', which is taken",
        ),
        ({**RECORD, "caption": 5}, {}, "line 1: .*a caption must be"),
        (RECORD, {"train_data_dir": None}, "train_data_dir is required"),
    ],
)
def test_refusals(tmp_path, record, changes, words):
    with pytest.raises(ValueError, match=words):
        make(tmp_path, record, **changes)


def test_paths_that_fit_two_folders_are_not_guessed_at(tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, {"out/1.png": encoded(BEFORE, "PNG")}))
    with pytest.raises(DatasetError, match="fit both its own folder and the working one"):
        make(tmp_path / "data", RECORD)
    monkeypatch.chdir(tmp_path / "data")
    assert_is_the_pair(make(tmp_path / "data", RECORD)[0])
