"""Pictures come out as a photo viewer shows them."""

import io
import json
import struct
import sys
import tracemalloc
import zlib

import numpy as np
import pillow_heif
import pytest
import simplejpeg
import torch
from PIL import Image, ImageCms, ImageFile, PngImagePlugin, features

from loaders import Captions, Decoding, ErrorBudget, EveryDreamBatch, Loader, T2IDatasetMS, TextImageDataset
from loaders.errors import DamagedContent, MissingDecoder, SettingError
from loaders.images.header import read_size, record_size
from loaders.images.unencoded import content_bytes
from tests import profiles
from tests.helpers import channels_last, decode_upright, encoded, epochs, exif, json_lines, picture, psnr, write_files
from tests.shards import tar_bytes

pytestmark = pytest.mark.usefixtures("routines")
COLOUR = (70, 160, 90)


def flat(colour=COLOUR, mode="RGB", size=(64, 32)):
    return Image.new(mode, size, colour)


def heic(image, **options):

    out = io.BytesIO()
    pillow_heif.from_pillow(image).save(out, quality=95, **options)
    return out.getvalue()


def avif(image, **options):
    if not has_own_avif():
        import pillow_avif  # noqa: F401
    return encoded(image, "AVIF", quality=95, **options)


def has_own_avif():
    return "avif" in features.modules and features.check_module("avif")


def one_image(folder, data, **settings):
    write_files(folder, {"a.jpg": data, "a.txt": "a"})
    return Loader(folder, 1, **{"image_size": 16, "dtype": "uint8", **settings})


def centre(loader):
    return next(iter(loader))["image"][0, :, 8, 8].tolist()


def test_all_of_pngsuite(shared_data):
    expected = np.load(shared_data / "pngsuite" / "expected_on_white.npz")
    paths = sorted((shared_data / "pngsuite").glob("*.png"))
    wrong = {}
    for path in paths:
        wanted = expected[path.stem if path.stem in expected else path.name]
        pixels = decode_upright(path.read_bytes())
        assert read_size(str(path)) == wanted.shape[:2]
        if (error := np.abs(pixels.astype(int) - wanted).max()) > 2:
            wrong[path.name] = error
    assert len(paths) == 161
    assert not wrong


def test_the_eight_orientations_share_a_bucket_and_a_picture(shared_data):

    (batch,) = Loader(shared_data / "exif", 8, buckets=True, dtype="uint8", captions=Captions(missing="empty"))
    assert len(batch["key"]) == 8
    assert len(set(map(tuple, batch["original_size"].tolist()))) == 1
    assert batch["image"].shape[2] < batch["image"].shape[3]
    assert all(psnr(batch["image"][0], image) > 25 for image in batch["image"])


@pytest.mark.parametrize(
    "encode",
    [lambda image, kind=kind, **options: encoded(image, kind, **options) for kind in ("JPEG", "PNG", "WEBP", "TIFF")]
    + [avif, heic],
    ids=["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIC"],
)
def test_upright_in_pixels_bucket_and_conditioning_whatever_the_extension(tmp_path, encode):
    stored = picture(64, 32, grain=32)
    (batch,) = one_image(tmp_path, encode(stored, exif=exif(6)), buckets=[(32, 64), (64, 32)])
    assert batch["original_size"].tolist() == batch["target_size"].tolist() == [[64, 32]]
    assert psnr(channels_last(batch["image"][0]), stored.transpose(Image.Transpose.ROTATE_270)) > 28


def test_a_missing_decoder_names_its_extra(monkeypatch):
    files = {"heic": heic(flat()), "avif": avif(flat())}
    for module in ("pillow_heif", "pillow_avif.AvifImagePlugin"):
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(features, "check_module", lambda name: False)
    for extra, data in files.items():
        with pytest.raises(MissingDecoder, match=f"needs the '{extra}' extra"):
            decode_upright(data)
    with pytest.raises(MissingDecoder, match="JPEG XL needs"):
        decode_upright(b"\xff\x0a" + bytes(20))


@pytest.mark.parametrize("is_packed", [False, True], ids=["folder", "tar"])
def test_a_missing_decoder_stops_the_run_at_the_start(tmp_path, monkeypatch, is_packed):
    files = {"a.jpg": encoded(flat()), "a.txt": "a", "b.jpg": encoded(flat()), "b.txt": "b"}
    files.update({"c.heic": heic(flat()), "c.txt": "c"})
    write_files(tmp_path, {"0.tar": tar_bytes(files)} if is_packed else files)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(MissingDecoder, match="needs the 'heic' extra"):
        Loader(tmp_path, 2)


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF"])
def test_an_animation_gives_its_first_frame(kind):
    data = encoded(flat(), kind, save_all=True, append_images=[flat((255, 0, 0))])
    assert np.abs(decode_upright(data).astype(int) - COLOUR).max() <= 3


