"""A JPEG with no end marker is sound if all its pixels are there, whatever follows them."""

import numpy as np
import pytest
from PIL import Image

from loaders import Decoding
from loaders.errors import DamagedContent
from loaders.images.masks import open_faint_mask
from tests.helpers import decode_upright, encoded, picture

pytestmark = pytest.mark.usefixtures("routines")
END = b"\xff\xd9"
PADDINGS = {
    "none": b"",
    "one zero": bytes(1),
    "zeros": bytes(9000),
    "ones": b"\xff" * 50,
    "spaces": b" " * 9000,
    "a pattern": b"\xab\xcd\x12" * 3000,
    "text": b"".join(b"<p>Error %d: the gateway is down</p>\n" % (7**n % 997) for n in range(80)),
    "zeros and a line": bytes(9000) + b"done\n",
    "zeros and false markers": bytes(9000) + b"\xff\x13" + END + b"more",
}
KINDS = {
    "baseline": {},
    "progressive": {"progressive": True},
    "restarts": {"restart_marker_rows": 1},
}


def assert_damaged(data):
    with pytest.raises(DamagedContent):
        decode_upright(data)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_padding_neither_spoils_a_whole_file_nor_completes_a_cut_one(mode, kind):
    data = encoded(picture(72, 56, grain=2).convert(mode), **KINDS[kind])
    last_scan = data.rindex(b"\xff\xda")
    for name, padding in PADDINGS.items():
        assert np.array_equal(decode_upright(data[:-2] + padding), decode_upright(data)), name
        for cut in (len(data) // 2, (last_scan + len(data)) // 2, len(data) - 60):
            assert_damaged(data[:cut] + padding)


def test_a_progressive_file_needs_all_its_scans():
    data = encoded(picture(40, 40), progressive=True)
    assert_damaged(data[: data.rindex(b"\xff\xda")] + bytes(500))


def test_a_scan_may_itself_end_in_a_zero():
    files = [encoded(picture(32, 32, seed, grain=2).convert("L").convert("RGB"), quality=95) for seed in range(80)]
    ending_in_zero = [data for data in files if data.endswith(b"\0" + END)]
    assert ending_in_zero
    for data in ending_in_zero:
        assert np.array_equal(decode_upright(data[:-2] + bytes(64)), decode_upright(data))


def test_a_scan_may_end_in_a_stuffed_zero():
    files = (encoded(picture(16, 16, seed, grain=1).convert("L"), quality=100) for seed in range(2000))
    data = next(data for data in files if data.endswith(b"\xff\0" + END))
    assert np.array_equal(decode_upright(data[:-2] + bytes(64)), decode_upright(data))


def test_a_scan_of_zeros_is_whole_only_if_they_end_with_it():
    data = encoded(Image.new("L", (64, 64), 128), optimize=True)
    assert data.endswith(bytes(16) + END)
    assert (decode_upright(data[:-2]) == 128).all()
    assert_damaged(data[:-2] + bytes(64))  # Any picture that was cut at its first pixel could read so.


@pytest.mark.parametrize("usual, odd", [(b"JFIF\0\1", b"JFIF\0\2"), (b"\xff\xdb", b"stray\xff\xdb")])
@pytest.mark.parametrize("kind", KINDS)
def test_an_odd_header_hides_no_cut(kind, usual, odd):
    data = encoded(picture(72, 56, grain=2), **KINDS[kind]).replace(usual, odd, 1)
    assert np.array_equal(decode_upright(data[:-2] + bytes(64)), decode_upright(data))
    assert_damaged(data[:-200] + bytes(9000))


def test_a_thumbnail_does_not_stand_for_the_picture():
    data = encoded(picture(72, 56, grain=2), exif=b"Exif\0\0" + encoded(picture(8, 8)))
    assert np.array_equal(decode_upright(data[:-2] + bytes(64)), decode_upright(data))
    assert_damaged(data[:-200] + bytes(9000))


def test_a_black_mask_may_be_padded():
    data = encoded(Image.new("L", (24, 24)), progressive=True)
    assert open_faint_mask(data[:-2] + bytes(64), Decoding()) is None


def test_the_pixel_limit_comes_before_any_trial():
    with pytest.raises(DamagedContent, match="the limit is 100 "):
        decode_upright(encoded(picture(40, 40))[:-2] + bytes(64), Decoding(max_pixels=100))
