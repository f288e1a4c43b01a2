"""Puts any accepted tokenizer behind one interface."""

from __future__ import annotations

import os
from typing import Any

from loaders.checks import whole_number
from loaders.errors import SampleError, SettingError
from loaders.tokenizers.bpe import BpeTokenizer
from loaders.tokenizers.simple import SimpleTokenizer
from loaders.tokenizers.yttm import YttmTokenizer


class TextEncoder:
    """`tokenizer` is "simple", a YouTokenToMe model's path, or an object whose `encode(text)` gives ids."""

    def __init__(self, tokenizer: Any, length: int, truncate: bool) -> None:
        self.length = whole_number("text_len", length)
        self.truncate = truncate
        if isinstance(tokenizer, (str, os.PathLike)):
            tokenizer = SimpleTokenizer() if tokenizer == "simple" else YttmTokenizer(tokenizer)
        elif not callable(getattr(tokenizer, "encode", None)):
            raise SettingError(
                'tokenizer must be "simple", the path of a YouTokenToMe model, or an object with encode(text), '
                f"not {type(tokenizer).__name__}"
            )
        self.tokenizer = tokenizer
        self.vocab_size: int | None = getattr(tokenizer, "vocab_size", None)
        self.pad_id: int = getattr(tokenizer, "pad_token_id", None) or 0
        self._end_id: int | None = getattr(tokenizer, "eos_token_id", None)

    def fingerprint(self) -> str:
        if isinstance(self.tokenizer, BpeTokenizer):
            return self.tokenizer._fingerprint
        return f"{type(self.tokenizer).__name__}:{self.vocab_size}:{self.pad_id}"

    def encode(self, caption: str, path: str) -> tuple[list[int], bool]:
        """At most `length` ids, and whether more were cut off. `path` is the caption's file."""
        if isinstance(self.tokenizer, BpeTokenizer):
            ids = self.tokenizer._encode_text(caption)
        else:
            ids = list(self.tokenizer.encode(caption))
        if len(ids) <= self.length:
            return ids, False
        if not self.truncate:
            raise SampleError(
                f"{path}: the caption {caption[:60]!r} is too long, with {len(ids)} tokens for a text length of "
                f"{self.length}; raise the length or turn truncation on"
            )
        kept = ids[: self.length]
        if ids[-1] == self._end_id:  # text encoders pool at the end token
            kept[-1] = ids[-1]
        return kept, True
