"""Turns the bytes of a file into text."""

from __future__ import annotations

import codecs

from loaders.errors import DamagedContent

_ENCODINGS_BY_MARK = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF32_LE: "utf-32",  # It starts as UTF-16's does, so longer marks are tried first.
    codecs.BOM_UTF32_BE: "utf-32",
}


def text_encoding(start: bytes, encoding: str | None) -> str:
    """Returns the encoding of a file that begins with `start`: its byte-order mark's, else `encoding`, else UTF-8."""
    by_mark = _ENCODINGS_BY_MARK.get
    return by_mark(start[:4]) or by_mark(start[:3]) or by_mark(start[:2]) or encoding or "utf-8"


def decode_text(data: bytes, encoding: str | None = None) -> str:
    """Returns a file's text, with "\\n" line ends. Raises DamagedContent if it is not text."""
    encoding = text_encoding(data, encoding)
    try:
        text = data.decode(encoding).lstrip("\ufeff")
    except UnicodeError as error:
        raise not_text(encoding) from error
    if "\0" in text:
        raise DamagedContent('holds NUL bytes; save it as UTF-8, or name it, as in Source(encoding="utf-16-le")')
    return text.replace("\r\n", "\n").replace("\r", "\n")


def try_decoding(file: bytes | None, encoding: str | None) -> str:
    """Returns a file's text, or "" if there is no file or `decode_text` refuses it."""
    try:
        return decode_text(file, encoding) if file else ""
    except DamagedContent:
        return ""


def not_text(encoding: str) -> DamagedContent:
    """Returns the error for a file that is not in this encoding."""
    return DamagedContent(
        f'is not {encoding} text. If it is whole, name its encoding, as in Source(encoding="cp1252") or "gbk"'
    )
