"""Keeps captions and their tokens in memory, since making them takes nearly as long as copying a cached picture."""

from __future__ import annotations

import multiprocessing
from collections import defaultdict
from typing import Any

import numpy as np

from loaders.fields.rows import Rows
from loaders.fields.text import Text
from loaders.storage.files import stamps
from loaders.tokenizers.encoder import TextEncoder

_MOST_BYTES = 256 << 20
_STRING_BYTES = 100  # what Python needs to hold a string, apart from its characters


class RememberedText(Text):
    """A caption is tokenized when it is first drawn. Its file's status is checked at every use."""

    def __post_init__(self) -> None:
        super().__post_init__()
        # By source and row: a stamp, and then the lines. Unlike lists, flat tuples cost the garbage collector nothing.
        self._files: list[dict[int, tuple[Any, ...]]] = [{} for _ in self.rules]
        self._tokens: dict[TextEncoder, dict[str, bytes]] = defaultdict(dict)
        self._bytes_left = _MOST_BYTES

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return RememberedText, (self.rules, self.encoders, self.details, self.values)

    @classmethod
    def of(cls, text: Text) -> RememberedText:
        return cls(text.rules, text.encoders, text.details, text.values)

    def try_captions(self, rows: Rows, source: int, table_rows: np.ndarray) -> list[list[str]]:
        paths = rows.catalog.tables[source].loose_files(table_rows, None)
        if not any(paths) or not _is_worth_it(rows):
            return super().try_captions(rows, source, table_rows)
        known = self._files[source]
        numbers = table_rows.tolist()
        now = stamps(paths).tolist()  # This comes before reading, so that an edit in between shows next time.
        recalled = map(known.get, numbers)
        captions: list[Any] = [each and each[0] == stamp and each[1:] for each, stamp in zip(recalled, now)]
        if unread := [place for place, lines in enumerate(captions) if not lines]:
            for place, lines in zip(unread, super().try_captions(rows, source, table_rows[unread])):
                captions[place] = lines
                if now[place] % 2 and self._bytes_left > 0:  # It has settled.
                    self._bytes_left -= len("".join(lines)) + _STRING_BYTES * (1 + len(lines))
                    known[numbers[place]] = (now[place], *lines)
        return captions

    def try_encoding(self, rows: Rows, encoder: TextEncoder, captions: list[str]) -> list[bytes | None]:
        if self.varies or not _is_worth_it(rows):
            return super().try_encoding(rows, encoder, captions)
        known = self._tokens[encoder]
        packed = list(map(known.get, captions))
        if new := [row for row, ids in enumerate(packed) if ids is None]:
            for row, ids in zip(new, super().try_encoding(rows, encoder, [captions[row] for row in new])):
                packed[row] = ids
                if ids is not None and self._bytes_left > 0:
                    self._bytes_left -= len(ids) + len(captions[row]) + _STRING_BYTES
                    known[captions[row]] = ids
        return packed


def _is_worth_it(rows: Rows) -> bool:
    """Remembering is no help beside decoding, and each of many worker processes would hold a copy."""
    return all(rows.marked("cached").tolist()) and not multiprocessing.current_process().daemon
