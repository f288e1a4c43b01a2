"""TIFFs with deep samples, in the layouts that scientific tools write."""

import io
import itertools
import struct
import tarfile
import zlib

import numpy as np
import pytest
from PIL import Image

from loaders import Decoding, Loader
from loaders.errors import DamagedContent
from loaders.images.decode import open_picture
from loaders.images.header import measure_picture, read_size
from loaders.images.masks import open_alpha
from tests import profiles
from tests.helpers import decode_upright, encoded, picture, write_files

LEVELS = np.asarray(picture(37, 21, grain=3))
FLOATS = (LEVELS / 255).astype("<f4")
PLAIN, LZW, DEFLATE = 1, 5, 8
TILE, STRIP_ROWS = 16, 5


def lzw(data):
    """Pillow compresses the bytes as one row of a grey TIFF."""
    file = encoded(Image.frombytes("L", (len(data), 1), data), "TIFF", compression="tiff_lzw")
    tags = Image.open(io.BytesIO(file)).tag_v2
    return file[tags[273][0] :][: tags[279][0]]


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
    """(H, W, C) values, in their own byte order. The tags come before the pixels."""
    height, width, channels = values.shape
    order = values.dtype.str[0]
    planes = np.split(values, channels, axis=2) if planar else [values]
    compress = {LZW: lzw, DEFLATE: zlib.compress}.get(compression, bytes)
    blocks = [np.ascontiguousarray(block) for plane in planes for block in blocks_of(plane, tiled)]
    blocks = [compress(predicted(block, predictor).tobytes()) for block in blocks]
    lengths = list(map(len, blocks))
    lists_at, blocks_at = 512, 4096
    offsets = np.cumsum([blocks_at, *lengths[:-1]]).tolist()
    table = {256: [width], 257: [height], 258: [8 * values.itemsize] * channels, 259: [compression]}
    table.update({262: [2 if channels > 2 else 1], 277: [channels], 284: [1 + planar], 317: [predictor]})
    table[339] = [" uif".index(values.dtype.kind)] * channels
    table.update({322: [TILE], 323: [TILE], 324: offsets, 325: lengths} if tiled else {273: offsets, 279: lengths})
    table.update({} if tiled else {278: [STRIP_ROWS]})
    table.update(tags)
    word, word_size = ("Q", 8) if big else ("I", 4)
    start = b"II" if order == "<" else b"MM"
    start += (
        struct.pack(f"{order}3H2Q", 43, 8, 0, 16, len(table)) if big else struct.pack(f"{order}HIH", 42, 8, len(table))
    )
    lists = b""
    for name, items in sorted(table.items()):
        is_bytes = isinstance(items, bytes)
        content = items if is_bytes else struct.pack(f"{order}{len(items)}I", *items)
        start += struct.pack(f"{order}HH{word}", name, 7 if is_bytes else 4, len(items))
        if len(content) <= word_size:
            start += content.ljust(word_size, b"\0")
        else:
            start += struct.pack(order + word, lists_at + len(lists))
            lists += content
    return (start.ljust(lists_at, b"\0") + lists).ljust(blocks_at, b"\0") + b"".join(blocks)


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
        ([1, 0, 0, 0.5], {338: [2]}, [255, 127, 127]),
        ([0.5, 0, 0, 0.5], {338: [1]}, [255, 127, 127]),
        ([1, 0, 0, 0.5], {338: [0]}, [255, 0, 0]),
        ([255, 0, 0, 1], {338: [2]}, [255, 0, 0]),
        ([255, 0, 0, 255], {338: [2]}, [255, 0, 0]),
        ([0, 0.5], {338: [2]}, [127, 127, 127]),
        ([1], {262: [0]}, [0, 0, 0]),
        ([0, 1, 1, 0], {262: [5]}, [255, 0, 0]),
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
    ordinary = encoded(Image.fromarray(LEVELS), "TIFF", tiffinfo={274: orientation}, icc_profile=profile)
    data = tiff(FLOATS, tags={274: [orientation], 34675: profile})
    assert np.array_equal(decode_upright(data), decode_upright(ordinary))
    assert read_size(str(write_files(tmp_path, {"a.tif": data}) / "a.tif")) == measure_picture(ordinary)[:2]


@pytest.mark.parametrize(
    "tags, cause",
    [
        ({259: [34887]}, "compression 34887"),
        ({262: [32845], 259: [34676]}, "LogLuv"),
        ({262: [1]}, "3 bands"),
        ({258: [24] * 3}, "24-bit"),
        ({339: [6] * 3}, "complex"),
        ({317: [34894]}, "predictor 34894"),
        ({278: [2]}, "missing strips"),
        ({278: [0]}, "empty strips"),
        ({259: [DEFLATE]}, "deflate data is damaged"),
        ({256: [50_000], 257: [50_000]}, "claims 50000 x 50000 pixels"),
        ({322: [1 << 20], 323: [1 << 20]}, "tiles far larger"),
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
