"""Validation and test data stays out of training, however the split is told, until the user asks for it."""

import json

import numpy as np
import pytest

from loaders import Loader, Shards, Source, get_data
from loaders.errors import DatasetError
from loaders.sources.tables import lines
from tests import forms
from tests.forms import csv_text, delivered, parquet_bytes, plain_samples
from tests.helpers import dalle_configs, json_lines, write_files
from tests.shards import tar_bytes

ALL = [sample._replace(split="test" if sample.number > 3 else "train") for sample in plain_samples(6)]
TRAINING = ALL[:4]
HELD_OUT = ALL[4:]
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
    """Returns the samples' pictures and caption files, by their paths in a folder."""
    return {**forms.pictures(samples, folder), **forms.captions(samples, folder)}


def tar(samples):
    return tar_bytes(pairs(samples, ""))


def parquet(samples):
    return parquet_bytes([{"image": sample.png, "caption": sample.caption} for sample in samples])


def table(samples):
    return json_lines(*({"image": sample.path, "caption": sample.caption} for sample in samples))


def names(samples, form="{}.png"):
    """Returns the text of a list, with each sample's id put into `form` on a line."""
    return "".join(form.format(sample.id) + "\n" for sample in samples)


def with_column(name, training, held_out):
    """Returns the files of a manifest whose column `name` tells the splits by these two values."""
    sides = [training] * len(TRAINING) + [held_out] * len(HELD_OUT)
    rows = [{"image": each.path, "caption": each.caption, name: side} for each, side in zip(ALL, sides)]
    return {**forms.pictures(ALL), "set.csv": csv_text(rows)}


def numbers(source):
    """Returns the numbers of the samples that a source delivers."""
    return [number for number, _ in delivered(source)]


PAIRS = pairs(ALL, "images/")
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
    "a name beside train": {**pairs(TRAINING, "train/"), **pairs(HELD_OUT, "test_seen/")},
    "joined words": {**pairs(TRAINING, "TrainSet/"), **pairs(HELD_OUT, "TestSet/")},
    "numbered folders": {**pairs(TRAINING, "1_train/"), **pairs(HELD_OUT, "1_test/")},
    "numbered folders of classes": {**pairs(TRAINING, "1_all/birds/"), **pairs(HELD_OUT, "2_test/birds/")},
    "numbered folders of shards": {"1_all/0.tar": tar(TRAINING), "2_test/0.tar": tar(HELD_OUT)},
    "the Hub's hashes": {
        "data/train-00000-of-00001-9f3c2ab1.parquet": parquet(TRAINING),
        "data/test-00000-of-00001-e07d44c5.parquet": parquet(HELD_OUT),
    },
    "lists of paths": {**PAIRS, "train.txt": names(TRAINING, "images/{}.png 3"), "test.txt": names(HELD_OUT)},
    "lists of stems": {**PAIRS, "sets/train.txt": names(TRAINING, "{}"), "sets/test.txt": names(HELD_OUT, "{}")},
    "a list for a training folder": {**pairs(ALL, "training_data/"), "val.txt": names(HELD_OUT, "data/obj/{}.png")},
    "a map of lists": {**PAIRS, "splits.json": json.dumps({"train": ["s000.png"], "test": ["s004.png", "s005.png"]})},
    "tables": {**forms.pictures(ALL), "train.jsonl": table(TRAINING), "test.jsonl": table(HELD_OUT)},
    "a table beside a full one": {**forms.pictures(ALL), "captions.jsonl": table(ALL), "test.jsonl": table(HELD_OUT)},
    "COCO's files": {
        **forms.pictures(TRAINING, "train2017/"),
        **forms.pictures(HELD_OUT, "test2017/"),
        "annotations/captions_train2017.json": forms.coco(TRAINING),
        "annotations/captions_test2017.json": forms.coco(HELD_OUT),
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
    assert numbers(Source(tmp_path, where={"split": ["test", "val", "validation"]})) == [4, 5]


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


@pytest.mark.parametrize("name, training, held_out", [("set", "train", "val"), ("Usage", "Training", "PublicTest")])
def test_a_column_of_another_name_tells_it(tmp_path, name, training, held_out):
    write_files(tmp_path, with_column(name, training, held_out))
    assert numbers(tmp_path) == [0, 1, 2, 3]
    assert numbers(Source(tmp_path, where={name: held_out})) == [4, 5]


def test_a_table_of_splits_tells_it_for_another_tables_samples(tmp_path):
    sides = csv_text([{"image": sample.path, "split": sample.split} for sample in ALL])
    write_files(tmp_path, {**forms.pictures(ALL), "captions.jsonl": table(ALL), "splits.csv": sides})
    assert numbers(tmp_path) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "files",
    [
        {**PAIRS, "valid_images.txt": names(ALL[:5]), "training_config.json": "{}"},
        {**PAIRS, "eval.csv": "id,loss\n" + names(HELD_OUT, "{},0.5")},
        {**PAIRS, "test.csv": names(HELD_OUT, "test_images/{}.png")},
        with_column("dataset", "train2014", "val2014"),
        {**PAIRS, "test_scores.csv": names(HELD_OUT, "{}.png,0.5"), "scores.csv": names(ALL, "{}.png,0.5")},
        {**pairs(TRAINING, "1_anna/"), **pairs(HELD_OUT, "1_val/")},
        {**pairs(TRAINING, "flux/"), **pairs(HELD_OUT, "flux_dev/")},
        with_column("set", "garden", "test track"),
    ],
)
def test_what_only_looks_like_a_split(tmp_path, files):
    assert numbers(write_files(tmp_path, files)) == [0, 1, 2, 3, 4, 5]


