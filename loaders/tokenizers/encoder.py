"""Puts any accepted tokenizer, or several, behind one interface."""

from __future__ import annotations

import contextlib
import os
from functools import cached_property
from typing import Any, Mapping

import numpy as np

from loaders.checks import MAX_TEXT_LEN, whole_number
from loaders.errors import SampleError, SettingError
from loaders.tokenizers.adapter import Adapter, BuiltInAdapter, CustomAdapter
from loaders.tokenizers.bpe import ID_BYTES, BpeTokenizer, pack_ids
from loaders.tokenizers.hugging_face import HuggingFaceAdapter, is_hugging_face
from loaders.tokenizers.simple import OpenClipTokenizer, SimpleTokenizer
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
    name: its key in a dict of tokenizers, for messages.
    """

    def __init__(self, tokenizer: Any, length: int | str | None, name: str = "") -> None:
        if isinstance(tokenizer, (str, os.PathLike)):
            tokenizer = _built_in(tokenizer)
        limit = _stated_limit(tokenizer)
        self.pads_to_longest = length == LONGEST
        self.length = _checked_length(length, limit, name)
        self.is_at_limit = self.length == limit  # The length cannot be raised.
        self.vocab_size: int | None = getattr(tokenizer, "vocab_size", None)
        self._adapter = _adapter_of(tokenizer)
        if special := self._adapter.leading + self._adapter.trailing:
            whole_number(f"text_len, with {special} special tokens,", self.length, special + 1)
        self.pad_id = self._adapter.pad_id
        self.pads_left = getattr(tokenizer, "padding_side", None) == "left"
        self._cuts_left = getattr(tokenizer, "truncation_side", None) == "left"

    def fingerprint(self) -> str:
        """Returns what saved state and caches know the tokenizer by."""
        return self._adapter.fingerprint

    @property
    def text_len(self) -> int | str:
        """The length as the user gives it."""
        return LONGEST if self.pads_to_longest else self.length

    def refuse_if_long(self, caption: str, path: str) -> None:
        """Raises an error that names the caption's file, if the caption has too many tokens."""
        count = len(self.all_ids(caption))
        if count > self.length:
            error = SampleError(
                f"{path}: the caption {caption[:60]!r} is too long, with {count} tokens for a text length of "
                f"{self.length}; raise the length or turn truncation on"
            )
            error.path = path
            raise error

    def cut(self, ids: list[int]) -> list[int]:
        """Returns at most `length` ids, with the special tokens at both ends kept."""
        if len(ids) <= self.length:
            return ids
        cut_start = self.length - self._adapter.kept_at_end(ids)
        if self._cuts_left:
            cut_start = self._adapter.leading
        excess = len(ids) - self.length
        return ids[:cut_start] + ids[cut_start + excess :]

    def all_ids(self, caption: str) -> list[int]:
        """Returns a caption's ids, uncut."""
        return self._adapter.encode(caption)

    def try_encoding(self, captions: list[str]) -> list[bytes | None]:
        """Returns the packed ids of many captions in one quick try. Where it gives None, `all_ids` must be asked."""
        with contextlib.suppress(Exception):  # `all_ids` raises it again, for the one caption at fault.
            return list(self._adapter.encode_many(captions))
        return [None] * len(captions)

    def pad(self, packed: list[bytes], tokens: np.ndarray, masks: np.ndarray | None) -> None:
        """Fills rows of tokens, and of attention masks, from each row's packed ids."""
        # These work on bytes, since NumPy would give up the GIL at each step, and then wait to get it back.
        row_bytes = self.length * ID_BYTES
        if self.pads_left:
            rows = [self._padding[len(ids) :] + ids for ids in packed]
        else:
            rows = [ids + self._padding[len(ids) :] for ids in packed]
        tokens.data.cast("B")[:] = b"".join(rows)
        if masks is None:
            return
        starts = map(len, packed) if self.pads_left else [row_bytes - len(ids) for ids in packed]
        masks.data.cast("B")[:] = b"".join([self._mask_strip[start : start + row_bytes] for start in starts])

    @cached_property
    def _padding(self) -> bytes:
        """A row of padding ids."""
        return pack_ids([self.pad_id]) * self.length

    @cached_property
    def _mask_strip(self) -> bytes:
        """A row of ones and a row of zeros, end to end. Every attention mask is a slice of this."""
        ones = pack_ids([1]) * self.length
        zeros = bytes(len(ones))
        return zeros + ones if self.pads_left else ones + zeros


def _built_in(name_or_path: Any) -> BpeTokenizer:
    if name_or_path in NAMED_TOKENIZERS:
        return NAMED_TOKENIZERS[name_or_path]()
    return YttmTokenizer(name_or_path)


def _adapter_of(tokenizer: Any) -> Adapter:
    if isinstance(tokenizer, BpeTokenizer):
        return BuiltInAdapter(tokenizer)
    if not callable(getattr(tokenizer, "encode", None)):
        raise SettingError(
            'tokenizer must be "clip", "simple", the path of a YouTokenToMe model, an object with encode(text), '
            f"or a dict of these, not {type(tokenizer).__name__}"
        )
    if is_hugging_face(tokenizer):
        return HuggingFaceAdapter(tokenizer)
    return CustomAdapter(tokenizer)


def _stated_limit(tokenizer: Any) -> int | None:
    """Returns the most tokens that a tokenizer says its model takes, as Hugging Face's and open_clip's do."""
    stated = getattr(tokenizer, "model_max_length", None) or getattr(tokenizer, "context_length", None)
    if isinstance(stated, (int, float, np.integer)) and 0 < stated < _NO_LIMIT:
        return int(stated)
    return None


def _checked_length(length: int | str | None, limit: int | None, name: str) -> int:
    """Returns the most tokens that a caption keeps, for a tokenizer with this limit. `name` is its key in a dict."""
    if length == LONGEST:
        return min(limit or MAX_TEXT_LEN, MAX_TEXT_LEN)
    if isinstance(length, str):
        raise SettingError(f'text_len must be a whole number or "longest", not {length!r}')
    if length is not None:
        return whole_number("text_len", length, limit=MAX_TEXT_LEN)
    if limit and limit > _LONGEST_DEFAULT:
        example = {name: 256} if name else 256
        raise SettingError(
            f"the tokenizer takes up to {limit:,} tokens, and every caption would be padded to that; "
            f'choose the length, as in text_len={example}, or pass text_len="longest"'
        )
    return limit or USUAL_LENGTH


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
    return {name: TextEncoder(tokenizer[name], lengths.get(name), name) for name in tokenizer}
