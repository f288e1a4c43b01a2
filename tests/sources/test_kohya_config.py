"""kohya's dataset TOML, and its caption settings."""

import json
import random
from collections import Counter

import pytest

from loaders import Captions, Source
from loaders.errors import DatasetError
from tests.helpers import assert_resumes_at_every_step, encoded, epochs, picture, valid_rows, write_files, write_pairs
from tests.sets import make

CONFIG = """
[general]
shuffle_caption = true
caption_extension = '.tags'
keep_tokens = 1
color_aug = false
cache_info = true

[[datasets]]
resolution = [24, 16]
batch_size = 4

  [[datasets.subsets]]
  image_dir = 'dog'
  class_tokens = 'sks dog'
  num_repeats = 3
  flip_aug = true

  [[datasets.subsets]]
  image_dir = '.\\\\reg'
  class_tokens = 'dog'
  is_reg = true

[[datasets]]
resolution = 32
enable_bucket = true
bucket_reso_steps = 8
min_bucket_reso = 16
max_bucket_reso = 40
batch_size = 2

  [[datasets.subsets]]
  image_dir = 'more'
  metadata_file = 'more/meta.json'
  caption_prefix = 'art,'
  shuffle_caption = false
  alpha_mask = true
""".replace("\\\\", "\\")


@pytest.fixture
def config(tmp_path):
    files = {
        f"{name}.jpg": encoded(picture(40, 40)) for name in ("dog/a", "dog/b", "dog/old/c", "reg/a", "reg/b", "reg/c")
    }
    files.update({"dog/a.tags": "sks, one, two, three\nsecond line", "dog/b.txt": "not asked for"})
    files.update(
        {"more/x.png": encoded(picture(90, 30), "PNG"), "more/meta.json": '{"x": {"caption": "a fox", "tags": "red"}}'}
    )
    return write_files(tmp_path, {**files, "dataset.toml": "\ufeff" + CONFIG.replace("\n", "\r\n")}) / "dataset.toml"


def test_it_is_read_as_it_stands(config, caplog):
    loader = make(config, captions=Captions(trigger="sks"))
    found = valid_rows(epochs(loader, 10))
    captions = Counter(row["caption"] for row in found)
    assert [captions.pop(text) for text in ("sks dog", "dog", "sks, art, a fox,red")] == [30, 60, 10]
    assert len(captions) == 6
    assert all(text.startswith("sks, ") and len(text) == 20 for text in captions)
    assert all(row["is_reg"] == (row["caption"] == "dog") and not row["mask_present"] for row in found)
    assert loader.buckets == {(16, 24): 5, (16, 40): 1}
    assert len({row["image"] for row in found if row["caption"] == "sks dog"}) == 2
    assert "another batch_size" in caplog.text
    assert "caption_extension passes over 1 files, such as 'b.txt'" in caplog.text
    assert_resumes_at_every_step(make(config), lambda: make(config), 1)


@pytest.mark.parametrize(
    "old, new, words",
    [
        ("'dog'\n  class", "'cat'\n  class", "dataset 1, subset 1: .*cat does not exist"),
        ("num_repeats = 3", "num_repeats = 'x'", "subset 1: num_repeats must be a whole number"),
        ("flip_aug = true", "flip_aug = 'no'", "flip_aug must be True or False"),
        ("keep_tokens = 1", "keep_tokens = -1", "subset 1: keep_tokens must be a whole number"),
        ("bucket_reso_steps = 8", "bucket_reso_steps = 64", "bucket_reso_steps must be .* 32, not 64"),
        ("[24, 16]", "[24]", "resolution must be"),
        ("'dog'\n  class", '"C:\\Users"\n  class', "not valid TOML.*single quotes"),
        ("color_aug = false", "color_aug = true", r"color_aug cannot be applied.*transform="),
        ("num_repeats = 3", "num_repeat = 3", "subset 1: 'num_repeat' is no key.*did you mean 'num_repeats'"),
        ("keep_tokens = 1", "keep_tokens =\xa01", "not valid TOML.*no-break space"),
        ("[[datasets.subsets]]", "[[datasets.image_directory]]", "musubi-tuner's"),
        ("[[datasets", "[[sets", r"needs \[\[datasets\]\] tables"),
    ],
)
def test_a_fault_is_named_with_its_place(config, old, new, words):
    config.write_bytes(CONFIG.replace("metadata_file", "# metadata_file").replace(old, new).encode())
    with pytest.raises(DatasetError, match=words):
        make(config)


