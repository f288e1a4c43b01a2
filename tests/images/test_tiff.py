"""TIFFs with deep samples, in the layouts that scientific tools write."""

import io
import itertools
import struct
import tarfile
import zlib

import numpy as np
import pytest
from PIL import Image
from PIL import TiffImagePlugin as tag

from loaders import Decoding, Loader
from loaders.errors import DamagedContent
from loaders.images.decode import open_picture
from loaders.images.header import measure_picture, read_size
from loaders.images.masks import open_alpha
from loaders.images.orientation import ORIENTATION_TAG
from tests import profiles
from tests.helpers import decode_upright, encoded, picture, write_files

LEVELS = np.asarray(picture(37, 21, grain=3))
FLOATS = (LEVELS / 255).astype("<f4")
PLAIN = 1
LZW = 5
DEFLATE = 8
TILE = 16
STRIP_ROWS = 5
LISTS_START = 512
BLOCKS_START = 4096


def lzw(data):
    """Returns the bytes compressed, which Pillow does if they are one row of a grey TIFF."""
    file = encoded(Image.frombytes("L", (len(data), 1), data), "TIFF", compression="tiff_lzw")
    tags = Image.open(io.BytesIO(file)).tag_v2
    return file[tags[tag.STRIPOFFSETS][0] :][: tags[tag.STRIPBYTECOUNTS][0]]


def predicted(block, predictor):
    rows, _, channels = block.shape
    if predictor == 2:
        words = block.view(block.dtype.str.replace("f", "u"))
        return np.diff(words, axis=1, prepend=np.zeros_like(words[:, :1])).astype(words.dtype)
    if predictor == 3:
        in_bytes = block.astype(block.dtype.newbyteorder(">")).view(np.uint8).reshape(rows, -1, block.itemsize)
        by_rank = in_bytes.swapaxes(1, 2).reshape(rows, -1, channels)
        return np.diff(by_rank, axis=1, prepend=np.zeros_like(by_rank[:, :1]))
    return block


def blocks_of(plane, tiled):
    height, width, _ = plane.shape
    if not tiled:
        return [plane[top : top + STRIP_ROWS] for top in range(0, height, STRIP_ROWS)]
    padded = np.pad(plane, ((0, TILE), (0, TILE), (0, 0))).astype(plane.dtype)
    corners = itertools.product(range(0, height, TILE), range(0, width, TILE))
    return [padded[top : top + TILE, left : left + TILE] for top, left in corners]


def tiff(values, compression=PLAIN, predictor=1, planar=False, tiled=False, big=False, tags=()):
    """Returns a file of (H, W, C) values, in their own byte order. `tags` replace those that it would have."""
    height, width, channels = values.shape
    planes = np.split(values, channels, axis=2) if planar else [values]
    compress = {LZW: lzw, DEFLATE: zlib.compress}.get(compression, bytes)
    blocks = [np.ascontiguousarray(block) for plane in planes for block in blocks_of(plane, tiled)]
    blocks = [compress(predicted(block, predictor).tobytes()) for block in blocks]
    lengths = list(map(len, blocks))
    offsets = np.cumsum([BLOCKS_START, *lengths[:-1]]).tolist()
    table = {
        tag.IMAGEWIDTH: [width],
        tag.IMAGELENGTH: [height],
        tag.BITSPERSAMPLE: [8 * values.itemsize] * channels,
        tag.COMPRESSION: [compression],
        tag.PHOTOMETRIC_INTERPRETATION: [2 if channels > 2 else 1],
        tag.SAMPLESPERPIXEL: [channels],
        tag.PLANAR_CONFIGURATION: [2 if planar else 1],
        tag.PREDICTOR: [predictor],
        tag.SAMPLEFORMAT: [{"u": 1, "i": 2, "f": 3}[values.dtype.kind]] * channels,
    }
    if tiled:
        table.update({tag.TILEWIDTH: [TILE], tag.TILELENGTH: [TILE]})
        table.update({tag.TILEOFFSETS: offsets, tag.TILEBYTECOUNTS: lengths})
    else:
        table.update({tag.ROWSPERSTRIP: [STRIP_ROWS], tag.STRIPOFFSETS: offsets, tag.STRIPBYTECOUNTS: lengths})
    table.update(tags)
    return before_blocks(table, values.dtype.str[0], big) + b"".join(blocks)


