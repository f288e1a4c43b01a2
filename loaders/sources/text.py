"""A text file's bytes -> text."""

from __future__ import annotations

import codecs

from loaders.errors import DamagedContent

NOT_UNICODE = "%s is not UTF-8; reading it as Windows-1252"
UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def decode_text(data: bytes) -> tuple[str, bool]:
    """The text with "\\n" line ends, and whether it had to be read as Windows-1252."""
    utf16 = data.startswith(UTF16_MARKS)
    try:
        text, legacy = data.decode("utf-16" if utf16 else "utf-8").lstrip("\ufeff"), False
    except UnicodeDecodeError as error:
        if utf16 or data.startswith(codecs.BOM_UTF8):
            raise DamagedContent(f"broken text: {error}") from error
        try:
            text, legacy = data.decode("cp1252"), True
        except UnicodeDecodeError as second_error:
            raise DamagedContent("neither UTF-8 nor Windows-1252 text; save it as UTF-8") from second_error
    if "\0" in text:
        raise DamagedContent("holds NUL bytes, so it is not text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n"), legacy
