"""How each layout of a folder is told and read."""

import json
import os
import tracemalloc
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from loaders import Captions, Loader, Source, TextImageDataset, get_data
from loaders.building.opening import open_source
from loaders.errors import DatasetError, SettingError
from tests.helpers import (
    channels_last,
    clip,
    dalle_configs,
    encoded,
    epochs,
    exif,
    json_lines,
    picture,
    psnr,
    samples_of,
    valid_rows,
    write_files,
)

JPEG = encoded(picture(16, 16))


def dataset(folder, *images, **texts):
    """Writes pictures and text files, and returns the folder. The keyword a__b_txt stands for a/b.txt."""
    files = {".".join(name.replace("__", "/").rsplit("_", 1)): text for name, text in texts.items()}
    return write_files(folder, {**dict.fromkeys(images, JPEG), **files})


def opened(source, **settings):
    """Returns the layout, its notes in one string, and why each file is skipped."""
    loader = Loader(source, 1, **settings)
    return loader.sources[0].layout, " | ".join(loader.sources[0].notes), dict(loader.skipped)


def test_a_parallel_caption_tree_is_reported(tmp_path):
    write_files(dataset(tmp_path, "images/001.Crow/1.jpg"), {"text/001.Crow/1.txt": "a crow", "images.txt": "1 x"})
    layout, notes, _ = opened(tmp_path)
    assert layout == "sidecar"
    assert "1 captions come from other folders, such as 'text/001.Crow/1.txt'" in notes


def test_other_tools_files_are_not_samples(tmp_path):
    others = [
        "a-masklabel.png",
        "a-condlabel.png",
        "_latent_cache/a.png",
        "__MACOSX/._a.jpg",
        ".ipynb_checkpoints/a.jpg",
    ]
    dataset(tmp_path, "a.jpg", *others, "a_0512x0512_sdxl.npz", "Thumbs.db", "metadata_cache.json")
    assert samples_of(tmp_path, captions=Captions(missing="empty")) == [("a.jpg", "")]
    assert len(opened(tmp_path, captions=Captions(missing="empty"))[2]) == 8


def test_kohya(tmp_path, caplog):
    caplog.set_level("INFO", "loaders")
    dataset(tmp_path, "img/3_sks_dog x/a.png", "img/3_sks_dog x/b.png", "img/3_sks_dog x/old/c.png", "reg/1_dog/a.png")
    write_files(tmp_path, {"img/3_sks_dog x/b.caption": "first\nsecond", "img/0_off/d.png": JPEG})
    assert Counter(samples_of(tmp_path)) == {
        ("img/3_sks_dog x/a.png", "sks_dog x"): 3,
        ("img/3_sks_dog x/b.png", "first"): 3,
        ("reg/1_dog/a.png", "dog"): 1,
    }
    assert "kohya layout" in caplog.text
    assert "2 images x 3 repeats" in caplog.text
    assert opened(tmp_path)[2] == {
        "img/3_sks_dog x/old/c.png": "not directly in a folder named like 10_name",
        "img/0_off/d.png": "its folder has 0 repeats",
    }
    assert ("img/3_sks_dog x/b.png", "first second") in samples_of(tmp_path, captions=Captions("all"))
    assert len(samples_of(Source(tmp_path / "img" / "3_sks_dog x", layout="kohya", repeats=2))) == 12


@pytest.mark.parametrize("folders", [["2024_trip"], ["01_cats", "02_dogs"], ["0_a", "1_b", "2_c"], ["5_a", "b", "c"]])
def test_numbers_that_may_not_be_repeats_need_the_override(tmp_path, folders):
    for folder in folders:
        write_files(tmp_path, {f"{folder}/a.jpg": JPEG, f"{folder}/a.txt": "a"})
    layout, notes, _ = opened(tmp_path)
    assert layout == "sidecar"
    assert len(samples_of(tmp_path)) == len(folders)
    assert 'layout="kohya" would read' in notes
    repeats = sum(int(folder.split("_")[0]) for folder in folders if "_" in folder)
    assert len(Loader(Source(tmp_path, layout="kohya"), 1)) == repeats


