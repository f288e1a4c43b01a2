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
_GONE = -1  # marks a symbol that was merged into its left neighbour, and the end of a word


def pack_ids(ids: Iterable[int]) -> bytes:
    """Returns ids as the bytes of an int64 array.

    Joining such bytes is far quicker than joining lists and making an array of them.
    """
    return array("q", ids).tobytes()


def unpack_ids(packed: bytes) -> list[int]:
    return array("q", packed).tolist()


def apply_merges(symbols: list[int], merges: Merges) -> list[int]:
    """Merges the pair of lowest rank, leftmost first, until none is left."""
    merged = native.text and native.text.merge(symbols, merges)
    return merged or _merged_by_heap(symbols, merges)


def _merged_by_heap(symbols: Sequence[int], merges: Merges) -> list[int]:
    """Does what `apply_merges` does, for long words, which would otherwise cost n², and where there is no compiler.

    The symbols form a linked list, and a heap holds each possible merge with the position of its left symbol.
    """
    ids = [*symbols, _GONE]
    following = list(range(1, len(ids) + 1))
    preceding = list(range(-1, len(ids) - 1))
    pairs = zip(ids, ids[1:])
    queue = [(merges[pair], left) for left, pair in enumerate(pairs) if pair in merges]
    heapq.heapify(queue)
    while queue:
        merge, left = heapq.heappop(queue)
        right = following[left]
        if merges.get((ids[left], ids[right])) != merge:  # An earlier merge took one of the two.
            continue
        _, merged_id = merge
        ids[left] = merged_id
        ids[right] = _GONE
        following[left] = following[right]
        preceding[following[left]] = left
        for start in (preceding[left], left):
            if start >= 0 and (next_merge := merges.get((ids[start], ids[following[start]]))):
                heapq.heappush(queue, (next_merge, start))
    return [symbol for symbol in ids if symbol != _GONE]


class BpeTokenizer(abc.ABC):
    """A tokenizer that splits text into words, encodes each alone, and caches the ids of short ones."""

    vocab_size: int
    _lowers = False  # whether `_words` lower-cases
    _start_ids: tuple[int, ...] = ()  # what a loader puts before each text
    _end_ids: tuple[int, ...] = ()  # and after it

    def __init__(self, fingerprint: str) -> None:
        self._fingerprint = fingerprint
        self._cache: dict[str, bytes] = {}  # word -> its packed ids

    @abc.abstractmethod
    def _words(self, text: str) -> Iterable[str]:
        """Returns a text's words.

        Printable ASCII with no "&" must only be split at its spaces, and lower-cased if `_lowers` says so. The native
        code does that in this method's place.
        """

    @abc.abstractmethod
    def _encode_word(self, word: str) -> bytes:
        """Returns a word's packed ids."""

    def _encode_text(self, text: str) -> list[int]:
        return unpack_ids(self._encode_many([text])[0])

    def _encode_many(self, texts: list[str]) -> list[bytes]:
        """Returns each text's packed ids. The native code takes the plain texts, and gives None for the others."""
        from_native = [None] * len(texts)
        if native.text:
            from_native = native.text.encode_words(tuple(texts), self._lowers, self._cache, self._encode_and_cache)
        return [packed or self._encode_words(self._words(text)) for packed, text in zip(from_native, texts)]

    def _encode_words(self, words: Iterable[str]) -> bytes:
        cached = self._cache.get
        return b"".join([cached(word) or self._encode_and_cache(word) for word in words])

    def _encode_and_cache(self, word: str) -> bytes:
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
