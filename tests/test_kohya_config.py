"""kohya's dataset TOML, and its caption settings."""

from collections import Counter

import pytest

from loaders import Captions, Source
from loaders.errors import DatasetError
from tests.helpers import assert_resumes_at_every_step, encoded, epochs, picture, valid_rows, write_files
from tests.sets import make

CONFIG = """
[general]
shuffle_caption = true
caption_extension = '.tags'
keep_tokens = 1
color_aug = false
face_crop_aug_range = [1.0, 3.0]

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
  num_repeat = 2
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
    assert len(captions) == 6 and all(text.startswith("sks, ") and len(text) == 20 for text in captions)
    assert all(row["is_reg"] == (row["caption"] == "dog") and not row["mask_present"] for row in found)
    assert loader.buckets == {(16, 24): 5, (16, 40): 1}
    assert len({row["image"] for row in found if row["caption"] == "sks dog"}) == 2
    (warning,) = [text for text in caplog.messages if "not applied" in text]
    assert all(
        key in warning for key in ("face_crop_aug_range", "batch_size", "num_repeat (did you mean 'num_repeats'")
    )
    assert "color_aug" not in warning and "caption_extension passes over 1 files, such as 'b.txt'" in caplog.text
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
        ("[[datasets", "[[sets", r"needs \[\[datasets\]\] tables"),
    ],
)
def test_a_fault_is_named_with_its_place(config, old, new, words):
    config.write_text(CONFIG.replace("metadata_file", "# metadata_file").replace(old, new))
    with pytest.raises(DatasetError, match=words):
        make(config)


def captions_of(text, **rules):
    source = Source([{"image": encoded(picture(8, 8)), "text": text}], repeats=200)
    return Counter(next(iter(make(source, 200, image_size=4, captions=Captions(**rules))))["caption"])


def test_kohyas_caption_settings():
    assert set(captions_of("a {red|blue} {{cat}}", wildcards=True, suffix="{x|}!")) == {
        f"a {colour} {{cat}} {end}" for colour in ("red", "blue") for end in ("x!", "!")
    }
    dropped = captions_of("a, b", prefix="sks,", tag_dropout=0.25, keep_tags=1)
    assert set(dropped) == {"sks", "sks, a", "sks, b", "sks, a, b"} and 90 < dropped["sks, a, b"] < 135
    shuffled = captions_of(
        "a. b ||| c. d;;;e ||| f", shuffle_tags=True, separator=".", keep_separator="|||", group_separator=";;;"
    )
    assert set(shuffled) == {"a, b, c, d.e, f", "a, b, d.e, c, f"}


def test_a_key_that_is_not_honoured_is_named_even_if_it_is_zero(tmp_path, folder, caplog):
    keys = "network_multiplier = 0\nflip_agu = false\ntoken_warmup_step = 0"
    config = f"[[datasets]]\n{keys}\n[[datasets.subsets]]\nimage_dir = '{folder}'"
    make(write_files(tmp_path, {"set.toml": config}) / "set.toml")
    assert "not applied: network_multiplier, flip_agu (did you mean 'flip_aug'?)\n" in caplog.text