def test_a_layouts_repeats_keep_their_proportions_under_a_weight(tmp_path):
    kohya = dataset(tmp_path / "k", "6_a/1.jpg", "2_b/1.jpg")
    plain = dataset(tmp_path / "p", "x.jpg", x_txt="x")
    loader = Loader([Source(kohya, weight=4), Source(plain, weight=5)], 3, image_size=4)
    assert Counter(row["caption"] for row in valid_rows(epochs(loader))) == {"a": 3, "b": 1, "x": 5}


def test_everydream_by_its_control_files(tmp_path):
    dataset(tmp_path, "a/red car_003.jpg", "a/IMG_0042.jpg", "a/sub/b.jpg", "a/flip_p.txt")
    write_files(tmp_path, {"a/multiply.txt": "2\n", "a/sub/b.txt": "one\ntwo"})
    layout, notes, skipped = opened(tmp_path)
    assert Counter(caption for _, caption in samples_of(tmp_path)) == {"red car": 2, "one two": 1}
    assert layout == "everydream"
    assert "2 images x 2 repeats" in notes
    assert skipped.pop("a/IMG_0042.jpg") == "image with no caption"
    assert sorted(skipped) == ["a/flip_p.txt"]
    assert "not applied" in skipped["a/flip_p.txt"]


def test_names_become_captions_only_if_they_read_like_captions(tmp_path):
    assert samples_of(dataset(tmp_path / "a", "a red car_1.jpg")) == [("a red car_1.jpg", "a red car")]
    assert samples_of(tmp_path / "a", captions=Captions(missing="empty")) == [("a red car_1.jpg", "")]
    dataset(tmp_path / "b", "IMG_1.jpg", "Screenshot 2024-01-01 at 10.png", "Untitled design (3).png", "cat.jpg")
    with pytest.raises(DatasetError, match="(?s)found 4 images and 0 captions.*caption='{stem}'"):
        Loader(tmp_path / "b", 1)


@pytest.mark.posix
def test_a_name_that_is_not_utf8_makes_a_caption_in_the_named_encoding(tmp_path):
    dataset(tmp_path, os.fsdecode(b"1_caf\xe9/a.jpg"))
    with pytest.raises(DatasetError, match="encoding="):
        Loader(tmp_path, 1)
    assert [caption for _, caption in samples_of(Source(tmp_path, encoding="cp1252"), tokenizer=clip())] == ["café"]


def write_metadata(path, *records):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(records)), path)
    elif path.suffix == ".csv":
        path.write_text("".join(",".join(map(str, row)) + "\n" for row in [records[0], *(r.values() for r in records)]))
    else:
        path.write_text(json_lines(*records))


@pytest.mark.parametrize("name", ["metadata.jsonl", "metadata.csv", "metadata.parquet"])
def test_imagefolder_paths_start_at_the_metadata_and_test_splits_stay_out(tmp_path, name):
    dataset(tmp_path, "train/x/1.jpg", "train/a test 2.jpg", "train/unlisted.jpg", "test/x/1.jpg")
    rows = [
        {"file_name": "x/1.jpg", "id": 7, "blip_caption": "a cat"},
        {"file_name": "a test 2.jpg", "id": 8, "blip_caption": "NA"},
    ]
    write_metadata(tmp_path / "train" / name, *rows)
    write_metadata(tmp_path / "test" / name, {"file_name": "x/1.jpg", "id": 9, "blip_caption": "held out"})
    assert samples_of(tmp_path) == [("train/x/1.jpg", "a cat"), ("train/a test 2.jpg", "NA")]
    layout, notes, skipped = opened(tmp_path)
    assert layout == "imagefolder"
    assert "the column 'blip_caption'" in notes
    assert "only the training split" in notes
    assert skipped == {
        "train/unlisted.jpg": "image that no record lists",
        **dict.fromkeys(["test/x/1.jpg", f"test/{name}"], "in another split"),
    }
    assert samples_of(tmp_path / "test") == [("x/1.jpg", "held out")]


