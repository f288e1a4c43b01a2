"""CLIP's byte-level BPE."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path
from typing import Collection, Iterable, Sequence

import regex
import torch

from loaders.errors import TokenizerError
from loaders.tokenizers.bpe import BpeTokenizer, Merges, apply_merges, pack_ids
from loaders.tokenizers.model_file import read_model_text
from loaders.tokenizers.repair import repaired

_BUNDLED_MERGES = Path(__file__).parent / "data" / "clip_merges.txt.gz"
_MERGE_COUNT = 48_894
_WORD_END = "</w>"
_WORD_END_OFFSET = 256  # Ids 0 to 255 are bytes, and the next 256 are the same bytes at the end of a word.
_FIRST_MERGED_ID = 512
START_ID = 49_406
END_ID = 49_407

# The merges file spells visible Latin-1 bytes as themselves, and the others as U+0100 onward.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_INVISIBLE = sorted(set(range(256)) - set(_VISIBLE))
_BYTE_OF_ID = _VISIBLE + _INVISIBLE
_ID_OF_BYTE = bytes(map(_BYTE_OF_ID.index, range(256)))
_CODE_POINT_OF_ID = [*_VISIBLE, *range(256, 256 + len(_INVISIBLE))]
_BYTE_OF_CODE_POINT = dict(zip(_CODE_POINT_OF_ID, _BYTE_OF_ID))

_CONTRACTIONS = ["'s", "'t", "'re", "'ve", "'m", "'ll", "'d"]
_PIECES = [*_CONTRACTIONS, r"\p{L}+", r"\p{N}", r"[^\s\p{L}\p{N}]+"]
_NOT_SPACE = regex.compile(r"\S+")


class SimpleTokenizer(BpeTokenizer):
    """CLIP's byte-level BPE, which `Loader(tokenizer="simple")` uses.

    Text is repaired with ftfy, unescaped and lower-cased first. No start or end token is added. The padding id, 0, is
    also a real token: a "!" within some runs of punctuation, such as "!(".

    Args:
        bpe_path: A file of merges in CLIP's format. The default is CLIP's own, which comes with this package.

    Attributes:
        vocab_size (int): The number of ids, 49,408.

    Raises:
        TokenizerError: The file is missing or malformed.

    Example:
        ```python
        from loaders.tokenizers import SimpleTokenizer

        tokenizer = SimpleTokenizer()
        assert tokenizer.decode(tokenizer.encode("A photo")) == "a photo "
        ```
    """

    vocab_size = 49_408
    _lowers = True
    _special_ids = {"<|startoftext|>": START_ID, "<|endoftext|>": END_ID}

    def __init__(self, bpe_path: str | os.PathLike[str] | None = None) -> None:
        path = bpe_path or _BUNDLED_MERGES
        lines = read_model_text(path).rstrip().splitlines()[1 : _MERGE_COUNT + 1]
        if not lines:
            raise TokenizerError(f"{path} is not a CLIP merges file: it has no merges")
        super().__init__("clip:" + hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16])
        self._merges, ids = _parse_merges(lines, path)
        self._symbols = {token: symbol for symbol, token in {**ids, **self._special_ids}.items()}
        self._piece = regex.compile("|".join([*map(regex.escape, self._special_ids), *_PIECES]), regex.IGNORECASE)

    def encode(self, text: str) -> list[int]:
        """Returns the ids of one text, with no padding.

        Args:
            text: The text.

        Example:
            ```python
            from loaders.tokenizers import SimpleTokenizer

            assert SimpleTokenizer().encode("a photo") == [320, 1125]
            ```
        """
        return self._encode_text(text)

    def decode(
        self, tokens: Sequence[int] | torch.Tensor, remove_start_end: bool = True, pad_tokens: Collection[int] = ()
    ) -> str:
        """Returns the text of one sequence of ids, with a space after each word.

        Args:
            tokens: The ids, as a list or a tensor.
            remove_start_end: Whether to drop the start token, the end token and the padding id 0.
            pad_tokens: Further ids to drop.

        Raises:
            TokenizerError: An id is not in the vocabulary.

        Example:
            ```python
            from loaders.tokenizers import SimpleTokenizer

            assert SimpleTokenizer().decode([320, 1125, 0, 0]) == "a photo "
            ```
        """
        dropped = set(pad_tokens)
        if remove_start_end:
            dropped |= {0, START_ID, END_ID}
        try:
            spelled = "".join(self._symbols[token] for token in map(int, tokens) if token not in dropped)
        except KeyError as error:
            raise TokenizerError(f"id {error} is not in the vocabulary") from None
        data = spelled.translate(_BYTE_OF_CODE_POINT).encode("latin-1")
        return data.decode("utf-8", "replace").replace(_WORD_END, " ")

    def _words(self, text: str) -> Iterable[str]:
        if text.isascii() and text.isprintable() and "&" not in text:
            return text.lower().split()  # There is nothing to repair, and trying costs ten times the rest.
        return _NOT_SPACE.findall(repaired(text).strip().lower(), concurrent=False)

    def _encode_word(self, word: str) -> bytes:
        pieces = self._piece.findall(word, concurrent=False)  # Otherwise it gives up the GIL for each word.
        if pieces != [word]:
            return self._encode_words(pieces)
        if word in self._special_ids:
            return pack_ids([self._special_ids[word]])
        symbols = list(word.encode().translate(_ID_OF_BYTE))
        symbols[-1] += _WORD_END_OFFSET
        return pack_ids(apply_merges(symbols, self._merges))


class OpenClipTokenizer(SimpleTokenizer):
    """The same BPE as open_clip has it, which spells the special tokens differently and puts them around a text."""

    context_length = 77
    _special_ids = {"<start_of_text>": START_ID, "<end_of_text>": END_ID}
    _start_ids = (START_ID,)
    _end_ids = (END_ID,)


def _parse_merges(lines: list[str], path: str | os.PathLike[str]) -> tuple[Merges, dict[str, int]]:
    """Returns the merges in the lines after a file's header, and the id of each symbol as the file spells it."""
    characters = list(map(chr, _CODE_POINT_OF_ID))
    word_ends = [character + _WORD_END for character in characters]
    ids = {symbol: token for token, symbol in enumerate(characters + word_ends)}
    merges: Merges = {}
    for rank, line in enumerate(lines):
        merged_id = _FIRST_MERGED_ID + rank
        try:
            left, right = line.split()
            merges[ids[left], ids[right]] = (rank, merged_id)
        except (ValueError, KeyError):
            raise TokenizerError(
                f"{path} is not a CLIP merges file: line {rank + 2} is {line[:40]!r}, not two known symbols"
            ) from None
        ids[left + right] = merged_id
    return merges, ids
