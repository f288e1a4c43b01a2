"""YouTokenToMe's BPE, without the youtokentome package."""

from __future__ import annotations

import hashlib
import os
import re
from typing import Any, Collection, Iterable, Sequence

import torch

from loaders.errors import TokenizerError
from loaders.tokenizers.bpe import BpeTokenizer, Merges, apply_merges, pack_ids
from loaders.tokenizers.yttm_model import ABSENT, WORD_START, YttmModel

# Not str.split(): a no-break space, for one, is an ordinary character here.
WORD = re.compile(f"[^ \t\n\v\f\r{WORD_START}]+")


class YttmTokenizer(BpeTokenizer):
    """Applies a YouTokenToMe model to text as it is, with no cleaning or lower-casing.

    It gives the same ids as the youtokentome package, which it does not need. No start or end token is added.

    Args:
        bpe_path: The model's file, such as one that `loaders train-tokenizer` wrote.

    Attributes:
        vocab_size (int): The number of ids in the model.

    Raises:
        TokenizerError: The file is missing or malformed.

    Example:
        ```python
        from loaders.tokenizers import YttmTokenizer

        tokenizer = YttmTokenizer("bpe.model")
        assert tokenizer.tokenize(["A red fox", "An owl"], context_length=16).shape == (2, 16)
        ```
    """

    def __init__(self, bpe_path: str | os.PathLike[str]) -> None:
        model = YttmModel.read(bpe_path)
        super().__init__("yttm:" + hashlib.sha256(model.to_text().encode()).hexdigest()[:16])
        self.vocab_size = model.vocab_size
        self._model = model
        self._merges: Merges = {(left, right): (rank, new) for rank, (left, right, new) in enumerate(model.rules)}
        self._halves = {new: (left, right) for left, right, new in model.rules}
        self._spellings = {token: char.replace(WORD_START, " ") for char, token in model.characters.items()}
        for name, token in model.special._asdict().items():
            if token != ABSENT:
                self._spellings[token] = f"<{name.upper()}>"

    def encode(self, texts: str | Sequence[str]) -> Any:
        """Returns a list of int64 tensors for a list of texts, or one tensor for one text. They have no padding.

        Args:
            texts: One text, or a list of them.

        Example:
            ```python
            from loaders.tokenizers import YttmTokenizer

            fox, owl = YttmTokenizer("bpe.model").encode(["A red fox", "An owl"])
            ```
        """
        if isinstance(texts, str):
            return torch.tensor(self._encode_text(texts), dtype=torch.int64)
        return [self.encode(text) for text in texts]

    def decode(self, tokens: Any, pad_tokens: Collection[int] = ()) -> list[str]:
        """Returns a list with the text of each sequence of ids.

        Args:
            tokens: The sequences, as lists or tensors. A flat list of ids is one sequence.
            pad_tokens: Ids to drop, besides 0, which is always dropped.

        Raises:
            TokenizerError: An id is not in the vocabulary.

        Example:
            ```python
            from loaders.tokenizers import YttmTokenizer

            tokenizer = YttmTokenizer("bpe.model")
            assert tokenizer.decode(tokenizer.tokenize("A red fox")) == ["A red fox"]
            ```
        """
        rows = [row.tolist() if hasattr(row, "tolist") else row for row in tokens]
        if rows and isinstance(rows[0], int):
            rows = [rows]
        ignored = {0, *pad_tokens}
        return [self._decode_row(row, ignored) for row in rows]

    def _decode_row(self, ids: list[int], ignored: set[int]) -> str:
        """Returns one sequence's text, by taking each merged id apart until only characters are left."""
        parts = []
        pending = [token for token in ids if token not in ignored]
        pending.reverse()  # It is a stack, with the next id on top.
        while pending:
            token = pending.pop()
            if token in self._halves:
                pending += self._halves[token][::-1]
            elif token in self._spellings:
                parts.append(self._spellings[token])
            else:
                raise TokenizerError(f"id {token} is not in the vocabulary, which runs from 0 to {self.vocab_size - 1}")
        text = "".join(parts)
        return text[1:] if text.startswith(" ") else text

    def _words(self, text: str) -> Iterable[str]:
        return WORD.findall(text)

    def _encode_word(self, word: str) -> bytes:
        characters = self._model.characters
        unknown = self._model.special.unk
        symbols = [characters[WORD_START]]
        for character in word:
            symbol = characters.get(character, unknown)
            if symbol != unknown or symbols[-1] != unknown:  # A run of unknown characters is one id.
                symbols.append(symbol)
        ids = apply_merges(symbols, self._merges)
        if ids[0] == 0:  # youtokentome leaves out an unmerged marker that has id 0.
            ids = ids[1:]
        return pack_ids(ids)
