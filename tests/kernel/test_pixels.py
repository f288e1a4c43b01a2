"""The native kernel beside libjpeg-turbo and Pillow: its pixels, what it takes, and what it leaves to them."""

import io
import struct
import sys
import threading
import zlib

import numpy as np
import pytest
import simplejpeg
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile

from loaders import Crop, Decoding, Loader, Source, get_data, native
from loaders.errors import DamagedContent, LoaderError
from loaders.fields import layer
from loaders.images import jpeg, pillow, render
from loaders.images.crop import Box, Size, whole_picture, whole_pictures
from loaders.images.crop_plan import CropPlan
from loaders.images.decode import open_picture
from loaders.images.format import BYTES, PixelFormat
from loaders.images.opened_many import OpenedMany, open_plain_jpegs
from tests import profiles
from tests.fuzz_targets import with_checksums
from tests.helpers import (
    dalle_configs,
    decode_upright,
    encoded,
    epochs,
    exif,
    picture,
    psnr,
    reduction_for,
    rendered,
    using_routines,
    write_files,
    write_pairs,
)
from tests.kernel import progressive, writers
from tests.kernel.writers import PNG_CHANNELS, SAMPLINGS, chunk, segment
from tests.shards import write_parquet, write_tars

SMALL = Size(9, 7)
STEPS = st.sampled_from([1, 2, 9, 60, 255])
CODES = st.sampled_from(["short", "long", 1, 2])


def test_the_kernel_is_built():
    assert native.routines != "off", native.advice
    assert native.advice is None, native.advice


def is_taken(data, choose_box=whole_picture, size=SMALL):
    """Whether the kernel itself decodes a file."""
    try:
        opened = open_picture(data, Decoding())
    except DamagedContent:
        return False
    plan = CropPlan.of_one(opened.upright_size, choose_box(opened.upright_size), False, "bilinear")
    alone = OpenedMany.of([opened]).reduced_for(plan.boxes, np.array([size]), plan.interpolations)
    planes = render.Target.fresh(size).planes
    return bool(opened.file) and render.run_kernel(alone, plan, [planes], BYTES, render.Seconds())[0]


def gap(some, others):
    return np.abs(np.asarray(some).astype(int) - others).max()


def by_libraries(data, choose_box=whole_picture, *arguments):
    with using_routines("off"):
        return rendered(data, choose_box, *arguments)


def boxes(height, width):
    """Returns a strategy for any box in a picture of this size."""

    def span(size):
        return st.integers(0, size - 1).flatmap(lambda start: st.tuples(st.just(start), st.integers(1, size - start)))

    return st.builds(lambda rows, columns: Box(rows[0], columns[0], rows[1], columns[1]), span(height), span(width))


@pytest.mark.parametrize("sampling", SAMPLINGS)
@settings(max_examples=25)
@given(st.data())
def test_any_sampling_code_and_restart_interval_decodes_as_libjpeg_does(sampling, data):
    width = data.draw(st.integers(1, 90))
    height = data.draw(st.integers(1, 90))
    file = writers.jpeg(
        picture(width, height, grain=data.draw(st.integers(1, 9))),
        SAMPLINGS[sampling],
        step=data.draw(STEPS),
        restart=data.draw(st.sampled_from([0, 1, 2, 7])),
        codes=data.draw(CODES),
        padding=data.draw(st.sampled_from("10")),
    )
    box = data.draw(boxes(height, width))
    expected = np.asarray(Image.open(io.BytesIO(file)).convert("RGB"))[box.top :, box.left :][: box.height, : box.width]
    arguments = lambda _: box, Size(*box[2:])
    assert is_taken(file, *arguments)
    assert gap(rendered(file, *arguments), expected) <= 5


