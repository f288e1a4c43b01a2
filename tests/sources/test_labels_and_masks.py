"""Class labels, and masks that only some pictures have."""

import gc
import weakref

import numpy as np
import pytest
import torch
from PIL import Image

from loaders import Cache, Captions, Crop, Encoder, Picture, Source
from loaders.errors import CacheError, DatasetError, SettingError
from tests.helpers import LENIENT, encoded, epochs, npy, picture, write_files
from tests.sets import make
from tests.shards import jpeg, tar_bytes


def only_batch(source, **changes):
    (batch,) = make(source, 99, shuffle=False, **changes)
    return batch


@pytest.mark.parametrize("prefix", ["", "train/", "images/"])
def test_class_folders_need_no_captions(tmp_path, prefix):
    write_files(tmp_path, {prefix + name: jpeg(0) for name in ("owl/1.jpg", "cat/1.jpg", "cat/more/2.jpg")})
    loader = make(Source(tmp_path, columns=["label"]), shuffle=False, tokenizer="simple")
    (batch,) = loader
    assert (batch["label"].tolist(), batch["caption"]) == ([0, 0, 1], ["cat", "cat", "owl"])
    assert "each caption is the name of its sample's class" in loader.sources[0].notes[-1]
    assert batch["label"].dtype == torch.int64
    assert loader.classes == {"label": ["cat", "owl"]}
    assert only_batch(Source(tmp_path, columns="label", where={"label": "owl"}, caption="an {label}"))[
        "label"
    ].tolist() == [1]


def test_a_class_may_be_called_train(tmp_path):
    write_files(tmp_path, {name: jpeg(0) for name in ("train/bus/1.jpg", "train/train/1.jpg", "val/bus/1.jpg")})
    assert only_batch(Source(tmp_path, columns=["label"]))["caption"] == ["bus", "train"]
    assert only_batch(Source(tmp_path / "train", columns=["label"]))["label"].tolist() == [0, 1]


def test_mixed_class_folders_share_one_numbering(tmp_path):
    write_files(tmp_path, {name: jpeg(0) for name in ("a/owl/1.jpg", "a/cat/1.jpg", "b/dog/1.jpg", "b/owl/1.jpg")})
    batch = only_batch([Source(tmp_path / name, columns=["label"]) for name in "ab"])
    assert dict(zip(batch["caption"], batch["label"].tolist())) == {"cat": 0, "dog": 1, "owl": 2}


@pytest.mark.parametrize("in_tar", [False, True])
def test_labels_in_cls_files(tmp_path, in_tar):
    files = {
        f"{n}.{ending}": content for n in range(3) for ending, content in (("jpg", jpeg(n)), ("cls", f"{7 * n}\n"))
    }
    write_files(tmp_path, {"0.tar": tar_bytes(files)} if in_tar else files)
    for columns in (["label"], {"label": "cls"}):
        assert only_batch(Source(tmp_path, columns=columns))["label"].tolist() == [0, 7, 14]
    with pytest.raises(DatasetError, match="caption"):
        make(Source(tmp_path, columns=["label"]), tokenizer="simple")


