"""The one interface through which any tokenizer is called, and its form for the built-in ones and for users' own."""

from __future__ import annotations

import abc
import contextlib
from typing import Any

import numpy as np

from loaders.tokenizers.bpe import BpeTokenizer, pack_ids

_PROBE = "a photo"
_LONG_PROBE = "a photo " * 2048


class Adapter(abc.ABC):
    """Turns text into ids, with the tokenizer's special tokens and uncut."""

    fingerprint: str  # for saved state and caches
    pad_id = 0
    leading = 0  # the number of special tokens before a text's own
    trailing = 0  # and after them

    @abc.abstractmethod
    def encode(self, text: str) -> list[int]: ...

    def encode_many(self, texts: list[str]) -> list[bytes]:
        """Returns each text's packed ids."""
        return [pack_ids(self.encode(text)) for text in texts]

    def kept_at_end(self, ids: list[int]) -> int:
        """Returns how many of a text's last ids must stay when it is cut."""
        return self.trailing


class BuiltIn(Adapter):
    """One of this package's tokenizers, with the ids to put before and after each text."""

    def __init__(self, tokenizer: BpeTokenizer, start: tuple[int, ...] = (), end: tuple[int, ...] = ()) -> None:
        self._tokenizer = tokenizer
        self._start = list(start)
        self._end = list(end)
        self.leading = len(start)
        self.trailing = len(end)
        self.pad_id = _stated_pad_id(tokenizer) or 0
        self.fingerprint = tokenizer._fingerprint + _described(self._start, self._end)

    def encode(self, text: str) -> list[int]:
        return self._start + self._tokenizer._encode_text(text) + self._end

    def encode_many(self, texts: list[str]) -> list[bytes]:
        packed = self._tokenizer._encode_many(texts)
        if not (self._start or self._end):
            return packed
        start = pack_ids(self._start)
        end = pack_ids(self._end)
        return [start + ids + end for ids in packed]


class UsersOwn(Adapter):
    """Any object with `encode(text)`. It gets the ids that its own call adds, as open_clip's does."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._end_id = getattr(tokenizer, "eos_token_id", None)
        self._start, self._end, seen_pad_id = self._added_by_call()
        self.leading = len(self._start)
        self.trailing = len(self._end)
        stated_pad_id = _stated_pad_id(tokenizer)
        self.pad_id = seen_pad_id if stated_pad_id is None else stated_pad_id
        name = f"{type(tokenizer).__name__}:{getattr(tokenizer, 'vocab_size', None)}:{self.pad_id}"
        self.fingerprint = name + _described(self._start, self._end)

    def encode(self, text: str) -> list[int]:
        return self._start + _as_ids(self._tokenizer.encode(text)) + self._end

    def kept_at_end(self, ids: list[int]) -> int:
        return self.trailing or int(ids[-1] == self._end_id)  # Text encoders pool at the end token.

    def _added_by_call(self) -> tuple[list[int], list[int], int]:
        """Returns the ids that the tokenizer's own call puts before and after a text's, and what it pads with."""
        called = self._called(_PROBE)
        bare = _as_ids(self._tokenizer.encode(_PROBE)) if called else []
        starts = [at for at in range(len(called)) if called[at : at + len(bare)] == bare]
        if not (bare and starts):
            return [], [], 0
        start, start_pad_id = _without_padding(called[: starts[0]][::-1])
        end, end_pad_id = _without_padding(called[starts[0] + len(bare) :])
        if end_pad_id and not end and end_pad_id in (self._end_id, *self._called(_LONG_PROBE)[-1:]):
            end = [end_pad_id]  # It pads with its end token, which it keeps even when it cuts a text.
        pad_id = end_pad_id or start_pad_id or 0
        return start[::-1], end, pad_id if start or end else 0

    def _called(self, text: str) -> list[int]:
        """Returns the ids that calling the tokenizer gives, or none if it takes no such call."""
        for argument in ([text], text):
            with contextlib.suppress(Exception):
                return _as_ids(self._tokenizer(argument))
        return []


def _stated_pad_id(tokenizer: Any) -> int | None:
    return getattr(tokenizer, "pad_token_id", None)


def _as_ids(encoded: Any) -> list[int]:
    """Takes one text's ids as a list, as an array with or without a batch's axis, or as an object with `ids`."""
    ids = getattr(encoded, "ids", encoded)
    ids = ids.tolist() if hasattr(ids, "tolist") else list(ids)
    if len(ids) == 1 and np.ndim(ids[0]):
        return _as_ids(ids[0])
    whole = list(map(int, ids))
    if whole != ids:
        raise TypeError(f"a tokenizer must give whole numbers, not {ids!r:.60}")
    return whole


def _without_padding(ids: list[int]) -> tuple[list[int], int | None]:
    """Returns the ids without a run of one id at their end, and that id."""
    if len(ids) < 2 or ids[-1] != ids[-2]:
        return ids, None
    length = len(ids)
    while length and ids[length - 1] == ids[-1]:
        length -= 1
    return ids[:length], ids[-1]


def _described(start: list[int], end: list[int]) -> str:
    """Returns nothing if no ids are added, so that such a tokenizer's saved state and caches still fit."""
    return f" between {start} and {end}" if start or end else ""
