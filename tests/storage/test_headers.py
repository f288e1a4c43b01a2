"""Pictures' sizes from their headers, and the store that remembers them."""

import os
import random
import struct
import zlib

import pytest

from loaders import Loader, native
from loaders.errors import DamagedContent
from loaders.images import header, png, survey
from loaders.storage import header_store
from loaders.storage.header_store import load_headers
from loaders.storage.headers import read_headers
from tests.helpers import DATA, decode_upright, encoded, exif, picture, using_routines, write_files, write_shapes


def size_of(tmp_path, data):
    return header.read_size(str(write_files(tmp_path, {"a": data}) / "a"))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_sizes_are_upright(tmp_path, kind, orientation):
    data = encoded(picture(64, 32), kind, exif=exif(orientation))
    assert size_of(tmp_path, data) == decode_upright(data).shape[:2] == ((64, 32) if orientation > 4 else (32, 64))


def test_a_png_whose_exif_follows_its_pixels(tmp_path):
    png = encoded(picture(640, 320, grain=1), "PNG")
    chunk = b"eXIf" + exif(6)[6:]
    data = png[:-12] + struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) + png[-12:]
    assert size_of(tmp_path, data) == decode_upright(data).shape[:2] == (640, 320)


@pytest.mark.parametrize(
    "kind, options", [("JPEG", {"icc_profile": bytes(300_000)}), ("PNG", {}), ("BMP", {}), ("GIF", {})]
)
def test_the_whole_file_is_not_read(tmp_path, monkeypatch, kind, options):
    monkeypatch.delattr(header, "read_file")
    assert size_of(tmp_path, encoded(picture(300, 200, grain=1), kind, **options)) == (200, 300)


def test_a_claim_over_the_pixel_limit_is_refused(tmp_path):
    jpeg = bytearray(encoded(picture(8, 8)))
    at = jpeg.index(b"\xff\xc0") + 5
    jpeg[at : at + 4] = b"\xff" * 4
    loader = Loader(write_files(write_shapes(tmp_path, [(8, 8)] * 2), {"001.jpg": bytes(jpeg)}), 1, buckets=True)
    assert "claims 65535 x 65535 pixels; the limit is" in dict(loader.skipped)["001.jpg"]


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Builds a bucketed loader, and gives it with the files whose headers were read."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_shapes(tmp_path / "set", [(32, 32)] * 3)

    def start():
        read = []
        monkeypatch.setattr(survey, "read_size", lambda path: (read.append(path[-7:]), header.read_size(path))[1])
        return Loader(tmp_path / "set", 2, buckets=[(8, 16), (8, 8), (16, 8)]).buckets, sorted(read)

    return start


def test_a_second_start_reads_only_changed_files(start, tmp_path):
    before = sorted(os.listdir(tmp_path / "set"))
    assert start() == ({(8, 8): 3}, ["000.jpg", "001.jpg", "002.jpg"])
    assert start() == ({(8, 8): 3}, [])
    assert sorted(os.listdir(tmp_path / "set")) == before
    write_files(
        tmp_path / "set", {"001.jpg": encoded(picture(64, 32)), "new.png": encoded(picture(8, 16)), "new.txt": "a"}
    )
    assert start() == ({(8, 8): 2, (8, 16): 1, (16, 8): 1}, ["001.jpg", "new.png"])
    assert start()[1] == []


def test_a_swap_that_keeps_length_and_date_is_noticed(start, tmp_path):
    path = tmp_path / "set" / "000.jpg"
    for width, height in ((64, 32), (32, 64)):
        path.write_bytes(encoded(picture(width, height)).ljust(5000, b"\0"))
        os.utime(path, (1, 1))
        assert start()[0] == {(8, 8): 2, (height // 4, width // 4): 1}


@pytest.mark.parametrize(
    "spoil", [lambda text: text[:50], lambda text: "[]", lambda text: text.replace("[32, 32]", "[32, 64]")]
)
def test_a_damaged_store_is_rebuilt(start, tmp_path, spoil):
    first = start()
    (store,) = (tmp_path / "cache").rglob("*.json")
    store.write_text(spoil(store.read_text()))
    header_store._stores.clear()
    assert start() == first
    assert start()[1] == []


def test_an_unwritable_cache_costs_only_time(start, tmp_path, caplog, monkeypatch):
    (tmp_path / "cache").write_text("a file where the folder should be")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "cache"))
    assert start() == start()
    assert "cannot remember file headers" in caplog.text


