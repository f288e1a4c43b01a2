"""A WebP gives Pillow's pixels and Pillow's verdict, though libwebp is called directly."""

import sys
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loaders import Decoding
from loaders.errors import DamagedContent
from loaders.images import pillow, webp
from tests import profiles
from tests.helpers import encoded, exif, picture

PHOTO = picture(37, 21, grain=3)
GHOST = PHOTO.convert("RGBA")
GHOST.putalpha(99)
PLAIN = {
    "lossy": encoded(PHOTO, "WEBP"),
    "lossless": encoded(PHOTO, "WEBP", lossless=True),
    "turned": encoded(PHOTO, "WEBP", exif=exif(6)),
    "an unreadable profile": encoded(PHOTO, "WEBP", icc_profile=b"odd"),
}
OTHERS = {
    "transparent": encoded(GHOST, "WEBP"),
    "transparent and lossless": encoded(GHOST, "WEBP", lossless=True),
    "animated": encoded(PHOTO, "WEBP", save_all=True, append_images=[picture(37, 21, 1)]),
    "in Display P3": encoded(PHOTO, "WEBP", icc_profile=profiles.rgb_profile(profiles.DISPLAY_P3)),
}


def outcome(data):
    try:
        pixels, *rest = pillow.decode(data, Decoding(max_pixels=1 << 20))
    except DamagedContent as damage:
        return str(damage)
    return np.asarray(pixels).tolist(), *rest


def by_pillow(data):
    with mock.patch.object(webp, "_library_function", lambda: None):
        return outcome(data)


@pytest.mark.parametrize("name", [*PLAIN, *OTHERS])
def test_plain_files_go_straight_to_the_library(name):
    data = {**PLAIN, **OTHERS}[name]
    with mock.patch.object(pillow, "rgb_pixels", wraps=pillow.rgb_pixels) as copying:
        ours = outcome(data)
    assert ours == by_pillow(data)
    assert not isinstance(ours, str)
    if sys.platform == "linux":
        assert copying.called == (name in OTHERS)


@settings(max_examples=300)
@given(st.sampled_from(sorted(PLAIN)), st.data())
def test_a_mangled_file_fares_as_with_pillow(name, data):
    mangled = bytearray(PLAIN[name])
    at = data.draw(st.integers(4, 60) | st.integers(4, len(mangled) - 1))
    mangled[at : at + data.draw(st.sampled_from([1, 1, 1, 9999]))] = data.draw(st.binary(min_size=1, max_size=1))
    assert outcome(bytes(mangled)) == by_pillow(bytes(mangled))