@pytest.mark.parametrize(
    "image, options",
    [(flat((9, 9, 9, 0), "RGBA"), {}), (flat((9, 0), "LA"), {}), (flat(0, "P"), {"transparency": 0})]
    + [(flat(900, "I;16"), {"transparency": 900}), (flat(), {"transparency": COLOUR})],
)
def test_the_background_is_settable_and_the_hidden_colour_never_shows(tmp_path, image, options):
    data = encoded(image, "PNG", **options)
    assert centre(one_image(tmp_path, data)) == [255] * 3
    assert centre(one_image(tmp_path, data, decoding=Decoding(background=(0, 128, 30)))) == [0, 128, 30]


def test_float_pixels_count_as_0_to_1():
    assert (decode_upright(encoded(flat(0.5, "F"), "TIFF")) == 128).all()


def test_ycck_is_not_inverted():

    inks = np.full((16, 16, 4), (255, 0, 0, 200), np.uint8)  # Adobe stores them inverted
    data = simplejpeg.encode_jpeg(inks, 95, "CMYK")
    assert simplejpeg.decode_jpeg_header(data)[2] == "YCCK"
    assert np.abs(decode_upright(data).astype(int) - (200, 0, 0)).max() <= 3


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("primaries", [profiles.ADOBE_RGB, profiles.DISPLAY_P3], ids=["Adobe RGB", "P3"])
def test_wide_gamuts_become_srgb_unless_turned_off(tmp_path, kind, primaries):
    data = encoded(flat((110, 160, 90)), kind, icc_profile=profiles.rgb_profile(primaries), lossless=True)
    expected = profiles.in_srgb((110, 160, 90), primaries)
    assert np.abs(expected - (110, 160, 90)).max() > 10
    assert centre(one_image(tmp_path, data)) == pytest.approx(expected, abs=3)
    assert centre(one_image(tmp_path, data, transform=lambda image: image)) == pytest.approx(expected, abs=3)
    assert centre(one_image(tmp_path, data, decoding=Decoding(srgb=False))) == pytest.approx((110, 160, 90), abs=2)


def test_a_profile_split_over_segments_and_one_under_transparency(tmp_path):
    profile = profiles.rgb_profile(profiles.ADOBE_RGB)
    expected = profiles.in_srgb((110, 160, 90), profiles.ADOBE_RGB)
    long = encoded(flat((110, 160, 90)), icc_profile=profile + bytes(150_000))
    assert centre(one_image(tmp_path, long)) == pytest.approx(expected, abs=3)
    half = encoded(flat((110, 160, 90, 128), "RGBA"), "PNG", icc_profile=profile)
    blended = centre(one_image(tmp_path, half, decoding=Decoding(background=COLOUR)))
    assert blended == pytest.approx((expected + COLOUR) / 2, abs=2)


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_grey_and_cmyk_profiles(tmp_path, kind):
    grey = encoded(flat(128, "L"), kind, icc_profile=profiles.linear_grey_profile())
    assert centre(one_image(tmp_path, grey)) == pytest.approx([188] * 3, abs=2)
    inked = encoded(flat((0, 255, 255, 0), "CMYK"), kind, icc_profile=profiles.colourless_cmyk_profile())
    assert centre(one_image(tmp_path, inked)) == pytest.approx([119] * 3, abs=3)


def test_an_srgb_profile_changes_no_pixel():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    tagged, plain = (decode_upright(encoded(picture(32, 32), **options)) for options in ({"icc_profile": profile}, {}))
    assert np.array_equal(tagged, plain)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize(
    "profile", [b"junk", profiles.rgb_profile(profiles.ADOBE_RGB)[:200], profiles.linear_grey_profile()], ids=range(3)
)
def test_a_broken_profile_is_ignored_with_one_warning(tmp_path, caplog, kind, profile):
    loader = one_image(tmp_path, encoded(flat(), kind, icc_profile=profile))
    assert centre(loader) == centre(loader) == pytest.approx(COLOUR, abs=2)
    assert not loader.damaged
    assert caplog.text.count("a.jpg: ignoring its colour profile") == 1


