"""The one interface through which any tokenizer is called, and its form for the built-in ones and for users' own."""

from __future__ import annotations

import abc
import contextlib
from typing import Any, Sequence

import numpy as np

from loaders.tokenizers.bpe import BpeTokenizer, pack_ids

_PROBE = "a photo"
_LONG_PROBE = "a photo " * 2048


class Adapter(abc.ABC):
    """Turns text into ids, with the tokenizer's special tokens and uncut.

    `start` and `end` are the ids to put around what the tokenizer's `encode` gives. `name` tells the tokenizer apart
    in saved state and caches.
    """

    def __init__(
        self, tokenizer: Any, name: str, pad_id: int, start: Sequence[int] = (), end: Sequence[int] = ()
    ) -> None:
        self._tokenizer = tokenizer
        self._start = list(start)
        self._end = list(end)
        self.pad_id = pad_id
        self.leading = len(start)  # the number of special tokens before the text
        self.trailing = len(end)  # and after it
        self.fingerprint = name
        if start or end:  # Otherwise the name stands alone, so that earlier releases' state and caches fit.
            self.fingerprint += f" between {self._start} and {self._end}"

    @abc.abstractmethod
    def _encode(self, text: str) -> list[int]:
        """Returns the ids that the tokenizer itself gives."""

    def encode(self, text: str) -> list[int]:
        return self._start + self._encode(text) + self._end

    def encode_many(self, texts: list[str]) -> list[bytes]:
        """Returns each text's packed ids."""
        return [pack_ids(self.encode(text)) for text in texts]

    def kept_at_end(self, ids: list[int]) -> int:
        """Returns how many of a text's last ids must stay when it is cut."""
        return self.trailing


class BuiltInAdapter(Adapter):
    """Calls one of this package's tokenizers."""

    _tokenizer: BpeTokenizer

    def __init__(self, tokenizer: BpeTokenizer) -> None:
        pad_id = getattr(tokenizer, "pad_token_id", None) or 0
        super().__init__(tokenizer, tokenizer._fingerprint, pad_id, tokenizer._start_ids, tokenizer._end_ids)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer._encode_text(text)

    def encode_many(self, texts: list[str]) -> list[bytes]:
        packed = self._tokenizer._encode_many(texts)
        if not (self._start or self._end):
            return packed
        start = pack_ids(self._start)
        end = pack_ids(self._end)
        return [start + ids + end for ids in packed]


class CustomAdapter(Adapter):
    """Calls any object with `encode(text)`. A text also gets the ids that calling the object adds, as in open_clip."""

    def __init__(self, tokenizer: Any) -> None:
        self._end_id = getattr(tokenizer, "eos_token_id", None)
        start, end, observed_pad_id = _added_by_call(tokenizer, self._end_id)
        pad_id = getattr(tokenizer, "pad_token_id", None)
        if pad_id is None:
            pad_id = observed_pad_id
        name = f"{type(tokenizer).__name__}:{getattr(tokenizer, 'vocab_size', None)}:{pad_id}"
        super().__init__(tokenizer, name, pad_id, start, end)

    def _encode(self, text: str) -> list[int]:
        return _as_ids(self._tokenizer.encode(text))

    def kept_at_end(self, ids: list[int]) -> int:
        return self.trailing or int(ids[-1] == self._end_id)  # Text encoders pool at the end token.


def ids_around(inner: list[int], ids: list[int]) -> tuple[list[int], list[int]]:
    """Returns the ids before and after the first occurrence of `inner` among them. It must occur."""
    for start in range(len(ids)):
        stop = start + len(inner)
        if ids[start:stop] == inner:
            return ids[:start], ids[stop:]
    raise ValueError(f"{inner} does not occur in {ids}")


def _added_by_call(tokenizer: Any, end_id: int | None) -> tuple[list[int], list[int], int]:
    """Returns the ids that calling a tokenizer puts before and after a text's, and the id that it pads with."""
    called = _call(tokenizer, _PROBE)
    bare = called and _as_ids(tokenizer.encode(_PROBE))
    if not bare:
        return [], [], 0
    try:
        before, after = ids_around(bare, called)
    except ValueError:  # Its call does something else than encode the text.
        return [], [], 0
    reversed_start, left_pad_id = _without_padding(before[::-1])
    start = reversed_start[::-1]
    end, right_pad_id = _without_padding(after)
    if right_pad_id and not end:
        # It may pad with its end token, which it keeps even when it cuts a text.
        possible_end_ids = [end_id, *_call(tokenizer, _LONG_PROBE)[-1:]]
        if right_pad_id in possible_end_ids:
            end = [right_pad_id]
    if not (start or end):
        return [], [], 0
    return start, end, right_pad_id or left_pad_id


def _call(tokenizer: Any, text: str) -> list[int]:
    """Returns the ids that calling a tokenizer gives, or none if it takes no such call."""
    for argument in ([text], text):
        with contextlib.suppress(Exception):
            return _as_ids(tokenizer(argument))
    return []


def _as_ids(encoded: Any) -> list[int]:
    """Returns one text's ids, from a list, an array with or without a batch's axis, or an object with `ids`."""
    ids = getattr(encoded, "ids", encoded)
    ids = ids.tolist() if hasattr(ids, "tolist") else list(ids)
    if len(ids) == 1 and np.ndim(ids[0]):
        return _as_ids(ids[0])
    whole_numbers = list(map(int, ids))
    if whole_numbers != ids:
        raise TypeError(f"a tokenizer must give whole numbers, not {ids!r:.60}")
    return whole_numbers


def _without_padding(ids: list[int]) -> tuple[list[int], int]:
    """Returns the ids without a run of one id at their end, and that id, or 0 if there is no such run."""
    if len(ids) < 2 or ids[-1] != ids[-2]:
        return ids, 0
    pad_id = ids[-1]
    length = len(ids)
    while length and ids[length - 1] == pad_id:
        length -= 1
    return ids[:length], pad_id