def before_blocks(table, order, big):
    """Returns a file's header, its tags, and the lists of values that do not fit within their tags."""
    start = b"II" if order == "<" else b"MM"
    if big:
        word = "Q"
        start += struct.pack(f"{order}3H2Q", 43, 8, 0, 16, len(table))
    else:
        word = "I"
        start += struct.pack(f"{order}HIH", 42, 8, len(table))
    word_size = struct.calcsize(order + word)
    lists = b""
    for name, items in sorted(table.items()):
        is_bytes = isinstance(items, bytes)
        content = items if is_bytes else struct.pack(f"{order}{len(items)}I", *items)
        start += struct.pack(f"{order}HH{word}", name, 7 if is_bytes else 4, len(items))
        if len(content) <= word_size:
            start += content.ljust(word_size, b"\0")
        else:
            start += struct.pack(order + word, LISTS_START + len(lists))
            lists += content
    return (start.ljust(LISTS_START, b"\0") + lists).ljust(BLOCKS_START, b"\0")


@pytest.mark.parametrize("dtype", ["<f2", ">f2", "<f4", ">f4", "<f8", ">f8"])
@pytest.mark.parametrize("compression, predictor", [(PLAIN, 1), (LZW, 1), (LZW, 3), (DEFLATE, 2), (DEFLATE, 3)])
def test_floats_in_every_layout(dtype, compression, predictor):
    for channels, planar, tiled, big in itertools.product((1, 3), *[(False, True)] * 3):
        data = tiff(FLOATS[..., :channels].astype(dtype), compression, predictor, planar, tiled, big)
        assert (decode_upright(data) == LEVELS[..., :channels]).all(), (channels, planar, tiled, big)
        assert measure_picture(data) == (21, 37, False)


@pytest.mark.parametrize("dtype, scale", [("<u2", 257), (">u2", 257), ("<i2", 1), (">i4", 257), (">u4", 257)])
@pytest.mark.parametrize("compression", [PLAIN, DEFLATE])
def test_whole_numbers(dtype, scale, compression):
    for channels, planar in itertools.product((1, 3), (False, True)):
        values = (LEVELS[..., :channels].astype(int) * scale).astype(dtype)
        assert (decode_upright(tiff(values, compression, planar=planar)) == LEVELS[..., :channels]).all()


def test_all_colours_share_one_range_and_it_is_remarked_on():
    values = np.array([[[-2, 0, 6], [np.nan, np.inf, 2]]], "<f4")
    assert decode_upright(tiff(values)).tolist() == [[[0, 64, 255], [64, 255, 128]]]
    assert "-2 becomes black and 6 white" in open_picture(tiff(values), Decoding()).colour.fault
    assert open_picture(tiff(FLOATS), Decoding()).colour.fault is None


@pytest.mark.parametrize(
    "pixel, extra, expected",
    [
        ([1, 0, 0, 0.5], {}, [255, 127, 127]),
        ([1, 0, 0, 0.5], {tag.EXTRASAMPLES: [2]}, [255, 127, 127]),
        ([0.5, 0, 0, 0.5], {tag.EXTRASAMPLES: [1]}, [255, 127, 127]),
        ([1, 0, 0, 0.5], {tag.EXTRASAMPLES: [0]}, [255, 0, 0]),
        ([255, 0, 0, 1], {tag.EXTRASAMPLES: [2]}, [255, 0, 0]),
        ([255, 0, 0, 255], {tag.EXTRASAMPLES: [2]}, [255, 0, 0]),
        ([0, 0.5], {tag.EXTRASAMPLES: [2]}, [127, 127, 127]),
        ([1], {tag.PHOTOMETRIC_INTERPRETATION: [0]}, [0, 0, 0]),
        ([0, 1, 1, 0], {tag.PHOTOMETRIC_INTERPRETATION: [5]}, [255, 0, 0]),
    ],
)
def test_what_the_channels_mean(pixel, extra, expected):
    assert decode_upright(tiff(np.array([[pixel]], "<f4"), tags=extra)).tolist() == [[expected]]


