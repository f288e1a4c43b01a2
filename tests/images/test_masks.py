"""A mask has the same pixels on every path: aligned or not, cached or not, and whatever an earlier release stored."""

import numpy as np
import pytest
import torch
from PIL import Image

from loaders import Cache, Crop, Encoder, Loader, Picture, Source
from loaders.cache import finder
from loaders.errors import DatasetError, SettingError
from loaders.fields import layer
from tests.helpers import encoded, npy, picture, write_files

LEFT = np.tile(np.arange(16) < 8, (16, 1))


def labels(first, second, dtype=np.uint8):
    """The left half is marked: its top with one number, and its bottom with another."""
    return Image.fromarray((LEFT * np.repeat([first, second], 8)[:, None]).astype(dtype))


def in_alpha():
    return Image.fromarray(np.dstack([np.zeros((16, 16, 3), np.uint8), LEFT * np.uint8(255)]))


def with_palette(image, colours):
    image = Image.frombytes("P", image.size, image.tobytes())
    image.putpalette(colours)
    return image


FORMS = {
    "painted": (labels(255, 255), LEFT),
    "ones": (labels(1, 1), LEFT),
    "labels": (labels(25, 25), LEFT),
    "deep labels": (labels(90, 90, np.uint16), LEFT),
    "alpha": (in_alpha(), LEFT),
    "black palette": (with_palette(labels(2, 2), [0] * 9), LEFT),
    "soft": (labels(51, 51), LEFT * 0.2),
    "empty": (labels(0, 0), LEFT * 0),
    "empty, by a palette's second colour": (with_palette(Image.new("L", (16, 16), 1), [255] * 3 + [0] * 3), LEFT * 0),
}


def write(folder, mask):
    image = picture(mask.height, mask.width).resize(mask.size)
    write_files(
        folder, {"images/0.png": encoded(image, "PNG"), "images/0.txt": "a", "masks/0.png": encoded(mask, "PNG")}
    )
    return folder


def mask_of(folder, options=None, **settings):
    source = Source(folder, images="images", masks=Picture("masks", **(options or {})))
    (batch,) = Loader(source, 1, **{"image_size": 16, "workers": 0, **settings})
    return batch["mask"][0, 0].float().numpy()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("path", ["aligned", "unaligned", "bfloat16", "pixels", "copies", "beside latents"])
def test_every_path_gives_a_mask_the_same_strength(tmp_path, routines, form, path):
    mask, expected = FORMS[form]
    cache = tmp_path / "cache"
    settings = {
        "aligned": {},
        "unaligned": {"options": {"aligned": False, "size": (16, 16)}},
        "bfloat16": {"dtype": "bfloat16", "value_range": (-1, 1)},
        "pixels": {"cache": cache},
        "copies": {"cache": cache, "crop": Crop(jitter=2)},
        "beside latents": {"cache": Cache(cache, latents=Encoder(lambda batch: batch["image"], "copy"))},
    }[path]
    write(tmp_path / "set", mask)
    for _ in ("cold", "warm"):
        assert np.allclose(mask_of(tmp_path / "set", **settings), expected, atol=0.002)


@pytest.mark.parametrize("mask", [labels(3, 12), labels(2, 90, np.uint16), with_palette(labels(1, 2), [0] * 9)])
def test_several_small_numbers_need_a_choice(tmp_path, mask):
    write(tmp_path / "set", mask)
    with pytest.raises(DatasetError, match=r"Picture\(binary=True\)"):
        mask_of(tmp_path / "set")
    assert np.array_equal(mask_of(tmp_path / "set", {"binary": True}), LEFT)


@pytest.mark.parametrize("numbers", [(1, 1), (3, 12), (3, 40)])
def test_class_numbers_can_be_kept_or_all_counted(tmp_path, numbers):
    write(tmp_path / "set", labels(*numbers))
    for binary, expected in ((False, labels(*numbers)), (True, LEFT * 255)):
        options = {"binary": binary, "interpolation": "nearest"}
        assert np.array_equal(mask_of(tmp_path / "set", options, dtype="uint8", cache=tmp_path / "cache"), expected)


