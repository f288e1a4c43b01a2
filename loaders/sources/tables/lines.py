"""A text file's lines, one at a time and of bounded length."""

from __future__ import annotations

import io
import itertools
from typing import Iterator

from loaders.errors import DamagedContent, DatasetError
from loaders.storage.files import decode_text, not_text, text_encoding
from loaders.storage.streams import open_file

MAX_LINE_CHARACTERS = 1 << 24
_BLOCK_CHARACTERS = 1 << 22


def read_lines(path: str, encoding: str | None = None) -> Iterator[str]:
    """Yields each line with its "\\n", which the last may lack."""
    with open_file(path) as file:
        encoding = text_encoding(file.peek(4), encoding)
        text = io.TextIOWrapper(file, encoding, "surrogateescape")  # A bad byte then shows in its own line.
        for number in itertools.count(1):
            try:
                line = text.readline(MAX_LINE_CHARACTERS + 1)
                if len(line) > MAX_LINE_CHARACTERS:
                    raise DamagedContent(f"longer than the limit of {MAX_LINE_CHARACTERS:,} characters")
                if not line.isascii() or "\0" in line:
                    line = decode_text(line.encode())
            except UnicodeError as error:
                raise DatasetError(f"{path}, line {number}: {not_text(encoding)}") from error
            except DamagedContent as damage:
                raise DatasetError(f"{path}, line {number}: {damage}") from damage
            if not line:
                return
            yield line


def read_blocks(path: str, encoding: str | None) -> Iterator[str]:
    """Yields whatever is text in a file of any size. A block ends with a line, or in a very long one with a comma."""
    with open_file(path) as file:
        encoding = text_encoding(file.peek(4), encoding)
        text = io.TextIOWrapper(file, encoding, "ignore")
        rest = ""
        try:
            while more := rest + text.read(_BLOCK_CHARACTERS):
                is_last = len(more) < _BLOCK_CHARACTERS
                end = len(more) if is_last else more.rfind("\n") + 1 or more.rfind(",") + 1 or len(more)
                yield more[:end]
                rest = more[end:]
        except UnicodeError as error:  # It lacks the byte-order mark that its encoding needs.
            raise DatasetError(f"{path} {not_text(encoding)}") from error