def test_imagefolder_pairs_and_chosen_columns(tmp_path):
    record = {"in_file_name": "a.jpg", "out_file_name": "b.jpg", "instruction": ["add a hat"], "short": "hat"}
    dataset(tmp_path, "a.jpg", "b.jpg", metadata_jsonl=json_lines(record))
    batch = next(iter(Loader(tmp_path, 1)))
    assert batch["in"].shape == batch["out"].shape
    assert (batch["key"], batch["caption"]) == (["a.jpg"], ["add a hat"])
    assert samples_of(Source(tmp_path, images="out", text="short")) == [("b.jpg", "hat")]
    assert next(iter(Loader(Source(tmp_path, masks="out"), 1)))["mask"].shape[1] == 1


def test_imagefolder_without_metadata_takes_folder_names_on_request(tmp_path):
    dataset(tmp_path, "train/cat/1.jpg", "train/dog/1.jpg", "val/cat/1.jpg")
    assert samples_of(Source(tmp_path, layout="imagefolder")) == [
        ("train/cat/1.jpg", "cat"),
        ("train/dog/1.jpg", "dog"),
    ]


def test_a_stray_metadata_file_does_not_hide_caption_files(tmp_path):
    assert samples_of(dataset(tmp_path, "a.jpg", a_txt="a", metadata_csv="id,seed\n1,2")) == [("a.jpg", "a")]


@pytest.mark.parametrize(
    "files, words",
    [
        ({"metadata_csv": "photo,text\na.jpg,a"}, "usual name for images"),
        ({"metadata_jsonl": json_lines({"file_names": ["a.jpg"], "text": "a"})}, "lists several images"),
        ({"metadata_jsonl": json_lines({"file_name": "a.jpg", "x": "a", "y": "b"})}, "usual name for captions"),
        ({"train__metadata_csv": "file_name,text\na.jpg,a"}, "no such file, such as 'train/a.jpg'"),
        ({"metadata_csv": "file_name", "metadata_jsonl": "{}"}, "in one folder"),
        ({"metadata_parquet": "junk"}, "metadata.parquet: it cannot be read as Parquet"),
    ],
)
def test_broken_imagefolders(tmp_path, files, words):
    with pytest.raises(DatasetError, match=words):
        Loader(dataset(tmp_path, "a.jpg", **files), 1)


def test_a_folder_finds_its_one_manifest(tmp_path):
    dataset(
        tmp_path, "img/a.jpg", "img/b.jpg", labels_csv="image,text,alt\nimg/a.jpg,a cat,cat", loss_csv="step,loss\n1,2"
    )
    layout, notes, skipped = opened(tmp_path)
    assert layout == "manifest"
    assert "records come from labels.csv" in notes
    assert sorted(skipped) == ["img/b.jpg", "loss.csv"]
    assert samples_of(Source(tmp_path, text="alt")) == [("img/a.jpg", "cat")]
    with pytest.raises(DatasetError, match="in two ways.*labels.csv and .*more.tsv"):
        Loader(dataset(tmp_path, more_tsv="image\ttext\nimg/b.jpg\ta dog"), 1)


def coco(*names, **changes):
    """Returns the text of a COCO file, with two captions for each image."""
    images = [{"id": n, "file_name": name} for n, name in enumerate(names)]
    annotations = [{"image_id": n, "caption": f"{word}\n{names[n]} "} for word in "ab" for n in range(len(names))]
    return json.dumps({"info": {}, "images": images, "annotations": annotations[::-1], **changes})


@pytest.mark.parametrize("under", ["", "images/"])
def test_coco_joins_by_id_and_takes_the_training_split(tmp_path, under):
    dataset(tmp_path, f"{under}train2017/1.jpg", f"{under}train2017/2.jpg", f"{under}val2017/1.jpg")
    files = {"captions_train2017": coco("2.jpg", "1.jpg"), "captions_val2017": coco("1.jpg"), "instances_val2017": "{}"}
    write_files(tmp_path, {f"annotations/{name}.json": text for name, text in files.items()})
    assert samples_of(tmp_path, captions=Captions("all")) == [
        (f"{under}train2017/{name}", f"b {name} a {name}") for name in ("2.jpg", "1.jpg")
    ]
    layout, notes, skipped = opened(tmp_path)
    assert layout == "coco"
    assert "captions_train2017.json" in notes
    assert skipped[f"{under}val2017/1.jpg"] == "in another split"
    validation = tmp_path / "annotations" / "captions_val2017.json"
    assert opened(validation)[0] == "coco"
    assert samples_of(validation)[0][0] == f"{under}val2017/1.jpg"