def half(size=(32, 32)):
    """Returns a mask whose right half is white."""
    levels = np.zeros(size, np.uint8)
    levels[:, size[1] // 2 :] = 255
    return Image.fromarray(levels)


def assert_half(mask):
    assert mask[0, :, :7].max() == 0
    assert mask[0, :, 9:].min() == 255


@pytest.mark.parametrize("in_tar", [False, True])
@pytest.mark.parametrize("cache", [False, True])
def test_a_mask_in_the_alpha_channel_or_beside_the_picture(tmp_path, settled, in_tar, cache):
    see_through = picture(32, 32)
    see_through.putalpha(half())
    files = {"a.png": encoded(see_through, "PNG"), "b.jpg": jpeg(2), "c.png": encoded(picture(32, 32), "PNG")}
    files.update({"b-masklabel.png": encoded(half((56, 56)), "PNG"), **{f"{name}.txt": name for name in "abc"}})
    write_files(tmp_path / "set", {"0.tar": tar_bytes(files)} if in_tar else files)
    masks = {"alpha": Picture(channel="alpha", optional=True), "mask": Picture("{stem}-masklabel.png", optional=True)}
    loader = make(Source(tmp_path / "set", masks=masks), shuffle=False, cache=tmp_path / "cache" if cache else None)
    for _ in range(2):
        (batch,) = loader
        assert (batch["alpha_present"].tolist(), batch["mask_present"].tolist()) == ([1, 0, 0], [0, 1, 0])
        assert_half(batch["alpha"][0]), assert_half(batch["mask"][1])
        assert batch["alpha"][1:].min() == batch["mask"][::2].min() == 255
    assert not loader.skipped
    assert loader.stats.cached == 3 * cache


def test_a_subfolder_of_masks_may_lack_some_and_latents_may_lie_beside(tmp_path):
    files = {f"photos/{name}.jpg": jpeg(2) for name in "ab"}
    files.update(
        {"masks/b.png": encoded(half(), "PNG"), "z/a.npy": npy(np.ones((2, 3))), "z/b.npy": npy(np.ones((5, 3)))}
    )
    source = Source(write_files(tmp_path, files), "photos", Picture("masks", optional=True), "z", caption="a")
    batch = only_batch(source)
    assert batch["mask_present"].tolist() == [False, True]
    assert batch["mask"][0].min() == 255
    assert [tuple(each.shape) for each in batch["latent"]] == [(2, 3), (5, 3)]
    assert_half(batch["mask"][1])


def test_a_pattern_that_finds_nothing_or_too_much_is_reported(tmp_path):
    write_files(tmp_path, {name: jpeg(0) for name in ("a.jpg", "a_m.jpg", "b.jpg", "c.jpg", "c_m.jpg", "c_m.png")})
    loader = make(Source(tmp_path, masks="{stem}_m.*", caption="x"), errors=LENIENT)
    assert [row["key"] for row in epochs(loader)[0]] == ["a.jpg"]
    assert dict(loader.skipped) == {
        "b.jpg": "no file of this name: {stem}_m.*",
        "c.jpg": "several files of this name: 2 match {stem}_m.*",
    }
    with pytest.raises(DatasetError, match="no file in .* fits '{stem}-m.png'"):
        make(Source(tmp_path, masks=Picture("{stem}-m.png", optional=True), caption="x"))


@pytest.mark.parametrize(
    "settings, words",
    [
        ({"images": Picture(aligned=False)}, "first image, so it is not unaligned"),
        ({"images": Picture(size=8)}, "its size is image_size"),
        ({"images": {"a": "a", "b": Picture("b", channel="alpha")}}, "name 'b' in Source.masks"),
        ({"masks": Picture(optional=True)}, "needs a place"),
        ({"text": {"a": 0}}, "must be above 0"),
        ({"text": "a", "caption": "b"}, "both give the captions"),
        ({"limit": 0}, "Source.limit"),
        ({"encoding": "klingon"}, "Source.encoding"),
    ],
)
def test_bad_settings_are_refused_at_once(settings, words):
    with pytest.raises(SettingError, match=words):
        Source("anywhere", **settings)


def test_a_picture_that_the_encoder_reads_is_replaced_even_when_the_encoder_is_gone(tmp_path):
    write_files(tmp_path / "set", {f"{name}/0.jpg": jpeg(0) for name in ("image", "read", "unread", "mask")})

    def entries(encode, inputs):
        source = Source(tmp_path / "set", ["image", "read", "unread"], "mask", caption="a")
        batch = only_batch(source, cache=Cache(tmp_path, latents=Encoder(encode, "v", inputs)))
        return {"image", "read", "unread", "mask"} & set(batch)

    def encode(batch):
        return batch["image"] + batch["read"] * batch["mask"]

    named = ["image", "read", "mask"]
    assert entries(encode, named) == entries(None, named) == {"unread", "mask"}
    assert entries(encode, None) == entries(None, None) == {"read", "unread", "mask"}


def test_release_frees_the_models_unless_they_are_still_needed(folder, tmp_path):
    def prepared(budget):
        model = torch.nn.Conv2d(3, 4, 8, 8)
        cache = Cache(tmp_path / str(budget), budget, Encoder(lambda batch: model(batch["image"]), model))
        loader = make(folder, dtype="float32", cache=cache, crop=Crop(flip=0.5))
        loader.prepare(release=True)
        return loader, weakref.ref(model)

    loader, model = prepared(None)
    gc.collect()
    assert model() is None
    assert len(epochs(loader, 2)) == 2 * len(loader)
    with pytest.raises(CacheError, match="encoders are still needed"):
        prepared(20_000)


def test_a_function_that_draws_needs_variants_to_be_cached(folder, tmp_path):
    def loader(function, variants=None):
        cache = Cache(tmp_path, embeddings=Encoder(lambda batch: batch["tokens"]["b"], "v"), variants=variants)
        return make(folder, cache=cache, captions=Captions(function=function), tokenizer={"a": "simple", "b": "simple"})

    fixed = loader(lambda caption, record, rng: {"b": caption, "a": "short"})
    fixed.prepare(release=True)
    for batch in fixed:
        assert set(batch["caption"]) == {"short"}
        assert torch.equal(batch["embedding"], batch["tokens"]["b"])
        assert not torch.equal(batch["tokens"]["a"], batch["tokens"]["b"])
    with pytest.raises(SettingError, match=r"draws from its rng.*Cache\(variants=n\)"):
        loader(lambda caption, record, rng: rng.choice("ab"))
    drawn = loader(lambda caption, record, rng: str(rng.random()), 2)
    drawn.prepare(release=True)
    assert len({row["caption"] for step in epochs(drawn, 12) for row in step}) == 2 * 22