@pytest.mark.parametrize("sampling", SAMPLINGS)
@settings(max_examples=25)
@given(st.data())
def test_any_script_of_scans_gives_the_pixels_of_the_baseline_file(sampling, data):
    width = data.draw(st.integers(1, 60))
    height = data.draw(st.integers(1, 60))
    image = picture(width, height, grain=data.draw(st.integers(1, 9)))
    factors = SAMPLINGS[sampling]
    script = progressive.random_script(len(factors), seed=data.draw(st.integers(0, 9999)))
    step = data.draw(STEPS)
    longest_run = data.draw(st.sampled_from([1, 3, progressive.LONGEST_RUN]))
    file = progressive.jpeg(image, factors, script, step, data.draw(CODES), longest_run)
    baseline = writers.jpeg(image, factors, step)
    by_libjpeg = [np.asarray(Image.open(io.BytesIO(each))) for each in (file, baseline)]
    assert np.array_equal(*by_libjpeg), "the writer is wrong"
    box = data.draw(boxes(height, width))
    arguments = lambda _: box, Size(*box[2:])
    assert is_taken(file, *arguments)
    for routines in ("auto", "portable"):
        with using_routines(routines):
            assert np.array_equal(rendered(file, *arguments), rendered(baseline, *arguments))


@pytest.mark.parametrize("side", [600, 200, 100, 50])
def test_a_large_progressive_file_with_long_runs_at_each_reduction(side):
    image = Image.new("RGB", (1600, 1400), "teal")
    image.paste(picture(300, 200, grain=6), (900, 1150))
    file, baseline = (encoded(image, progressive=each) for each in (True, False))
    arguments = lambda _: Box(500, 701, 899, 899), Size(side, side)
    assert is_taken(file, *arguments)
    assert np.array_equal(rendered(file, *arguments), rendered(baseline, *arguments))


@pytest.mark.parametrize("is_progressive", [False, True])
@pytest.mark.parametrize("side", [64, 4])
def test_levels_that_would_overflow_are_left_to_libjpeg(is_progressive, side):
    """One changed byte among the quantisers is enough, and libjpeg has no complaint."""
    file = bytearray(encoded(picture(64, 64, grain=2), quality=100, progressive=is_progressive))
    file[file.index(b"\xff\xdb") + 5] = 200
    arguments = whole_picture, Size(side, side)
    assert not is_taken(bytes(file), *arguments)
    assert gap(rendered(bytes(file), *arguments), by_libraries(bytes(file), *arguments)) <= 2


