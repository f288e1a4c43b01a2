"""What both byte-pair tokenizers share: merging, the cache of words, and padding."""

from __future__ import annotations

import abc
import heapq
from typing import Dict, Iterable, Sequence, Tuple

import torch

from loaders.errors import SampleError

# (left id, right id) -> (rank, merged id)
Merges = Dict[Tuple[int, int], Tuple[int, int]]

_CACHED_WORDS = 100_000
_LONGEST_CACHED_WORD = 48
_GONE = -1


def apply_merges(symbols: Sequence[int], merges: Merges) -> list[int]:
    """Merges the pair of lowest rank, leftmost first, until none is left. A heap keeps long words from costing n²."""
    ids = [*symbols, _GONE]
    following = list(range(1, len(ids) + 1))
    preceding = list(range(-1, len(ids) - 1))
    queue = [(merges[pair], left) for left, pair in enumerate(zip(ids, ids[1:])) if pair in merges]
    heapq.heapify(queue)
    while queue:
        merge, left = heapq.heappop(queue)
        right = following[left]
        if merges.get((ids[left], ids[right])) != merge:
            continue
        ids[left], ids[right] = merge[1], _GONE
        following[left] = following[right]
        preceding[following[left]] = left
        for start in (preceding[left], left):
            if start >= 0 and (found := merges.get((ids[start], ids[following[start]]))):
                heapq.heappush(queue, (found, start))
    return [symbol for symbol in ids if symbol != _GONE]


class BpeTokenizer(abc.ABC):
    vocab_size: int

    def __init__(self, fingerprint: str) -> None:
        self._fingerprint = fingerprint
        self._cache: dict[str, list[int]] = {}

    @abc.abstractmethod
    def _words(self, text: str) -> Iterable[str]: ...

    @abc.abstractmethod
    def _encode_word(self, word: str) -> list[int]: ...

    def _encode_text(self, text: str) -> list[int]:
        ids: list[int] = []
        cache = self._cache
        for word in self._words(text):
            word_ids = cache.get(word)
            if word_ids is None:
                word_ids = self._encode_word(word)
                if len(word) <= _LONGEST_CACHED_WORD:
                    if len(cache) >= _CACHED_WORDS:
                        cache.clear()
                    cache[word] = word_ids
            ids += word_ids
        return ids

    def tokenize(
        self, texts: str | Sequence[str], context_length: int = 256, truncate_text: bool = False
    ) -> torch.Tensor:
        """Returns int64 ids with a row for each text, padded on the right with 0, and with no start or end token.

        Args:
            texts: One text, or a list of them.
            context_length: The length of each row.
            truncate_text: Whether to cut a text that has more tokens than that.

        Raises:
            SampleError: A text is too long, and `truncate_text` is false.

        Example:
            ```python
            from loaders.tokenizers import SimpleTokenizer

            tokens = SimpleTokenizer().tokenize(["a photo", "a"], context_length=3)
            assert tokens.tolist() == [[320, 1125, 0], [320, 0, 0]]
            ```
        """
        texts = [texts] if isinstance(texts, str) else texts
        tokens = torch.zeros(len(texts), context_length, dtype=torch.int64, device="cpu")
        for row, text in zip(tokens.numpy(), texts):
            ids = self._encode_text(text)
            if len(ids) > context_length and not truncate_text:
                raise SampleError(f"{text!r} is too long for context length {context_length}: it has {len(ids)} tokens")
            row[: len(ids)] = ids[:context_length]
        return tokens
