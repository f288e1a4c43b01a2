"""Several images in a sample, from JSON Lines and from parallel folders."""

import numpy as np
import pytest
from PIL import Image

from loaders import Captions, Crop, Loader, Packs, Source
from loaders.errors import DatasetError, SettingError
from tests.helpers import (
    LENIENT,
    channels_last,
    encoded,
    epochs,
    exif,
    json_lines,
    picture,
    psnr,
    ruler,
    samples_of,
    valid_rows,
    write_files,
    write_pairs,
)

JPEG = encoded(picture(16, 16))
RANDOM = Crop(scale=(0.2, 0.9), ratio=(0.8, 1.25), flip=0.5)


def png(image):
    return encoded(image, "PNG")


def manifest(folder, text, **options):
    """Returns the source of a JSON Lines file with this text, beside a.jpg and sub/b.jpg."""
    return Source(write_files(folder, {"a.jpg": JPEG, "sub/b.jpg": JPEG, "set.jsonl": text}) / "set.jsonl", **options)


@pytest.mark.parametrize("from_manifest", [False, True])
@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_images_of_any_scale_share_one_crop_and_flip(tmp_path, from_manifest, kind):
    files = {
        "target/1.png": png(ruler(90, 120)),
        "source/1.jpg": encoded(ruler(630, 840).transpose(Image.Transpose.ROTATE_90), kind, exif=exif(6), quality=98),
        "masks/1.png": png(ruler(45, 60).getchannel("G")),
        "target/1.txt": "add a hat",
    }
    record = {"target": "target/1.png", "source": "source/1.jpg", "masks": "masks/1.png", "prompt": "add a hat"}
    write_files(tmp_path, {**files, "set.jsonl": json_lines(record)})
    source = Source(tmp_path / "set.jsonl" if from_manifest else tmp_path, images=["target", "source"], masks="masks")
    loader = Loader(source, 1, image_size=32, buckets=True, crop=RANDOM, value_range=(-1, 1))
    mirrored = set()
    for _ in range(25):
        (batch,) = loader
        target = (batch["target"] + 1) / 2
        other = (batch["source"] + 1) / 2
        mask = batch["mask"]
        assert (batch["key"], batch["caption"]) == (["target/1.png"], ["add a hat"])
        assert mask.shape[1] == 1
        assert (target - other).abs().mean() < 1 / 255
        assert (target[:, 1:2] - mask).abs().mean() < 1 / 255
        assert batch["original_size"].tolist() == [[90, 120]]
        mirrored.add(bool(mask[0, 0, 0, 0] > mask[0, 0, 0, -1]))
    assert mirrored == {False, True}


def test_a_mask_is_its_brightest_channel_and_transparent_is_zero(tmp_path):
    mask = Image.new("RGBA", (16, 16), (255, 255, 255, 0))
    mask.paste((255, 0, 0, 255), (0, 0, 8, 16))
    write_files(tmp_path, {"1.jpg": JPEG, "1.txt": "a", "masks/1.png": png(mask)})
    loader = Loader(Source(tmp_path, masks="masks"), 2, image_size=16, dtype="uint8")
    (batch,) = loader
    assert batch["mask"].tolist() == [[[[255] * 8 + [0] * 8] * 16]]
    assert batch["key"] == ["1.jpg"]
    assert not loader.skipped


def test_other_shapes_cannot_share_a_crop_but_can_be_stretched(tmp_path):
    wide = picture(32, 16)
    write_files(tmp_path, {"a/1.jpg": JPEG, "b/1.png": png(wide), "a/2.jpg": JPEG, "b/2.jpg": JPEG})
    settings = {"source": Source(tmp_path, images=["a", "b"]), "batch_size": 2, "captions": Captions(missing="empty")}
    loader = Loader(**settings)
    assert next(iter(loader))["key"] == ["a/2.jpg"] * 2
    assert "b/1.png: is 32 x 16, but" in loader.damaged["a/1.jpg"]
    (batch,) = Loader(**settings, image_size=12, dtype="uint8", shuffle=False, crop=Crop(stretch=True))
    assert psnr(channels_last(batch["b"][0]), wide.resize((12, 12), Image.Resampling.BILINEAR)) > 48


def test_damage_to_one_file_replaces_the_whole_sample(tmp_path):
    for n in range(4):
        flat = png(Image.new("RGB", (8, 8), (n,) * 3))
        write_files(tmp_path, {f"a/{n}.png": flat, f"b/{n}.png": flat[:40] if n == 2 else flat, f"b/{n}.txt": str(n)})
    (batch,) = Loader(Source(tmp_path, images={"x": "a", "y": "b"}), 4, image_size=4, dtype="uint8")
    numbers = [int(caption) for caption in batch["caption"]]
    assert 2 not in numbers
    assert batch["x"][:, 0, 0, 0].tolist() == batch["y"][:, 0, 0, 0].tolist() == numbers


def test_parallel_folders_account_for_every_file(tmp_path):
    used = ["a/x/1.jpg", "b/x/1.PNG", "t/x/1.txt"]
    unused = {
        "a/2.jpg": "no file of this name: b",
        "b/y/1.jpg": "file whose sample has no first image",
        **dict.fromkeys(["a/3.jpg", "a/3.png"], "several files of this name: a"),
        "a/4.jpg": "image with no caption",
        **dict.fromkeys(["b/3.jpg", "b/4.jpg", "t/6.jpg"], "images that are no part of a sample"),
        **dict.fromkeys(["t/5.txt", "a/4.txt"], "caption used by no image"),
        "b/._1.jpg": "hidden or system file",
    }
    write_files(tmp_path, {name: name if name.endswith("txt") else JPEG for name in [*used, *unused]})
    source = Source(tmp_path, images=["a", "b"], text="t/")
    assert samples_of(source, errors=LENIENT) == [("a/x/1.jpg", "t/x/1.txt")]
    assert dict(Loader(source, 1, errors=LENIENT).skipped) == unused


