"""Opens a file with the Pillow plug-in that its content calls for.

Image.open would apply Pillow's process-wide pixel limit, and would try formats that run other programs.
"""

from __future__ import annotations

from typing import IO, Callable

from PIL import Image, features

from loaders.errors import DamagedContent, MissingDecoder
from loaders.extras import import_extra

_Opener = Callable[[IO[bytes], str], Image.Image]  # It takes a stream and a file's name.

_PLUGINS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "QOI", "JXL")
_AVIF_BRANDS = (b"avif", b"avis")
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_JPEG_XL = (b"\xff\x0a", b"\0\0\0\x0cJXL ")


def open_image(stream: IO[bytes]) -> Image.Image:
    """Returns the image in a stream, with its header read and its pixels not yet loaded."""
    start = stream.read(64)
    stream.seek(0)
    return _opener_for(start)(stream, "")


def check_decoder(start: bytes) -> None:
    """Raises `MissingDecoder` if a file that starts so needs a decoder that is not installed."""
    _opener_for(start)


def _opener_for(start: bytes) -> _Opener:
    """Returns the function that opens a file that starts so, or raises the reason why there is none."""
    Image.init()
    if start[4:8] == b"ftyp":  # This box has its length, its name, the main brand, and then other brands.
        brands = start[8 : int.from_bytes(start[:4], "big")]
        if any(brand in brands for brand in _AVIF_BRANDS):
            return _avif_opener()
        if start[8:12] in _HEIC_BRANDS:
            heif = import_extra("pillow_heif", "heic", "HEIC", MissingDecoder)
            return lambda stream, _: heif.HeifImageFile(stream)
    for name in _PLUGINS:
        opener, accepts = Image.OPEN.get(name, (None, None))
        if opener and accepts and accepts(start) is True:  # A plug-in that lacks its library gives a text.
            return opener
    if start.startswith(_JPEG_XL):
        raise MissingDecoder("JPEG XL needs a Pillow plug-in: install pillow-jxl-plugin, and import pillow_jxl")
    if start.startswith(b"version https://git-lfs"):
        raise DamagedContent("not an image but a Git LFS pointer; run git lfs pull")
    raise DamagedContent("not an image in a known format")


def _avif_opener() -> _Opener:
    """Returns Pillow's own opener if it has one, and otherwise that of the "avif" extra."""
    if "avif" in features.modules and features.check_module("avif"):
        return Image.OPEN["AVIF"][0]
    pillow_avif = import_extra("pillow_avif.AvifImagePlugin", "avif", "AVIF", MissingDecoder)
    return pillow_avif.AvifImagePlugin.AvifImageFile