def test_alpha_can_be_a_mask():
    data = tiff(np.dstack((FLOATS, FLOATS[..., 0])))
    assert (open_alpha(data, Decoding()).pixels == LEVELS[..., :1]).all()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_turns_and_profiles_apply_as_to_any_tiff(tmp_path, orientation):
    profile = profiles.rgb_profile(profiles.ADOBE_RGB)
    ordinary = encoded(Image.fromarray(LEVELS), "TIFF", tiffinfo={ORIENTATION_TAG: orientation}, icc_profile=profile)
    data = tiff(FLOATS, tags={ORIENTATION_TAG: [orientation], tag.ICCPROFILE: profile})
    assert np.array_equal(decode_upright(data), decode_upright(ordinary))
    assert read_size(str(write_files(tmp_path, {"a.tif": data}) / "a.tif")) == measure_picture(ordinary)[:2]


@pytest.mark.parametrize(
    "tags, cause",
    [
        ({tag.COMPRESSION: [34887]}, "compression 34887"),
        ({tag.PHOTOMETRIC_INTERPRETATION: [32845], tag.COMPRESSION: [34676]}, "LogLuv"),
        ({tag.PHOTOMETRIC_INTERPRETATION: [1]}, "3 bands"),
        ({tag.BITSPERSAMPLE: [24] * 3}, "24-bit"),
        ({tag.SAMPLEFORMAT: [6] * 3}, "complex"),
        ({tag.PREDICTOR: [34894]}, "predictor 34894"),
        ({tag.ROWSPERSTRIP: [2]}, "missing strips"),
        ({tag.ROWSPERSTRIP: [0]}, "empty strips"),
        ({tag.COMPRESSION: [DEFLATE]}, "deflate data is damaged"),
        ({tag.IMAGEWIDTH: [50_000], tag.IMAGELENGTH: [50_000]}, "claims 50000 x 50000 pixels"),
        ({tag.TILEWIDTH: [1 << 20], tag.TILELENGTH: [1 << 20]}, "tiles far larger"),
    ],
)
def test_what_cannot_be_read_says_why(tags, cause):
    with pytest.raises(DamagedContent, match=cause):
        decode_upright(tiff(FLOATS, tags=tags))


@pytest.mark.parametrize("compression", [PLAIN, LZW, DEFLATE])
def test_a_cut_file_is_damaged(compression):
    with pytest.raises(DamagedContent, match="truncated"):
        decode_upright(tiff(FLOATS, compression)[:-9])


def test_only_the_loaders_limit_applies(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    data = tiff(FLOATS, DEFLATE, tiled=True)
    assert (decode_upright(data, Decoding(max_pixels=21 * 37)) == LEVELS).all()
    with pytest.raises(DamagedContent, match="the limit is 776"):
        decode_upright(data, Decoding(max_pixels=21 * 37 - 1))


def test_in_a_folder_and_in_a_shard(tmp_path):
    folder = write_files(tmp_path / "loose", {"a.tif": tiff(FLOATS, DEFLATE, 3), "a.txt": "a wall"})
    with tarfile.open(tmp_path / "0.tar", "w") as shard:
        for path in sorted(folder.iterdir()):
            shard.add(path, path.name)
    for source in (folder, tmp_path / "0.tar"):
        (batch,) = Loader(source, 1, image_size=(21, 37), dtype="uint8")
        assert (batch["image"][0].permute(1, 2, 0).numpy() == LEVELS).all()