def test_a_dark_depth_map_keeps_its_levels(tmp_path):
    depths = labels(500, 5000, np.uint16)
    assert np.allclose(mask_of(write(tmp_path, depths)), np.asarray(depths) / 65535, atol=0.003)


def outside_the_crop():
    pixels = np.zeros((16, 48, 4), np.uint8)
    pixels[..., 3] = 255
    pixels[:, :8] = 255
    pixels[0, 0, 3] = 254
    return Image.fromarray(pixels)


def test_a_crop_that_misses_what_is_painted_is_empty(tmp_path):
    assert not mask_of(write(tmp_path, outside_the_crop())).any()


@pytest.mark.parametrize("form, is_kept", [("painted", True), ("ones", True), ("labels", False), ("alpha", False)])
def test_an_earlier_releases_entry_is_served_only_if_it_is_right(
    tmp_path, monkeypatch, settled, decodes, form, is_kept
):
    write(tmp_path / "set", FORMS[form][0])
    with monkeypatch.context() as earlier:
        earlier.setattr(finder, "REVISED", "")
        if not is_kept:
            earlier.setattr(layer, "open_faint_mask", lambda *_: None)
        assert (mask_of(tmp_path / "set", cache=tmp_path / "cache").max() == 1) == is_kept
    decodes.clear()
    for _ in range(2):
        assert np.array_equal(mask_of(tmp_path / "set", cache=tmp_path / "cache"), LEFT)
        assert len(decodes) == (0 if is_kept else 2)


def test_a_small_mask_from_a_cached_copy_lines_up_with_its_image(tmp_path):
    edge = Image.fromarray(np.tile((np.arange(512) >= 300) * np.uint8(255), (384, 1)))
    source = Source([{"image": edge, "mask": edge, "caption": "a"}], masks=Picture("mask", size=(32, 32)), repeats=40)
    (batch,) = Loader(source, 40, image_size=256, crop=Crop(scale=(0.5, 1)), cache=tmp_path)
    gaps = 32 * (batch["image"][:, 0, 0].mean(1) - batch["mask"][:, 0, 0].mean(1))
    assert gaps.abs().max() < 0.3


def test_an_unaligned_picture_has_the_flip_of_the_latent_beside_it(tmp_path):
    ramp = Image.fromarray(np.tile(np.arange(0, 256, 8, dtype=np.uint8), (24, 1)))
    images = {"image": "image", "other": Picture("other", aligned=False, size=(16, 16))}
    source = Source([{"image": ramp, "other": ramp, "caption": "a"}] * 32, images=images)
    cache = Cache(tmp_path, latents=Encoder(lambda batch: batch["image"], "copy"), variants=4)
    (batch,) = Loader(source, 32, image_size=16, crop=Crop(random=True, flip=0.5), cache=cache)
    latents, others = (batch[name][:, 0, 0, 0] > batch[name][:, 0, 0, -1] for name in ("latent", "other"))
    assert torch.equal(latents, others)
    assert 0 < latents.sum() < 32


@pytest.mark.parametrize("crop", [Crop(flip=0.5), Crop(random=True)])
def test_stored_latents_refuse_a_crop_that_they_cannot_follow_and_embeddings_do_not(tmp_path, crop):
    write_files(tmp_path, {"0.png": encoded(picture(16, 16), "PNG"), "0.txt": "a"})
    write_files(tmp_path, {"0.z.npy": npy(np.ones((4, 2, 2), "f4")), "0.text.npy": npy(np.ones((7, 3), "f4"))})
    with pytest.raises(SettingError, match="cannot follow"):
        Loader(Source(tmp_path, latents="{stem}.z.npy"), 1, crop=crop)
    (batch,) = Loader(Source(tmp_path, latents="{stem}.text.npy"), 1, crop=crop)
    assert batch["latent"].shape == (1, 7, 3)