def test_a_list_does_not_hold_out_a_training_picture_of_the_same_name(tmp_path):
    files = {**pairs(TRAINING, "photos/"), **pairs(TRAINING[:2], "test/"), "test.txt": names(TRAINING[:2])}
    assert numbers(write_files(tmp_path, files)) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "files",
    [
        {**pairs(TRAINING, "train/"), **forms.pictures(HELD_OUT), "val.jsonl": table(HELD_OUT)},
        {
            **pairs(TRAINING, "photos/"),
            **forms.pictures(HELD_OUT, "test/images/"),
            "test/metadata.jsonl": table(HELD_OUT),
        },
        {"train.parquet": parquet(TRAINING), **pairs(HELD_OUT, "val/")},
    ],
)
def test_a_surer_reading_of_the_held_out_part_does_not_win(tmp_path, files):
    assert numbers(write_files(tmp_path, files)) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "files",
    [
        {"train.zip": b"PK", **pairs(HELD_OUT, "val/")},
        {**forms.pictures(HELD_OUT), "train.jsonl": table(TRAINING), "test.jsonl": table(HELD_OUT)},
    ],
)
def test_it_does_not_stand_in_for_a_training_split_that_cannot_be_read(tmp_path, files):
    with pytest.raises(DatasetError, match="only held-out samples"):
        numbers(write_files(tmp_path, files))


def test_a_filter_that_happens_to_leave_only_it_does_not_ask_for_it(tmp_path):
    write_files(tmp_path, forms.FOLDERS["parquet shard"](ALL))
    for settings in ({"where": {"id": "s005"}}, {"shards": Shards(where={"id": "s005"})}):
        with pytest.raises(DatasetError):
            numbers(Source(tmp_path, **settings))


def test_a_class_named_train_does_not_ask_for_it(tmp_path):
    write_files(tmp_path, {**pairs(TRAINING, "train/train/"), **pairs(HELD_OUT, "test/train/")})
    assert numbers(Source(tmp_path, where={"folder": "train"})) == [0, 1, 2, 3]


@pytest.mark.parametrize("form", ["sidecar", "jsonl", "parquet shard", "tar"])
def test_its_missing_captions_cost_nothing(tmp_path, form):
    samples = [ALL[0], *(sample._replace(split="test", caption="") for sample in ALL[1:])]
    assert numbers(write_files(tmp_path, forms.FOLDERS[form](samples))) == [0]