def test_the_work_on_a_shared_store_is_linear_in_the_sources(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    names = [f"{n:03d}" for n in range(600)]
    root = str(write_files(tmp_path / "set", dict.fromkeys(names, "")))
    parsed = []
    read = []
    parse = header_store._parse
    monkeypatch.setattr(header_store, "_parse", lambda data: (parsed.append(len(data)), parse(data))[1])

    def header_of(path):
        read.append(path)
        return int(path[-3:]), 7

    for most_passes, reads in ((12, 600), (1, 0)):
        header_store._stores.clear()
        del parsed[:], read[:]
        for source in range(100):
            found = read_headers(root, names[source::100], "test", header_of, 0)
            assert found == [(n, 7) for n in range(source, 600, 100)]
        (store,) = (tmp_path / "cache").rglob("*.json")
        # Every rewriting begins with a parse, so this bounds the writing too.
        assert len(read) == reads
        assert sum(parsed) <= most_passes * store.stat().st_size


def test_a_store_forgets_what_edits_have_outdated_and_outlives_a_torn_line(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    names = [f"{n:03d}" for n in range(40)]
    root = write_files(tmp_path / "set", dict.fromkeys(names, ""))
    for size in range(30):
        write_files(root, {"000": "x" * size})
        assert read_headers(str(root), names, "test", lambda path: [os.path.getsize(path)], 0)[0] == (size,)
    (store,) = (tmp_path / "cache").rglob("*.json")
    assert len(load_headers(store)) < 52
    store.write_bytes(store.read_bytes() + b'\n{"version": 3, "ch')
    assert read_headers(str(root), names, "test", lambda path: [-1], 0) == [(29,), *[(0,)] * 39]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_the_stored_samples_open(version):
    assert load_headers(DATA / f"headers-v{version}.json") == {
        "1677 1798208573812603470 1798208573812603470 000.jpg": (48, 64),
        "1540 1798208573813438315 1798208573813438315 001.jpg": (80, 32),
    }


def outcome(data):
    try:
        return header.measure_picture(data)
    except DamagedContent as damage:
        return str(damage)


def altered(data):
    """Copies that are cut, or have a byte changed or taken out, within the header."""
    draws = random.Random(0)
    for at in range(min(len(data), 420)):
        yield data[:at]
        yield data[:at] + data[at + 1 :]
        for value in (0, 0xFF, data[at] ^ 1, draws.randrange(256)):
            yield data[:at] + bytes([value]) + data[at + 1 :]


@pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow remarks on broken EXIF.
def test_the_kernel_measures_any_jpeg_as_python_does():
    little_endian = b"Exif\0\0II*\0\x08\0\0\0\2\0" + struct.pack("<HHII HHII", 1, 3, 1, 1, 0x0112, 4, 1, 8)
    originals = [encoded(picture(24, 9), exif=exif(value), optimize=True) for value in range(10)]
    originals += [encoded(picture(9, 24).convert("CMYK"), exif=little_endian, progressive=True)]
    files = [*originals, *(each for data in originals[-5::2] for each in altered(data))]
    with using_routines("off"):
        expected = list(map(outcome, files))
    assert list(map(outcome, files)) == expected
    assert [native.pictures.measure_jpeg(data) for data in originals] == expected[: len(originals)]


def chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def test_the_quick_path_measures_any_png_as_pillow_does(monkeypatch):
    bodies = {b"gAMA": bytes(4), b"cHRM": bytes(32), b"sRGB": b"\0", b"pHYs": bytes(9), b"tRNS": bytes(6)}
    bodies.update(
        {b"PLTE": bytes(9), b"tEXt": b"a\0b", b"iTXt": b"a\0\0\0\0\0b", b"iCCP": b"a\0\0" + zlib.compress(b"b")}
    )
    turning = [chunk(b"eXIf", exif(6)[6:]), chunk(b"tEXt", b"exif\0" + exif(6))]
    files = []
    for mode in ("RGB", "P", "1", "LA"):
        data = encoded(picture(24, 9).convert(mode), "PNG")
        ordinary = [data[:33] + chunk(name, body) + data[33:] for name, body in bodies.items()]
        assert {png.plain_size(each) for each in (data, *ordinary)} == {(9, 24)}
        odd = [chunk(name, each) for name, body in bodies.items() for each in altered(body)]
        files += [data[:33] + each + data[33:] for each in (*odd, *turning)]
        files += [data[:8] + chunk(b"IHDR", each) + data[33:] for each in altered(data[16:29])]
        files += [data[:-12] + turning[0] + data[-12:], *altered(ordinary[0])]
    quickly = list(map(outcome, files))
    monkeypatch.setattr(png, "plain_size", lambda _: None)
    assert quickly == list(map(outcome, files))
