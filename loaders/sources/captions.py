"""Caption files -> text."""

from __future__ import annotations

import codecs
import logging
from dataclasses import dataclass
from typing import Iterator

from loaders.checks import one_of
from loaders.errors import DamagedContent
from loaders.sources.index import Index
from loaders.storage.files import read_file

log = logging.getLogger("loaders")

MAX_CAPTION_BYTES = 1 << 20


@dataclass(frozen=True)
class Captions:
    """How a caption file becomes one caption.

    lines: "random" draws one line each time, "first" takes the first, "all" joins them with spaces.
    truncate: whether a caption of more than `text_len` tokens is cut and counted, or is an error.
    """

    lines: str = "random"
    truncate: bool = True

    def __post_init__(self) -> None:
        one_of("Captions.lines", self.lines, ("random", "first", "all"))

    def choose(self, lines: list[str], draw: float) -> str:
        if self.lines == "all":
            return " ".join(lines)
        return lines[int(draw * len(lines)) if self.lines == "random" else 0]


class CaptionReader:
    """Reads caption files, and warns once about each one that is not Unicode."""

    def __init__(self) -> None:
        self._warned: set[str] = set()

    def lines(self, path: str) -> list[str]:
        """The stripped, non-blank lines: at least one."""
        text = self._decode(read_file(path, MAX_CAPTION_BYTES), path)
        if "\0" in text:
            raise DamagedContent("holds NUL bytes, so it is not text; save it as UTF-8")
        lines = [line for line in map(str.strip, text.replace("\r", "\n").split("\n")) if line]
        if not lines:
            raise DamagedContent("the caption is empty")
        return lines

    def _decode(self, data: bytes, path: str) -> str:
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            return data.decode("utf-16" if utf16 else "utf-8").lstrip("\ufeff")
        except UnicodeDecodeError as error:
            if utf16 or data.startswith(codecs.BOM_UTF8):
                raise DamagedContent(f"broken text: {error}") from error
        try:
            text = data.decode("cp1252")
        except UnicodeDecodeError as error:
            raise DamagedContent("neither UTF-8 nor Windows-1252 text; save it as UTF-8") from error
        if path not in self._warned:
            self._warned.add(path)
            log.warning("%s is not UTF-8; reading it as Windows-1252", path)
        return text


def every_caption(index: Index) -> Iterator[tuple[str, list[str] | DamagedContent]]:
    """Each sample's caption file, with its lines or what is wrong with it."""
    reader = CaptionReader()
    for sample in range(len(index)):
        path = index.caption_path(sample)
        try:
            yield path, reader.lines(path)
        except DamagedContent as damage:
            yield path, damage
