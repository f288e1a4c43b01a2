"""A Hugging Face tokenizer, made safe to call from many threads."""

from __future__ import annotations

import copy
import hashlib
import json
from typing import Any

from loaders.errors import SettingError
from loaders.tokenizers.adapter import Adapter
from loaders.tokenizers.bpe import pack_ids


def is_hugging_face(tokenizer: Any) -> bool:
    return all(hasattr(tokenizer, name) for name in ("padding_side", "truncation_side", "get_vocab"))


def _call_equals_encode(tokenizer: Any) -> bool:
    """Whether both methods are the base class's. Others may pad a batch, or switch a translator's language."""
    modules = {getattr(getattr(tokenizer, name, None), "__module__", None) for name in ("__call__", "encode")}
    return modules == {"transformers.tokenization_utils_base"} and not hasattr(tokenizer, "_switch_to_input_mode")


class HuggingFaceTokenizer(Adapter):
    def __init__(self, tokenizer: Any) -> None:
        if tokenizer.pad_token_id is None:
            raise SettingError(f"{type(tokenizer).__name__} has no padding token; set its pad_token first")
        # Each call stores its options in the Rust object, so this copy is only ever called in one way.
        self._tokenizer = copy.deepcopy(tokenizer)
        bare = self._tokenizer.encode("a", add_special_tokens=False)
        framed = self.encode("a")
        self.leading = next(at for at in range(len(framed)) if framed[at : at + len(bare)] == bare)
        self.trailing = len(framed) - len(bare) - self.leading
        self._takes_batches = _call_equals_encode(tokenizer)
        vocabulary = json.dumps([sorted(tokenizer.get_vocab().items()), framed, tokenizer.pad_token_id])
        self.fingerprint = f"hf:{hashlib.sha256(vocabulary.encode()).hexdigest()[:12]}"
        self.fingerprint += " pads left" * (tokenizer.padding_side == "left")
        self.fingerprint += " cuts left" * (tokenizer.truncation_side == "left")
        self.pad_id = tokenizer.pad_token_id

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, verbose=False))

    def encode_many(self, texts: list[str]) -> list[bytes]:
        if not self._takes_batches:
            return super().encode_many(texts)
        found = self._tokenizer(texts, verbose=False, return_attention_mask=False, return_token_type_ids=False)
        return list(map(pack_ids, found["input_ids"]))
