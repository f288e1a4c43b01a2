"""Puts any accepted tokenizer, or several, behind one interface."""

from __future__ import annotations

import contextlib
import os
from functools import cached_property
from typing import Any, Mapping

import numpy as np

from loaders.checks import MAX_TEXT_LEN, whole_number
from loaders.errors import SampleError, SettingError
from loaders.tokenizers.adapter import Adapter, BuiltIn, UsersOwn
from loaders.tokenizers.bpe import ID_BYTES, BpeTokenizer, pack_ids
from loaders.tokenizers.hugging_face import HuggingFaceTokenizer, is_hugging_face
from loaders.tokenizers.simple import END_ID, START_ID, OpenClipTokenizer, SimpleTokenizer
from loaders.tokenizers.yttm import YttmTokenizer

LONGEST = "longest"
USUAL_LENGTH = 77  # CLIP's
NAMED_TOKENIZERS = {"simple": SimpleTokenizer, "clip": OpenClipTokenizer}
_LONGEST_DEFAULT = 512
_NO_LIMIT = 10**9  # A Hugging Face tokenizer that has no limit states a larger one.


class TextEncoder:
    """A tokenizer with its text length.

    tokenizer: a built-in one's name, a YouTokenToMe model's path, or an object whose `encode(text)` gives ids.
    length: a number, None for the tokenizer's own, or "longest". Then `self.length` is only where captions are cut.
    """

    def __init__(self, tokenizer: Any, length: int | str | None, name: str = "") -> None:
        if isinstance(tokenizer, (str, os.PathLike)):
            tokenizer = NAMED_TOKENIZERS[tokenizer]() if tokenizer in NAMED_TOKENIZERS else YttmTokenizer(tokenizer)
        stated = _stated_limit(tokenizer)
        self.pads_to_longest = length == LONGEST
        self.length = _checked_length(length, stated, name)
        self.is_at_limit = self.length == stated  # The length cannot be raised.
        self.vocab_size: int | None = getattr(tokenizer, "vocab_size", None)
        self._adapter = _adapter_of(tokenizer)
        if special := self._adapter.leading + self._adapter.trailing:
            whole_number(f"text_len, with {special} special tokens,", self.length, special + 1)
        self.pad_id = self._adapter.pad_id
        self.pads_left = getattr(tokenizer, "padding_side", None) == "left"
        self._cuts_left = getattr(tokenizer, "truncation_side", None) == "left"

    def fingerprint(self) -> str:
        return self._adapter.fingerprint

    @property
    def text_len(self) -> int | str:
        """The length as the user gives it."""
        return LONGEST if self.pads_to_longest else self.length

    def refuse_if_long(self, caption: str, path: str) -> None:
        """`path` is the caption's file."""
        if (count := len(self.all_ids(caption))) > self.length:
            error = SampleError(
                f"{path}: the caption {caption[:60]!r} is too long, with {count} tokens for a text length of "
                f"{self.length}; raise the length or turn truncation on"
            )
            error.path = path
            raise error

    def cut(self, ids: list[int]) -> list[int]:
        """At most `length` ids, with the special tokens at both ends kept."""
        if len(ids) <= self.length:
            return ids
        head = self._adapter.leading if self._cuts_left else self.length - self._adapter.kept_at_end(ids)
        return ids[:head] + ids[len(ids) - (self.length - head) :]

    def all_ids(self, caption: str) -> list[int]:
        return self._adapter.encode(caption)

    def try_encoding(self, captions: list[str]) -> list[bytes | None]:
        """Returns the packed ids of many captions in one quick try. Where it gives None, `all_ids` must be asked."""
        with contextlib.suppress(Exception):  # It comes again with its own caption.
            return list(self._adapter.encode_many(captions))
        return [None] * len(captions)

    def pad(self, packed: list[bytes], tokens: np.ndarray, masks: np.ndarray | None) -> None:
        """Fills rows of tokens, and of attention masks, from each row's packed ids."""
        # NumPy would give up the GIL at each step, and then wait to get it back.
        length = self.length * ID_BYTES
        if self.pads_left:
            tokens.data.cast("B")[:] = b"".join([self._padding[len(ids) :] + ids for ids in packed])
        else:
            tokens.data.cast("B")[:] = b"".join([ids + self._padding[len(ids) :] for ids in packed])
        if masks is not None:
            starts = map(len, packed) if self.pads_left else [length - len(ids) for ids in packed]
            masks.data.cast("B")[:] = b"".join([self._mask_strip[start : start + length] for start in starts])

    @cached_property
    def _padding(self) -> bytes:
        return pack_ids([self.pad_id]) * self.length

    @cached_property
    def _mask_strip(self) -> bytes:
        """Every attention mask is a slice of this."""
        return b"".join(pack_ids([mark]) * self.length for mark in (not self.pads_left, self.pads_left))


