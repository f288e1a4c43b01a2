"""Puts any accepted tokenizer, or several, behind one interface."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Mapping

import numpy as np

from loaders.checks import MAX_TEXT_LEN, whole_number
from loaders.errors import SampleError, SettingError
from loaders.tokenizers.bpe import ID_BYTES, BpeTokenizer, pack_ids
from loaders.tokenizers.hugging_face import HuggingFaceTokenizer, is_hugging_face
from loaders.tokenizers.simple import SimpleTokenizer
from loaders.tokenizers.yttm import YttmTokenizer

USUAL_LENGTH = 77  # CLIP's
_LONGEST_DEFAULT = 512
_NO_LIMIT = 10**9  # A Hugging Face tokenizer that has no limit states a larger one.


class TextEncoder:
    """`tokenizer` is "simple", a YouTokenToMe model's path, or an object whose `encode(text)` gives ids."""

    def __init__(self, tokenizer: Any, length: int | None, name: str = "") -> None:
        stated = _stated_limit(tokenizer)
        if length is None:
            length = _default_length(stated, name)
        self.length = whole_number("text_len", length, limit=MAX_TEXT_LEN)
        self.is_at_limit = self.length == stated  # The length cannot be raised.
        if isinstance(tokenizer, (str, os.PathLike)):
            tokenizer = SimpleTokenizer() if tokenizer == "simple" else YttmTokenizer(tokenizer)
        elif not callable(getattr(tokenizer, "encode", None)):
            raise SettingError(
                'tokenizer must be "simple", the path of a YouTokenToMe model, an object with encode(text), '
                f"or a dict of these, not {type(tokenizer).__name__}"
            )
        self.vocab_size: int | None = getattr(tokenizer, "vocab_size", None)
        self._pad_id: int = getattr(tokenizer, "pad_token_id", None) or 0
        self._end_id: int | None = getattr(tokenizer, "eos_token_id", None)
        self._pads_left = getattr(tokenizer, "padding_side", None) == "left"
        self._cuts_left = getattr(tokenizer, "truncation_side", None) == "left"
        self._padding = pack_ids([self._pad_id]) * self.length
        # Every attention mask is a slice of this.
        self._mask_strip = b"".join(pack_ids([mark]) * self.length for mark in (not self._pads_left, self._pads_left))
        self._is_ours = isinstance(tokenizer, BpeTokenizer)
        self._tokenizer: Any = HuggingFaceTokenizer(tokenizer) if is_hugging_face(tokenizer) else tokenizer
        if isinstance(self._tokenizer, HuggingFaceTokenizer):
            special = self._tokenizer.leading + self._tokenizer.trailing
            whole_number(f"text_len, with {special} special tokens,", self.length, special + 1)

    def fingerprint(self) -> str:
        if self._is_ours:
            return self._tokenizer._fingerprint
        if isinstance(self._tokenizer, HuggingFaceTokenizer):
            return self._tokenizer.fingerprint + " pads left" * self._pads_left + " cuts left" * self._cuts_left
        return f"{type(self._tokenizer).__name__}:{self.vocab_size}:{self._pad_id}"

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
        if isinstance(self._tokenizer, HuggingFaceTokenizer):
            leading, trailing = self._tokenizer.leading, self._tokenizer.trailing
        else:
            leading, trailing = 0, int(ids[-1] == self._end_id)  # text encoders pool at the end token
        head = leading if self._cuts_left else self.length - trailing
        return ids[:head] + ids[len(ids) - (self.length - head) :]

    def all_ids(self, caption: str) -> list[int]:
        if self._is_ours:
            return self._tokenizer._encode_text(caption)
        return list(map(int, self._tokenizer.encode(caption)))

    def try_encoding(self, captions: list[str]) -> list[bytes | None]:
        """Returns the packed ids of many captions in one quick try. Where it gives None, `all_ids` must be asked."""
        with contextlib.suppress(Exception):  # It comes again with its own caption.
            if self._is_ours or isinstance(self._tokenizer, HuggingFaceTokenizer):
                return list(self._tokenizer._encode_many(captions))
            return [pack_ids(self.all_ids(caption)) for caption in captions]
        return [None] * len(captions)

    def pad(self, packed: list[bytes], tokens: np.ndarray, masks: np.ndarray | None) -> None:
        """Fills rows of tokens, and of attention masks, from each row's packed ids."""
        # NumPy would give up the GIL at each step, and then wait to get it back.
        length = self.length * ID_BYTES
        if self._pads_left:
            tokens.data.cast("B")[:] = b"".join([self._padding[len(ids) :] + ids for ids in packed])
        else:
            tokens.data.cast("B")[:] = b"".join([ids + self._padding[len(ids) :] for ids in packed])
        if masks is not None:
            starts = map(len, packed) if self._pads_left else [length - len(ids) for ids in packed]
            masks.data.cast("B")[:] = b"".join([self._mask_strip[start : start + length] for start in starts])


def _stated_limit(tokenizer: Any) -> int | None:
    """Returns the most tokens that a tokenizer says its model takes, as Hugging Face's and open_clip's do."""
    stated = getattr(tokenizer, "model_max_length", None) or getattr(tokenizer, "context_length", None)
    is_limit = isinstance(stated, (int, float, np.integer)) and 0 < stated < _NO_LIMIT
    return int(stated) if stated and is_limit else None


def _default_length(stated: int | None, name: str) -> int:
    """Returns the text length for a tokenizer with this limit. `name` is its key in a dict."""
    if stated and stated > _LONGEST_DEFAULT:
        example = {name: 256} if name else 256
        raise SettingError(
            f"the tokenizer takes up to {stated:,} tokens, and every caption would be padded to that; "
            f"choose the length, as in text_len={example}"
        )
    return stated or USUAL_LENGTH


def text_encoders(tokenizer: Any, text_len: int | Mapping[str, int] | None) -> dict[str, TextEncoder]:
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