def test_coco_as_pandas_writes_it(tmp_path):
    annotations = [
        {"image_id": 0.0, "caption": "a cat"},
        {"image_id": 0, "caption": None},
        {"image_id": 9, "caption": "x"},
    ]
    dataset(tmp_path, "a.jpg", captions_json=coco("a.jpg", annotations=annotations))
    assert samples_of(tmp_path, captions=Captions("all")) == [("a.jpg", "a cat")]
    assert "1 captions belong to no image, such as id 9" in opened(tmp_path)[1]


def test_the_real_coco_sample(shared_data):
    content = json.loads((shared_data / "coco" / "captions.json").read_text())
    names = {image["id"]: image["file_name"] for image in content["images"]}
    true_pairs = {
        (f"images/{names[each['image_id']]}", " ".join(each["caption"].split())) for each in content["annotations"]
    }
    found = samples_of(shared_data / "coco")
    assert len(dict(found)) == 80
    assert set(found) < true_pairs


@pytest.mark.parametrize(
    "changes, words",
    [
        (
            {"annotations": [{"image_id": 0, "bbox": []}]},
            r"annotation 1: 'caption' must be a string.*\['image_id', 'bbox'\]",
        ),
        ({"images": [{"id": 0, "file_name": "a.jpg"}] * 2}, "id 0 is used twice"),
        ({"images": [None]}, "image 1: has no 'id'"),
        ({"images": None}, "not a COCO captions file"),
    ],
)
def test_broken_coco_files(tmp_path, changes, words):
    with pytest.raises(DatasetError, match=words):
        Loader(dataset(tmp_path, "a.jpg", captions_json=coco("a.jpg", **changes)), 1)


def test_img2dataset_output_is_turned_upright_and_its_padding_is_reported(tmp_path):
    stored = picture(64, 32, grain=32)
    sideways = {"exif": json.dumps({"Image Orientation": "Rotated 90 CW"})}
    padded = {"width": 256, "height": 256, "original_width": 640, "original_height": 480, "exif": None}
    for n, (record, options) in enumerate([(sideways, {}), (sideways, {"exif": exif(6)}), (padded, {})]):
        files = {"jpg": encoded(stored, **options), "txt": f"web\npage {n}", "json": json.dumps(record)}
        write_files(tmp_path, {f"00000/00000000{n}.{extension}": data for extension, data in files.items()})
    write_files(tmp_path, {"00000_stats.json": json.dumps({"count": 10, "successes": 3}), "00000.parquet": ""})
    layout, notes, skipped = opened(tmp_path)
    assert layout == "img2dataset"
    assert list(skipped) == ["00000.parquet"]
    assert "7 downloads failed" in notes
    assert "1 images were saved in another shape" in notes
    tall, wide = Loader(tmp_path, 3, buckets=[(32, 64), (64, 32)], dtype="uint8", shuffle=False)
    assert (tall["caption"], wide["caption"]) == (["web page 0", "web page 1"], ["web page 2"])
    assert all(psnr(channels_last(each), stored.transpose(Image.Transpose.ROTATE_270)) > 28 for each in tall["image"])


def test_a_layout_of_ones_own(tmp_path):
    def by_folder(folder):
        for path in sorted(folder.glob("*/*.jpg"), reverse=True):
            yield {"image": path, "caption": f"a {path.parent.name}", "repeats": 2 if "cat" in path.parts else None}

    source = Source(dataset(tmp_path, "cat/1.jpg", "dog/1.jpg", "lone.jpg"), layout=by_folder)
    assert list(open_source(source).keys) == ["cat/1.jpg", "dog/1.jpg"]
    assert sorted(samples_of(source)) == [("cat/1.jpg", "a cat")] * 2 + [("dog/1.jpg", "a dog")]
    assert opened(source) == ("custom", "", {"lone.jpg": "image that no record lists"})
    for records, words in {(): "no records", ("x",): "record 1: each record must be"}.items():
        with pytest.raises(DatasetError, match=words):
            Loader(Source(tmp_path, layout=lambda folder, records=records: records), 1)


