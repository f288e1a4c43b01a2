"""`Notes`: small entries that describe a store's encoder, and lie among its results."""

from __future__ import annotations

import numpy as np

from loaders.cache.keys import text_key
from loaders.cache.records import Record
from loaders.cache.store import Item, Store


class Notes:
    """Bytes by name. A note's record has its exact length as the width, since entries are padded to whole words."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._unsaved: dict[str, bytes] = {}

    def get(self, name: str) -> bytes | None:
        records = self._store.find([text_key(name)])
        entry = np.empty(Record._make(records[0]).width, np.uint8)
        if entry.size and self._store.gather(records, [entry]):
            return entry.tobytes()
        return None

    def save(self, name: str, data: bytes) -> None:
        """Stores a note, or holds it for `retry` if the store cannot take it at present."""
        item = Item([text_key(name)], [np.frombuffer(bytearray(data), np.uint8)], size=(1, len(data)))
        if not self._store.put([item]):
            self._unsaved[name] = data

    def retry(self) -> None:
        """Stores the notes that the store could not take before."""
        for name in list(self._unsaved):
            self.save(name, self._unsaved.pop(name))
