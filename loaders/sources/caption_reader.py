"""A sample's caption file or record -> its variants."""

from __future__ import annotations

import json
import logging
from typing import Iterator

from loaders.errors import DamagedContent
from loaders.parallel.in_threads import map_in_threads
from loaders.sources.captions import Captions
from loaders.sources.index import Index
from loaders.sources.text import NOT_UNICODE, decode_text
from loaders.storage.files import read_file

log = logging.getLogger("loaders")

MAX_CAPTION_BYTES = 1 << 20


class CaptionReader:
    """Reads captions, and warns once about each file that is not Unicode."""

    def __init__(self) -> None:
        self._warned: set[str] = set()

    def variants(self, index: Index, sample: int, rules: Captions) -> list[str]:
        """Stripped and not blank; none only if the rules allow it."""
        path = index.captions[sample]
        if path:
            variants = rules.variants(self.text(index.locate(path)))
        else:
            variants = [] if index.texts is None else json.loads(index.texts[sample])
        if not variants and rules.missing == "skip":
            raise DamagedContent("the caption is empty")
        return variants

    def text(self, path: str) -> str:
        text, legacy = decode_text(read_file(path, MAX_CAPTION_BYTES))
        if legacy and path not in self._warned:
            self._warned.add(path)
            log.warning(NOT_UNICODE, path)
        return text


def every_caption(index: Index) -> Iterator[tuple[str, list[str] | DamagedContent]]:
    """Each sample's caption file, with its lines or what is wrong with it."""
    reader, rules = CaptionReader(), Captions()

    def read(sample: int) -> tuple[str, list[str] | DamagedContent]:
        try:
            return index.caption_path(sample), reader.variants(index, sample, rules)
        except DamagedContent as damage:
            return index.caption_path(sample), damage

    return map_in_threads(read, range(len(index)), 1, "reading captions", per_task=256)
