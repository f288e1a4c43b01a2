"""Validation and test data stays out of training, however the split is told, until the user asks for it."""

import json

import pytest

from loaders import Shards, Source, get_data
from tests import forms
from tests.forms import delivered, parquet_bytes, plain_samples
from tests.helpers import dalle_configs, json_lines, write_files
from tests.shards import tar_bytes

ALL = [sample._replace(split="test" if sample.number > 3 else "train") for sample in plain_samples(6)]
TRAINING, HELD_OUT = ALL[:4], ALL[4:]
CARD = """---
configs:
- config_name: default
  data_files:
  - split: train
    path: data/first*
  - split: test
    path: data/second*
---
"""


def pairs(samples, folder):
    return {**forms.pictures(samples, folder), **forms.captions(samples, folder)}


def tar(samples):
    return tar_bytes(pairs(samples, ""))


def parquet(samples):
    return parquet_bytes([{"image": sample.png, "caption": sample.caption} for sample in samples])


def table(samples):
    return json_lines(*({"image": sample.path, "caption": sample.caption} for sample in samples))


def numbers(source):
    return [number for number, _ in delivered(source)]


TOLD = {
    "a folder beside any other": {**pairs(TRAINING, "photos/"), **pairs(HELD_OUT, "test/")},
    "a folder among loose pairs": {**pairs(TRAINING, ""), **pairs(HELD_OUT, "val/")},
    "a pair of folders": {**pairs(TRAINING, "birds/"), **pairs(HELD_OUT, "birds_test/")},
    "folders in a tar": {"0.tar": tar_bytes({**pairs(TRAINING, "train/"), **pairs(HELD_OUT, "test/")})},
    "shards' names": {"cc-0.tar": tar(TRAINING), "cc-validation-0.tar": tar(HELD_OUT)},
    "a card": {"data/first.parquet": parquet(TRAINING), "data/second.parquet": parquet(HELD_OUT), "README.md": CARD},
    "Energon's file": {
        "0.tar": tar(TRAINING),
        "1.tar": tar(HELD_OUT),
        ".nv-meta/split.yaml": "split_parts:\n  train: [0.tar]\n  val: [1.tar]\n",
    },
    **{f"a column, as {form}": forms.FOLDERS[form](ALL) for form in ("sidecar", "csv", "parquet shard", "tar")},
}


@pytest.mark.parametrize("way", TOLD)
def test_it_stays_out_until_it_is_asked_for(tmp_path, way):
    write_files(tmp_path, TOLD[way])
    assert numbers(tmp_path) == [0, 1, 2, 3]
    assert numbers(Source(tmp_path, where=lambda columns: columns["key"] != "")) == [0, 1, 2, 3]
    assert len(get_data(dalle_configs(tmp_path, batch_size=1), None, 2)) == 4
    assert numbers(Source(tmp_path, held_out=True)) == [0, 1, 2, 3, 4, 5]


def test_a_glob_does_not_ask_for_it_but_its_own_path_does(tmp_path):
    write_files(tmp_path, TOLD["shards' names"])
    assert numbers(f"{tmp_path}/*.tar") == [0, 1, 2, 3]
    assert numbers(f"{tmp_path}/cc-validation-*.tar") == [4, 5]
    assert numbers(tmp_path / "cc-validation-0.tar") == [4, 5]


def test_each_split_may_have_its_own_table(tmp_path):
    write_files(tmp_path, {**forms.pictures(ALL), "train.jsonl": table(TRAINING), "test.jsonl": table(HELD_OUT)})
    assert numbers(tmp_path) == [0, 1, 2, 3]
    assert numbers(tmp_path / "test.jsonl") == [4, 5]


def test_a_joined_column_tells_it(tmp_path):
    write_files(tmp_path, pairs(ALL, ""))
    sides = [{"key": sample.id, "split": sample.split} for sample in ALL]
    assert numbers(Source(tmp_path, join=sides)) == [0, 1, 2, 3]
    assert numbers(Source(tmp_path, join=sides, where={"split": "test"})) == [4, 5]
    assert numbers(Source(tmp_path, join=sides, where=lambda columns: columns["split"] == "test")) == [4, 5]


def test_the_filter_of_shards_asks_for_it_too(tmp_path):
    write_files(tmp_path, forms.FOLDERS["tar"](ALL))
    assert numbers(Source(tmp_path, shards=Shards(where={"score": (0, None)}))) == [0, 1, 2, 3]
    assert numbers(Source(tmp_path, shards=Shards(where={"split": "test"}))) == [4, 5]


def test_a_class_label_tells_it(tmp_path):
    import pyarrow.parquet

    rows = [{"image": each.png, "caption": each.caption, "split": int(each.split == "test")} for each in ALL]
    features = {"split": {"_type": "ClassLabel", "names": ["train", "test"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, metadata=metadata), tmp_path / "0.parquet")
    assert numbers(tmp_path) == [0, 1, 2, 3]


def test_a_subjects_name_is_no_split(tmp_path):
    write_files(tmp_path / "a", {"weight-training-0.tar": tar(TRAINING), "dev-boards-0.tar": tar(HELD_OUT)})
    write_files(tmp_path / "b", {**pairs(TRAINING, "beaker/"), **pairs(HELD_OUT, "test tube/")})
    assert numbers(tmp_path / "a") == numbers(tmp_path / "b") == [0, 1, 2, 3, 4, 5]
