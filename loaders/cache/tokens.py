"""Keeps captions' tokens in memory, since tokenizing one can take longer than fetching its cached picture."""

from __future__ import annotations

import multiprocessing
from array import array
from typing import Any

from loaders.cache.keys import text_key
from loaders.tokenizers.encoder import TextEncoder


class RememberingEncoder(TextEncoder):
    """It knows a caption by its text, so an edit cannot make it stale. Each takes about 200 bytes."""

    def __init__(self, encoder: TextEncoder) -> None:
        vars(self).update(vars(encoder))
        self._known: dict[bytes, bytes] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_known": {}}

    def all_ids(self, caption: str) -> list[int]:
        key = text_key(caption)
        if (known := self._known.get(key)) is not None:
            return memoryview(known).cast("q").tolist()
        ids = super().all_ids(caption)
        if not multiprocessing.current_process().daemon:  # Each of many worker processes would hold a copy.
            self._known[key] = array("q", ids).tobytes()
        return ids
