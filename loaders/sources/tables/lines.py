"""A text file's lines, one at a time and of bounded length."""

from __future__ import annotations

import codecs
import io
import itertools
import logging
from typing import Iterator

from loaders.errors import DamagedContent, DatasetError
from loaders.storage.files import NOT_UNICODE, UTF16_MARKS, decode_text
from loaders.storage.streams import open_file

log = logging.getLogger("loaders")

MAX_LINE_CHARACTERS = 1 << 24


def read_lines(path: str, encoding: str | None = None, warn: bool = True) -> Iterator[str]:
    """Each ends in "\\n" unless it is the last. Only a line that is not UTF-8 is read as Windows-1252."""
    with open_file(path) as file:
        start = file.read(3)
        file.seek(0)
        encoding = "utf-16" if start.startswith(UTF16_MARKS) else None if start == codecs.BOM_UTF8 else encoding
        text = io.TextIOWrapper(file, encoding or "utf-8", "strict" if encoding else "surrogateescape")
        for number in itertools.count(1):
            try:
                line = text.readline(MAX_LINE_CHARACTERS + 1)
                if len(line) > MAX_LINE_CHARACTERS:
                    raise DamagedContent(f"longer than the limit of {MAX_LINE_CHARACTERS:,} characters")
                if not line:
                    return
                if not line.isascii() or "\0" in line:
                    line, legacy = decode_text(line.encode("utf-8", "surrogateescape"))
                    if legacy and warn:
                        log.warning(NOT_UNICODE, f"{path}, from line {number},")
                        warn = False
            except (DamagedContent, UnicodeError) as damage:
                raise DatasetError(f"{path}, line {number}: {damage}") from damage
            yield line
