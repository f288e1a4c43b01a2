"""Decoding, cropping and resizing, beside Pillow."""

import io
import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps
from torchvision.transforms import RandomResizedCrop

from loaders import Crop, Decoding
from loaders.errors import DamagedContent
from loaders.images.colour import conversion_for
from loaders.images.crop import Box, Size
from tests.boxes import centre_box
from tests.helpers import decode_upright, encoded, exif, picture, psnr, reduction_for, rendered
from tests.profiles import ADOBE_RGB, DISPLAY_P3, rgb_profile

pytestmark = pytest.mark.usefixtures("routines")


def ours(data, size, box):
    return rendered(data, lambda _: box, size, Decoding(srgb=False))


def pillows(data, size, box):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    corners = (box.left, box.top, box.left + box.width, box.top + box.height)
    return image.crop(corners).resize(size[::-1], Image.Resampling.BILINEAR)


@given(st.data(), st.sampled_from(["JPEG", "PNG"]))
def test_any_crop_and_size_matches_pillow(routines, data, kind):
    width, height, *size = (data.draw(st.integers(1, 63)) for _ in range(4))
    top = data.draw(st.integers(0, height - 1))
    left = data.draw(st.integers(0, width - 1))
    box = Box(top, left, data.draw(st.integers(1, height - top)), data.draw(st.integers(1, width - left)))
    image = encoded(picture(width, height, grain=2), kind)
    # The kernel's inverse DCT may round brightness and colour the other way, and in blue the two add up.
    allowed = 4 if (routines, kind) == ("auto", "JPEG") else 2
    assert np.abs(ours(image, Size(*size), box).astype(int) - pillows(image, Size(*size), box)).max() <= allowed


@pytest.mark.parametrize("side, reduction", [(200, 1), (100, 2), (96, 2), (50, 4), (25, 8)])
@pytest.mark.parametrize("left", [0, 1, 3, 101, 238])
def test_reduced_decoding_does_not_shift_the_picture(side, reduction, left):
    data = encoded(picture(625, 427, grain=20), quality=95)
    size = Size(side, side)
    box = Box(21, left, 384, 384)
    assert reduction_for(data, box, size) == reduction
    assert psnr(ours(data, size, box), pillows(data, size, box)) > 38


@pytest.mark.parametrize("side", [64, 128, 256])
def test_real_photos_match_pillow(shared_data, side):
    scores = []
    size = Size(side, side)
    for path in sorted((shared_data / "coco" / "images").iterdir()):
        with Image.open(path) as image:
            box = centre_box(Size(image.height, image.width), size)
        scores.append(psnr(ours(path.read_bytes(), size, box), pillows(path.read_bytes(), size, box)))
    assert np.median(scores) >= 40
    assert min(scores) >= 35


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_pictures_are_upright(kind, orientation):
    stored = picture(250, 170, grain=16)
    data = encoded(stored, kind, exif=exif(orientation))
    size = Size(24, 40)
    box = Box(9, 4, 96, 160)
    upright = encoded(stored, "PNG", exif=exif(orientation))
    assert psnr(ours(data, size, box), pillows(upright, size, box)) > 30
    assert decode_upright(data).shape == ((250, 170, 3) if orientation > 4 else (170, 250, 3))


def test_a_malformed_exif_tag_does_not_hide_the_orientation():
    entries = struct.pack("<HHII", 0x010F, 2, 2**31, 2**31) + struct.pack("<HHII", 0x0112, 3, 1, 6)
    tags = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 500) + entries
    assert decode_upright(encoded(picture(64, 32), exif=tags)).shape == (64, 32, 3)


def test_cameras_orientations_agree(shared_data):
    first, *others = (decode_upright(path.read_bytes()) for path in sorted((shared_data / "exif").glob("*.jpg")))
    assert len(others) == 7
    assert all(psnr(first, other) > 25 for other in others)


@pytest.mark.parametrize(
    "mode, colour, kind, options, expected",
    [
        ("RGBA", (255, 0, 0, 0), "PNG", {}, (255, 255, 255)),
        ("LA", (0, 128), "PNG", {}, (127, 127, 127)),
        ("P", 0, "PNG", {"transparency": 0}, (255, 255, 255)),
        ("I;16", 32768, "PNG", {}, (128, 128, 128)),
        ("L", 90, "JPEG", {}, (90, 90, 90)),
        ("CMYK", (0, 255, 255, 55), "JPEG", {}, (200, 0, 0)),
        ("RGB", (10, 200, 90), "JPEG", {"progressive": True}, (10, 200, 90)),
        ("RGB", (10, 200, 90), "BMP", {}, (10, 200, 90)),
        ("RGB", (10, 200, 90), "GIF", {}, (10, 200, 90)),
    ],
)
def test_colours_are_a_viewers(mode, colour, kind, options, expected):
    pixels = decode_upright(encoded(Image.new(mode, (16, 16), colour), kind, **options))
    assert np.abs(pixels.astype(int) - expected).max() <= 2


def test_stray_bytes_between_segments_are_harmless():
    clean = encoded(picture(64, 64))
    at = clean.index(b"\xff\xda")
    assert psnr(decode_upright(clean[:at] + b"\0\0\0" + clean[at:]), decode_upright(clean)) > 50


def claiming(width, height):
    data = encoded(picture(16, 16))
    at = data.index(b"\xff\xc0") + 5
    return data[:at] + struct.pack(">HH", height, width) + data[at + 4 :]


JPEG = encoded(picture(128, 128))
PNG = encoded(picture(128, 128), "PNG")