def test_parallel_folders_with_nothing_usable(tmp_path):
    write_files(tmp_path, {"a/1.jpg": JPEG, "b/2.jpg": JPEG, "c/1.jpg": JPEG})
    problems = {"b": "1 files in b, but no name is in every", "c": "none has a caption", "d": "/d does not exist"}
    for other, words in problems.items():
        with pytest.raises(DatasetError, match=words):
            Loader(Source(tmp_path, images=["a", other]), 1)


CLEAN = json_lines({"image": "sub/b.jpg", "text": "it’s NA"}, {"image": "a.jpg", "text": ["007", "null"]})


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n \r\n"),
        CLEAN.replace("\n", "\n\ufeff", 1).rstrip(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("sub/", ".\\\\sub\\\\"),
        CLEAN.replace('"image"', '"File_Name"').replace('"007"', '" ", " 007 "'),
    ],
)
def test_manifests_read_as_the_clean_file(tmp_path, text):
    source = manifest(tmp_path, text, captions=Captions("all"))
    assert samples_of(source) == [("sub/b.jpg", "it’s NA"), ("a.jpg", "007 null")]


def test_a_manifests_caption_stays_whole_and_its_list_gives_variants(tmp_path):
    text = json_lines({"image": "a.jpg", "caption": ["one\ntwo\u2028", "three"]}).replace("three", "\\ud83d")
    loader = Loader(manifest(tmp_path, text), 1, image_size=4)
    assert {row["caption"] for row in valid_rows(epochs(loader, 20))} == {"one\ntwo", "\ufffd"}


def test_paths_may_be_absolute_or_start_elsewhere(tmp_path):
    text = json_lines({"image": "b.jpg", "text": "b"}, {"image": f"{tmp_path}/a.jpg", "text": "a"})
    assert samples_of(manifest(tmp_path, text, root=tmp_path / "sub")) == [
        ("b.jpg", "b"),
        (f"{tmp_path.as_posix()}/a.jpg", "a"),
    ]


def test_unusable_records_are_reported_and_keep_their_numbers(tmp_path):
    records = [{"image": "gone.jpg", "text": "x"}, {"image": "a.jpg", "text": []}, {"text": "x"}]
    source = manifest(tmp_path, json_lines(*records, {"image": "sub/b.jpg", "text": "b"}))
    assert (
        samples_of(source, errors=LENIENT)
        == samples_of(source, errors=LENIENT, packs=Packs([[0, 3]]))
        == [("sub/b.jpg", "b")]
    )
    assert [path for path, _ in Loader(source, 1, errors=LENIENT).skipped] == [
        "gone.jpg",
        "a.jpg",
        f"{tmp_path.as_posix()}/set.jsonl, line 3",
    ]
    assert samples_of(source, captions=Captions(missing="empty")) == [("a.jpg", ""), ("sub/b.jpg", "b")]


@pytest.mark.parametrize(
    "text, options, words",
    [
        (CLEAN + '\n{"image": ', {}, "set.jsonl, line 4: not valid JSON"),
        (CLEAN + "[1]", {}, "line 3: .*each line must be one"),
        (CLEAN + '{"a":' * 100_000, {}, "line 3: nested deeper"),
        (CLEAN.replace('"it’s NA"', "7"), {}, "line 1: the column 'text': a caption must be a string or a list"),
        (CLEAN.replace('"a.jpg"', '"a\\u0000"'), {}, "line 2: 'image' must be one file's path"),
        (CLEAN, {"images": "imag"}, r"no column 'imag'.* \['image', 'text'\]; did you mean 'image'"),
        (CLEAN.replace("image", "photo"), {}, "usual name for images"),
        (CLEAN.replace("text", "words"), {}, "usual name for captions"),
        (CLEAN.replace("text", "prompt", 1), {}, r"any of the columns \['text', 'prompt'\]"),
        (CLEAN.replace(".jpg", ".png"), {}, "no usable sample: 2 .*no such file.* Paths start from"),
        ("\n", {}, "no records"),
    ],
    ids=range(11),
)
def test_broken_manifests(tmp_path, text, options, words):
    with pytest.raises(DatasetError, match=words):
        Loader(manifest(tmp_path, text, **options), 1)


@pytest.mark.parametrize(
    "build, words",
    [
        (lambda: Loader(Source("x", images=["a", "b"]), 1, transform=np.array), "would not line up"),
        (lambda: Loader(Source("x", images=["a", "key"]), 1), "already have an entry 'key'"),
        (lambda: Source("x", images=["a", "a"]), "different ones"),
        (lambda: Source("x", images=[]), "Source.images must be"),
        (lambda: Source("x", images=["a"], masks=["a"]), "same name twice"),
    ],
)
def test_bad_settings(build, words):
    with pytest.raises(SettingError, match=words):
        build()


def test_a_subfolder_given_by_its_full_path_may_hold_a_stray_table(tmp_path):
    folder = write_files(write_pairs(tmp_path / "pictures", 3), {"info.csv": "a,b\n1,2\n"})
    assert Loader(Source(tmp_path, images=str(folder)), 1).samples == 3


def test_the_roots_own_path_does_not_hold_out_an_uncaptioned_picture(tmp_path):
    root = tmp_path / "test" / "set"
    write_pairs(root / "pictures" / "val", 3)
    write_files(root, {"pictures/b.jpg": (root / "pictures/val/000.jpg").read_bytes(), "train.zip": "x"})
    assert Loader(Source(root, images=str(root / "pictures")), 1).samples == 3