@pytest.mark.parametrize("is_progressive", [False, True])
@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
@pytest.mark.parametrize("quality", [1, 10, 30, 50, 75, 90, 95, 100])
def test_every_quality_even_of_the_harshest_pictures(subsampling, quality, is_progressive):
    noise = np.random.RandomState(quality).randint(0, 2, (83, 131, 3), np.uint8) * 255
    chequers = np.indices((83, 131, 3))[:2].sum(axis=0).astype(np.uint8) % 2 * 255
    for image in (picture(131, 83), *map(Image.fromarray, (noise, chequers, noise[..., 0]))):
        file = encoded(
            image, quality=quality, subsampling=subsampling, optimize=quality % 4 == 2, progressive=is_progressive
        )
        expected = simplejpeg.decode_jpeg(file)
        assert is_taken(file)
        assert gap(decode_upright(file), expected) <= 5
        assert psnr(decode_upright(file), expected) > 47


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("reduction", [2, 4, 8])
def test_reduced_decoding_matches_libjpegs(sampling, reduction):
    muted = Image.blend(picture(301, 235, grain=6), Image.new("RGB", (301, 235), "grey"), 0.4)
    file = writers.jpeg(muted, SAMPLINGS[sampling])
    box = Box(3, 37, 224, 256)
    size = Size(112 // reduction, 128 // reduction)
    assert reduction_for(file, box, size) == reduction
    assert is_taken(file, lambda _: box, size) == (sampling not in writers.RARE_SAMPLINGS)
    assert psnr(rendered(file, lambda _: box, size), by_libraries(file, lambda _: box, size)) > 42


@pytest.mark.parametrize("side", [384, 200, 150])
def test_saturated_edges_are_clipped_before_the_resize_as_a_viewer_does(side):
    lines = np.full((512, 512, 3), 255, np.uint8)
    lines[::5, :, 1:] = lines[:, ::7, 1:] = 0
    file = encoded(Image.fromarray(lines), quality=90, subsampling="4:2:0")
    expected = Image.open(io.BytesIO(file)).resize((side, side), Image.Resampling.BILINEAR)
    assert is_taken(file)
    assert gap(rendered(file, whole_picture, Size(side, side)), expected) <= 3


def test_files_with_other_tables_in_one_call_do_not_disturb_each_other():
    kinds = [("4:2:0", "short"), ("4:2:0", "long"), ("grey", 1), ("4:4:4", 2), ("4:2:0", "long")]
    files = [writers.jpeg(picture(40, 30, grain=2), SAMPLINGS[name], 2, 0, codes) for name, codes in kinds]
    files += [encoded(picture(40, 30, seed)) for seed in (1, 2)]
    files.insert(3, files[0][:-40] + b"\xff\xd9")
    files += [progressive.jpeg(picture(40, 30), SAMPLINGS["4:2:0"], progressive.random_script(3, n)) for n in (1, 2)]
    files.append(files[1])
    _, pictures = open_plain_jpegs(files, Decoding())
    count = len(files)
    plan = CropPlan(pictures.sizes, whole_pictures(pictures.sizes), np.zeros(count, bool), ["bilinear"] * count)
    planes = np.zeros((count, 3, 30, 40), np.uint8)
    assert list(render.render(pictures, plan, list(planes), BYTES, render.Seconds())) == [3]
    for number in set(range(count)) - {3}:
        assert np.array_equal(planes[number].transpose(1, 2, 0), decode_upright(files[number]))


@pytest.mark.parametrize("colour_type", PNG_CHANNELS)
@settings(max_examples=25)
@given(st.data())
def test_any_png_filters_give_pillows_pixels_exactly(colour_type, data):
    width = data.draw(st.integers(1, 70))
    height = data.draw(st.integers(1, 100))
    levels = data.draw(st.integers(2, 256))
    random = np.random.RandomState(levels)
    pixels = random.randint(0, levels, (height, width, PNG_CHANNELS[colour_type]), np.uint8)
    palette = chunk(b"PLTE", random.bytes(3 * levels)) + chunk(b"tRNS", random.bytes(levels // 2))
    filters = data.draw(st.lists(st.integers(0, 4), min_size=1))
    piece = data.draw(st.sampled_from([7, 8192]))
    before = palette if colour_type == 3 else b""
    file = writers.png(pixels, colour_type, filters, before, chunk(b"tEXt", b"a\0b"), piece)
    box = data.draw(boxes(height, width))
    arguments = lambda _: box, Size(*box[2:]), Decoding(background=(10, 128, 250))
    assert is_taken(file)
    assert np.array_equal(rendered(file, *arguments), by_libraries(file, *arguments))


@given(st.data(), st.sampled_from(["bilinear", "bicubic"]), st.integers(1, 8), st.booleans())
def test_resizing_turning_and_flipping_match_pillow(data, interpolation, orientation, flip):
    width, height, *size = (data.draw(st.integers(1, 150)) for _ in range(4))
    muted = Image.blend(picture(width, height, grain=2), Image.new("RGB", (width, height), "grey"), 0.3)
    file = encoded(muted, "PNG", exif=exif(orientation))
    upright = Image.fromarray(by_libraries(file))
    box = data.draw(boxes(upright.height, upright.width))
    target = render.Target.fresh(Size(*size))._replace(flip=flip)
    render.render_one(open_picture(file, Decoding()), box, target, interpolation)
    part = upright.crop((box.left, box.top, box.left + box.width, box.top + box.height))
    expected = np.asarray(part.resize(size[::-1], Image.Resampling[interpolation.upper()]))
    assert gap(target.planes.transpose(1, 2, 0), expected[:, ::-1] if flip else expected) <= 2


@pytest.mark.parametrize("size", [Size(1, 70_000), Size(60_000, 1), Size(3000, 3000)])
def test_extreme_shrinking_keeps_the_level(size):
    file = encoded(Image.new("L", size[::-1], 132), "PNG")
    assert (rendered(file, whole_picture, Size(2, 2)) == 132).all()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("value_range", [(0, 1), (-1, 1), (-3.3, 700)])
def test_every_dtype_and_range_is_what_a_device_makes_of_the_bytes(folder, routines, dtype, value_range):
    def images(**options):
        return next(iter(Loader(folder, 8, image_size=(33, 47), crop=Crop(flip=0.5), **options)))["image"]

    expected = PixelFormat.parse(dtype, value_range).from_bytes(images(dtype="uint8"))
    assert torch.equal(images(dtype=dtype, value_range=value_range), expected)


@pytest.mark.parametrize("kind, mode", [("JPEG", "RGB"), ("JPEG", "L"), ("PNG", "RGBA"), ("PNG", "P"), ("PNG", "L")])
def test_a_matrix_profile_is_applied_in_the_kernel(kind, mode):
    file = encoded(picture(64, 48).convert(mode), kind, icc_profile=profiles.rgb_profile(profiles.DISPLAY_P3))
    assert is_taken(file)
    assert psnr(decode_upright(file), by_libraries(file)) > 45
    assert gap(decode_upright(file), decode_upright(file, Decoding(srgb=False))) > 4


def test_a_profile_is_applied_once_where_pillow_has_to_take_over(routines):
    file = encoded(Image.new("L", (64, 64), 128), icc_profile=profiles.linear_grey_profile())
    assert gap(decode_upright(file.replace(b"JFIF\0\1", b"JFIF\0\3")), 188) <= 2


JPEG = writers.jpeg(picture(80, 80, grain=3), SAMPLINGS["4:2:0"], restart=5)
PIXELS = np.asarray(picture(20, 40))
PNG = writers.png(PIXELS, 2)


def scans(script, sampling="4:2:0"):
    return progressive.jpeg(picture(40, 40, grain=3), SAMPLINGS[sampling], script)


SCRIPT = progressive.plain_script(3, low_bit=1)
PROGRESSIVE = scans(SCRIPT)
LAST_SCAN = PROGRESSIVE.rindex(b"\xff\xc4")
ONE_BY_ONE = [progressive.Scan((0,), place, place) for place in range(64)]


def between_scans(*parts):
    return PROGRESSIVE[:LAST_SCAN] + b"".join(parts) + PROGRESSIVE[LAST_SCAN:]


def bit_by_bit(script, highest):
    return [each._replace(low_bit=bit, refines=bit < highest) for bit in range(highest, -1, -1) for each in script]


def after_start(*parts):
    return JPEG[:2] + b"".join(parts) + JPEG[2:]


def profile_part(number, count):
    return segment(0xE2, b"ICC_PROFILE\0" + bytes([number, count, 0]))


TAKEN = {
    "no end": JPEG[:-2],
    "bytes after the end": JPEG + b"\xff\xd8 a video",
    "fill bytes between segments": after_start(b"\xff\xff", segment(0xFE, b"a comment")),
    "a profile in parts": after_start(profile_part(1, 2), profile_part(2, 2)),
    "extended sequential": JPEG.replace(b"\xff\xc0", b"\xff\xc1", 1),
    "Adobe's YCbCr": after_start(segment(0xEE, b"Adobe\0d\0\0\0\0\1")),
    "progressive": PROGRESSIVE,
    "a comment and new quantisers between scans": between_scans(segment(0xFE, b"a"), segment(0xDB, b"\0" + b"c" * 64)),
    "high frequencies that never come": scans(ONE_BY_ONE[:10], "grey"),
    "the most scans": scans(bit_by_bit(ONE_BY_ONE, 1), "grey"),
    "bytes after a PNG": PNG + b"more",
    "notes around a PNG's pixels": writers.png(
        PIXELS, 2, before=chunk(b"zTXt", b"a\0\0" + zlib.compress(b"b")), after=chunk(b"tIME", bytes(7))
    ),
}
DECLINED = {
    "too many scans": scans(bit_by_bit(ONE_BY_ONE[:1], 2) + bit_by_bit(ONE_BY_ONE[1:], 1), "grey"),
    "a last scan that never comes": scans(SCRIPT[:-1]),
    "a scan that comes twice": scans([*SCRIPT, SCRIPT[-1]]),
    "refining before the first scan": scans(SCRIPT[::-1]),
    "a band before the DC coefficients": scans([SCRIPT[1], SCRIPT[0], *SCRIPT[2:]]),
    "bytes between scans": between_scans(bytes(9)),
    "a short last scan": PROGRESSIVE[:-9] + PROGRESSIVE[-2:],
    "eleven blocks in an MCU": writers.jpeg(picture(40, 40), [(3, 3), (1, 1), (1, 1)]),
    "CMYK": encoded(picture(40, 40).convert("CMYK")),
    "Adobe's RGB": after_start(segment(0xEE, b"Adobe\0d\0\0\0\0\0")),
    "a later JFIF": after_start(segment(0xE0, b"JFIF\0\2\0\0\0\1\0\1\0\0")),
    "a missing part of a profile": after_start(profile_part(1, 2)),
    "a repeated part of a profile": after_start(profile_part(1, 2), profile_part(1, 2)),
    "a bad profile and a note that Pillow fails on": after_start(profile_part(2, 1), segment(0xEE, b"Adobe\0")),
    "bytes before the end": JPEG[:-2] + bytes(20) + JPEG[-2:],
    "a lost restart marker": JPEG.replace(b"\xff\xd2", b""),
    "restart markers out of order": JPEG.replace(b"\xff\xd2", b"\xff\xd5"),
    "a short last interval": JPEG[:-30] + JPEG[-2:],
    "a marker in the pixels": JPEG[:-30] + b"\xff\xc4" + JPEG[-30:],
    "16-bit PNG": encoded(Image.new("I;16", (9, 9), 999), "PNG"),
    "2-bit PNG": encoded(picture(9, 9).quantize(4), "PNG"),
    "a colour key": encoded(picture(9, 9), "PNG", transparency=(1, 2, 3)),
    "an animation": encoded(picture(9, 9), "PNG", save_all=True, append_images=[picture(9, 9, 1)]),
    "an unknown filter in the last row": writers.png(PIXELS, 2, [0] * 39 + [5]),
    "a colour outside the palette": writers.png(PIXELS[..., :1], 3, before=chunk(b"PLTE", bytes(6))),
    "a wrong checksum": PNG[:-13] + bytes([PNG[-13] ^ 1]) + PNG[-12:],
    "too few rows": writers.png(PIXELS, 2, compress=lambda rows: zlib.compress(rows[:-61])),
    "too many rows": writers.png(PIXELS, 2, compress=lambda rows: zlib.compress(rows + bytes(1 << 20))),
    "a wrong Adler sum": writers.png(PIXELS, 2, compress=lambda rows: zlib.compress(rows)[:-4] + bytes(4)),
    "too large a window": writers.png(PIXELS, 2, compress=lambda rows: b"\x88\x1c" + zlib.compress(rows)[2:]),
    "a broken chunk after the pixels": writers.png(PIXELS, 2, after=chunk(b"pHYs", b"x")),
    "a text that Pillow takes for a setting": writers.png(PIXELS, 2, after=chunk(b"tEXt", b"transparency\0x")),
    "no last chunk": PNG[:-12],
}


def verdict(data, box, size):
    """Returns the shape that a file renders to, or what is wrong with it."""
    try:
        return rendered(data, lambda upright: box or whole_picture(upright), size, Decoding(max_pixels=1 << 20)).shape
    except DamagedContent as damage:
        return str(damage)


def assert_one_verdict(data):
    with using_routines("off"):
        expected = verdict(data, None, Size(8, 8))
    assert verdict(data, None, Size(8, 8)) == verdict(data, Box(0, 0, 1, 1), Size(8, 8)) == expected


@pytest.mark.parametrize("lenient_pillow", [False, True])
@pytest.mark.parametrize("name", [*TAKEN, *DECLINED])
def test_oddities_are_judged_by_the_libraries_alone(monkeypatch, name, lenient_pillow):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient_pillow)
    data = {**TAKEN, **DECLINED}[name]
    assert is_taken(data) == (name in TAKEN)
    assert_one_verdict(data)


@settings(max_examples=600)
@given(st.sampled_from([JPEG, encoded(picture(48, 40), optimize=True), PNG, PROGRESSIVE]), st.data())
def test_damage_depends_neither_on_the_crop_nor_on_the_kernel(file, data):
    mangled = bytearray(file)
    for _ in range(data.draw(st.integers(1, 2))):
        at = data.draw(st.integers(2, len(file) - 1))
        mangled[at : at + data.draw(st.sampled_from([1, 1, 0, 9]))] = data.draw(st.binary(max_size=1))
    assert_one_verdict(with_checksums(mangled) if file is PNG else bytes(mangled))


def test_a_tiny_file_that_claims_a_vast_picture_is_damaged():
    at = JPEG.index(b"\xff\xc0") + 5
    with pytest.raises(DamagedContent, match="premature end|instead of RST"):
        rendered(JPEG[:at] + struct.pack(">HH", 15_000, 15_000) + JPEG[at + 4 :], whole_picture, Size(64, 64))


def test_an_error_in_a_pair_that_is_damaged_anyway_leaves_no_later_row_unfilled(tmp_path, monkeypatch):
    write_pairs(tmp_path / "after", 4, damaged={1})
    write_files(write_pairs(tmp_path / "before", 4), {"001.jpg": b"odd"})
    source = Source(tmp_path, images={"image": "after", "source": "before"}, text="after")
    settings = {"image_size": 8, "shuffle": False, "workers": 0}
    expected = epochs(Loader(source, 4, **settings))
    opening = layer.open_picture
    monkeypatch.setattr(layer, "open_picture", lambda data, *rest: opening(data, *rest) if data != b"odd" else 1 / 0)
    assert epochs(Loader(source, 4, **settings)) == expected


def test_a_pair_is_blamed_on_its_first_bad_file(tmp_path):
    write_pairs(tmp_path / "after", 3, damaged={1})
    write_files(write_pairs(tmp_path / "before", 3), {"001.jpg": b"<html>"})
    loader = Loader(Source(tmp_path, images={"image": "after", "source": "before"}, text="after"), 3, image_size=8)
    epochs(loader)
    assert ["after/001.jpg: " in problem for problem in loader.damaged.values()] == [True]


def png_pairs(folder):
    for path in write_pairs(folder, 6).glob("*.jpg"):
        path.write_bytes(encoded(Image.open(path), "PNG"))
    return folder


USERS = {
    "folder": lambda path: Loader(write_pairs(path, 6), 3, buckets=True),
    "PNG": lambda path: Loader(png_pairs(path), 3),
    "progressive": lambda path: Loader(write_files(path, {"a.jpg": PROGRESSIVE, "a.txt": "a"}), 1),
    "tars": lambda path: Loader(write_tars(path), 3),
    "Parquet": lambda path: Loader(write_parquet(path), 3),
    "processes": lambda path: Loader(write_pairs(path, 6), 3, processes=True),
    "a cache": lambda path: Loader(write_pairs(path / "set", 6), 3, cache=path / "cache"),
    "a cache of copies": lambda path: Loader(write_pairs(path / "set", 6), 3, cache=path / "c", crop=Crop((0.3, 1))),
    "get_data": lambda path: get_data(dalle_configs(write_pairs(path, 16)), None, 16),
}


@pytest.mark.parametrize("user", USERS)
def test_no_library_touches_the_pixels_of_plain_files(tmp_path, monkeypatch, user):
    loader = USERS[user](tmp_path)
    for module, name in ((jpeg, "decode"), (pillow, "decode"), (render, "resize_pixels")):
        monkeypatch.delattr(module, name)
    assert list(loader)
    assert loader.stats.decode > 0
    assert not loader.stats.replaced


@pytest.mark.parametrize("options", [{"kind": "WEBP"}, {"kind": "BMP"}])
def test_what_a_library_decodes_takes_the_kernels_resize(monkeypatch, options):
    file = encoded(picture(300, 200), **options)
    expected = by_libraries(file, whole_picture, Size(40, 50))
    monkeypatch.delattr(render, "resize_pixels")
    assert gap(rendered(file, whole_picture, Size(40, 50)), expected) <= 2


def test_the_portable_routines_give_the_same_batches(folder):
    def batches():
        return epochs(Loader(folder, 4, image_size=40, crop=Crop((0.2, 1), flip=0.5)))

    with using_routines("portable"):
        assert native.routines == "portable"
        portable = batches()
    assert portable == batches()


def test_a_bad_setting_is_named(folder, monkeypatch):
    monkeypatch.setenv("LOADERS_KERNEL", "fast")
    with pytest.raises(LoaderError, match="LOADERS_KERNEL must be one of"):
        list(Loader(folder, 4))


def test_other_threads_run_while_it_works():
    """With so long a switch interval, this thread gets the GIL back only if the kernel gives it up."""
    job = {"source": encoded(picture(1500, 1500)), "box": (0, 0, 1500, 1500), "target": np.empty((3, 900, 900), "u1")}
    arguments = kernel_arguments(*[job] * 100)
    finished = []
    worker = threading.Thread(target=lambda call=native.pictures.render: finished.append(call(*arguments)))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        worker.start()
        ran_meanwhile = not finished
    finally:
        sys.setswitchinterval(interval)
    worker.join()
    assert ran_meanwhile
    assert all(finished[0][0])


SOURCE = np.zeros((4, 4, 3), np.uint8)


FIELDS = {"source": SOURCE, "box": (0, 0, 4, 4), "tables": None, "target": np.zeros((3, 2, 2), np.uint8)}


def kernel_arguments(*changes):
    """Returns the arguments of the kernel's `render`, with a job for each set of changes to `FIELDS`."""
    jobs = [{**FIELDS, **change} for change in changes]
    sources, tables, targets = (tuple(job[name] for job in jobs) for name in ("source", "tables", "target"))
    numbers = np.array([(*job["box"], 0, 0, 0, 0, 1) for job in jobs], float)
    return sources, numbers, tables, targets, BYTES.values, False


def run_jobs(*changes):
    return native.pictures.render(*kernel_arguments(*changes))


@pytest.mark.parametrize(
    "change",
    [
        {"source": SOURCE[:, ::2]},
        {"source": SOURCE[..., :2].copy()},
        {"source": SOURCE.astype(np.int16)},
        {"source": (JPEG, "1")},
        {"target": np.zeros((2, 2, 2), np.uint8)},
        {"target": np.zeros((3, 2, 2), np.float32)},
        {"target": np.frombuffer(bytes(12), np.uint8).reshape(3, 2, 2)},
        {"tables": (bytes(8), bytes(8))},
    ],
    ids=lambda change: next(iter(change)),
)
def test_the_binding_refuses_buffers_of_the_wrong_form(change):
    with pytest.raises((ValueError, TypeError, BufferError)):
        run_jobs({}, change)


@pytest.mark.parametrize("box", [(0, 0, 5, 4), (-1, 0, 4, 4), (0, 0, 0, 4), (0, np.nan, 4, 4), (0, 0, 4, np.inf)])
def test_a_box_outside_the_picture_is_declined(box):
    assert run_jobs({}, {"box": box})[0] == [True, False]


@pytest.mark.parametrize("column", range(4))
def test_the_binding_refuses_columns_of_different_lengths(column):
    arguments = list(kernel_arguments({}, {}))
    arguments[column] = arguments[column][:1]
    with pytest.raises(ValueError, match="each job needs"):
        native.pictures.render(*arguments)


def test_the_binding_lets_go_of_its_buffers():
    before = sys.getrefcount(JPEG)
    run_jobs({"source": JPEG}, {})
    with pytest.raises(TypeError):
        run_jobs({"source": JPEG}, {"target": None})
    after = sys.getrefcount(JPEG)
    assert after == before


def test_many_headers_in_one_call_are_read_as_each_is_alone():
    profile = profiles.rgb_profile(profiles.DISPLAY_P3)
    plain = [encoded(picture(24, 9), exif=exif(value)) for value in range(10)]
    plain += [PROGRESSIVE, encoded(picture(9, 9).convert("L"), icc_profile=profile)]
    others = [None, b"", PNG, PIXELS, DECLINED["CMYK"], PROGRESSIVE[:-2], JPEG]
    others.append(encoded(picture(9, 9), icc_profile=profile + bytes(70_000)))
    for decoding in (Decoding(max_pixels=6399), Decoding(max_pixels=6399, srgb=False)):
        indices, pictures = open_plain_jpegs([*others, *plain], decoding)
        assert indices == list(range(len(others), len(others) + len(plain)))
        assert list(map(pictures.one, range(len(indices)))) == [open_picture(file, decoding) for file in plain]
