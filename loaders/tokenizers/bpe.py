"""What both byte-pair tokenizers share: merging, the cache of words, and padding."""

from __future__ import annotations

import abc
import heapq
from array import array
from typing import Dict, Iterable, Sequence, Tuple

import torch

from loaders import native
from loaders.errors import SampleError

# (left id, right id) -> (rank, merged id)
Merges = Dict[Tuple[int, int], Tuple[int, int]]

ID_BYTES = 8

_CACHED_WORDS = 100_000
_LONGEST_CACHED_WORD = 48
_GONE = -1


def pack_ids(ids: Iterable[int]) -> bytes:
    """Returns ids as int64. Joining such bytes is far quicker than joining lists and making an array of them."""
    return array("q", ids).tobytes()


def unpack_ids(packed: bytes) -> list[int]:
    return array("q", packed).tolist()


def apply_merges(symbols: list[int], merges: Merges) -> list[int]:
    """Merges the pair of lowest rank, leftmost first, until none is left."""
    merged = native.text and native.text.merge(symbols, merges)
    return merged or _merged_by_heap(symbols, merges)


def _merged_by_heap(symbols: Sequence[int], merges: Merges) -> list[int]:
    """Does the same for long words, which would otherwise cost n², and where there is no compiler."""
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
    _lowers = False  # Apart from that, `_words` must only split printable ASCII with no "&" at its spaces.

    def __init__(self, fingerprint: str) -> None:
        self._fingerprint = fingerprint
        self._cache: dict[str, bytes] = {}

    @abc.abstractmethod
    def _words(self, text: str) -> Iterable[str]: ...

    @abc.abstractmethod
    def _encode_word(self, word: str) -> bytes:
        """Returns its packed ids."""

    def _encode_text(self, text: str) -> list[int]:
        return unpack_ids(self._encode_many([text])[0])

    def _encode_many(self, texts: list[str]) -> list[bytes]:
        """Returns each text's packed ids."""
        quick = [None] * len(texts)
        if native.text:
            quick = native.text.encode_words(tuple(texts), self._lowers, self._cache, self._learn)
        return [packed or self._encode_words(self._words(text)) for packed, text in zip(quick, texts)]

    def _encode_words(self, words: Iterable[str]) -> bytes:
        known = self._cache.get
        return b"".join([known(word) or self._learn(word) for word in words])

    def _learn(self, word: str) -> bytes:
        packed = self._encode_word(word)
        if len(word) <= _LONGEST_CACHED_WORD:
            if len(self._cache) >= _CACHED_WORDS:
                self._cache.clear()
            self._cache[word] = packed
        return packed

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