def test_lists_of_several_folds_are_refused(tmp_path):
    folds = {"0/train.txt": ALL[:3], "0/val.txt": ALL[3:], "1/train.txt": ALL[3:], "1/val.txt": ALL[:3]}
    write_files(tmp_path, {**PAIRS, **{f"folds/{path}": names(samples) for path, samples in folds.items()}})
    with pytest.raises(DatasetError, match=r"(?s)several folds.*held_out=True"):
        numbers(tmp_path)


def test_a_pages_picture_is_no_training_split(tmp_path):
    assert numbers(write_files(tmp_path, {**pairs(HELD_OUT, "test/"), "cover.png": ALL[0].png})) == [4, 5]


@pytest.mark.parametrize("beside", [True, False])
def test_both_splits_may_number_their_pictures_alike(tmp_path, beside):
    files = {}
    for split, samples in (("train", TRAINING), ("test", HELD_OUT)):
        files.update({f"{split}/images/{n}.png": each.png for n, each in enumerate(samples)})
        files.update({f"{split}/images/{n}.txt": each.caption for n, each in enumerate(samples)})
        files[f"{split}/files.txt" if beside else f"{split}.txt"] = "0.png\n1.png\n"
    assert numbers(write_files(tmp_path, files)) == [0, 1, 2, 3]


@pytest.mark.parametrize("way", TOLD)
def test_it_is_noted_once_and_only_a_doubtful_name_gets_a_warning(tmp_path, caplog, way):
    notes = Loader(write_files(tmp_path, TOLD[way]), 1).sources[0].notes
    assert sum("only the training split" in note for note in notes) == 1
    assert len(caplog.messages) == (way == "a pair of folders")


@pytest.mark.parametrize(
    "files, is_doubtful",
    [
        ({**pairs(TRAINING, "crash/"), **pairs(HELD_OUT, "crash_test/")}, True),
        ({"crash.tar": tar(TRAINING), "crash_test.tar": tar(HELD_OUT)}, True),
        ({**pairs(TRAINING, "crash_train/"), **pairs(HELD_OUT, "crash_test/")}, False),
        ({**pairs(TRAINING, "crash/"), **pairs(HELD_OUT, "crash_val/")}, False),
    ],
)
def test_a_name_that_may_be_a_subjects_is_not_left_out_in_silence(tmp_path, caplog, files, is_doubtful):
    assert numbers(write_files(tmp_path, files)) == [0, 1, 2, 3]
    assert ("'crash_test' is left out" in caplog.text) == is_doubtful


@pytest.mark.parametrize("way", ["lists of paths", "a map of lists"])
def test_a_list_is_found_among_any_number_of_others(tmp_path, way):
    others = {f"log_{number}.json": "{}" for number in range(150)}
    assert numbers(write_files(tmp_path, {**TOLD[way], **others})) == [0, 1, 2, 3]


@pytest.mark.parametrize("ending", ["", ".png"])
@pytest.mark.parametrize("name, spell", [("test.txt", "\n".join), ("test.json", json.dumps)])
def test_a_long_list_is_read_to_its_end(tmp_path, monkeypatch, name, spell, ending):
    listed = [*(f"gone{number}{ending}" for number in range(30)), *names(HELD_OUT, "{}" + ending).split()]
    write_files(tmp_path, {**PAIRS, "sets/train.txt": names(TRAINING), f"sets/{name}": spell(listed)})
    for size in range(16, 28):
        monkeypatch.setattr(lines, "_BLOCK_CHARACTERS", size)
        assert numbers(tmp_path) == [0, 1, 2, 3]


@pytest.mark.parametrize("form", ["latents/{}.npy", "{}.npy", "{}.png", "{}"])
def test_a_list_holds_out_latents(tmp_path, form):
    write_files(tmp_path, {"train.txt": names(TRAINING, form), "test.txt": names(HELD_OUT, form)})
    for sample in ALL:
        write_files(tmp_path, {f"latents/{sample.id}.txt": sample.caption})
        np.save(tmp_path / "latents" / f"{sample.id}.npy", np.zeros((4, 8, 8), np.float32))
    keys = {batch["key"][0] for batch in Loader(Source(tmp_path, latents="latents"), 1)}
    assert keys == {f"latents/{sample.id}.npy" for sample in TRAINING}