def _adapter_of(tokenizer: Any) -> Adapter:
    if isinstance(tokenizer, OpenClipTokenizer):
        return BuiltIn(tokenizer, (START_ID,), (END_ID,))
    if isinstance(tokenizer, BpeTokenizer):
        return BuiltIn(tokenizer)
    if not callable(getattr(tokenizer, "encode", None)):
        raise SettingError(
            'tokenizer must be "clip", "simple", the path of a YouTokenToMe model, an object with encode(text), '
            f"or a dict of these, not {type(tokenizer).__name__}"
        )
    return HuggingFaceTokenizer(tokenizer) if is_hugging_face(tokenizer) else UsersOwn(tokenizer)


def _stated_limit(tokenizer: Any) -> int | None:
    """Returns the most tokens that a tokenizer says its model takes, as Hugging Face's and open_clip's do."""
    stated = getattr(tokenizer, "model_max_length", None) or getattr(tokenizer, "context_length", None)
    is_limit = isinstance(stated, (int, float, np.integer)) and 0 < stated < _NO_LIMIT
    return int(stated) if stated and is_limit else None


def _checked_length(length: int | str | None, stated: int | None, name: str) -> int:
    """Returns the most tokens that a caption keeps, for a tokenizer with this limit. `name` is its key in a dict."""
    if length == LONGEST:
        return min(stated or MAX_TEXT_LEN, MAX_TEXT_LEN)
    if isinstance(length, str):
        raise SettingError(f'text_len must be a whole number or "longest", not {length!r}')
    if length is not None:
        return whole_number("text_len", length, limit=MAX_TEXT_LEN)
    if stated and stated > _LONGEST_DEFAULT:
        example = {name: 256} if name else 256
        raise SettingError(
            f"the tokenizer takes up to {stated:,} tokens, and every caption would be padded to that; "
            f'choose the length, as in text_len={example}, or pass text_len="longest"'
        )
    return stated or USUAL_LENGTH


def text_encoders(tokenizer: Any, text_len: Any) -> dict[str, TextEncoder]:
    """Returns an encoder for each tokenizer's name, which is "" for a lone one. A dict of lengths may omit some."""
    if not isinstance(tokenizer, Mapping):
        if isinstance(text_len, Mapping):
            raise SettingError("text_len is a dict, so tokenizer must be one too")
        return {} if tokenizer is None else {"": TextEncoder(tokenizer, text_len)}
    if not tokenizer or not all(name and isinstance(name, str) for name in tokenizer):
        raise SettingError(f"a dict of tokenizers needs at least one, and a name for each, not {list(tokenizer)}")
    lengths = text_len if isinstance(text_len, Mapping) else dict.fromkeys(tokenizer, text_len)
    if not set(lengths) <= set(tokenizer):
        raise SettingError(f"text_len has the names {list(lengths)}, but tokenizer has {list(tokenizer)}")
    return {name: TextEncoder(each, lengths.get(name), name) for name, each in tokenizer.items()}
