"""`normalize=` gives torchvision's values on every path that writes pixels."""

import pytest
import torch
from torchvision.transforms.functional import normalize, to_tensor

from loaders import Cache, Crop, Encoder, GeneratedData, Loader, Picture, Source
from loaders.errors import SampleError, SettingError
from tests.helpers import encoded, npy, picture, write_files
from tests.sets import Set, make

CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    kinds = {"a.jpg": "JPEG", "b.png": "PNG", "c.webp": "WEBP", "d.bmp": "BMP"}
    files = {name: encoded(picture(48, 40, seed), kind) for seed, (name, kind) in enumerate(kinds.items())}
    files["e.jpg"] = encoded(picture(48, 40).convert("L"))
    return write_files(tmp_path_factory.mktemp("mixed"), {**files, **{f"{name[0]}.txt": "a" for name in files}})


def images(source, **settings):
    return next(iter(Loader(source, 5, **{"image_size": 16, "workers": 2, **settings})))["image"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"crop": Crop(flip=0.5, interpolation="lanczos")},
        {"cache": True, "crop": Crop(flip=0.5)},
        {"cache": True, "crop": Crop(jitter=3)},
        {"processes": True},
        {"transform": to_tensor},
    ],
)
def test_the_values_are_torchvisions(mixed, tmp_path, routines, dtype, settings):
    settings = {**settings, "cache": tmp_path if "cache" in settings else None}
    expected = normalize(images(mixed, **settings), *CLIP).to(dtype)
    assert images(mixed, normalize=CLIP, dtype=dtype, **settings).equal(expected)


def test_generated_data_and_single_numbers():
    source = GeneratedData(5)
    assert images(source, normalize=CLIP).equal(normalize(images(source), *CLIP))
    assert images(source, normalize=(0.5, 0.25)).equal(normalize(images(source), [0.5] * 3, [0.25] * 3))


def test_masks_and_pictures_with_their_own_range_are_left_alone(tmp_path):
    pictures = {"image": "image", "hint": Picture("hint", value_range=(0, 1)), "absent": Picture("mask", optional=True)}
    source = Set("records", tmp_path).source(images=pictures, masks={"weights": Picture("mask", optional=True)})
    plain, scaled = (next(iter(make(source, 12, dtype="float32", normalize=each))) for each in (None, CLIP))
    assert scaled["hint"].equal(plain["hint"])
    assert scaled["weights"].equal(plain["weights"])
    assert not plain["absent_present"].all()
    assert scaled["absent"].equal(normalize(plain["absent"], *CLIP))


def test_an_encoder_gets_normalised_pixels_and_its_own_store(mixed, tmp_path):
    cache = Cache(tmp_path, latents=Encoder(lambda batch: batch["image"], "copy"))
    for each in (None, CLIP, (0.5, 0.5)):
        batch = next(iter(Loader(mixed, 5, image_size=16, normalize=each, cache=cache)))
        assert batch["latent"].equal(images(mixed, normalize=each))


@pytest.mark.parametrize(
    "settings, words",
    [
        ({"dtype": "uint8"}, "normalize needs a float dtype"),
        ({"value_range": (-1, 1)}, "set only one"),
        ({"normalize": ((123.7, 116.3, 103.5), (58.4, 57.1, 57.4))}, "values in 0..1"),
        ({"normalize": (0.5, 0)}, "each std above 0"),
        ({"normalize": (0.5, float("nan"))}, "each std above 0"),
        ({"normalize": (0.5, 0.5, 0.5)}, r"must be \(mean, std\)"),
        ({"normalize": ((0.5, 0.5), 0.5)}, "one number or three"),
        ({"normalize": True}, r"must be \(mean, std\)"),
    ],
)
def test_refusals(mixed, settings, words):
    with pytest.raises(SettingError, match=words):
        Loader(mixed, 1, **{"normalize": CLIP, **settings})


def test_nothing_is_normalised_twice(mixed, tmp_path):
    with pytest.raises(SampleError, match="normalize would scale them again"):
        images(mixed, normalize=CLIP, transform=lambda image: normalize(to_tensor(image), *CLIP))
    write_files(tmp_path, {"vae/0.npy": npy(torch.zeros(4, 2, 2).numpy())})
    with pytest.raises(SettingError, match="normalize cannot apply"):
        Loader(Source(tmp_path, latents="vae"), 1, normalize=CLIP)