@pytest.mark.parametrize(
    "data, cause",
    [
        (b"", "empty"),
        (b"<html>404</html>", "not an image"),
        (JPEG[: len(JPEG) // 2], "Premature end"),
        (JPEG[: len(JPEG) // 2] + b"\xff\xd9", "premature end"),
        (PNG[: len(PNG) // 2], "truncated"),
        (claiming(60000, 60000), "claims 60000 x 60000"),
    ],
    ids=["empty", "text", "half", "half with an end marker", "half a PNG", "bomb"],
)
def test_damage_is_named(data, cause):
    with pytest.raises(DamagedContent, match=cause):
        decode_upright(data)


def test_half_a_jpeg_is_damaged_even_if_the_script_lets_pillow_load_it(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with pytest.raises(DamagedContent):
        decode_upright(JPEG[: len(JPEG) // 2])


@given(st.lists(st.tuples(st.integers(3, 700), st.integers(0, 255)), max_size=4), st.integers(3, 4000))
def test_mangled_jpegs_decode_or_are_damaged(edits, length):
    data = bytearray(encoded(picture(128, 128), exif=exif(6)))
    for at, value in edits:
        data[at] = value
    size = Size(16, 16)
    try:
        pixels = rendered(bytes(data[:length]), lambda found: centre_box(found, size), size)
    except DamagedContent as damage:
        assert str(damage)
    else:
        assert pixels.shape == (16, 16, 3)


@pytest.mark.parametrize("scale, ratio", [((0.08, 1.0), (3 / 4, 4 / 3)), ((0.75, 1.0), (1.0, 1.0))])
@pytest.mark.parametrize("size", [Size(100, 110), Size(300, 100)])
def test_random_crops_follow_torchvisions_distribution(scale, ratio, size):
    crop = Crop(scale, ratio)
    image = torch.empty(3, *size)
    draws = np.random.RandomState(0).rand(3000, crop.draws_needed).tolist()
    boxes = crop.boxes(np.full((len(draws), 2), size), np.full((len(draws), 2), 32), np.array(draws))
    torch.manual_seed(0)
    expected = np.array([RandomResizedCrop.get_params(image, scale, ratio) for _ in range(3000)])
    assert (boxes[:, :2] + boxes[:, 2:] <= size).all()
    assert np.allclose(boxes.mean(axis=0), expected.mean(axis=0), rtol=0.06, atol=0.4)
    assert np.allclose(boxes.std(axis=0), expected.std(axis=0), rtol=0.06, atol=0.4)


@given(st.data(), st.sampled_from(["bilinear", "bicubic"]))
def test_a_crop_reads_nothing_from_the_next_row(data, interpolation):
    """The picture's left edge is white, and would show in the last column."""
    stored = np.zeros((200, 300, 3), np.uint8)
    stored[:, :8] = 255
    left = data.draw(st.integers(32, 120))
    side = data.draw(st.sampled_from([16, 50, 100, 160, 300, 400]))
    box = Box(data.draw(st.integers(0, 40)), left, 160, 300 - left - data.draw(st.integers(0, 30)))
    file = encoded(Image.fromarray(stored), quality=100, subsampling=0)
    assert rendered(file, lambda _: box, Size(side, side), interpolation=interpolation).max() <= 2


@given(st.data())
def test_large_crops_match_pillow_up_to_their_last_column(data):
    top = data.draw(st.integers(0, 40))
    left = data.draw(st.integers(0, 90))
    size = [data.draw(st.integers(20, 330)) for _ in range(2)]
    box = Box(top, left, 160, data.draw(st.integers(150, 300 - left)))
    image = encoded(picture(300, 200, grain=4), "PNG")
    assert np.abs(ours(image, Size(*size), box).astype(int) - pillows(image, Size(*size), box)).max() <= 2


@pytest.mark.parametrize("primaries", [ADOBE_RGB, DISPLAY_P3])
@pytest.mark.parametrize(
    "curve",
    [
        b"curv\0\0\0\0" + struct.pack(">IH2x", 1, 461),
        b"curv\0\0\0\0" + struct.pack(">I", 0),
        b"curv\0\0\0\0" + struct.pack(">I64H", 64, *(np.linspace(0, 1, 64) ** 2 * 65535).astype(int)),
        *(
            b"para\0\0\0\0" + struct.pack(f">H2x{len(numbers)}i", form, *[round(each * 65536) for each in numbers])
            for form, numbers in enumerate(
                [
                    [1.8],
                    [2.2, 1.1, -0.1],
                    [2.2, 1.05, -0.05, 0],
                    [2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045],
                    [2.4, 0.95, 0.05, 0.07, 0.1, -0.002, 0],
                ]
            )
        ),
    ],
    ids=lambda curve: f"{curve[:4].decode()}{len(curve)}",
)
def test_colour_tables_agree_with_littlecms(primaries, curve):
    conversion = conversion_for(rgb_profile(primaries, curve), "RGB")
    pixels = np.random.RandomState(0).randint(0, 256, (200, 200, 4), np.uint8)
    reference = np.asarray(conversion.apply(Image.fromarray(pixels[..., :3]))).astype(int)
    assert conversion.tables is not None
    assert np.abs(conversion.apply_to_pixels(pixels)[..., :3] - reference).max() <= 2


def test_a_profile_that_the_tables_would_get_wrong_stays_with_littlecms():
    raised_black = b"curv\0\0\0\0" + struct.pack(">I2H", 2, 4000, 65535)  # LittleCMS compensates for it
    conversion = conversion_for(rgb_profile(ADOBE_RGB, raised_black), "RGB")
    assert conversion.tables is None
    assert conversion.apply_to_pixels(np.zeros((1, 1, 4), np.uint8)).max() <= 2
