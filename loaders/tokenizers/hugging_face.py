"""Calls a Hugging Face tokenizer in a way that is safe on many threads."""

from __future__ import annotations

import copy
import hashlib
import json
from typing import Any

from loaders.errors import SettingError
from loaders.tokenizers.adapter import Adapter, ids_around
from loaders.tokenizers.bpe import pack_ids


def is_hugging_face(tokenizer: Any) -> bool:
    return all(hasattr(tokenizer, name) for name in ("padding_side", "truncation_side", "get_vocab"))


class HuggingFaceAdapter(Adapter):
    """Calls a Hugging Face tokenizer. That adds its special tokens itself, so here they are only counted."""

    def __init__(self, tokenizer: Any) -> None:
        if tokenizer.pad_token_id is None:
            raise SettingError(f"{type(tokenizer).__name__} has no padding token; set its pad_token first")
        # Each call stores its options in the Rust object, so this copy is only ever called in one way.
        private = copy.deepcopy(tokenizer)
        bare = private.encode("a", add_special_tokens=False)
        with_special = list(private.encode("a", verbose=False))
        super().__init__(private, _fingerprint(tokenizer, with_special), tokenizer.pad_token_id)
        self.leading, self.trailing = map(len, ids_around(bare, with_special))
        self._takes_batches = _call_equals_encode(tokenizer)

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, verbose=False))

    def encode_many(self, texts: list[str]) -> list[bytes]:
        if not self._takes_batches:
            return super().encode_many(texts)
        encoded = self._tokenizer(texts, verbose=False, return_attention_mask=False, return_token_type_ids=False)
        return list(map(pack_ids, encoded["input_ids"]))


def _fingerprint(tokenizer: Any, example_ids: list[int]) -> str:
    """Returns what saved state and caches know a tokenizer by. The example shows its special tokens."""
    vocabulary = json.dumps([sorted(tokenizer.get_vocab().items()), example_ids, tokenizer.pad_token_id])
    fingerprint = f"hf:{hashlib.sha256(vocabulary.encode()).hexdigest()[:12]}"
    if tokenizer.padding_side == "left":
        fingerprint += " pads left"
    if tokenizer.truncation_side == "left":
        fingerprint += " cuts left"
    return fingerprint


def _call_equals_encode(tokenizer: Any) -> bool:
    """Whether both methods are the base class's. Others may pad a batch, or switch a translator's language."""
    methods = [getattr(tokenizer, name, None) for name in ("__call__", "encode")]
    modules = {getattr(method, "__module__", None) for method in methods}
    return modules == {"transformers.tokenization_utils_base"} and not hasattr(tokenizer, "_switch_to_input_mode")