def captions_of(text, **rules):
    """Counts the captions that one text becomes in 200 draws."""
    source = Source([{"image": encoded(picture(8, 8)), "text": text}], repeats=200)
    return Counter(next(iter(make(source, 200, image_size=4, captions=Captions(**rules))))["caption"])


def test_kohyas_caption_settings():
    assert set(captions_of("a {red|blue} {{cat}}", wildcards=True, suffix="{x|}!")) == {
        f"a {colour} {{cat}} {end}" for colour in ("red", "blue") for end in ("x!", "!")
    }
    dropped = captions_of("a, b", prefix="sks,", tag_dropout=0.25, keep_tags=1)
    assert set(dropped) == {"sks", "sks, a", "sks, b", "sks, a, b"}
    assert 90 < dropped["sks, a, b"] < 135
    shuffled = captions_of(
        "a. b ||| c. d;;;e ||| f", shuffle_tags=True, separator=".", keep_separator="|||", group_separator=";;;"
    )
    assert set(shuffled) == {"a, b, c, d.e, f", "a, b, d.e, c, f"}


def subsets(folder, *bodies, dataset=""):
    """Writes a TOML of one dataset with a subset for each body, and returns its path."""
    text = f"[[datasets]]\n{dataset}\n" + "".join(f"[[datasets.subsets]]\n{body}\n" for body in bodies)
    return write_files(folder, {"set.toml": text}) / "set.toml"


def keys_of(source):
    return sorted(row["key"] for row in valid_rows(epochs(make(source, image_size=4))))


def test_a_validation_split_holds_out_the_pictures_that_kohya_does(tmp_path, caplog):
    write_pairs(tmp_path / "a", 10)
    config = subsets(tmp_path, "image_dir = 'a'", dataset="validation_split = 0.25\nvalidation_seed = 3")
    names = [f"{n:03d}.jpg" for n in range(10)]
    random.Random(3).shuffle(names)
    assert keys_of(config) == sorted(names[:8])
    assert not caplog.text
    assert keys_of(Source(config, where={"split": "validation"})) == sorted(names[8:])
    assert keys_of(Source(config, held_out=True)) == sorted(names)


def test_a_subset_that_is_all_validation_stays_out_until_it_is_asked_for(tmp_path):
    write_pairs(tmp_path / "a", 2), write_pairs(tmp_path / "b", 3)
    config = subsets(tmp_path, "image_dir = 'a'", "image_dir = 'b'\nvalidation_split = 1.0")
    settings = ({}, {"where": {"split": "validation"}}, {"held_out": True})
    assert [len(keys_of(Source(config, **each))) for each in settings] == [2, 3, 5]


def test_caption_files_are_found_as_kohya_finds_them(tmp_path):
    files = {"a.wd14.txt": "tags", "a.txt": "not asked for", "b.wd14.txt": "a face"}
    write_files(
        tmp_path / "x", {**files, **dict.fromkeys(["a.jpg", "b_0016_0016_0008_0008.jpg"], encoded(picture(8, 8)))}
    )
    config = subsets(tmp_path, "image_dir = 'x'\ncaption_extension = '.wd14.txt'", "image_dir = './x'\nnum_repeats = 9")
    assert sorted(next(iter(make(config)))["caption"]) == ["a face", "tags"]


def test_tags_follow_each_line_of_a_caption(tmp_path):
    metadata = json.dumps({"a": {"caption": "one\ntwo", "tags": "red"}})
    write_files(tmp_path, {"a.jpg": encoded(picture(8, 8)), "meta.json": metadata})
    config = subsets(tmp_path, "metadata_file = 'meta.json'\nenable_wildcard = true")
    assert {row["caption"] for row in valid_rows(epochs(make(config), 20))} == {"one,red", "two,red"}


def test_bucket_limits_are_rounded_outwards(tmp_path):
    write_files(tmp_path / "x", {"a.jpg": encoded(picture(200, 37)), "a.txt": "a"})
    limits = "resolution = 512\nenable_bucket = true\nmin_bucket_reso = 200\nmax_bucket_reso = 1000"
    assert list(make(subsets(tmp_path, "image_dir = 'x'", dataset=limits)).buckets) == [(192, 1024)]
