"""The parsers that this package has of its own. Any bytes must give a result or a LoaderError.

With atheris installed, `python -m tests.fuzz_targets NAME -max_total_time=60` fuzzes one under coverage.
"""

import contextlib
import json
import logging
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np

from loaders import LoaderError
from loaders.errors import DamagedContent
from loaders.images.crop import Size
from loaders.images.decoding import Decoding
from loaders.images.header import read_size
from loaders.images.latent import read_latent, read_latent_header
from loaders.sources.caption_reading import every_caption
from loaders.sources.pack_list import read_pack_list
from loaders.tokenizers import YttmTokenizer
from tests import profiles
from tests.boxes import centre_box
from tests.helpers import encoded, exif, json_lines, npy, open_folder, picture, rendered, using_routines, write_files

SMALL = Decoding(max_pixels=1 << 20)


def image(folder, data):
    path = write_files(folder, {"image": data}) / "image"
    header_sizes = []
    with contextlib.suppress(DamagedContent):
        header_sizes.append(read_size(str(path)))

    def choose_box(size):
        assert header_sizes == [size], "the header disagrees with the decoder"
        return centre_box(size, Size(6, 8))

    def verdict():
        try:
            return rendered(data, choose_box, Size(6, 8), SMALL).shape
        except DamagedContent as damage:
            return str(damage)

    with using_routines("off"):
        expected = verdict()
    assert verdict() == expected, "the kernel disagrees with the libraries"


def with_checksums(data):
    """Returns a PNG with its checksums mended, or no mutation would get past them."""
    mended = bytearray(data)
    start = 8  # of a chunk: its length, its type, its data and its checksum
    while True:
        length = int.from_bytes(data[start : start + 4], "big")
        end = start + 8 + length
        if end + 4 > len(data):
            break
        mended[end : end + 4] = zlib.crc32(data[start + 4 : end]).to_bytes(4, "big")
        start = end + 4
    return bytes(mended)


def png(folder, data):
    image(folder, with_checksums(data))


def dataset(name, opened=None, others=()):
    """Returns a target that writes the bytes as the file `name`, and opens that or else `opened`."""

    def target(folder, data):
        write_files(folder, {**dict.fromkeys(["a.jpg", *others], "x"), name: data})
        table = open_folder(folder / (name if opened is None else opened))
        for _, variants in every_caption(table):
            assert isinstance(variants, DamagedContent) or all(variant.encode() for variant in variants)

    return target


def latent(folder, data):
    path = str(write_files(folder, {"a.npy": data}) / "a.npy")
    assert read_latent_header(path, "")[1:] == list(read_latent(path, "").shape)


def pack_list(folder, data):
    table = open_folder(write_files(folder, {"a.jpg": "", "a.txt": "", "packs.json": data}))
    assert {sample for pack in read_pack_list(folder / "packs.json", table) for sample in pack} == {0}


def tokenizer_model(folder, data):
    tokenizer = YttmTokenizer(write_files(folder, {"model": data}) / "model")
    tokenizer.decode(tokenizer.encode(["ab ba c"]))


PICTURE = picture(9, 7)
TAGS = {"exif": exif(6), "icc_profile": profiles.rgb_profile(profiles.ADOBE_RGB)}
COCO = {"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [{"image_id": 1, "caption": "a"}]}
RECORD = {"width": 2, "height": 1, "original_width": 1, "original_height": 1}
RECORD["exif"] = json.dumps({"Image Orientation": "Rotated 180"})
SHARD = ("00000/000000001.jpg", "00000/000000001.txt")
TARGETS = {
    "jpeg": (image, encoded(PICTURE, exif=exif(6), optimize=True)),
    "profile": (image, encoded(PICTURE, **TAGS)),
    "tiff": (image, encoded(PICTURE.resize((3, 2)), "TIFF", exif=exif(6))),
    "gif": (image, encoded(PICTURE.resize((3, 2)), "GIF", transparency=0)),
    "webp": (image, encoded(PICTURE, "WEBP", exif=exif(6))),
    "png": (png, encoded(PICTURE.convert("P"), "PNG", transparency=0, exif=exif(8))),
    "rgba": (png, encoded(PICTURE.convert("RGBA"), "PNG", dpi=(72, 72))),
    "csv": (dataset("set.csv"), b'title\nimage;text\na.jpg;"a\n""b"""\n'),
    "jsonl": (dataset("set.jsonl"), json_lines({"image": "a.jpg", "text": ["a\\", "é"]}, {"image": None}).encode()),
    "coco": (dataset("captions.json"), json.dumps(COCO).encode()),
    "imagefolder": (
        dataset("metadata.jsonl", ""),
        json_lines({"file_name": "a.jpg", "b_file_name": "a.jpg", "text": "a"}).encode(),
    ),
    "img2dataset": (dataset("00000/000000001.json", "", SHARD), json.dumps(RECORD).encode()),
    "caption": (dataset("a.txt", ""), "\ufeffit’s\r\nb".encode()),
    "multiply": (dataset("multiply.txt", ""), b"2.5e0\n"),
    "npy": (latent, npy(np.ones((1, 2, 1, 2), np.float16))),
    "packs": (pack_list, b'[[0, "a.jpg"], [0]]'),
    "yttm": (tokenizer_model, b"3 2\n9601 4\n97 5\n98 6\n4 5 7\n7 6 8\n1 0 2 3\n"),
}


def run(name, folder, data):
    with contextlib.suppress(LoaderError):
        TARGETS[name][0](folder, data)


def functions_in(module):
    """Yields the functions and methods that a module defines."""
    for value in vars(module).values():
        members = vars(value).values() if isinstance(value, type) else [value]
        for member in members:
            if getattr(member, "__module__", "") == module.__name__ and hasattr(member, "__code__"):
                yield member


def main(name, *options):
    import atheris

    logging.disable(logging.WARNING)
    modules = [module for module_name, module in sys.modules.items() if module_name.startswith("loaders.")]
    for module in modules:
        for function in functions_in(module):
            atheris.instrument_func(function)
    _, seed = TARGETS[name]
    with tempfile.TemporaryDirectory() as scratch:
        corpus = write_files(Path(scratch, "corpus"), {"seed": seed})
        atheris.Setup([name, str(corpus), *options], lambda data: run(name, Path(scratch, "set"), data))
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
