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
    """A `Text` that remembers each caption file's lines, and each caption's tokens once it has been drawn.

    A file's status is checked at every use.
    """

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
        if not any(paths) or not _is_worth_remembering(rows):
            return super().try_captions(rows, source, table_rows)
        remembered = self._files[source]
        indices = table_rows.tolist()
        file_stamps = stamps(paths).tolist()  # This comes before reading, so that an edit in between shows next time.
        memos = zip(map(remembered.get, indices), file_stamps)
        captions: list[Any] = [memo[1:] if memo and memo[0] == stamp else () for memo, stamp in memos]
        if unread := [position for position, lines in enumerate(captions) if not lines]:
            for position, lines in zip(unread, super().try_captions(rows, source, table_rows[unread])):
                captions[position] = lines
                has_settled = file_stamps[position] % 2
                if has_settled and self._bytes_left > 0:
                    self._bytes_left -= len("".join(lines)) + _STRING_BYTES * (1 + len(lines))
                    remembered[indices[position]] = (file_stamps[position], *lines)
        return captions

    def try_encoding(self, rows: Rows, encoder: TextEncoder, captions: list[str]) -> list[bytes | None]:
        if self.varies or not _is_worth_remembering(rows):
            return super().try_encoding(rows, encoder, captions)
        remembered = self._tokens[encoder]
        packed = list(map(remembered.get, captions))
        if new_rows := [row for row, ids in enumerate(packed) if ids is None]:
            new_captions = [captions[row] for row in new_rows]
            for row, ids in zip(new_rows, super().try_encoding(rows, encoder, new_captions)):
                packed[row] = ids
                if ids is not None and self._bytes_left > 0:
                    self._bytes_left -= len(ids) + len(captions[row]) + _STRING_BYTES
                    remembered[captions[row]] = ids
        return packed


def _is_worth_remembering(rows: Rows) -> bool:
    """Whether all of the rows came from the cache, and this is no worker process.

    Remembering is no help beside decoding, and each of many worker processes would hold a copy.
    """
    return all(rows.marked("cached").tolist()) and not multiprocessing.current_process().daemon