def test_dalle_keeps_its_pairing_and_turns_to_other_layouts_only_without_pairs(tmp_path):
    paired = write_files(tmp_path / "a", {"3_cat/1.jpg": JPEG, "3_cat/1.txt": "a cat"})
    assert len(TextImageDataset(paired)) == 1
    assert len(get_data(dalle_configs(paired, layout="kohya"), None, 8).dataset) == 3
    records = json_lines({"file_name": "gone.jpg", "text": "x"}, {"file_name": "a.jpg", "text": "a dog"})
    found = TextImageDataset(dataset(tmp_path / "b", "a.jpg", metadata_jsonl=records), text_len=2)
    assert (found.layout, len(found), found[0][0].tolist()) == ("imagefolder", 1, clip().encode("a dog"))


def test_absurd_repeats_are_refused_before_they_fill_the_memory(tmp_path):
    dataset(tmp_path, *(f"20240101_trip/{n}.jpg" for n in range(60)))
    with pytest.raises(DatasetError, match="an epoch would hold 1,214,406,060 samples"):
        Loader(Source(tmp_path, layout="kohya"), 1)


def test_folders_whose_numbers_lie_far_apart_are_judged_in_little_memory(tmp_path):
    for folder in ("1_cat", "9876543_dog"):
        write_files(tmp_path, {f"{folder}/a.jpg": JPEG, f"{folder}/a.txt": "a"})
    tracemalloc.start()
    try:
        table = open_source(Source(tmp_path))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert table.layout == "sidecar"
    assert peak < 50 << 20


def test_overrides_that_cannot_apply(tmp_path):
    dataset(tmp_path, "a.jpg", a_txt="a", set_csv="image,text\na.jpg,a", data_zip="")
    with pytest.raises(SettingError, match="did you mean 'kohya'"):
        Source(tmp_path, layout="koyha")
    with pytest.raises(SettingError, match="is a folder, but"):
        Loader(Source(tmp_path / "set.csv", layout="kohya"), 1)
    with pytest.raises(SettingError, match="no subfolders or columns to choose"):
        Loader(Source(tmp_path, images="x", layout="sidecar"), 1)
    with pytest.raises(DatasetError, match="no image-caption pairs.*not directly in a folder"):
        Loader(Source(tmp_path, layout="kohya"), 1)
    assert "must be unpacked" in opened(tmp_path)[2]["data.zip"]


def test_a_picture_named_multiply_keeps_its_caption(tmp_path):
    assert samples_of(dataset(tmp_path, "multiply.jpg", multiply_txt="a cross")) == [("multiply.jpg", "a cross")]


def test_a_picture_whose_img2dataset_record_is_damaged_is_lost(tmp_path):
    for n, record in enumerate(["{}", "{}", '{"exif": "{']):
        files = {"jpg": encoded(picture(8, 8)), "txt": str(n), "json": record}
        write_files(tmp_path, {f"00000/00000000{n}.{extension}": data for extension, data in files.items()})
    assert [caption for _, caption in samples_of(tmp_path)] == ["0", "1"]
    assert opened(tmp_path)[2]["00000/000000002.jpg"].startswith("unusable record")


@pytest.mark.parametrize(
    "others",
    [
        [f"masks/{n}.jpg" for n in range(9)],
        ["samples/0.jpg", "samples/1.jpg"],
        ["originals/a.jpg", "originals/b.jpg", "originals/c.jpg"],
    ],
)
def test_derived_pictures_need_no_captions(tmp_path, caplog, others):
    dataset(tmp_path, "a.jpg", "b.jpg", *others, a_txt="a", b_txt="b")
    assert samples_of(tmp_path) == [("a.jpg", "a"), ("b.jpg", "b")]
    assert caplog.messages == []


@pytest.mark.parametrize("folder", ["samples", "original_images"])
def test_a_larger_folder_that_may_be_the_dataset_counts_as_uncaptioned(tmp_path, folder):
    dataset(tmp_path, "a.jpg", "b.jpg", *(f"{folder}/{n}.jpg" for n in range(3)), a_txt="a", b_txt="b")
    with pytest.raises(DatasetError, match="60% of its samples cannot be used"):
        Loader(tmp_path, 1)