NOISY = picture(128, 128, grain=1)
WHOLE = {kind: encoded(NOISY, kind) for kind in ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")}
WHOLE.update(progressive=encoded(NOISY, progressive=True), cmyk=encoded(NOISY.convert("CMYK")))


@pytest.mark.parametrize("lenient_pillow", [False, True])
@pytest.mark.parametrize("kind", WHOLE)
def test_half_a_file_is_never_half_grey(monkeypatch, kind, lenient_pillow):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient_pillow)
    data = WHOLE[kind]
    assert decode_upright(data).shape == (128, 128, 3)
    with pytest.raises(DamagedContent):
        decode_upright(data[: len(data) // 2])


@pytest.mark.parametrize("kind", ["PNG", "cmyk", "progressive"])
def test_a_download_that_ends_in_zeros_is_damaged(monkeypatch, kind):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    data = WHOLE[kind]
    with pytest.raises(DamagedContent):
        decode_upright(data[: len(data) // 2].ljust(len(data), b"\0"))


def png_claiming(width, height):
    data = encoded(flat(), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def test_the_pixel_limit_is_settable_and_needs_no_memory(tmp_path):
    tracemalloc.start()
    with pytest.raises(DamagedContent, match="claims 50000 x 50000 pixels; the limit is 250,000,000"):
        decode_upright(png_claiming(50_000, 50_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 << 20
    for kind in ("JPEG", "PNG"):
        assert decode_upright(encoded(flat(), kind), Decoding(max_pixels=2048)).shape == (32, 64, 3)
        with pytest.raises(DamagedContent, match="the limit is 2,047"):
            decode_upright(encoded(flat(), kind), Decoding(max_pixels=2047))


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.broadcast_to(np.float32(0.5), (200_000, 100_000, 3)),
        lambda: torch.zeros((), dtype=torch.float16).expand(3, 200_000, 100_000),
        lambda: PngImagePlugin.PngImageFile(io.BytesIO(png_claiming(100_000, 200_000))),
    ],
    ids=["array", "tensor", "PIL"],
)
def test_a_huge_picture_in_a_record_is_neither_loaded_nor_copied(make):
    assert record_size(lambda _: None, make) == (200_000, 100_000)
    for use in (decode_upright, content_bytes):
        with pytest.raises(DamagedContent, match="claims 100000 x 200000 pixels"):
            use(make())


@pytest.mark.parametrize("settings", [{"image_size": 8}, {"image_size": 8, "transform": lambda image: image}])
def test_pictures_in_records_obey_the_limit_and_need_a_pixel(settings):
    sound = {"PIL": flat(), "array": np.asarray(flat()), "tensor": torch.zeros(3, 32, 64)}
    large = {"wide": flat(size=(65, 32)), "tall": np.zeros((33, 64)), "planes": torch.zeros(3, 33, 64)}
    empty = {"no rows": flat(size=(4, 0)), "no columns": np.zeros((4, 0, 3), np.uint8)}
    records = [{"image": image, "caption": name} for name, image in {**sound, **large, **empty}.items()]
    loader = Loader(records, 1, decoding=Decoding(max_pixels=2048), errors=ErrorBudget(share=1), **settings)
    assert {batch["caption"][0] for batch in loader} == set(sound)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP", "GIF", "TIFF", "cmyk"])
def test_pillows_own_limit_neither_applies_nor_changes(monkeypatch, kind):
    expected = decode_upright(WHOLE[kind])
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert np.array_equal(decode_upright(WHOLE[kind]), expected)
    assert Image.MAX_IMAGE_PIXELS == 100


@pytest.mark.parametrize(
    "data, words",
    [
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_what_is_no_picture_says_what_it_is(data, words):
    with pytest.raises(DamagedContent, match=words):
        decode_upright(data)


def test_the_drop_ins_decode_the_same_way(tmp_path):
    image = flat((110, 160, 90, 255), "RGBA")
    image.paste((0, 0, 0, 0), (0, 0, 32, 32))
    data = encoded(image, "PNG", exif=exif(6), icc_profile=profiles.rgb_profile(profiles.ADOBE_RGB))
    record = {"image_file": "a.jpg", "bucket": "64x32", "captions": ["a"]}
    write_files(
        tmp_path, {"a.jpg": data, "a.txt": "a", "set.jsonl": json_lines(record), "packs.json": json.dumps([[0]])}
    )
    tim = T2IDatasetMS(tmp_path, tmp_path / "packs.json", tmp_path / "set.jsonl")[0]["image"]
    pictures = [
        channels_last(TextImageDataset(tmp_path, resize_ratio=1)[0][1]) * 255,
        (EveryDreamBatch(tmp_path, resolution=256)[0]["image"] + 1) * 127.5,
        (channels_last(tim) + 1) * 127.5,
    ]
    for pixels in pictures:
        assert pixels[0, 0] == pytest.approx([255] * 3, abs=1)
        assert pixels[-1, 0] == pytest.approx(profiles.in_srgb((110, 160, 90), profiles.ADOBE_RGB), abs=3)


def test_nothing_is_written_beside_the_data(tmp_path):
    def state():
        return {path: path.stat().st_mtime_ns for path in [tmp_path, *tmp_path.rglob("*")]}

    write_files(tmp_path, {"10_cat/a.jpg": WHOLE["JPEG"]})
    before = state()
    assert len(epochs(Loader(tmp_path, 10, buckets=True))) == 1
    assert state() == before


@pytest.mark.parametrize("settings", [{"background": "white"}, {"background": (0, 0, 256)}, {"max_pixels": 0}])
def test_bad_settings(settings):
    with pytest.raises(SettingError, match=next(iter(settings))):
        Decoding(**settings)
