"""Reads a text file in lines or blocks of bounded length."""

from __future__ import annotations

import io
import itertools
from typing import Iterator

from loaders.errors import DamagedContent, DatasetError
from loaders.storage.streams import open_file
from loaders.storage.text import decode_text, not_text, text_encoding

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
                    line = decode_text(line.encode())  # It refuses bad bytes and NULs, and drops a byte-order mark.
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
            while block := rest + text.read(_BLOCK_CHARACTERS):
                end = _end_of_whole_items(block)
                yield block[:end]
                rest = block[end:]
        except UnicodeError as error:  # It lacks the byte-order mark that its encoding needs.
            raise DatasetError(f"{path} {not_text(encoding)}") from error


def _end_of_whole_items(block: str) -> int:
    """Returns where to cut a block: after its last line end, else after its last comma. The last block stays whole."""
    if len(block) >= _BLOCK_CHARACTERS:
        for separator in "\n,":
            if separator in block:
                return block.rindex(separator) + 1
    return len(block)
